"""Reads the teacher's own context, which the student does not see: a system prompt, and worked examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dkd.api import CorpusFolder, Source, UserError, digest, read_lines, read_table, warn_once
from dkd.tasks.lm.labels import awaits_reply, has_blank_reply
from dkd.tasks.lm.layouts import Row
from dkd.tasks.lm.messages import ASSISTANT, SYSTEM, Message
from dkd.tasks.lm.overlap import prompt_keys
from dkd.tasks.lm.reader import SplitReader
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord

CONTEXT_SOURCE = "the teacher's context"
_SYSTEM_ROLES = (SYSTEM, "developer")


@dataclass
class TeacherContext:
    """Puts a row into the teacher's context. Its files are read only when they are first needed."""

    recipe: LmRecipe
    folder: CorpusFolder
    reader: SplitReader

    @property
    def has_messages(self) -> bool:
        """Whether there is a system prompt, or a table of examples."""
        teacher = self.recipe.teacher
        return bool(teacher.system or teacher.system_file or teacher.examples)

    @property
    def is_empty(self) -> bool:
        """Whether `apply` leaves every row as it is."""
        return not self.has_messages and not self.recipe.teacher.template_options

    def apply(self, record: RowRecord) -> RowRecord:
        """Returns a row as the teacher sees it: with the system prompt, then the examples, then the row's own chat.

        A system prompt that the row has follows the teacher's in one message, since most templates take only one.
        """
        if "text" in record:
            if self.has_messages:
                raise UserError(
                    f"{record['location']} is plain text, and the teacher's context needs a prompt or a chat. If the "
                    "text is a prompt, name its column in data.columns.prompt."
                )
            return record

        if self.recipe.teacher.template_options:
            record = record | {"options": self._options_for(record)}
        if not self.has_messages:
            return record

        own_system, own_chat = _split_off_system(record["messages"])
        messages = [*self._system_messages(own_system), *self._example_messages, *own_chat]
        loss_start = max(record["loss_start"], len(own_system)) + len(messages) - len(record["messages"])
        return record | {"messages": messages, "loss_start": loss_start, "has_text_prompt": False}

    def _system_messages(self, own_system: list[Message]) -> list[Message]:
        if not self._system_prompt:
            return own_system
        texts = [self._system_prompt, *(message["content"] for message in own_system)]
        return [{"role": SYSTEM, "content": "\n\n".join(texts)}]

    def _options_for(self, record: RowRecord) -> dict[str, Any]:
        """Returns the row's template options with the recipe's, and refuses a row that contradicts the recipe."""
        options = dict(record.get("options", {}))
        for name, value in self.recipe.teacher.template_options.items():
            if options.setdefault(name, value) != value:
                raise UserError(
                    f"{record['location']} sets {name} to {options[name]!r}, and teacher.template_options to "
                    f"{value!r}. Keep one of them."
                )
        return options

    # What identifies the context

    def settings(self) -> dict[str, Any]:
        """Returns what the recipe alone says about the context. An empty context has no settings and no sources."""
        options = self.recipe.teacher.template_options
        settings: dict[str, Any] = {f"teacher.template_options.{name}": value for name, value in options.items()}
        if self.has_messages:
            settings[CONTEXT_SOURCE] = "set"
        return settings

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns a digest of the context's messages, whatever files and formats they come from."""
        if not self.has_messages:
            return {}
        if not required and not all(map(self._find, self._file_names())):
            return {CONTEXT_SOURCE: Source.absent()}
        return {CONTEXT_SOURCE: Source(digest([self._system_prompt, self._example_messages]))}

    # The files

    def names_in_corpus(self) -> list[str]:
        """Returns the names of the context's files that are in the corpus's folder, or in its Hub data set."""
        return [name for name in self._file_names() if not Path(name).is_absolute()]

    def _file_names(self) -> list[str]:
        teacher = self.recipe.teacher
        return [name for name in (teacher.system_file, teacher.examples) if name]

    def _find(self, name: str) -> Path | None:
        path = Path(name) if Path(name).is_absolute() else self.folder.find_file(name)
        return path if path and path.is_file() else None

    def _file(self, key: str, name: str) -> Path:
        path = self._find(name)
        if path:
            return path
        if Path(name).is_absolute():
            raise UserError(f"{key} is {name}, which is not a file. Check its path.")
        raise UserError(
            f"{key} is {name}, and the corpus's folder has no such file. For one in the current folder, write ./{name}."
        )

    @cached_property
    def _system_prompt(self) -> str:
        """The system prompt without the white space around it, which editors and YAML add as they please."""
        teacher = self.recipe.teacher
        if teacher.system_file:
            path = self._file("teacher.system_file", teacher.system_file)
            text = "\n".join(read_lines(path, split_at_cr=True))
            origin = str(path)
        elif teacher.system:
            text = teacher.system
            origin = "teacher.system"
        else:
            return ""

        if not text.strip():
            raise UserError(f"{origin} is empty. Write the teacher's system prompt there.")
        return text.strip()

    @cached_property
    def _examples(self) -> list[RowRecord]:
        name = self.recipe.teacher.examples
        if not name:
            return []

        config = self.recipe.data
        examples = []
        for cells, location in read_table(self._file("teacher.examples", name), "example", drop_parquet_nulls=True):
            example = Row(cells, location, config.columns, config.ignored_fields).record() | {"location": location}
            _refuse_bad_example(example)
            examples.append(example)
        return examples

    @cached_property
    def _example_messages(self) -> list[Message]:
        return [message for example in self._examples for message in example["messages"]]

    # Leaks

    def refuse_leaks(self) -> None:
        """Refuses a worked example that has the prompt of a scored row, whose answer the teacher would be shown."""
        example_by_key = {key: example for example in self._examples for key in _answered_keys(example)}
        if not example_by_key:
            return

        config = self.recipe.data
        for split in (config.validation, *config.test):
            if not all(map(self.folder.has_table, self.reader.corpora_of(split))):
                continue
            for record in self.reader.read(split):
                example = example_by_key.get(_question_key(record)) if "messages" in record else None
                if not example:
                    continue
                leak = (
                    f"The worked example at {example['location']} has the prompt of {record['location']}, which is "
                    f"scored in the split {split}. The teacher would be shown its answer."
                )
                if config.exclude_overlap:
                    raise UserError(f"{leak} Remove it from one of the two files.")
                warn_once(leak)


