"""Looks in a column that dkd 0.2 wrote for the faults of that release, and reads the targets of one with no keys."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from dkd.api import (
    EarlierOutputs,
    Fault,
    Record,
    Sample,
    StoredColumn,
    UserError,
    find_overlap,
    load_config,
    load_tokenizer,
)
from dkd.tasks.lm.checks import is_on_this_machine
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.long_rope import long_rope_threshold
from dkd.tasks.lm.messages import REASONING
from dkd.tasks.lm.overlap import overlap_keys
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord, SequenceRecord, targets_key
from dkd.tasks.lm.rows import input_length
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.tokens import REPLIES_BEYOND_THE_LIMIT, Encoder, RefusedChat, predicted_positions

T = TypeVar("T")
_NOT_CHECKED = Fault("It cannot be checked here without its corpus and its teacher.", is_grave=False)
_OTHER_EXAMPLES = Fault("It has other examples than its corpus gives now.")
_ESSENTIAL_FIELDS = {"content", "tools", "tool_calls", REASONING}
"""The fields of a chat that change its meaning, and so may not have been dropped."""


class _EncodedRow(NamedTuple):
    """A row of the corpus, as it is encoded today."""

    row: RowRecord
    sequences: list[SequenceRecord]
    has_replies_beyond_limit: bool


@dataclass
class StoredTargets(EarlierOutputs):
    """Reads a column of targets that has no keys, with the column of tokens that it was made from.

    A fault in those tokens does no harm, since only a sequence that is the same today gets their targets.
    """

    stored: StoredColumn
    recipe: LmRecipe

    def keys(self, split: str) -> Iterator[list[object]]:
        if self.stored.predates_fault_checks and fault_of_targets(self.stored, self.recipe, split):
            return
        (tokens,) = self.stored.needed.values()
        vocab_size = Summary.of(tokens.assets).words
        for sequence in tokens.records(split):
            yield [targets_key(sequence, vocab_size)]

    def outputs(self, sample: Sample) -> list[dict[str, np.ndarray]]:
        return [sample.arrays]


def fault_of_tokens(stored: StoredColumn, data: LmData, split: str, has_generated_replies: bool) -> Fault | None:
    """Returns any fault of a column of tokens, whose replies are either the teacher's or the corpus's.

    It encodes the corpus again, with the column's own tokenizer, and compares the result with the column.
    """
    if not data.has_files(split):
        return _fault_of_cut_texts(stored, data, split) or _NOT_CHECKED

    encoder = Encoder(load_tokenizer(stored.assets), data.config)
    compare = _fault_of_replies if has_generated_replies else _fault_of_sequences
    try:
        fault = compare(stored.records(split), data.read(split), encoder)
    except UserError as refusal:
        return Fault(f"It was made from a row that is now refused. {refusal}")

    # Overlap concerns only the training split. It is grave, so it is reported in place of a mere warning.
    if split != data.splits.train or (fault and fault.is_grave):
        return fault
    return _fault_of_overlap(data) or fault


def fault_of_targets(stored: StoredColumn, recipe: LmRecipe, split: str) -> Fault | None:
    """Returns any fault of a column of the teacher's targets.

    A LongRoPE teacher changes its position embeddings for a whole batch once any sequence is over its threshold, and
    dkd 0.2 put long and short sequences in one batch.
    """
    if not is_on_this_machine(recipe.teacher.model):
        return _NOT_CHECKED
    threshold = long_rope_threshold(load_config(recipe.teacher.model))
    if threshold is None:
        return None

    is_long_values = {input_length(len(record["ids"])) > threshold for record in stored.records(split)}
    if is_long_values == {True, False}:
        return Fault(f"Sequences of over {threshold:,} tokens changed the targets of the shorter ones beside them.")
    return None


def may_have_mixed_replies(stored: StoredColumn, recipe: LmRecipe) -> bool:
    """Returns whether a column's replies may have changed each other, as `fault_of_targets` describes."""
    return stored.predates_fault_checks and long_rope_threshold(load_config(recipe.teacher.model)) is not None


def fault_of_reply(reply_ids: list[int], stop_token_ids: Container[int]) -> str | None:
    """Returns what is wrong with a reply that the teacher wrote, as the end of a sentence about it."""
    if any(token_id in stop_token_ids for token_id in reply_ids[:-1]):
        return "runs on past the end of its turn"
    if len(reply_ids) > 1 and all(token_id == 0 for token_id in reply_ids):
        return "is token 0 throughout, as NaN logits give"
    return None


def _fault_of_cut_texts(stored: StoredColumn, data: LmData, split: str) -> Fault | None:
    """Looks for a plain text that was cut, where the recipe asks for windows and no corpus is here to compare with."""
    if data.config.long_text == "cut":
        return None
    eos_token_id = load_tokenizer(stored.assets).eos_token_id
    for record in stored.records(split):
        if record["spans"] == [[1, data.config.max_tokens]] and record["ids"][-1] != eos_token_id:
            return Fault("Its long texts are cut at data.max_tokens. To train on them so, set data.long_text=cut.")
    return None


