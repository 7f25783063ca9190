"""Reads a row of a corpus, in any of the usual layouts, as plain text or as a chat. `RowRecord` lists the keys."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from dkd.api import UserError, normalize_column
from dkd.tasks.lm.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Message,
    as_messages,
    read_messages,
    read_tools,
    starts_like_list_of_objects,
)
from dkd.tasks.lm.recipe import Columns
from dkd.tasks.lm.records import RowRecord

_COLUMN_ALIASES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction",),
    "completion": ("chosen", "preferred_output"),
    "text": (),
}
"""What published data sets call each column, besides its default name."""
_INSTRUCTION_REPLY_COLUMNS = ("output", "response")
_INSTRUCTION_SUBJECT_COLUMNS = ("input", "context")
"""These are Alpaca's and Dolly's names for the text that an instruction is about."""


def named_columns(names: Columns) -> dict[str, str]:
    """Returns the columns to which the recipe gives other names than the defaults, by their key in `data.columns`."""
    return {key: name for key, name in names if name != key}


class _ExampleColumns(NamedTuple):
    """The columns of a row that may hold its example. Each is None if the row has no such column."""

    chat: str | None
    prompt: str | None
    completion: str | None
    text: str | None


class Row:
    """A row of a corpus, which `record` reads in whichever layout its columns show."""

    def __init__(self, cells: dict[str, Any], location: str, names: Columns, ignored: Collection[str] = ()) -> None:
        """Takes the row's `cells` by column, the recipe's `data.columns` as `names`, and its `data.ignored_fields`."""
        # OpenAI's preference files have their messages and tools inside `input`.
        if "preferred_output" in cells and isinstance(cells.get("input"), dict):
            outer_cells = {column: cell for column, cell in cells.items() if column != "input"}
            cells = outer_cells | cells["input"]

        self.cells = {column: cell for column, cell in cells.items() if cell is not None and column not in ignored}
        self.location = location
        """The row's file and line, for error messages."""
        self._used_columns: list[str] = []
        """The columns that `record` has read."""
        self._recipe_names = named_columns(names)
        self._ignored_fields = ignored
        # The order is reversed so that the first column wins where two have the same normalized name.
        self._columns_by_normal_name = {normalize_column(column): column for column in reversed(self.cells)}

    def find(self, *names: str) -> str | None:
        """Returns the first of these columns that the row has. Case makes no difference, as in a CSV file."""
        for name in names:
            column = name if name in self.cells else self._columns_by_normal_name.get(normalize_column(name))
            if column:
                return column
        return None

    def record(self) -> RowRecord:
        """Returns the row's example as a record, and refuses a row that has none."""
        chat_column, prompt_column, completion_column, text_column = self._find_example_columns()

        # A column that the recipe names comes before what the row also has under a usual name.
        recipe_names = self._recipe_names
        has_named_chat = chat_column and "messages" in recipe_names
        has_named_prompt = prompt_column and "prompt" in recipe_names
        has_named_completion = completion_column and "completion" in recipe_names
        has_named_pair = has_named_prompt or has_named_completion
        has_named_text = "text" in recipe_names

        if text_column and has_named_text and not has_named_chat and not has_named_pair:
            return self._read_plain_text(text_column)

        prefers_pair = prompt_column and has_named_pair and not has_named_chat
        if chat_column and not prefers_pair:
            return self._read_chat(chat_column, completion_column)
        if prompt_column or (completion_column and self._holds_messages(completion_column)):
            return self._read_pair(prompt_column, completion_column)
        if text_column and not recipe_names:
            return self._read_plain_text(text_column)

        chat_name, prompt_name, text_name = (recipe_names.get(key, key) for key in ("messages", "prompt", "text"))
        raise UserError(
            f"{self.location} has no {chat_name}, no {prompt_name} and no {text_name} to train on. "
            f"It has: {', '.join(self.cells)}. Name its columns in data.columns."
        )

    def has_prompt(self) -> bool:
        """Returns whether the row has the column of prompts that the recipe names, or else any prompt or chat."""
        columns = self._find_example_columns()
        if "prompt" in self._recipe_names:
            return bool(columns.prompt)
        return bool(columns.prompt or columns.chat)

    def has_prompt_or_reply(self) -> bool:
        """Returns whether the row has a column that is known for a chat, a prompt or a completion."""
        columns = self._find_example_columns()
        return bool(columns.chat or columns.prompt or columns.completion)

    def columns_in_use(self) -> list[str]:
        """Reads the row's example, and returns the columns that it came from."""
        self._used_columns.clear()
        self.record()
        return list(self._used_columns)

    def _find_example_columns(self) -> _ExampleColumns:
        """Finds each role's column. An alias is ignored where the default names already give a whole example."""
        chat = self._column_for("messages")
        prompt = self._column_for("prompt")
        completion = self._column_for("completion")
        text = self._column_for("text")

        # An instruction's reply has names of its own. A row with an instruction, a text and no reply is plain text.
        if prompt and normalize_column(prompt) == "instruction":
            if not completion and "completion" not in self._recipe_names:
                completion = self.find(*_INSTRUCTION_REPLY_COLUMNS)
            if text and not completion and "prompt" not in self._recipe_names:
                prompt = None

        # A column such as `conversation` is the chat only if it holds messages, and there is no prompt and completion.
        if chat and normalize_column(chat) != "messages" and "messages" not in self._recipe_names:
            has_default_pair = self.find("prompt") and self.find("completion")
            if not self._holds_messages(chat) or has_default_pair:
                chat = None
        return _ExampleColumns(chat, prompt, completion, text)

    def _column_for(self, key: str) -> str | None:
        """Returns the row's column for a key of `data.columns`. Aliases count only if the recipe gives no name."""
        if key in self._recipe_names:
            return self.find(self._recipe_names[key])
        return self.find(key, *_COLUMN_ALIASES[key])

    def _find_extra_column(self, *names: str) -> str | None:
        """Returns the first of these columns that has something in it, and that the recipe gives no other role."""
        reserved_names = {normalize_column(name) for name in self._recipe_names.values()}
        for name in names:
            column = self.find(name)
            if column and name not in reserved_names and _is_filled(self.cells[column]):
                return column
        return None

    def _holds_messages(self, column: str) -> bool:
        return isinstance(as_messages(self.cells[column]), list)

    def _use(self, column: str) -> Any:
        """Returns a cell, and notes that its column was read."""
        self._used_columns.append(column)
        return self.cells[column]

    def _read_messages(self, column: str, role: str | None) -> list[Message]:
        """Reads a cell as messages. A cell of plain text becomes one message with this `role`, unless that is None."""
        return read_messages(self._use(column), role, f"{self.location}: {column}", self._ignored_fields)

    def _read_plain_text(self, column: str) -> RowRecord:
        if not isinstance(self.cells[column], str):
            raise UserError(f"{self.location}: {column} should be text.")
        return {"text": self._use(column)}

    def _read_chat(self, chat_column: str, completion_column: str | None) -> RowRecord:
        """Reads a chat. A completion supplies a missing last reply, or replaces it if the recipe names its column."""
        messages = self._read_messages(chat_column, role=None)
        lacks_reply = not messages or messages[-1]["role"] != ASSISTANT
        if completion_column and (lacks_reply or "completion" in self._recipe_names):
            prompt = messages if lacks_reply else messages[:-1]
            return self._with_completion(prompt, completion_column)
        return self._chat_record(messages, loss_start=0)

    def _read_pair(self, prompt_column: str | None, completion_column: str | None) -> RowRecord:
        """Reads a prompt and its completion as one chat. The row may lack either column."""
        prompt: list[Message] = []
        has_text_prompt = False
        if prompt_column:
            prompt = self._read_messages(prompt_column, USER)
            has_text_prompt = isinstance(as_messages(self.cells[prompt_column]), str)
            if has_text_prompt and normalize_column(prompt_column) == "instruction":
                prompt = self._complete_instruction(prompt[0])

        if completion_column:
            record = self._with_completion(prompt, completion_column)
        else:
            record = self._chat_record(prompt, loss_start=len(prompt))
        return record | {"has_text_prompt": has_text_prompt}

    def _complete_instruction(self, instruction: Message) -> list[Message]:
        """Returns the prompt of an Alpaca or Dolly row: any earlier turns, and the instruction with its subject."""
        subject_column = self._find_extra_column(*_INSTRUCTION_SUBJECT_COLUMNS)
        if subject_column:
            instruction["content"] += f"\n\n{self._use(subject_column)}"

        history_column = self._find_extra_column("history")
        history = self._read_history(history_column) if history_column else []
        return [*history, instruction]

    def _read_history(self, column: str) -> list[Message]:
        """Reads the earlier turns of an Alpaca row, each a question and its answer."""
        turns = self._use(column)
        if not (isinstance(turns, list) and all(_is_pair_of_texts(turn) for turn in turns)):
            raise UserError(f"{self.location}: {column} should be a list of pairs, each a question and its answer.")

        messages = []
        for question, answer in turns:
            messages.append({"role": USER, "content": question})
            messages.append({"role": ASSISTANT, "content": answer})
        return messages

    def _with_completion(self, prompt: list[Message], column: str) -> RowRecord:
        """Returns the record of a prompt and the completion in this column, of which only the completion counts."""
        completion = self._read_messages(column, ASSISTANT)
        # With no prompt, the column holds the whole chat, and only its last message is the completion.
        if not prompt:
            return self._chat_record(completion, loss_start=len(completion) - 1)
        if not completion or completion[0]["role"] == ASSISTANT:
            return self._chat_record(prompt + completion, loss_start=len(prompt))

        # The chosen side of a preference pair often repeats the prompt, though maybe without its system message.
        repeat_indices = [index for index, message in enumerate(completion) if _says_the_same(message, prompt[-1])]
        if repeat_indices:
            # The loss then starts after the last repeat of the prompt's last message.
            lacks_system = prompt[0]["role"] == SYSTEM and completion[0]["role"] != SYSTEM
            opening = prompt[:1] if lacks_system else []
            return self._chat_record(opening + completion, loss_start=len(opening) + repeat_indices[-1] + 1)

        if completion[0]["role"] in (SYSTEM, USER) and prompt[-1]["role"] == USER:
            raise UserError(
                f"{self.location}: {column} has a question of its own, which is not the row's prompt. To train on "
                "that chat alone, put the prompt's column in data.ignored_fields."
            )
        return self._chat_record(prompt + completion, loss_start=len(prompt))

    def _chat_record(self, messages: list[Message], loss_start: int) -> RowRecord:
        """Returns the record of these messages, with the row's system prompt, tools and template options.

        `loss_start` is the index of the first of the `messages` that may count in the loss.
        """
        if str(self.cells.get("label")).lower() == "false":
            raise UserError(
                f"{self.location} has the label false, which in preference data marks a bad reply. Remove such rows, "
                "or if the label means something else, set data.ignored_fields=label."
            )

        system_column = self._find_extra_column("system", "system_prompt")
        if system_column:
            system_messages = self._read_messages(system_column, SYSTEM)
            is_in_chat = bool(messages) and _says_the_same(messages[0], system_messages[0])
            if not is_in_chat:
                messages = system_messages + messages
                loss_start += len(system_messages)
        record: RowRecord = {"messages": messages, "loss_start": loss_start}

        tool_names = ["tools"]
        if starts_like_list_of_objects(self.cells.get("functions")):  # Such a column may also hold other things.
            tool_names.append("functions")
        tools_column = self._find_extra_column(*tool_names)
        if tools_column:
            record["tools"] = read_tools(self._use(tools_column), f"{self.location}: {tools_column}") or None

        options_column = self._find_extra_column("chat_template_kwargs")
        if options_column:
            if not isinstance(self.cells[options_column], dict):
                raise UserError(f"{self.location}: {options_column} should be a JSON object.")
            record["options"] = self._use(options_column)
        return record


def _is_filled(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)  # pandas writes NaN for an empty cell.
    return cell not in ("", [], {}) and not is_nan


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _says_the_same(first: Message, second: Message) -> bool:
    """Returns whether two messages have the same role and the same words."""
    return first["role"] == second["role"] and first["content"].split() == second["content"].split()
