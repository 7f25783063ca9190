"""Splits a line into its sentences, which a translator takes one at a time, and sorts the results back into lines."""

from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from typing import TypeVar

import regex
import sentencex

from dkd.config.languages import LanguageCode

T = TypeVar("T")

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""A character of a script that has no spaces between its words."""
_CLOSING = r"""["'\p{Pi}\p{Pf})）」』]*"""
"""The quotation marks and brackets that may follow a sentence's last mark."""
_END_BEFORE_A_SPACE = regex.compile(rf"[\p{{Sentence_Terminal}}…;]{_CLOSING}\Z")
_END_THAT_NEEDS_NO_SPACE = regex.compile(rf"[。！？｡។။།]{_CLOSING}\Z")
_END_AFTER_AN_UNSPACED_WORD = regex.compile(rf"{_UNSPACED}[!?．]+{_CLOSING}\Z")
_LETTER_OR_DIGIT = regex.compile(r"[\p{L}\p{N}]")
_ENDING_CHARACTERS = 16
"""How many of a segment's last characters the patterns above are tried on."""


def split_sentences(line: str, language: str) -> list[str]:
    """Returns a line's sentences, without the space around them.

    In a script that has spaces, a sentence ends only at a space.
    """
    code = LanguageCode(language)
    if code.is_valid:
        language = code.base or language

    # sentencex cuts too often, so its segments are joined again wherever no sentence really ends between them.
    segments_by_sentence: list[list[str]] = []
    previous_segment = None
    for segment in sentencex.segment(language, line):
        if previous_segment is None or _is_boundary(previous_segment, segment):
            segments_by_sentence.append([])
        segments_by_sentence[-1].append(segment)
        previous_segment = segment
    sentences = ["".join(segments).strip() for segments in segments_by_sentence]

    # If the segmenter dropped or changed any character, the line is kept in one piece.
    has_lost_text = _without_spaces("".join(sentences)) != _without_spaces(line)
    if has_lost_text:
        sentences = [line.strip()]
    return [sentence for sentence in sentences if sentence]


def regroup(values: Iterable[T], groups: Sequence[Sized]) -> list[list[T]]:
    """Splits a flat run of values into lists that are as long as the `groups`.

    Sentences of many lines are translated together. This gives each line the translations of its own sentences.
    """
    remaining_values = iter(values)
    return [list(islice(remaining_values, len(group))) for group in groups]


def _is_boundary(before: str, after: str) -> bool:
    """Returns whether a sentence really ends between two segments. sentencex also cuts in `README.TXT` and `%s.%s`."""
    # A segment of punctuation alone is no sentence.
    if not (_LETTER_OR_DIGIT.search(before) and _LETTER_OR_DIGIT.search(after)):
        return False

    ending = before.rstrip()[-_ENDING_CHARACTERS:]
    if before[-1:].isspace() or after[:1].isspace():
        return bool(_END_BEFORE_A_SPACE.search(ending))
    # With no space between the segments, a sentence ends only at a mark such as `。`, or at a `!` or `?` between two
    # characters of scripts that have no spaces.
    if _END_THAT_NEEDS_NO_SPACE.search(ending):
        return True
    return bool(_END_AFTER_AN_UNSPACED_WORD.search(ending) and regex.match(_UNSPACED, after))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