def _fault_of_sequences(stored: Iterator[SequenceRecord], rows: Iterator[RowRecord], encoder: Encoder) -> Fault | None:
    """Compares each stored sequence with what its row gives today.

    It returns the first grave fault. A chat that is now several sequences is only a warning, so the search goes on.
    """
    fault = None
    for record, encoded in zip_longest(stored, _encode_rows(rows, encoder)):
        if record is None or encoded is None:
            return _OTHER_EXAMPLES
        # dkd 0.2 stored one sequence for each row.
        sequence = encoded.sequences[0]
        if len(encoded.sequences) == 1 and record["ids"] == sequence["ids"] and record["spans"] == sequence["spans"]:
            continue

        location = encoded.row["location"]
        if not _is_rewritten_chat(record, encoded, encoder.settings.max_tokens):
            return Fault(f"It has other tokens, or others in the loss, than {location} gives now.")
        if not fault:
            fault = Fault(
                f"In chats such as {location}, it has the earlier replies as the template writes them later, and not "
                "as the model would write them.",
                is_grave=False,
            )
    return fault


def _encode_rows(rows: Iterator[RowRecord], encoder: Encoder) -> Iterator[_EncodedRow]:
    """Yields the rows that have something to predict, as only those were stored."""
    for row in rows:
        counts: Counter[str] = Counter()
        sequences = _encode_without_metadata(row, partial(encoder.sequences, counts=counts))
        if sequences:
            yield _EncodedRow(row, sequences, has_replies_beyond_limit=bool(counts[REPLIES_BEYOND_THE_LIMIT]))


def _is_rewritten_chat(record: SequenceRecord, encoded: _EncodedRow, max_tokens: int) -> bool:
    """Returns whether a stored sequence differs only because its chat is now several sequences.

    Such a sequence had the same replies in the loss, each as the template writes it in a later turn's history. Where
    either was cut at `max_tokens`, the replies cannot be compared, and the answer is True.
    """
    if encoded.has_replies_beyond_limit:
        return True
    if len(encoded.sequences) == 1:
        return False

    last_sequence = encoded.sequences[-1]
    if max_tokens in (len(record["ids"]), len(last_sequence["ids"])):
        return True
    reply_count = sum(len(sequence["spans"]) for sequence in encoded.sequences)
    return len(record["spans"]) == reply_count and _last_reply(record) == _last_reply(last_sequence)


def _last_reply(sequence: SequenceRecord) -> list[int]:
    start, stop = sequence["spans"][-1]
    return sequence["ids"][start:stop]


def _encode_without_metadata(row: RowRecord, encode: Callable[[RowRecord], T]) -> T:
    """Encodes a row, without any inessential fields of its messages that the template cannot write.

    A field such as a message's language is refused today. dkd 0.2 dropped it, which made no example wrong.
    """
    # A refusal may name only some of the fields, so this goes on until the row encodes or an essential one is named.
    while True:
        try:
            return encode(row)
        except RefusedChat as refusal:
            dropped_fields = set(refusal.dropped_fields)
            if not dropped_fields or dropped_fields & _ESSENTIAL_FIELDS:
                raise
            messages = []
            for message in row["messages"]:
                messages.append({key: value for key, value in message.items() if key not in dropped_fields})
            row = row | {"messages": messages}


def _fault_of_replies(stored: Iterator[SequenceRecord], rows: Iterator[RowRecord], encoder: Encoder) -> Fault | None:
    """Checks that each generated reply followed today's prompt, stopped at its end, and did not come from NaN."""
    for record, row_and_prompt in zip_longest(stored, _encode_prompts(rows, encoder)):
        if record is None or row_and_prompt is None:
            return _OTHER_EXAMPLES
        row, prompt = row_and_prompt
        reply = [record["ids"][position] for position in predicted_positions(record)]

        if record["ids"] != prompt + reply:
            return Fault(f"The teacher had another prompt than {row['location']} gives now.")
        fault = fault_of_reply(reply, encoder.stop_token_ids)
        if fault:
            return Fault(f"The teacher's reply to {row['location']} {fault}.")
    return None


def _encode_prompts(rows: Iterator[RowRecord], encoder: Encoder) -> Iterator[tuple[RowRecord, list[int]]]:
    """Yields each row with its prompt, if that leaves room for a reply, as only those rows were stored."""
    for row in rows:
        prompt = _encode_without_metadata(row, encoder.prompt)
        if 0 < len(prompt) < encoder.settings.max_tokens:
            yield row, prompt


def _fault_of_overlap(data: LmData) -> Fault | None:
    """Looks for overlap that the stored records would miss, since each has the key of only its last prompt."""
    if not data.config.exclude_overlap:
        return None

    train = data.splits.train
    overlapping = find_overlap(data.read(train), _scored_records(data), overlap_keys)
    detected = find_overlap(_with_last_key(data.read(train)), _with_last_key(_scored_records(data)), overlap_keys)
    missed = set(overlapping) - set(detected)
    if missed:
        return Fault(f"Training chats that hold a scored turn would not be left out: {len(missed):,}.")
    return None


def _scored_records(data: LmData) -> Iterator[RowRecord]:
    for split in data.splits.evaluated:
        if data.has_files(split):
            yield from data.read(split)


def _with_last_key(records: Iterator[RowRecord]) -> Iterator[Record]:
    """Returns the records with only the overlap key that dkd 0.2 stored, and without their earlier keys."""
    return ({"key": record["key"]} for record in records)
