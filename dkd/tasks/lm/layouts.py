"""Reads a row of a corpus, in any of the usual layouts, as plain text or as a chat.

A chat's record has its `messages`, whose replies count from `first` on, and any `tools` and template `options`.
"""

from collections.abc import Collection
from typing import Any

from dkd import api
from dkd.tasks.lm.messages import ASSISTANT, SYSTEM, USER, Message, as_messages, read_messages, read_tools
from dkd.tasks.lm.recipe import Columns

_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction",),
    "completion": ("chosen", "preferred_output"),
    "text": (),
}
"""What published data sets call each column, besides its default name."""
_AFTER_AN_INSTRUCTION = ("output", "response")
_WITH_AN_INSTRUCTION = ("input", "context")
"""Alpaca's and Dolly's names for the text that an instruction is about."""


def named_columns(names: Columns) -> dict[str, str]:
    """Returns those that the recipe names itself, by their key in `data.columns`."""
    return {key: name for key, name in names if name != key}


class Row:
    """A row, which remembers the columns that were read."""

    def __init__(self, cells: dict[str, Any], place: str, names: Columns, ignored: Collection[str] = ()) -> None:
        if "preferred_output" in cells and isinstance(cells.get("input"), dict):  # OpenAI's preference files.
            cells = {key: value for key, value in cells.items() if key != "input"} | cells["input"]
        self.cells = {key: value for key, value in cells.items() if value is not None and key not in ignored}
        self.place = place
        self.named = named_columns(names)
        self.ignored = ignored
        self.used: list[str] = []
        self._by_folded_name = {_folded(key): key for key in reversed(self.cells)}

    def find(self, *names: str) -> str | None:
        """Returns the first of these columns that the row has. Case makes no difference, as in a CSV file."""
        for name in names:
            if column := name if name in self.cells else self._by_folded_name.get(_folded(name)):
                return column
        return None

    def record(self) -> api.Record:
        chat, prompt, completion, text = self._columns()

        # What the recipe names comes before what a row also has under a usual name.
        names_a_chat = bool(chat) and "messages" in self.named
        names_a_pair = (prompt and "prompt" in self.named) or (completion and "completion" in self.named)
        if text and "text" in self.named and not (names_a_chat or names_a_pair):
            return self._plain_text(text)
        if chat and (names_a_chat or not (names_a_pair and prompt)):
            return self._chat(chat, completion)
        if prompt or (completion and isinstance(as_messages(self.cells[completion]), list)):
            return self._pair(prompt, completion)
        if text and not self.named:
            return self._plain_text(text)

        wanted = [self.named.get(key, key) for key in ("messages", "prompt", "text")]
        raise api.UserError(
            f"{self.place} has no {wanted[0]}, no {wanted[1]} and no {wanted[2]} to train on. "
            f"It has: {', '.join(self.cells)}. Name its columns in data.columns."
        )

    def _columns(self) -> tuple[str | None, ...]:
        """Returns those of the chat, the prompt, the completion and the plain text.

        A column with one of the other names gives way to a whole example under the default ones.
        """
        chat, prompt, completion, text = map(self._column, _OTHER_NAMES)
        is_instruction = bool(prompt and _folded(prompt) == "instruction")
        if is_instruction and not completion and "completion" not in self.named:
            completion = self.find(*_AFTER_AN_INSTRUCTION)
        if is_instruction and text and not completion and "prompt" not in self.named:
            prompt = None

        if chat and _folded(chat) != "messages" and "messages" not in self.named:
            is_a_chat = isinstance(as_messages(self.cells[chat]), list)
            if not is_a_chat or (self.find("prompt") and self.find("completion")):
                chat = None
        return chat, prompt, completion, text

    def _column(self, key: str) -> str | None:
        if key in self.named:
            return self.find(self.named[key])
        return self.find(key, *_OTHER_NAMES[key])

    def _take(self, column: str) -> Any:
        self.used.append(column)
        return self.cells[column]

    def _filled(self, *names: str) -> str | None:
        """Returns the first of these columns that has something in it, and that the recipe gives no other role."""
        others = set(map(_folded, self.named.values()))
        columns = (self.find(name) for name in names if name not in others)
        return next((column for column in columns if column and _is_filled(self.cells[column])), None)

    def _messages(self, column: str, role: str | None) -> list[Message]:
        return read_messages(self._take(column), role, f"{self.place}: {column}", self.ignored)

    def _plain_text(self, column: str) -> api.Record:
        if not isinstance(self.cells[column], str):
            raise api.UserError(f"{self.place}: {column} should be text.")
        return {"text": self._take(column)}

    def _chat(self, column: str, completion: str | None) -> api.Record:
        messages = self._messages(column, None)
        lacks_reply = not messages or messages[-1]["role"] != ASSISTANT
        if completion and (lacks_reply or "completion" in self.named):
            prompt = messages if lacks_reply else messages[:-1]
            return self._with_completion(prompt, completion)
        return self._chat_record(messages, first=0)

    def _pair(self, column: str | None, completion: str | None) -> api.Record:
        prompt = self._messages(column, USER) if column else []
        is_text = bool(column and isinstance(as_messages(self.cells[column]), str))
        if column and is_text and _folded(column) == "instruction":
            if subject := self._filled(*_WITH_AN_INSTRUCTION):
                prompt[0]["content"] += f"\n\n{self._take(subject)}"
            if history := self._filled("history"):
                prompt = self._history(history) + prompt

        record = self._with_completion(prompt, completion) if completion else self._chat_record(prompt, len(prompt))
        return record | {"is_text": is_text}

    def _history(self, column: str) -> list[Message]:
        """Reads the earlier turns of an Alpaca row, each a question and its answer."""
        turns = self._take(column)
        if not (isinstance(turns, list) and all(map(_is_pair_of_texts, turns))):
            raise api.UserError(f"{self.place}: {column} should be a list of pairs, each a question and its answer.")
        messages = []
        for question, answer in turns:
            messages += [{"role": USER, "content": question}, {"role": ASSISTANT, "content": answer}]
        return messages

    def _with_completion(self, prompt: list[Message], column: str) -> api.Record:
        """The chosen side of a preference pair often repeats the prompt."""
        completion = self._messages(column, ASSISTANT)
        if not prompt:
            return self._chat_record(completion, first=len(completion) - 1)
        if completion and completion[0]["role"] != ASSISTANT:
            repeats = [index for index, message in enumerate(completion) if _says_the_same(message, prompt[-1])]
            if repeats:
                has_opening = completion[0]["role"] == SYSTEM or prompt[0]["role"] != SYSTEM
                opening = [] if has_opening else prompt[:1]
                return self._chat_record(opening + completion, first=len(opening) + repeats[-1] + 1)
            if completion[0]["role"] in (SYSTEM, USER) and prompt[-1]["role"] == USER:
                raise api.UserError(
                    f"{self.place}: {column} has a question of its own, which is not the row's prompt. To train on "
                    "that chat alone, put the prompt's column in data.ignored_fields."
                )
        return self._chat_record(prompt + completion, first=len(prompt))

    def _chat_record(self, messages: list[Message], first: int) -> api.Record:
        if str(self.cells.get("label")).lower() == "false":
            raise api.UserError(
                f"{self.place} has the label false, which in preference data marks a bad reply. Remove such rows, or "
                "if the label means something else, set data.ignored_fields=label."
            )
        if column := self._filled("system", "system_prompt"):
            system = self._messages(column, SYSTEM)
            if not (messages and _says_the_same(messages[0], system[0])):
                messages = system + messages
                first += len(system)

        record: api.Record = {"messages": messages, "first": first}
        has_functions = str(self.cells.get("functions")).startswith("[{")
        if column := self._filled("tools", *(["functions"] if has_functions else [])):
            record["tools"] = read_tools(self._take(column), f"{self.place}: {column}") or None
        if column := self._filled("chat_template_kwargs"):
            if not isinstance(self.cells[column], dict):
                raise api.UserError(f"{self.place}: {column} should be a JSON object.")
            record["options"] = self._take(column)
        return record


def _folded(name: str) -> str:
    return "_".join(name.lower().split())


def _is_filled(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value not in ("", [], {}) and value == value


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _says_the_same(message: Message, other: Message) -> bool:
    return message["role"] == other["role"] and message["content"].split() == other["content"].split()
