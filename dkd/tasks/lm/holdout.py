"""Chooses a validation set from the training rows, by hashes of their content.

Rows are held out whole, so that all the windows of a document are in one split. A corpus of a few long documents
cannot spare a whole one, and gives excerpts of them instead.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from dkd.api import Holdout, Progress, digest
from dkd.tasks.lm.overlap import text_key
from dkd.tasks.lm.passages import divide
from dkd.tasks.lm.records import RowRecord

_DEFAULT_COUNT = 1000
_DEFAULT_CHARACTERS = 1_000_000
"""A validation set of the default size has no more text than this, since its targets take 1 kB for each token."""

_LONG_SHARE = 0.1
_MIN_LONG_CHARACTERS = 1000
"""A document is too long to be held out whole if it has `_LONG_SHARE` of the corpus's text, and at least this much."""
_EXCERPT_SIZES = (4096, 512, 64)
_MIN_EXCERPTS = 100
"""Excerpts have the first of `_EXCERPT_SIZES`, in characters, of which the corpus holds this many."""


class Selection(NamedTuple):
    """A row of the training split, or an excerpt of its text."""

    row_index: int
    characters: range | None = None
    """The excerpt, or None for the whole row."""


@dataclass(frozen=True)
class HeldOut:
    """Says what is validated on, and what training therefore leaves out. That includes any copies of the former."""

    validation: list[Selection] = field(default_factory=list)
    """These are in the order of their hashes, so that a shuffled corpus has the very same validation set."""
    row_indices: frozenset[int] = frozenset()
    """The rows that training leaves out."""
    excerpts: dict[int, list[range]] = field(default_factory=dict)
    """The excerpts that training leaves out of each of the other rows, in the order of its text."""


@dataclass(frozen=True)
class _Survey:
    """Has an entry for each training row, in a few bytes."""

    keys: np.ndarray
    lengths: np.ndarray
    """The number of characters."""
    is_text: np.ndarray


def choose_by_hash(
    read_rows: Callable[[], Iterable[RowRecord]], size: int | Literal["auto"], *, may_excerpt: bool
) -> HeldOut:
    """Chooses `size` of the rows that `read_rows` streams. With 0 or `auto`, the number follows the corpus."""
    count = 0 if size == "auto" else size
    survey = _survey(read_rows())
    if 0 < count < len(np.unique(survey.keys)):
        return _hold_out_rows(survey, _smallest_hashes(survey, range(len(survey.keys)), Holdout("hash", count)))

    total_length = int(survey.lengths.sum())
    max_whole_length = np.clip(_LONG_SHARE * total_length, _MIN_LONG_CHARACTERS, _DEFAULT_CHARACTERS)
    is_long = survey.is_text & (survey.lengths > max_whole_length) & may_excerpt
    rule = Holdout.of(size or _DEFAULT_COUNT)
    if survey.lengths[is_long].sum() > total_length / 2:
        return _hold_out_excerpts(read_rows(), total_length, rule)

    if count:  # This takes every row, and the reader then refuses a training split that has none left.
        rule = Holdout("hash", count)
    row_indices = _smallest_hashes(survey, np.flatnonzero(~is_long), rule)
    kept_count = count or _count_within_budget(survey.lengths[row_indices])
    return _hold_out_rows(survey, row_indices[:kept_count])


def _survey(rows: Iterable[RowRecord]) -> _Survey:
    keys = array("Q")
    lengths = array("q")
    is_text = array("B")
    for row in rows:
        if "text" in row:
            key = text_key(row["text"])
            length = len(row["text"])
        else:
            key = digest([row["messages"]])
            length = sum(len(message["content"]) for message in row["messages"])
        keys.append(int(key[:16], 16))  # These digits make 64 bits.
        lengths.append(length)
        is_text.append("text" in row)
        Progress.moved()
    return _Survey(np.asarray(keys), np.asarray(lengths), np.asarray(is_text, bool))


def _smallest_hashes(survey: _Survey, candidates: range | np.ndarray, rule: Holdout) -> list[int]:
    """Returns the indices of the rows that the rule takes from the `candidates`."""
    return rule.select_distinct(map(int, candidates), key=survey.keys.item)


def _hold_out_rows(survey: _Survey, row_indices: list[int]) -> HeldOut:
    copy_indices = np.flatnonzero(np.isin(survey.keys, survey.keys[row_indices]))
    return HeldOut([Selection(index) for index in row_indices], row_indices=frozenset(copy_indices.tolist()))


def _hold_out_excerpts(rows: Iterable[RowRecord], total_length: int, rule: Holdout) -> HeldOut:
    size = next((size for size in _EXCERPT_SIZES if size * _MIN_EXCERPTS <= total_length), _EXCERPT_SIZES[-1])
    excerpts = list(_excerpts(rows, size))
    chosen = rule.select_distinct(excerpts, key=lambda excerpt: excerpt.key)
    chosen = chosen[: _count_within_budget([len(excerpt.characters) for excerpt in chosen])]

    chosen_keys = {excerpt.key for excerpt in chosen}
    excerpts_by_row = defaultdict(list)
    for excerpt in excerpts:
        if excerpt.key in chosen_keys:
            excerpts_by_row[excerpt.row_index].append(excerpt.characters)
    validation = [Selection(excerpt.row_index, excerpt.characters) for excerpt in chosen]
    return HeldOut(validation, excerpts=dict(excerpts_by_row))


class _Excerpt(NamedTuple):
    row_index: int
    characters: range
    key: str


def _excerpts(rows: Iterable[RowRecord], size: int) -> Iterator[_Excerpt]:
    """Divides every plain text into excerpts, and yields those that are no shorter than `size`."""
    for row_index, row in enumerate(rows):
        text = row.get("text", "")
        for characters in divide(text, range(len(text)), size):
            if len(characters) >= size:
                yield _Excerpt(row_index, characters, text_key(text[characters.start : characters.stop]))
            Progress.moved()


def _count_within_budget(lengths: Iterable[int]) -> int:
    """Returns how many of the first texts, of these lengths, fit in `_DEFAULT_CHARACTERS`. That is at least one."""
    total_lengths = np.cumsum(list(lengths))
    return max(1, int((total_lengths <= _DEFAULT_CHARACTERS).sum()))
