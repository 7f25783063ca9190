"""What a column of tokens keeps in its assets, beside the tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SUMMARY = "summary.json"
_SEQUENCES = "sequences.npy"


class Summary(NamedTuple):
    records: int
    predicted: int
    words: int
    """The size of the vocabulary."""
    stop_token_ids: Sequence[int] = ()
    """The tokens at which the teacher stops."""

    @classmethod
    def of(cls, assets: Path) -> "Summary":
        """A column of version 1 has `ends` in place of the last field. They are not read, since some were wrong."""
        stored = json.loads((assets / _SUMMARY).read_bytes())
        return cls(**{name: value for name, value in stored.items() if name in cls._fields})

    def write(self, assets: Path) -> None:
        (assets / _SUMMARY).write_text(json.dumps(self._asdict()))


def write_sequence_counts(assets: Path, counts: np.ndarray) -> None:
    """Keeps the number of records that each row of the corpus makes, unless that is always one."""
    if (counts != 1).any():
        np.save(assets / _SEQUENCES, counts)


def read_sequence_counts(assets: Path) -> np.ndarray | None:
    return np.load(assets / _SEQUENCES, mmap_mode="r") if (assets / _SEQUENCES).exists() else None
