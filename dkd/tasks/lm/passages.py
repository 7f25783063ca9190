"""Divides a very long document into passages, so that no step has to tokenize or hold all of its tokens at once.

Where a passage ends depends on the text around that place, and not on its distance from the document's start. So an
edit changes the windows of its own passage, and the teacher's outputs for the other passages are reused.
"""

import re
import zlib
from collections.abc import Iterator, Sequence

from dkd.tasks.lm.records import RowRecord

_MIN_PASSAGE_CHARACTERS = 100_000
_MIN_CHARACTERS_PER_WINDOW_TOKEN = 32
"""A passage's last window is seldom full, so a passage is made long enough for several windows."""
_CONTEXT_CHARACTERS = 200
"""How much of the text before a passage is kept, so that the passage is tokenized as it is inside its document."""
_HASHED_CHARACTERS = 64
_BOUNDARY_PATTERNS = (re.compile(r"\.(?= \w)"), re.compile(r"\w(?= \w)"), re.compile(r"\n(?=\S)"))
"""The places at which a tokenizer starts a new token, in order of preference: after a sentence, a word or a line."""


def passage_size(max_tokens: int) -> int:
    """Returns the `size` at which to `divide` documents whose windows have `max_tokens` tokens."""
    return max(_MIN_PASSAGE_CHARACTERS, _MIN_CHARACTERS_PER_WINDOW_TOKEN * max_tokens)


def divide(text: str, characters: range, size: int) -> Iterator[range]:
    """Divides these `characters` of the text into consecutive ranges of `size` to 2 × `size`. The last may be less."""
    start = characters.start
    while characters.stop - start > 2 * size:
        stop = _choose_boundary(text, start + size, start + 2 * size)
        yield range(start, stop)
        start = stop
    yield range(start, characters.stop)


def passages_of(document: RowRecord, size: int, without: Sequence[range] = ()) -> Iterator[RowRecord]:
    """Yields the passages of a document's text, but for the sorted ranges of characters in `without`."""
    text = document["text"]
    starts = [0, *(gap.stop for gap in without)]
    stops = [*(gap.start for gap in without), len(text)]
    for start, stop in zip(starts, stops, strict=True):
        if start < stop:
            for characters in divide(text, range(start, stop), size):
                yield passage_record(document, characters)


def passage_record(document: RowRecord, characters: range) -> RowRecord:
    """Returns the record of these `characters` of a document. It keeps the document's key."""
    text = document["text"]
    passage = document | {"text": text[characters.start : characters.stop]}
    if characters.start > 0:
        passage["text_before"] = text[max(0, characters.start - _CONTEXT_CHARACTERS) : characters.start]
        passage["location"] = f"{document['location']}, from character {characters.start + 1}"
    if characters.stop < len(text):
        passage["goes_on"] = True
    return passage


def is_passage(record: RowRecord) -> bool:
    """Returns whether a record of plain text holds only a part of its document."""
    return "text_before" in record or "goes_on" in record


def _choose_boundary(text: str, earliest: int, latest: int) -> int:
    """Returns the boundary in this range after which the text has the smallest hash."""

    def hash_after(position: int) -> int:
        return zlib.crc32(text[position : position + _HASHED_CHARACTERS].encode())

    for pattern in _BOUNDARY_PATTERNS:
        positions = [match.end() for match in pattern.finditer(text, earliest, latest)]
        if positions:
            return min(positions, key=hash_after)
    return latest
