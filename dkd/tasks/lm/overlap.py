"""Says what identifies an example of text: the digest of each prompt that it answers."""

import hashlib
import json
import re
import unicodedata

from dkd.api import OverlapKeys, Record
from dkd.tasks.lm.messages import ASSISTANT
from dkd.tasks.lm.records import RowRecord

_KEY_LENGTH = 16
_BLOCK_CHARACTERS = 1 << 16
_WHITE_SPACE = re.compile(r"\s|\Z")


def prompt_keys(record: RowRecord, *, is_scored: bool = False) -> Record:
    """Returns the entries "key" and "earlier_keys" to add to a row's record: the digests of its replies' prompts.

    In a scored chat only the replies that count have a key, while a training chat gives away each turn that it holds.
    Texts that differ only in their spacing, or in how their accents are encoded, have the same key.
    """
    if "text" in record:
        return {"key": text_key(record["text"])}

    # A reply at index 0 has no prompt, and so gets no key.
    first_reply_index = max(1, record["loss_start"]) if is_scored else 1
    # The digest takes in one message after another, so at each reply it is the digest of that reply's prompt.
    digest = hashlib.sha256()
    earlier_keys = []
    for index, message in enumerate(prompt_of(record)):
        if message["role"] == ASSISTANT and index >= first_reply_index:
            earlier_keys.append(digest.hexdigest()[:_KEY_LENGTH])
        digest.update(_canonical_bytes(message["content"]))

    keys: Record = {"key": digest.hexdigest()[:_KEY_LENGTH]}
    if earlier_keys:
        keys["earlier_keys"] = earlier_keys
    return keys


def text_key(text: str) -> str:
    """Returns the digest of a plain text's `_canonical_bytes`, and holds the words of only one block at a time."""
    digest = hashlib.sha256(b"[")
    separator = b""
    start = 0
    while start < len(text):
        block_end = _WHITE_SPACE.search(text, min(start + _BLOCK_CHARACTERS, len(text)))
        assert block_end is not None  # The text's end matches too.
        words = _canonical_bytes(text[start : block_end.start()]).removeprefix(b"[").removesuffix(b"]\n")
        if words:
            digest.update(separator + words)
            separator = b", "
        start = block_end.start()
    digest.update(b"]\n")
    return digest.hexdigest()[:_KEY_LENGTH]


def overlap_keys(record: Record) -> OverlapKeys:
    """Returns the keys that `prompt_keys` gave a record. An earlier turn may be a greeting, so its key is weak."""
    return OverlapKeys([record["key"]], weak_keys=record.get("earlier_keys", ()))


def prompt_of(record: RowRecord) -> list[dict]:
    """Returns a chat's messages without any final reply. Plain text has no messages."""
    messages = record.get("messages", [])
    ends_with_reply = bool(messages) and messages[-1]["role"] == ASSISTANT
    return messages[:-1] if ends_with_reply else messages


def _canonical_bytes(text: str) -> bytes:
    words = unicodedata.normalize("NFC", text).split()
    return json.dumps(words).encode() + b"\n"
