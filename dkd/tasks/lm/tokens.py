"""Turns a record into sequences of token ids, and finds the tokens that count in the loss."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dkd.api import UserError
from dkd.tasks.lm.chats import ChatRenderer
from dkd.tasks.lm.dropped import DroppedFieldError
from dkd.tasks.lm.messages import ASSISTANT, REASONING, counts_in_loss
from dkd.tasks.lm.overlap import prompt_of
from dkd.tasks.lm.passages import is_passage
from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.records import REPLY_IDS, RowRecord, SequenceRecord
from dkd.tasks.lm.spelled import SpelledTokens
from dkd.tasks.lm.template import BREAK, Chat, ChatTemplate, TemplateRefusal
from dkd.tasks.lm.windows import Window, WindowSplitter

Spans = list[tuple[int, int]]
"""Ranges of characters or of tokens, each as its start and stop."""

_FIRST_READ_CHARACTERS = 100_000
"""The amount of a text that is tokenized at first. It is doubled until it gives enough tokens."""
_SPARE_TOKENS = 1000
"""The tokens near the end of a partly read text may be wrong, so this many are read beyond those that are kept."""

CUT_EXAMPLES = "examples cut at data.max_tokens"
REPLIES_BEYOND_THE_LIMIT = "replies left out, whose prompt is longer than data.max_tokens"
_NO_REPLY = "chats left out, with no reply that counts"
_NOTHING_TO_PREDICT = "examples left out, with no token to predict"


class RefusedChat(UserError):
    """Raised for a chat that the tokenizer's template cannot write."""

    dropped_fields: Collection[str] = ()
    """The fields that the template would drop, if that is the cause."""


class _Encoding(NamedTuple):
    """The tokens of a text, or of as much of its start as `data.max_tokens` needs."""

    ids: list[int]
    offsets: np.ndarray
    """The start and stop of each token's characters: [tokens, 2]."""
    characters_read: int


