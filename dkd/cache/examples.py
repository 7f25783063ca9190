"""Shows a column's first records as text, with the part that is in the loss marked."""

import re
from contextlib import suppress
from pathlib import Path

from dkd.cache.format import ASSETS, Manifest, Unbuilt
from dkd.cache.joined import CacheColumns
from dkd.cache.remote import Remote
from dkd.cache.staging import Staging
from dkd.sdk.data import Record

LOSS_START = "⟦"
LOSS_END = "⟧"
_LONGEST_PIECE = 400
_MOST_TEXTS = 3
_PREDICTED_FIELDS = ("target",)
_NOT_FOR_READING = ("key", "teacher")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def first_examples(folder: Path | Remote, manifests: dict[str, Manifest], count: int) -> dict[str, list[str]]:
    """Returns them by column. A damaged column has none, and `dkd inspect --verify` names it."""
    if not count:
        return {}
    cache = CacheColumns(Path(), manifests, folder) if isinstance(folder, Remote) else CacheColumns(folder, manifests)
    staging = Staging(cache, stage=None)

    examples = {}
    with suppress(Unbuilt):
        staging.bring()
        for name in manifests:
            with suppress(Unbuilt, OSError, ValueError):
                examples[name] = examples_of(staging.columns, name, count)
    return examples


def examples_of(cache: CacheColumns, name: str, count: int) -> list[str]:
    """Returns them for the column's first split. One that holds no text has none."""
    split = next(iter(cache.manifests[name].splits))
    reader = cache.reader(name, split)
    records = [sample.record for sample in reader.read(range(min(count, len(reader.index))))]

    tokenizer = cache.folder / name / ASSETS / "tokenizer.json"
    if records and records[0].keys() >= {"ids", "spans"} and tokenizer.is_file():
        texts = _decoded(records, tokenizer)
    else:
        texts = [" | ".join(_fields(record)) for record in records]
    return [_CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text) for text in texts if text]


def _decoded(records: list[Record], path: Path) -> list[str]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))

    def text_between(ids: list[int], start: int, stop: int) -> str:
        """With the token before them, since a decoder may drop the space that a text begins with."""
        before = tokenizer.decode(ids[max(0, start - 1) : start], skip_special_tokens=False)
        text = tokenizer.decode(ids[max(0, start - 1) : stop], skip_special_tokens=False)
        return _shortened(text.removeprefix(before))

    texts = []
    for record in records:
        pieces = []
        shown = 0
        for start, stop in record["spans"][:_MOST_TEXTS]:
            pieces += [text_between(record["ids"], shown, start), LOSS_START]
            pieces += [text_between(record["ids"], start, stop), LOSS_END]
            shown = stop
        texts.append("".join(pieces) + (" …" if shown < len(record["ids"]) else ""))
    return texts


def _fields(record: Record) -> list[str]:
    """Returns each field that is text, or a list of texts, with its name."""
    fields = []
    for name, value in record.items():
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        if isinstance(value, dict):
            fields += _fields(value)
        elif texts and name not in _NOT_FOR_READING:
            text = "; ".join(map(_shortened, texts[:_MOST_TEXTS]))
            fields.append(f"{name}: {LOSS_START}{text}{LOSS_END}" if name in _PREDICTED_FIELDS else f"{name}: {text}")
    return fields


def _shortened(text: str) -> str:
    half = _LONGEST_PIECE // 2
    return text if len(text) <= _LONGEST_PIECE else f"{text[:half]} … {text[-half:]}"
