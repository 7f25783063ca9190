"""Reads and writes what a column of tokens keeps in its assets, beside the tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SUMMARY = "summary.json"
_SEQUENCES = "sequences.npy"


class Summary(NamedTuple):
    """The totals of a column of tokens. The fields are the keys of `summary.json`, and so keep their names."""

    records: int
    """The number of sequences, including those that were then left out."""
    predicted: int
    """The number of tokens in the loss. A reply that is yet to be generated counts at its maximum length."""
    words: int
    """The size of the vocabulary."""
    stop_token_ids: Sequence[int] = ()
    """The tokens at which the teacher stops."""

    @classmethod
    def of(cls, assets: Path) -> "Summary":
        """Reads the summary in a column's assets.

        A column of version 1 has `ends` in place of `stop_token_ids`. `ends` is not read, since it could be wrong.
        """
        stored = json.loads((assets / _SUMMARY).read_bytes())
        return cls(**{name: value for name, value in stored.items() if name in cls._fields})

    def write(self, assets: Path) -> None:
        (assets / _SUMMARY).write_text(json.dumps(self._asdict()))


def write_sequence_counts(assets: Path, counts: np.ndarray) -> None:
    """Keeps the number of records that each row of the corpus makes, unless that is always one."""
    if (counts != 1).any():
        np.save(assets / _SEQUENCES, counts)


def read_sequence_counts(assets: Path) -> np.ndarray | None:
    """Returns the number of records that each row of the corpus makes, or None if that is always one."""
    path = assets / _SEQUENCES
    return np.load(path, mmap_mode="r") if path.exists() else None