class Encoder:
    """Tokenizes records: chats through the tokenizer's chat template, and plain texts as they are.

    `stop_token_ids` are the tokens at which the teacher's own settings stop generation. The attribute of that name
    adds the tokenizer's end token, and those with which the template ends a turn.
    """

    def __init__(self, tokenizer: Any, settings: LmDataConfig, stop_token_ids: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.template = ChatTemplate(tokenizer, stop_token_ids) if tokenizer.chat_template else None

        end_of_turn_ids = self.template.end_token_ids() if self.template else []
        candidates = dict.fromkeys([*stop_token_ids, tokenizer.eos_token_id, *end_of_turn_ids])
        self.stop_token_ids = [token_id for token_id in candidates if token_id is not None]

    def sequences(self, record: RowRecord, counts: Counter[str]) -> list[SequenceRecord]:
        """Returns the token sequences of a row's record.

        Most rows make one sequence. A row with nothing to predict makes none. Whatever is cut, left out or
        unusual is added to `counts`, under a phrase that the user will read.
        """
        if "text" not in record:
            new_messages = record["messages"][record["loss_start"] :]
            if not any(counts_in_loss(message) for message in new_messages):
                counts[_NO_REPLY] += 1
                return []

        if REPLY_IDS in record:
            sequences = [self.join(record, self.prompt(record), record[REPLY_IDS], counts)]
        elif self._is_chat(record):
            with self._explaining_refusals(record):
                sequences = list(self._chat_sequences(record, counts))
        elif "text" in record and self.settings.long_text == "windows":
            sequences = self._text_windows(record, counts)
        else:
            ids, is_predicted = self._plain_tokens(record, counts)
            sequences = [self.cut(record, ids, is_predicted, counts)]

        sequences = [sequence for sequence in sequences if sequence["spans"]]
        counts[_NOTHING_TO_PREDICT] += int(not sequences)
        if "text" not in record:
            counts["further sequences of chats whose template rewrites earlier turns"] += max(0, len(sequences) - 1)
        return sequences

    def prompt(self, record: RowRecord) -> list[int]:
        """Returns the ids that a model is given to write the last reply. A prompt that is far too long is cut."""
        if not self._is_chat(record):
            return self._encode(_joined_prompt(record), is_chat=False).ids

        with self._explaining_refusals(record):
            chat = self._chat(record, Counter())
            prompt_messages = chat.messages[: len(prompt_of(record))]
            text = self._renderer.prompt(chat.with_messages(prompt_messages))
        return self._encode(text, is_chat=True).ids

    def join(
        self, record: RowRecord, prompt_ids: list[int], reply_ids: list[int], counts: Counter[str]
    ) -> SequenceRecord:
        """Returns the sequence of a row's prompt and a reply that a model wrote, with only that reply in the loss."""
        ids = prompt_ids + reply_ids
        return self.cut(record, ids, np.arange(len(ids)) >= len(prompt_ids), counts)

    def first_reply_indices(self, record: RowRecord) -> list[int]:
        """Returns, for each of a chat's `sequences`, the index of the message in which its labels begin."""
        if REPLY_IDS in record or not self._is_chat(record):
            return [len(record["messages"]) - 1]
        chat = self._chat(record, Counter())
        replies = self._renderer.replies_in_loss(chat, record["loss_start"])
        if len(replies) < 2:
            return replies
        return [rendered.reply_indices[0] for rendered in self._renderer.sequences(chat, replies)]

    def reply_text(self, ids: list[int]) -> str:
        """Returns a reply's text, without its stop token, other special tokens or the white space around it."""
        text_ids = ids[:-1] if self.has_ended(ids) else ids
        return self.tokenizer.decode(text_ids, skip_special_tokens=True).strip()

    def has_ended(self, ids: list[int]) -> bool:
        """Returns whether these tokens end with a stop token."""
        return bool(ids) and ids[-1] in self.stop_token_ids

    def cut(self, record: RowRecord, ids: list[int], is_predicted: np.ndarray, counts: Counter[str]) -> SequenceRecord:
        """Returns the sequence of `ids` up to `data.max_tokens`, and up to its last predicted token.

        `is_predicted` says for each token whether it is in the loss, and is changed in place. The labels that
        are cut off are added to `counts`.
        """
        max_tokens = self.settings.max_tokens
        lost_label_count = int(is_predicted[max_tokens:].sum())
        counts["tokens cut at data.max_tokens"] += lost_label_count
        counts[CUT_EXAMPLES] += int(lost_label_count > 0)

        is_predicted[:1] = False  # Nothing comes before the first token to predict it from.
        is_predicted[max_tokens:] = False
        # The mask changes its value at the start and at the stop of each run of predicted tokens.
        boundaries = np.flatnonzero(np.diff(is_predicted, prepend=False, append=False))
        spans = boundaries.reshape(-1, 2).tolist()  # [spans, 2]: start and stop
        length = spans[-1][1] if spans else 1  # The stop of the last span.

        overlap_keys = {name: record[name] for name in ("key", "earlier_keys") if name in record}
        return overlap_keys | {"ids": ids[:length], "spans": spans}

    def _is_chat(self, record: RowRecord) -> bool:
        """Returns whether the record goes through the chat template, and refuses one that needs a missing template."""
        if "text" in record:
            return False
        # A prompt and a completion that are only text can also be joined without a template.
        if record.get("has_text_prompt") and _is_only_text(record):
            return self.settings.as_chat and self.template is not None
        if self.template is None:
            raise UserError(f"The corpus has chats, and {self._name} has no chat template. Use its instruct version.")
        return True

    def _text_windows(self, record: RowRecord, counts: Counter[str]) -> list[SequenceRecord]:
        """Encodes all of a plain text, or of one passage of it, as sequences of at most `data.max_tokens`."""
        if is_passage(record):
            whole = self._splitter.tokenize_passage(record)
            if "goes_on" not in record:
                whole.ids.extend(self._missing_end_token(record["text"], whole.ids, counts))
        else:
            ids, is_predicted = self._plain_tokens(record, counts, reads_all=True)
            if len(ids) <= self.settings.max_tokens:
                return [self.cut(record, ids, is_predicted, counts)]
            whole = Window(ids, first_label=int(is_predicted.argmax()))

        sequences = []
        for window in self._splitter.split(whole):
            is_predicted = np.arange(len(window.ids)) >= window.first_label
            sequences.append(self.cut(record, window.ids, is_predicted, counts))
        counts["texts split into windows"] += int("text_before" not in record)
        counts["windows"] += len(sequences)
        return sequences

    def _plain_tokens(
        self, record: RowRecord, counts: Counter[str], *, reads_all: bool = False
    ) -> tuple[list[int], np.ndarray]:
        """Returns the ids of a text, or of a prompt and its completion, with the end token, and which are predicted.

        Text that spells a special token becomes that token here, since such text is already in a model's format.
        """
        prompt = _joined_prompt(record)
        text = record["text"] if "text" in record else prompt + record["messages"][-1]["content"]
        spans = [(len(prompt), len(text))]
        ids, is_predicted = self._encode_with_spans(text, spans, counts, is_chat=False, reads_all=reads_all)

        for token_id in self._missing_end_token(text, ids, counts):
            ids.append(token_id)
            is_predicted = np.append(is_predicted, True)
        if ids[-1:] == [self.tokenizer.eos_token_id]:  # It counts also where the tokenizer has added it.
            is_predicted[-1] = True
        return ids, is_predicted

    def _missing_end_token(self, text: str, ids: list[int], counts: Counter[str]) -> list[int]:
        """Returns the end token to put after a text's `ids`, or an empty list if the text has an end already."""
        eos_token_id = self.tokenizer.eos_token_id
        if eos_token_id is None:
            counts["texts with no end token"] += 1
            return []
        has_end = ids[-1:] == [eos_token_id] or self._ends_a_turn(text)
        return [] if has_end else [eos_token_id]

    def _ends_a_turn(self, text: str) -> bool:
        """Returns whether the text is a chat that is written out, with only white space after its last end token."""
        stop_tokens = self.tokenizer.convert_ids_to_tokens(self.stop_token_ids)
        return text.rstrip().endswith(tuple(stop_tokens))

    def _chat_sequences(self, record: RowRecord, counts: Counter[str]) -> Iterator[SequenceRecord]:
        """Yields a chat's sequences, and stops after the first whose replies all lie beyond `data.max_tokens`."""
        chat = self._chat(record, counts)
        replies = self._renderer.replies_in_loss(chat, record["loss_start"])
        _count_unusual_messages(chat, record["loss_start"], replies, counts)
        if not replies:
            return

        for rendered in self._renderer.sequences(chat, replies):
            ids, is_predicted = self._encode_with_spans(rendered.text, rendered.spans, counts, is_chat=True)
            sequence = self.cut(record, ids, is_predicted, counts)
            yield sequence
            if not sequence["spans"]:  # Each later prompt holds these messages too.
                counts[REPLIES_BEYOND_THE_LIMIT] += sum(index >= rendered.reply_indices[0] for index in replies)
                return

    def _chat(self, record: RowRecord, counts: Counter[str]) -> Chat:
        """Returns the record's chat, changed so that text which spells a special token is encoded as text."""
        original = Chat(record["messages"], record.get("tools"), record.get("options", {}))
        chat = self._spelled.break_spellings(original)
        counts["chats whose text spells a special token, which stays text"] += int(chat != original)
        return chat

    def _encode_with_spans(
        self, text: str, spans: Spans, counts: Counter[str], *, is_chat: bool, reads_all: bool = False
    ) -> tuple[list[int], np.ndarray]:
        """Returns the ids, and for each token whether it has a character of one of the `spans`.

        `spans` are ranges of characters. Without `reads_all`, only the start of a very long text is tokenized, and an
        estimate of the labels that are lost with the rest is added to `counts`.
        """
        ids, offsets, characters_read = self._encode(text, is_chat=is_chat, reads_all=reads_all)

        # A token that the tokenizer adds has the offsets 0, 0. The running maximum keeps them sorted for the search.
        token_starts = np.maximum.accumulate(offsets[:, 0])
        token_stops = np.maximum.accumulate(offsets[:, 1])
        is_predicted = np.zeros(len(ids), bool)
        for start, stop in spans:
            first_token = np.searchsorted(token_stops, start, side="right")
            stop_token = np.searchsorted(token_starts, stop, side="left")
            is_predicted[first_token:stop_token] = True

        # The tokens of the part that was not read are estimated from its characters.
        unread_characters = sum(max(0, stop - max(start, characters_read)) for start, stop in spans)
        if unread_characters:
            counts["tokens cut at data.max_tokens"] += round(unread_characters * len(ids) / characters_read)
            is_predicted[-1] = True  # This makes `cut` count the example as cut.
        return ids, is_predicted

    def _encode(self, text: str, *, is_chat: bool, reads_all: bool = False) -> _Encoding:
        """Tokenizes all of a text, or else as much of its start as it takes to pass `data.max_tokens`."""
        character_limit = len(text) if reads_all else _FIRST_READ_CHARACTERS
        while True:
            ids, offsets = self._tokenize(text[:character_limit], is_chat=is_chat)
            is_whole = character_limit >= len(text)
            if is_whole or len(ids) > self.settings.max_tokens + _SPARE_TOKENS:
                return _Encoding(ids, np.array(offsets, int).reshape(-1, 2), min(character_limit, len(text)))
            character_limit *= 2

    def _tokenize(self, text: str, *, is_chat: bool) -> tuple[list[int], Spans]:
        """Returns the token ids, and the start and the stop of each token's characters."""
        if is_chat and BREAK in text:  # The chat's text spells a special token, which must stay text.
            return self._spelled.encode(text)

        # A template writes any start token itself, and so may a text that is already in a model's format.
        bos_token = self.tokenizer.bos_token or "\0"  # The NUL character stands in for a missing start token.
        has_own_start = is_chat or text.startswith(bos_token)
        options = {"add_special_tokens": not has_own_start, "split_special_tokens": False}
        encoded = self.tokenizer(text, return_offsets_mapping=True, verbose=False, **options)
        return encoded["input_ids"], encoded["offset_mapping"]

    @property
    def _name(self) -> str:
        """The model whose tokenizer this is, which may be the teacher or the student."""
        return self.tokenizer.name_or_path or "the tokenizer"

    @cached_property
    def _renderer(self) -> ChatRenderer:
        assert self.template is not None
        return ChatRenderer(self.template)

    @cached_property
    def _splitter(self) -> WindowSplitter:
        return WindowSplitter(self.tokenizer, self.settings.max_tokens)

    @cached_property
    def _spelled(self) -> SpelledTokens:
        return SpelledTokens(self.tokenizer, self.tokenizer.convert_ids_to_tokens(self.stop_token_ids))

    @contextmanager
    def _explaining_refusals(self, record: RowRecord) -> Iterator[None]:
        """Turns a template's refusal into a `RefusedChat`, which names the row and says what to do."""
        try:
            yield
        except TemplateRefusal as refusal:
            remedy = "Change the row, or use a model whose template takes it"
            # Any field but a message's text can be ignored.
            if isinstance(refusal, DroppedFieldError) and "content" not in refusal.names:
                ignored = ",".join([*self.settings.ignored_fields, *refusal.names])
                remedy = (
                    f"Use a model whose template can, or train without that in any row: data.ignored_fields={ignored}"
                )
            error = RefusedChat(
                f"{record.get('location', 'A chat')}: the chat template of {self._name} refuses this chat: "
                f"{str(refusal).rstrip('.')}. {remedy}."
            )
            error.dropped_fields = refusal.names if isinstance(refusal, DroppedFieldError) else ()
            raise error from None


def predicted_positions(sequence: SequenceRecord) -> np.ndarray:
    """Returns the positions of a sequence's tokens that are in the loss."""
    return np.array([position for start, stop in sequence["spans"] for position in range(start, stop)], np.int64)


def _joined_prompt(record: RowRecord) -> str:
    """Returns the texts of the prompt's messages end to end, with no chat template."""
    return "".join(message["content"] for message in prompt_of(record))


def _is_only_text(record: RowRecord) -> bool:
    """Returns whether a prompt and its completion lose nothing when their texts are joined."""
    messages = record["messages"]
    has_one_reply = not any(message["role"] == ASSISTANT for message in messages[:-1])
    has_only_role_and_content = all(len(message) == 2 for message in messages)
    return has_one_reply and has_only_role_and_content and not record.get("tools")


def _count_unusual_messages(chat: Chat, loss_start: int, replies: list[int], counts: Counter[str]) -> None:
    """Counts the messages whose treatment might surprise a user. `replies` indexes those in the loss.

    Each kind is added to `counts` under a phrase for the log. Messages before `loss_start` are only context.
    """
    in_loss = set(replies)
    for index, message in enumerate(chat.messages):
        if index in in_loss:
            is_empty = not message["content"].strip() and "tool_calls" not in message and REASONING not in message
            counts["empty replies"] += int(is_empty)
        elif replies and index > replies[-1]:
            counts["messages left out, after a chat's last reply that counts"] += 1
        elif index >= loss_start and counts_in_loss(message):
            counts["greetings outside the loss, with no prompt before them"] += 1
        elif REASONING in message:
            counts["replies outside the loss, whose reasoning a template may leave out"] += 1
