"""Turns a record into token ids, and finds those that count in the loss."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2
import numpy as np

from dkd import api
from dkd.tasks.lm.data import REPLY, prompt_of
from dkd.tasks.lm.recipe import LmDataConfig

_STAND_IN = {"role": REPLY, "content": "\ue000"}
_DATE, _TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)"""), datetime(2025, 1, 1)
"""Some templates write the date, which must not change a cache's tokens."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    settings: LmDataConfig

    def __call__(self, record: api.Record, counts: Counter[str]) -> api.Record:
        """Its `ids`, with the `spans` of those that are predicted."""
        if self._is_chat(record):
            text = self._render(record, record["messages"])
            (ids, offsets), spans = self._encode(text, add_special_tokens=False), list(self._replies(record, text))
            contents = [message["content"].strip() for message in record["messages"]]
            counts["chats whose text spells a special token"] += any(s in c for c in contents for s in self.specials)
            counts["messages that the chat template changed"] += sum(content not in text for content in contents)
        else:
            prompt = "".join(message["content"] for message in prompt_of(record))
            text = record["text"] if "text" in record else prompt + record["messages"][-1]["content"]
            (ids, offsets), spans = self._encode(text, split_special_tokens=True), [(len(prompt), len(text))]
            if (end := self.tokenizer.eos_token_id) is not None:
                own = len(ids) - (ids[-1:] == [end])  # Some tokenizers add it themselves.
                ids, offsets = [*ids[:own], end], np.vstack([offsets[:own], [len(text)] * 2])
        is_predicted = np.zeros(len(ids), bool)
        for start, stop in spans:
            is_predicted |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            # The token that ends the turn follows the reply, perhaps after a space.
            after = np.flatnonzero(offsets[:, 0] >= stop)[:2].tolist()
            if ends := [place for place in after if ids[place] in self.specials.values()]:
                is_predicted[after[0] : ends[0] + 1] = True
            counts["replies with no end token"] += not ends
        return self.cut(record, ids, is_predicted, counts)

    def cut(self, record: api.Record, ids: list[int], is_predicted: np.ndarray, counts: Counter[str]) -> api.Record:
        lost = int(is_predicted[self.settings.max_tokens :].sum())
        counts.update({"tokens cut at data.max_tokens": lost, "examples cut at data.max_tokens": int(lost > 0)})
        is_predicted[:1] = is_predicted[self.settings.max_tokens :] = False
        edges = np.flatnonzero(np.diff(is_predicted, prepend=False, append=False)).reshape(-1, 2).tolist()
        return {"key": record["key"], "ids": ids[: edges[-1][1] if edges else 1], "spans": edges}

    def prompt(self, record: api.Record) -> list[int]:
        """What a model is given to write the last reply."""
        if self._is_chat(record):
            text = self._render(record, prompt_of(record), add_generation_prompt=True)
            return self._encode(text, add_special_tokens=False)[0]
        return self._encode("".join(one["content"] for one in prompt_of(record)), split_special_tokens=True)[0]

    def _is_chat(self, record: api.Record) -> bool:
        if "text" in record or record.get("is_text"):
            return "text" not in record and self.settings.as_chat and bool(self.tokenizer.chat_template)
        if not self.tokenizer.chat_template:
            raise api.UserError("The corpus has chats, and the teacher has no chat template. Use its instruct version.")
        return True

    def _replies(self, record: api.Record, text: str) -> Iterator[tuple[int, int]]:
        """Where each is in the chat's text: from the end of its prompt, to the last character that depends on it."""
        messages = record["messages"]
        for place, message in enumerate(messages):
            if place >= record["first"] and message["role"] == REPLY:
                other = self._render(record, [*messages[:place], _STAND_IN, *messages[place + 1 :]])
                start = _common_length(text, other)
                stop = len(text) - _common_length(text[start:][::-1], other[start:][::-1])
                prompt = self._render(record, messages[:place], add_generation_prompt=True) if place else None
                # Some templates write a chat's beginning otherwise once it goes on.
                yield min(start, len(prompt)) if prompt and text.startswith(prompt) else start, stop

    def _render(self, record: api.Record, messages: list[dict[str, Any]], **options: bool) -> str:
        tools = record.get("tools")
        try:
            template = self.tokenizer.get_chat_template(tools=tools)
            template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
            return self.tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, **options
            )
        except (jinja2.TemplateError, ValueError, IndexError, TypeError) as error:
            start = messages[0]["content"][:60] if messages else ""
            raise api.UserError(f"The teacher's chat template refuses the chat {start!r}: {error}") from None

    def _encode(self, text: str, **options: bool) -> tuple[list[int], np.ndarray]:
        encoded = self.tokenizer(text, return_offsets_mapping=True, verbose=False, **options)
        return encoded["input_ids"], np.array(encoded["offset_mapping"], int).reshape(-1, 2)

    @cached_property
    def specials(self) -> dict[str, int]:
        return {one.content: number for number, one in self.tokenizer.added_tokens_decoder.items() if one.special}


def _common_length(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def predicted(record: api.Record) -> np.ndarray:
    """The places of the tokens that count."""
    return np.array([place for start, stop in record["spans"] for place in range(start, stop)], np.int64)
