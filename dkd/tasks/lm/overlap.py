"""Finds the training examples that give a scored one away, by digests of their prompts."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from dkd import api
from dkd.tasks.lm.messages import ASSISTANT

_SHARE_OF_A_GREETING = 0.01
_FEWEST_GREETINGS = 10
"""An opening that this share of the training chats have, and so many, is a greeting and gives nothing away."""


def prompt_keys(record: api.Record, *, is_scored: bool = False) -> api.Record:
    """Returns the `key` of the last reply's prompt, and the `earlier_keys` of any replies before that.

    Of a scored chat, only the replies that count have a key. A training chat gives away each turn that it holds.
    Texts that differ only in their spacing, or in how their accents are encoded, have the same key.
    """
    digest = hashlib.sha256()

    def add(text: str) -> None:
        digest.update(json.dumps(unicodedata.normalize("NFC", text).split()).encode() + b"\n")

    if "text" in record:
        add(record["text"])
        return {"key": digest.hexdigest()[:16]}

    first = max(1, record["first"]) if is_scored else 1
    earlier_keys = []
    for index, message in enumerate(prompt_of(record)):
        if message["role"] == ASSISTANT and index >= first:
            earlier_keys.append(digest.hexdigest()[:16])
        add(message["content"])
    return {"key": digest.hexdigest()[:16]} | ({"earlier_keys": earlier_keys} if earlier_keys else {})


def prompt_of(record: api.Record) -> list[dict]:
    """Returns a chat without its last message, if that is a reply."""
    messages = record.get("messages", [])
    return messages[:-1] if messages and messages[-1]["role"] == ASSISTANT else messages


def overlapping(training: Iterable[api.Record], scored: Iterable[api.Record]) -> np.ndarray:
    """Returns the indices of the training records that have a turn with the prompt of a scored turn."""
    scored_keys = {key for record in scored for key in _all_keys(record)}

    leaks = []
    earlier_matches = {}
    total = 0
    for index, record in enumerate(training):
        total += 1
        if record["key"] in scored_keys:
            leaks.append(index)
        elif shared := scored_keys.intersection(record.get("earlier_keys", ())):
            earlier_matches[index] = shared

    times = Counter(key for shared in earlier_matches.values() for key in shared)
    fewest = max(_FEWEST_GREETINGS, _SHARE_OF_A_GREETING * total)
    greetings = {key for key, count in times.items() if count >= fewest}
    leaks += [index for index, shared in earlier_matches.items() if shared - greetings]
    return np.array(sorted(leaks), np.int64)


def _all_keys(record: api.Record) -> list[str]:
    return [record["key"], *record.get("earlier_keys", ())]
