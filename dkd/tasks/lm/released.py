"""Looks in a column that dkd 0.2 wrote for the faults that it had. Most such columns hold none."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from dkd import api
from dkd.sdk.corpus.overlap import find_overlap
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.long_rope import long_rope_threshold
from dkd.tasks.lm.messages import REASONING
from dkd.tasks.lm.overlap import overlap_keys
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.rows import input_length
from dkd.tasks.lm.tokens import REPLIES_BEYOND_THE_LIMIT, Encoder, RefusedChat, predicted

T = TypeVar("T")
_NOT_CHECKED = api.Fault("It cannot be checked here without its corpus and its teacher.", is_grave=False)


def fault_of_tokens(stored: api.StoredColumn, data: LmData, split: str, has_generated: bool) -> api.Fault | None:
    """Encodes the corpus again, which needs only the column's own tokenizer, and compares the two."""
    if not data.has_files(split):
        return _NOT_CHECKED
    encoder = Encoder(api.load_tokenizer(stored.assets), data.config)
    compare = _fault_of_replies if has_generated else _fault_of_sequences
    try:
        fault = compare(stored.records(split), data.read(split), encoder)
    except api.UserError as refusal:
        return api.Fault(f"It was made from a row that is now refused. {refusal}")
    if split == data.splits.train and not (fault and fault.is_grave):
        return _fault_of_overlap(data) or fault
    return fault


def fault_of_targets(stored: api.StoredColumn, recipe: LmRecipe, split: str) -> api.Fault | None:
    if api.source_of_model(recipe.teacher.model, required=False, weights=False).digest is None:
        return _NOT_CHECKED
    threshold = long_rope_threshold(api.load_config(recipe.teacher.model))
    if threshold is None:
        return None
    are_long = {input_length(len(record["ids"])) > threshold for record in stored.records(split)}
    if len(are_long) > 1:
        return api.Fault(f"Sequences of over {threshold:,} tokens changed the targets of the shorter ones beside them.")
    return None


def _fault_of_sequences(stored: Iterator[api.Record], rows: Iterator[api.Record], encoder: Encoder) -> api.Fault | None:
    def kept_rows() -> Iterator[tuple[api.Record, list[api.Record], bool]]:
        for row in rows:
            counts = Counter[str]()
            if sequences := _without_metadata(row, partial(encoder.sequences, counts=counts)):
                yield row, sequences, bool(counts[REPLIES_BEYOND_THE_LIMIT])

    fault = None
    for record, kept in zip_longest(stored, kept_rows()):
        if record is None or kept is None:
            return api.Fault("It has other examples than its corpus gives now.")
        row, sequences, has_replies_beyond = kept
        if len(sequences) == 1 and (record["ids"], record["spans"]) == (sequences[0]["ids"], sequences[0]["spans"]):
            continue

        # A chat that is now several sequences had the same replies in the loss, each as the template's history has it.
        is_several = len(sequences) > 1 or has_replies_beyond
        is_cut = has_replies_beyond or encoder.settings.max_tokens in (len(record["ids"]), len(sequences[-1]["ids"]))
        has_as_many_replies = len(record["spans"]) == sum(len(sequence["spans"]) for sequence in sequences)
        has_same_replies = has_as_many_replies and _last_reply(record) == _last_reply(sequences[-1])
        if not (is_several and (is_cut or has_same_replies)):
            return api.Fault(f"It has other tokens, or others in the loss, than {row['place']} gives now.")
        fault = fault or api.Fault(
            f"In chats such as {row['place']}, it has the earlier replies as the template writes them later, and not "
            "as the model would write them.",
            is_grave=False,
        )
    return fault


def _without_metadata(row: api.Record, encode: Callable[[api.Record], T]) -> T:
    """A field such as a message's language is refused now. That it was dropped then made no example wrong."""
    while True:
        try:
            return encode(row)
        except RefusedChat as refusal:
            dropped = set(refusal.dropped_fields)
            if not dropped or dropped & {"content", "tools", "tool_calls", REASONING}:
                raise
            messages = [{key: message[key] for key in message.keys() - dropped} for message in row["messages"]]
            row = row | {"messages": messages}


def _fault_of_replies(stored: Iterator[api.Record], rows: Iterator[api.Record], encoder: Encoder) -> api.Fault | None:
    prompts = ((row, _without_metadata(row, encoder.prompt)) for row in rows)
    kept_prompts = ((row, prompt) for row, prompt in prompts if 0 < len(prompt) < encoder.settings.max_tokens)

    for record, kept in zip_longest(stored, kept_prompts):
        if record is None or kept is None:
            return api.Fault("It has other examples than its corpus gives now.")
        row, prompt = kept
        reply = [record["ids"][position] for position in predicted(record)]
        if record["ids"] != prompt + reply:
            return api.Fault(f"The teacher had another prompt than {row['place']} gives now.")
        if any(token in encoder.stop_token_ids for token in reply[:-1]):
            return api.Fault(f"The teacher's reply to {row['place']} runs on past the end of its turn.")
        if len(reply) > 1 and not any(reply):
            return api.Fault(f"The teacher's reply to {row['place']} is token 0 throughout, as NaN logits give.")
    return None


def _fault_of_overlap(data: LmData) -> api.Fault | None:
    """Its records have only the key of their last prompt."""

    def scored() -> Iterator[api.Record]:
        for split in filter(data.has_files, data.splits.evaluated):
            yield from data.read(split)

    def last_keys(records: Iterator[api.Record]) -> Iterator[api.Record]:
        return ({"key": record["key"]} for record in records)

    if not data.config.exclude_overlap:
        return None
    leaks = set(find_overlap(data.read(data.splits.train), scored(), overlap_keys))
    leaks -= set(find_overlap(last_keys(data.read(data.splits.train)), last_keys(scored()), overlap_keys))
    if leaks:
        return api.Fault(f"Training chats that hold a scored turn would not be left out: {len(leaks):,}.")
    return None


def _last_reply(sequence: api.Record) -> list[int]:
    start, stop = sequence["spans"][-1]
    return sequence["ids"][start:stop]
