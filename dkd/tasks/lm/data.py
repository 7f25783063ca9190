"""The corpus: a table for each split, of chats, prompts with completions, or plain text."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dkd import api
from dkd.tasks.lm import sample
from dkd.tasks.lm.recipe import LmRecipe

REPLY = "assistant"


class LmData(api.DataSpec):
    """A record has `text`, or `messages` whose replies count from `first` on. Its `key` tells what it asks."""

    def __init__(self, recipe: LmRecipe) -> None:
        self.recipe, self.keys = recipe, recipe.data
        self.splits = api.Splits(self.keys.train, self.keys.validation, tuple(self.keys.test))

    def _is_held_out(self, split: str) -> bool:
        return bool(self.keys.holdout) and split == self.splits.validation

    def _found(self, split: str) -> list[Path]:
        stem = self.splits.train if self._is_held_out(split) else split
        return api.tables_named(self.keys.root, stem) if self.keys.root else []

    def has_files(self, split: str) -> bool:
        return bool(self._found(split))

    def path(self, split: str) -> Path:
        if self.keys.root is None:
            raise api.UserError("data.root is not set. Give the folder that holds a file for each split.")
        if not (paths := self._found(split)):
            other = ", or set data.holdout" if split == self.splits.validation else ""
            raise api.UserError(f"{self.keys.root} has no {split}.jsonl or {split}.parquet. Check data.root{other}.")
        if len(paths) > 1:
            raise api.UserError(f"{paths[0]} and {paths[1].name} are both the split {split}. Keep one of them.")
        return paths[0]

    def files(self) -> list[Path]:
        return [self.path(split) for split in (self.splits.train, *self.splits.evaluated)]

    def fetch(self) -> None:
        if self.keys.corpus and self.keys.root and not self._found(self.splits.train):
            sample.write(self.keys.root)
        self.files()

    def rows(self, split: str) -> tuple[int, int | None]:
        """The first and the end of those in its file."""
        keys = self.keys
        if split == self.splits.train:
            return keys.holdout, keys.holdout + keys.max_examples if keys.max_examples else None
        return 0, keys.holdout if self._is_held_out(split) else keys.max_scored

    def sources(self, split: str, *, required: bool) -> dict[str, api.Source]:
        return {split: api.source_of_file(self.path(split) if required or self._found(split) else None)}

    def check_columns(self) -> None:
        for split in filter(self._found, (self.splits.train, *self.splits.evaluated)):
            next(self.read(split))

    def read(self, split: str, first: int = 0, every: int = 1) -> Iterator[api.Record]:
        """Streams the split's `first` record, and `every` so many after it."""
        path, is_empty = self.path(split), first == 0
        rows = islice(api.read_table(path), *self.rows(split))
        for row, place in islice(rows, first, None, every):
            record, is_empty = self._record(row, place), False
            if not (split == self.splits.train and self.recipe.teacher.generate):
                if "messages" in record and all(one["role"] != REPLY for one in record["messages"][record["first"] :]):
                    remedy = f"Give it a message with the role {REPLY}, or check data.columns.completion"
                    raise api.UserError(f"{place} has no reply. {remedy}.")
            elif "text" in record:
                raise api.UserError(f"{place} is plain text, and teacher.generate needs a prompt or a chat.")
            yield record | {"key": _key(record)}
        if is_empty:
            raise api.UserError(f"{path} has no rows for the split {split}. Check the file, and data.holdout.")

    def _record(self, row: dict[str, Any], place: str) -> api.Record:
        names = self.keys.columns
        messages, prompt, completion, text = (row.get(name) for _, name in names)
        extras = {"tools": _tools(row["tools"], place)} if row.get("tools") else {}
        system = _messages(row["system"], "system", f"{place}: system") if row.get("system") else []
        if messages is not None:
            return {"messages": system + _messages(messages, None, f"{place}: {names.messages}"), "first": 0} | extras
        if prompt is not None:
            asked = system + _messages(prompt, "user", f"{place}: {names.prompt}")
            replies = [] if completion is None else _messages(completion, REPLY, f"{place}: {names.completion}")
            return {"messages": asked + replies, "first": len(asked), "is_text": isinstance(prompt, str)} | extras
        if not isinstance(text, str):
            raise api.UserError(
                f"{place} has no {names.messages}, no {names.prompt} and no text in {names.text}. "
                f"It has: {', '.join(row)}. Name its columns in data.columns."
            )
        return {"text": text}

    def overlap(
        self, assets: Mapping[str, Path], training: Iterable[api.Record], scored: Iterable[api.Record]
    ) -> np.ndarray:
        keys = {record["key"] for record in scored} if self.keys.exclude_overlap else set()
        return np.array([row for row, record in enumerate(training if keys else ()) if record["key"] in keys], np.int64)


def prompt_of(record: api.Record) -> list[dict[str, Any]]:
    """A chat without its last reply."""
    messages = record.get("messages", [])
    return messages[:-1] if messages and messages[-1]["role"] == REPLY else messages


def _key(record: api.Record) -> str:
    """The same for texts that differ only in their spacing, or in how their accents are encoded."""
    texts = [record["text"]] if "text" in record else [message["content"] for message in prompt_of(record)]
    return api.digest(unicodedata.normalize("NFC", text).split() for text in texts)[:16]


def _messages(value: Any, role: str | None, place: str) -> list[dict[str, Any]]:
    """Text stands for one message with the `role`, where there is one. Parquet fills a missing field with null."""
    if role and isinstance(value, str | int | float) and value == value:  # pandas writes NaN for an empty cell.
        return [{"role": role, "content": str(value)}]
    given = value if isinstance(value, list) and all(isinstance(one, dict) for one in value) else []
    messages = [{key: field for key, field in one.items() if field is not None} for one in given]
    messages = [{"content": ""} | one if one.get("tool_calls") else one for one in messages]
    if not (messages and all(isinstance(one.get(key), str) for one in messages for key in ("role", "content"))):
        kinds = "text, or a list" if role else "a list"
        raise api.UserError(f"{place} should be {kinds} of objects, each with a `role` and a `content` that are text.")
    return messages


def _tools(value: Any, place: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise api.UserError(f"{place}: tools should be a list of JSON schemas. Fix it, or rename the column.") from None