def _split_off_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Returns the system messages that open a chat, and the rest of it."""
    count = 0
    while count < len(messages) and messages[count]["role"] in _SYSTEM_ROLES:
        count += 1
    return messages[:count], messages[count:]


def _question_key(record: RowRecord) -> str:
    """Returns a digest of a chat's prompt without its system prompt, which a worked example never has."""
    _, chat = _split_off_system(record["messages"])
    return prompt_keys({"messages": chat, "loss_start": 0})["key"]


def _answered_keys(example: RowRecord) -> Iterator[str]:
    """Yields the `_question_key` of each prompt that an example answers. One chat may hold many separate questions."""
    messages = example["messages"]
    for index in range(1, len(messages)):
        if messages[index]["role"] == ASSISTANT:
            yield _question_key({"messages": messages[:index]})
            yield _question_key({"messages": [messages[index - 1]]})


def _refuse_bad_example(example: RowRecord) -> None:
    location = example["location"]
    if len(example.get("messages", ())) < 2 or awaits_reply(example) or has_blank_reply(example):
        raise UserError(f"{location}: a worked example needs a prompt and its reply. Check data.columns.")
    if any(message["role"] in _SYSTEM_ROLES for message in example["messages"]):
        raise UserError(f"{location}: a worked example cannot have a system prompt. Move it to teacher.system.")
    if example.get("tools") or example.get("options"):
        raise UserError(f"{location}: a worked example cannot have tools or options of its own. Remove that column.")
