"""A task's data: how to fetch and read its splits, and which files they depend on."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.workers import Workers

Record = dict[str, Any]
"""One item of a corpus. What is stored must fit in JSON. A record that is read from the cache has its arrays too."""


@dataclass(frozen=True)
class Splits:
    train: str
    validation: str
    tests: tuple[str, ...]

    @property
    def evaluated(self) -> list[str]:
        return list(dict.fromkeys([self.validation, *self.tests]))


class DataSpec(ABC):
    splits: Splits

    @abstractmethod
    def read(self, split: str) -> Iterator[Record]:
        """Stream a split, always in the same order."""

    @abstractmethod
    def files(self) -> list[Path]:
        """Every file and folder that the splits are read from. It refuses one that is missing."""

    def fetch(self) -> None:
        """Download or generate what is missing."""
        self.files()

    def settings(self) -> dict[str, Any]:
        """For a `RecordsColumn`: the recipe keys that shape every split's records, with their values."""
        return {}

    def optional_settings(self) -> set[str]:
        """Those of the `settings` that are at their defaults, and that an older cache may lack."""
        return set()

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        """For a `RecordsColumn`: the split's files, each named `SPLIT` or `SPLIT.SOMETHING`."""
        raise NotImplementedError

    def check_columns(self) -> None:
        """Quickly refuse a file that lacks a column. An absent file is no error here."""

    def check_evaluated(self) -> None:
        """Read the validation and test splits, so that a fault in them is found before the teacher's work."""
        deque(chain.from_iterable(map(self.read, self.splits.evaluated)), maxlen=0)

    def sizes(self) -> dict[str, int]:
        """Read every file, and count each split's records. Empty where the corpus is not on this machine."""
        try:
            self.files()
        except UserError:
            return {}
        return {split: sum(1 for _ in self.read(split)) for split in (self.splits.train, *self.splits.evaluated)}

    def generate(self, workers: Workers) -> None:
        """Compute any data that is missing, such as translations. Every rank calls it, before the cache is built."""

    def load_inputs(self, records: list[Record], device: torch.device) -> list[Record]:
        """Any costly part of `read`, such as extracting features, which only the rank that needs the records does."""
        return records

    def references(self, split: str) -> Iterator[Record]:
        """As much of `read` as scoring predictions needs."""
        return self.read(split)

    def is_drawn_from_training(self, split: str) -> bool:
        """Whether the training split still holds this split's records, for `overlap` to leave out."""
        return False

    def find_fault(self, split: str, stored: StoredColumn) -> Fault | None:
        """Look for what an earlier release misread, in the records that it stored of this split."""
        return None

    def overlap(self, assets: Mapping[str, Path], training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        """The indices of the training samples that would leak one of the scored records."""
        return np.empty(0, np.int64)
