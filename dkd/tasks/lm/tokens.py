"""Turns a record into sequences of token ids, and finds the tokens that count in the loss."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from dkd import api
from dkd.tasks.lm.chats import ChatRenderer
from dkd.tasks.lm.dropped import DroppedField
from dkd.tasks.lm.messages import ASSISTANT, REASONING, counts_in_loss
from dkd.tasks.lm.overlap import prompt_of
from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.spelled import SpelledTokens
from dkd.tasks.lm.template import BREAK, Chat, ChatTemplate, TemplateRefusal

Spans = list[tuple[int, int]]

_FEWEST_CHARACTERS = 100_000
_SPARE_TOKENS = 1000
"""Of a longer text, only the start is tokenized. The tokens near such a cut may differ, so those are not kept."""
REPLIES_BEYOND_THE_LIMIT = "replies left out, whose prompt is longer than data.max_tokens"
_NO_REPLY = "chats left out, with no reply that counts"
_NOTHING_TO_PREDICT = "examples left out, with no token to predict"


class RefusedChat(api.UserError):
    dropped_fields: Collection[str] = ()
    """Those that the template cannot write, if that is the cause."""


class Encoder:
    def __init__(self, tokenizer: Any, settings: LmDataConfig, stop_token_ids: Collection[int] = ()) -> None:
        """`stop_token_ids` are those that the teacher's own settings name."""
        self.tokenizer = tokenizer
        self.settings = settings
        self.template = ChatTemplate(tokenizer, stop_token_ids) if tokenizer.chat_template else None

        turn_ends = self.template.end_token_ids() if self.template else []
        every_stop = [*stop_token_ids, tokenizer.eos_token_id, *turn_ends]
        self.stop_token_ids = [token for token in dict.fromkeys(every_stop) if token is not None]

    def sequences(self, record: api.Record, counts: Counter[str]) -> list[api.Record]:
        """Returns the record's sequences, each with its `ids` and the `spans` of those that are predicted.

        Most records have one. A record with nothing to predict has none.
        """
        if "text" not in record and not any(map(counts_in_loss, record["messages"][record["first"] :])):
            counts[_NO_REPLY] += 1
            return []

        if self._is_chat(record):
            with self._refusing(record):
                sequences = list(self._chat_sequences(record, counts))
        else:
            sequences = [self._plain_sequence(record, counts)]

        sequences = [sequence for sequence in sequences if sequence["spans"]]
        counts[_NOTHING_TO_PREDICT] += not sequences
        counts["further sequences of chats whose template rewrites earlier turns"] += max(0, len(sequences) - 1)
        return sequences

    def prompt(self, record: api.Record) -> list[int]:
        """Returns what a model is given to write the last reply. Of one that is too long, only the start."""
        if not self._is_chat(record):
            return self._encode(_joined_prompt(record), is_chat=False)[0]
        with self._refusing(record):
            chat = self._chat(record, Counter())
            text = self._renderer.prompt(chat.with_messages(chat.messages[: len(prompt_of(record))]))
        return self._encode(text, is_chat=True)[0]

    def cut(self, record: api.Record, ids: list[int], is_predicted: np.ndarray, counts: Counter[str]) -> api.Record:
        """Returns the sequence up to `data.max_tokens`, and up to its last predicted token."""
        lost = int(is_predicted[self.settings.max_tokens :].sum())
        counts["tokens cut at data.max_tokens"] += lost
        counts["examples cut at data.max_tokens"] += lost > 0

        is_predicted[:1] = False
        is_predicted[self.settings.max_tokens :] = False
        spans = np.flatnonzero(np.diff(is_predicted, prepend=False, append=False)).reshape(-1, 2).tolist()
        keys = {name: record[name] for name in ("key", "earlier_keys") if name in record}
        return keys | {"ids": ids[: spans[-1][1] if spans else 1], "spans": spans}

    def _is_chat(self, record: api.Record) -> bool:
        if "text" in record:
            return False
        if record.get("is_text") and _is_only_text(record):
            return self.settings.as_chat and self.template is not None
        if self.template is None:
            raise api.UserError("The corpus has chats, and the teacher has no chat template. Use its instruct version.")
        return True

    def _plain_sequence(self, record: api.Record, counts: Counter[str]) -> api.Record:
        """Text that spells a special token is that token here, since such text is already in a model's format."""
        prompt = _joined_prompt(record)
        text = record["text"] if "text" in record else prompt + record["messages"][-1]["content"]
        ids, is_predicted = self._encode_with_spans(text, [(len(prompt), len(text))], counts, is_chat=False)

        end = self.tokenizer.eos_token_id
        if end is None:
            counts["texts with no end token"] += 1
        elif ids[-1:] == [end]:  # The tokenizer or the text has it already.
            is_predicted[-1] = True
        elif not self._ends_a_turn(text):
            ids.append(end)
            is_predicted = np.append(is_predicted, True)
        return self.cut(record, ids, is_predicted, counts)

    def _ends_a_turn(self, text: str) -> bool:
        """A chat that is already written out has a line break after its last end token, and needs no other."""
        stop_tokens = self.tokenizer.convert_ids_to_tokens(self.stop_token_ids)
        return text.rstrip().endswith(tuple(stop_tokens))

    def _chat_sequences(self, record: api.Record, counts: Counter[str]) -> Iterator[api.Record]:
        chat = self._chat(record, counts)
        replies = self._renderer.replies_in_loss(chat, record["first"])
        _count_unusual_messages(chat, record["first"], replies, counts)
        if not replies:
            return

        for rendered in self._renderer.sequences(chat, replies):
            ids, is_predicted = self._encode_with_spans(rendered.text, rendered.spans, counts, is_chat=True)
            sequence = self.cut(record, ids, is_predicted, counts)
            yield sequence
            if not sequence["spans"]:  # Each later prompt holds this one's messages too.
                counts[REPLIES_BEYOND_THE_LIMIT] += sum(index >= rendered.replies[0] for index in replies)
                return

    def _chat(self, record: api.Record, counts: Counter[str]) -> Chat:
        given = Chat(record["messages"], record.get("tools"), record.get("options", {}))
        chat = self._spelled.broken(given)
        counts["chats whose text spells a special token, which stays text"] += chat != given
        return chat

    def _encode_with_spans(
        self, text: str, spans: Spans, counts: Counter[str], *, is_chat: bool
    ) -> tuple[list[int], np.ndarray]:
        """Returns the ids, and for each whether it has a character of one of the spans."""
        ids, offsets, characters = self._encode(text, is_chat=is_chat)
        is_predicted = np.zeros(len(ids), bool)
        token_ends = np.maximum.accumulate(offsets[:, 1])  # A token that the tokenizer adds has the offsets 0, 0.
        token_starts = np.maximum.accumulate(offsets[:, 0])
        for start, stop in spans:
            first = np.searchsorted(token_ends, start, side="right")
            is_predicted[first : np.searchsorted(token_starts, stop, side="left")] = True

        if unread := sum(max(0, stop - max(start, characters)) for start, stop in spans):
            counts["tokens cut at data.max_tokens"] += round(unread * len(ids) / characters)
            is_predicted[-1] = True  # So that the example counts as cut.
        return ids, is_predicted

    def _encode(self, text: str, *, is_chat: bool) -> tuple[list[int], np.ndarray, int]:
        """Returns the ids and their offsets, and how many characters were read for them."""
        characters = _FEWEST_CHARACTERS
        while True:
            ids, offsets = self._tokenize(text[:characters], is_chat=is_chat)
            if characters >= len(text) or len(ids) > self.settings.max_tokens + _SPARE_TOKENS:
                return ids, np.array(offsets, int).reshape(-1, 2), min(characters, len(text))
            characters *= 2

    def _tokenize(self, text: str, *, is_chat: bool) -> tuple[list[int], Spans]:
        if is_chat and BREAK in text:
            return self._spelled.encode(text)

        has_own_start = is_chat or text.startswith(self.tokenizer.bos_token or "\0")
        options = {"add_special_tokens": not has_own_start, "split_special_tokens": False}
        encoded = self.tokenizer(text, return_offsets_mapping=True, verbose=False, **options)
        return encoded["input_ids"], encoded["offset_mapping"]

    @cached_property
    def _renderer(self) -> ChatRenderer:
        assert self.template is not None
        return ChatRenderer(self.template)

    @cached_property
    def _spelled(self) -> SpelledTokens:
        return SpelledTokens(self.tokenizer, self.tokenizer.convert_ids_to_tokens(self.stop_token_ids))

    @contextmanager
    def _refusing(self, record: api.Record) -> Iterator[None]:
        try:
            yield
        except TemplateRefusal as refusal:
            remedy = "Change the row, or use a teacher whose template takes it"
            if isinstance(refusal, DroppedField) and "content" not in refusal.names:
                ignored = ",".join([*self.settings.ignored_fields, *refusal.names])
                remedy = (
                    f"Use a teacher whose template can, or train without that in any row: data.ignored_fields={ignored}"
                )
            error = RefusedChat(
                f"{record.get('place', 'A chat')}: the teacher's chat template refuses this chat: "
                f"{str(refusal).rstrip('.')}. {remedy}."
            )
            error.dropped_fields = refusal.names if isinstance(refusal, DroppedField) else ()
            raise error from None


def predicted(record: api.Record) -> np.ndarray:
    """Returns the positions of a sequence's tokens that count."""
    return np.array([position for start, stop in record["spans"] for position in range(start, stop)], np.int64)


def _joined_prompt(record: api.Record) -> str:
    return "".join(message["content"] for message in prompt_of(record))


def _is_only_text(record: api.Record) -> bool:
    """Whether a prompt and its completion lose nothing when their texts are joined."""
    messages = record["messages"]
    has_one_reply = not any(message["role"] == ASSISTANT for message in messages[:-1])
    return has_one_reply and not record.get("tools") and all(len(message) == 2 for message in messages)


def _count_unusual_messages(chat: Chat, first: int, replies: list[int], counts: Counter[str]) -> None:
    in_loss = set(replies)
    for index, message in enumerate(chat.messages):
        if index in in_loss:
            counts["empty replies"] += not (message["content"].strip() or message.keys() & {"tool_calls", REASONING})
        elif replies and index > replies[-1]:
            counts["messages left out, after a chat's last reply that counts"] += 1
        elif index >= first and counts_in_loss(message):
            counts["greetings outside the loss, with no prompt before them"] += 1
        elif REASONING in message:
            counts["replies outside the loss, whose reasoning a template may leave out"] += 1
