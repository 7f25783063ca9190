"""Finds the training examples that give a scored one away, by digests of their prompts."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from dkd import api
from dkd.tasks.lm.messages import ASSISTANT

_SHARE_OF_A_GREETING = 0.1
_FEWEST_GREETINGS = 10
"""An opening that this share of the training chats have, and so many, is a greeting and gives nothing away."""


def prompt_keys(record: api.Record) -> api.Record:
    """Returns the `key` of the last reply's prompt, and the `earlier_keys` of any replies before that.

    Texts that differ only in their spacing, or in how their accents are encoded, have the same key.
    """
    digest = hashlib.sha256()

    def add(text: str) -> None:
        digest.update(json.dumps(unicodedata.normalize("NFC", text).split()).encode() + b"\n")

    if "text" in record:
        add(record["text"])
        return {"key": digest.hexdigest()[:16]}

    earlier_keys = []
    for index, message in enumerate(prompt_of(record)):
        if message["role"] == ASSISTANT and index >= max(1, record["first"]):
            earlier_keys.append(digest.hexdigest()[:16])
        add(message["content"])
    return {"key": digest.hexdigest()[:16]} | ({"earlier_keys": earlier_keys} if earlier_keys else {})


def prompt_of(record: api.Record) -> list[dict]:
    """Returns a chat without its last message, if that is a reply."""
    messages = record.get("messages", [])
    return messages[:-1] if messages and messages[-1]["role"] == ASSISTANT else messages


def overlapping(training: Iterable[api.Record], scored: Iterable[api.Record]) -> np.ndarray:
    """Returns the indices of the training records that have a turn with the prompt of a scored turn."""
    scored_keys = set()
    scored_last_keys = set()
    for record in scored:
        scored_last_keys.add(record["key"])
        scored_keys.update(_all_keys(record))

    matches = {}
    total = 0
    for index, record in enumerate(training):
        total += 1
        if shared := scored_keys.intersection(_all_keys(record)):
            matches[index] = shared

    times = Counter(key for shared in matches.values() for key in shared)
    fewest = max(_FEWEST_GREETINGS, _SHARE_OF_A_GREETING * total)
    greetings = {key for key, count in times.items() if count >= fewest} - scored_last_keys
    return np.array([index for index, shared in matches.items() if shared - greetings], np.int64)


def _all_keys(record: api.Record) -> list[str]:
    return [record["key"], *record.get("earlier_keys", ())]
