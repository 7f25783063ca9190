"""Shows a column's first records as text, with the part that is in the loss marked."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkd.cache.format import ASSETS, Manifest, UnbuiltCache
from dkd.cache.joined import CacheColumns
from dkd.cache.remote import Remote
from dkd.cache.staging import Staging
from dkd.sdk.data import Record

LOSS_START = "⟦"
LOSS_END = "⟧"
_MAX_CHARACTERS = 400
_MAX_TEXTS = 3
_PREDICTED_FIELDS = ("target",)
"""The entries of a text record that the student predicts, and that are marked as being in the loss."""
_HIDDEN_FIELDS = ("key", "teacher")
"""The entries that hold text, but are not shown."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def first_examples(folder: Path | Remote, manifests: dict[str, Manifest], count: int) -> dict[str, list[str]]:
    """Returns up to `count` examples of each column. A damaged column has none, and `dkd inspect --verify` names it."""
    if not count:
        return {}
    if isinstance(folder, Remote):
        # `Path()` is a placeholder. `Staging` chooses the local folder for the indexes of a cache at a URL.
        cache = CacheColumns(Path(), manifests, remote=folder)
    else:
        cache = CacheColumns(folder, manifests)

    staging = Staging(cache, stage=None)
    try:
        staging.copy_to_node()
    except UnbuiltCache:
        return {}

    examples = {}
    for name in manifests:
        with suppress(UnbuiltCache, OSError, ValueError):
            examples[name] = examples_of(staging.columns, name, count)
    return examples


def examples_of(cache: CacheColumns, name: str, count: int) -> list[str]:
    """Returns a line for each of the first `count` records of the column `name`, if the record holds any text."""
    # Only the column's first split is shown.
    split = next(iter(cache.manifests[name].splits))
    reader = cache.reader(name, split)
    rows = range(min(count, len(reader.index)))
    records = [sample.record for sample in reader.read(rows)]

    tokenizer_path = cache.folder / name / ASSETS / "tokenizer.json"
    holds_tokens = bool(records) and "ids" in records[0] and "spans" in records[0]
    if holds_tokens and tokenizer_path.is_file():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(tokenizer_path))
        lines = [_decode_record(record, tokenizer) for record in records]
    else:
        lines = [" | ".join(_describe_text_fields(record)) for record in records]
    return [_escape_control_characters(line) for line in lines if line]


def _decode_record(record: Record, tokenizer: Any) -> str:
    """Returns the text of a tokenized record, with its first few spans marked as being in the loss.

    The record has its token ids under "ids", and under "spans" the start and stop of each range that is predicted.
    """
    token_ids = record["ids"]
    text = ""
    position = 0
    for start, stop in record["spans"][:_MAX_TEXTS]:
        context = _decode_range(token_ids, position, start, tokenizer)
        predicted = _decode_range(token_ids, start, stop, tokenizer)
        text += f"{context}{LOSS_START}{predicted}{LOSS_END}"
        position = stop

    if position < len(token_ids):
        text += " …"
    return text


def _decode_range(token_ids: list[int], start: int, stop: int, tokenizer: Any) -> str:
    """Decodes `token_ids[start:stop]` after the token before it, since a decoder may drop a text's leading space."""
    previous = max(0, start - 1)
    prefix = tokenizer.decode(token_ids[previous:start], skip_special_tokens=False)
    text = tokenizer.decode(token_ids[previous:stop], skip_special_tokens=False)
    return _shorten(text.removeprefix(prefix))


def _describe_text_fields(record: Record) -> list[str]:
    """Returns "name: text" for each field that is a text or a list of texts, at any depth."""
    descriptions = []
    for name, value in record.items():
        if isinstance(value, dict):
            descriptions += _describe_text_fields(value)
            continue

        items = value if isinstance(value, list) else [value]
        texts = [item for item in items if isinstance(item, str)]
        if not texts or name in _HIDDEN_FIELDS:
            continue
        joined_texts = "; ".join(_shorten(text) for text in texts[:_MAX_TEXTS])
        if name in _PREDICTED_FIELDS:
            joined_texts = f"{LOSS_START}{joined_texts}{LOSS_END}"
        descriptions.append(f"{name}: {joined_texts}")
    return descriptions


def _shorten(text: str) -> str:
    """Cuts the middle out of a long text."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"


def _escape_control_characters(text: str) -> str:
    """Writes each control character as Python would, so that a corpus cannot break the line or steer the terminal."""
    # The slice removes the quotes that `repr` adds.
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
