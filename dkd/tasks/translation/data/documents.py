"""Turns a plain text document into sentences, each short enough to become one side of a training pair."""

import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

import regex

from dkd.translate.sentences import split_sentences

_BYTES_PER_TOKEN = 2
"""A token usually has about twice this many. The margin is for a small vocabulary, and for a longer translation."""
_LINES_TO_MEASURE = 500
_WRAP_WIDTHS = range(40, 201)
"""The widths, in characters, at which prose is wrapped."""
_SHORTEST_FULL_LINE = 0.75
_LONGEST_FULL_LINE = 1.15
"""A wrapped line's length lies between these two shares of the usual length in its document."""
_MIN_FULL_SHARE = 0.8
_MAX_PARAGRAPH_LINES = 1000
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'\p{Pi}\p{Pf})]*\Z""")
_CUTS = [re.compile(pattern) for pattern in (r"[;:]\s|[；：]", r"[,–—]\s|[，、]", r"\s")]
"""Where an overlong sentence may be cut, from the best place to the worst."""


def document_sentences(lines: Iterable[str], language: str, max_bytes: int) -> Iterator[str]:
    """Streams the sentences of a document's lines. One of more than `max_bytes` in UTF-8 comes in several parts."""
    for paragraph in _paragraphs(lines):
        for sentence in split_sentences(unicodedata.normalize("NFC", paragraph), language):
            yield from _parts(sentence, max_bytes)


def sentence_byte_limit(max_tokens: int) -> int:
    """Returns how many bytes a sentence may have if it and its translation are to fit `data.max_tokens`."""
    return _BYTES_PER_TOKEN * max_tokens


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Streams a document's paragraphs. Each is one line, unless the document is wrapped at a fixed width."""
    stripped_lines = (line.strip() for line in lines)
    first_lines = list(islice(stripped_lines, _LINES_TO_MEASURE))
    full_length = _full_line_length(first_lines)

    paragraph: list[str] = []
    for line in chain(first_lines, stripped_lines):
        if line:
            paragraph.append(line)
        is_continued = full_length is not None and len(line) >= full_length and len(paragraph) < _MAX_PARAGRAPH_LINES
        if paragraph and not is_continued:
            yield " ".join(paragraph)
            paragraph = []
    if paragraph:
        yield " ".join(paragraph)


def _full_line_length(lines: Sequence[str]) -> float | None:
    """Returns the length from which a line goes on in the next one, or None if the lines are not wrapped.

    In wrapped prose, the lines that break off within a sentence are common, and nearly all of about the same length.
    """
    followed_lines = [line for line, next_line in pairwise(lines) if line and next_line]
    lengths = [len(line) for line in followed_lines if not _SENTENCE_END.search(line)]
    if len(lengths) * 2 <= len(followed_lines):
        return None

    usual_length = statistics.median_high(lengths)
    if usual_length not in _WRAP_WIDTHS:
        return None

    shortest = _SHORTEST_FULL_LINE * usual_length
    longest = _LONGEST_FULL_LINE * usual_length
    full_count = sum(shortest <= length <= longest for length in lengths)
    return shortest if full_count >= _MIN_FULL_SHARE * len(lengths) else None


def _parts(sentence: str, max_bytes: int) -> Iterator[str]:
    """Yields a sentence whole if it fits `max_bytes`, and else cut at the ends of clauses, words or characters."""
    start = 0
    while start < len(sentence):
        # A character has at least one byte, and "ignore" drops the last one if the limit cuts through it.
        window = sentence[start : start + max_bytes].encode()[:max_bytes].decode(errors="ignore")
        is_last = start + len(window) == len(sentence)
        length = len(window) if is_last else _cut_position(window)
        part = window[:length].strip()
        if part:
            yield part
        start += length


def _cut_position(window: str) -> int:
    """Returns the best place to cut in the last two thirds of a text, or its end if it has none."""
    for pattern in _CUTS:
        positions = [match.end() for match in pattern.finditer(window, len(window) // 3)]
        if positions:
            return positions[-1]
    return len(window)
