"""Turns a record into token ids, and finds those that count in the loss."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np

from dkd import api
from dkd.tasks.lm.data import REPLY, prompt_of
from dkd.tasks.lm.recipe import LmDataConfig

_STAND_IN = "\ue000"
_PROBE = "Zoë's 12 345 naïve\tcafés —\n\n  x=[1.50]; 你好"


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    settings: LmDataConfig

    def __call__(self, record: api.Record, counts: Counter[str], *, is_finished: bool = True) -> api.Record:
        """Its `ids`, with the `spans` of those that are predicted. A reply that was cut off does not teach to end."""
        if self._is_chat(record):
            text, spans = self._render(record["messages"]), list(self._replies(record))
            ids, offsets = self._encode(text, add_special_tokens=False)
            contents = (message["content"] for message in record["messages"])
            counts["chats whose text spells a special token"] += any(s in c for c in contents for s in self._specials)
        else:
            prompt = "".join(message["content"] for message in prompt_of(record))
            text = record["text"] if "text" in record else prompt + record["messages"][-1]["content"]
            (ids, offsets), spans = self._encode(text, split_special_tokens=True), [(len(prompt), len(text))]
            if (end := self.tokenizer.eos_token_id) is not None and ids[-1:] != [end]:
                ids, offsets = [*ids, end], np.vstack([offsets, [len(text)] * 2])
        is_predicted = np.zeros(len(ids), bool)
        for start, stop in spans:
            is_predicted |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
            # The token that ends the turn follows the reply, perhaps after a space.
            after = np.flatnonzero(offsets[:, 0] >= stop)[:2].tolist()
            ends = [place for place in after if ids[place] in self._specials.values()]
            if ends and (is_finished or (start, stop) != spans[-1]):
                is_predicted[after[0] : ends[0] + 1] = True
        counts["tokens cut at data.max_tokens"] += int(is_predicted[self.settings.max_tokens :].sum())
        counts["examples cut at data.max_tokens"] += bool(is_predicted[self.settings.max_tokens :].any())
        is_predicted[:1] = is_predicted[self.settings.max_tokens :] = False
        edges = np.flatnonzero(np.diff(is_predicted, prepend=False, append=False)).reshape(-1, 2).tolist()
        return {"key": record["key"], "ids": ids[: edges[-1][1] if edges else 1], "spans": edges}

    def prompt(self, record: api.Record) -> list[int]:
        """What a model is given to write the last reply."""
        if self._is_chat(record):
            return self._encode(self._render(prompt_of(record), add_generation_prompt=True), add_special_tokens=False)[
                0
            ]
        return self._encode("".join(one["content"] for one in prompt_of(record)), split_special_tokens=True)[0]

    def _is_chat(self, record: api.Record) -> bool:
        if "text" in record or record.get("is_text"):
            return "text" not in record and self.settings.as_chat and bool(self.tokenizer.chat_template)
        if not self.tokenizer.chat_template:
            raise api.UserError("The corpus has chats, and the teacher has no chat template. Use its instruct version.")
        return True

    def _replies(self, record: api.Record) -> Iterator[tuple[int, int]]:
        """Where each is in the chat's text: the characters that change when it is replaced. That suits any template."""
        messages = record["messages"]
        text = self._render(messages)
        for place, message in enumerate(messages):
            if place >= record["first"] and message["role"] == REPLY:
                other = self._render([*messages[:place], message | {"content": _STAND_IN}, *messages[place + 1 :]])
                start = _common_length(text, other)
                yield start, len(text) - _common_length(text[start:][::-1], other[start:][::-1])

    def _render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, ValueError, IndexError) as error:
            start = messages[0]["content"][:60] if messages else ""
            raise api.UserError(f"The teacher's chat template refuses the chat {start!r}: {error}") from None

    def _encode(self, text: str, **options: bool) -> tuple[list[int], np.ndarray]:
        encoded = self.tokenizer(text, return_offsets_mapping=True, verbose=False, **options)
        return encoded["input_ids"], np.array(encoded["offset_mapping"], int).reshape(-1, 2)

    @cached_property
    def _specials(self) -> dict[str, int]:
        return {one.content: number for number, one in self.tokenizer.added_tokens_decoder.items() if one.special}


def _common_length(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def predicted(record: api.Record) -> np.ndarray:
    """The places of the tokens that count."""
    return np.array([place for start, stop in record["spans"] for place in range(start, stop)], np.int64)


def refuse_other_tokenizer(name: str, students: Any, teachers: Any) -> None:
    ours, theirs = ({number: token for token, number in one.get_vocab().items()} for one in (students, teachers))
    differences = (
        f"token {number} is {ours.get(number)!r}, and the teacher's is {theirs.get(number)!r}"
        for number in sorted(ours.keys() | theirs.keys())
        if ours.get(number) != theirs.get(number)
    )
    if not (first := next(differences, None)) and students.tokenize(_PROBE) != teachers.tokenize(_PROBE):
        first = f"it cuts {_PROBE!r} into {students.tokenize(_PROBE)}, and the teacher's {teachers.tokenize(_PROBE)}"
    if first:
        raise api.UserError(f"{name} has another tokenizer than the teacher: {first}. Choose a model of its family.")
