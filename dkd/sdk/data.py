"""A task's data: how to fetch and read its splits, and which files they depend on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.corpus.overlap import OverlapKeys, find_overlap
from dkd.sdk.stored_column import Fault, StoredColumn
from dkd.sdk.workers import Workers

Record = dict[str, Any]
"""One item of a corpus. What is stored must fit in JSON. A record that is read from the cache has its arrays too."""


@dataclass(frozen=True)
class Splits:
    """The names of a corpus's splits."""

    train: str
    validation: str
    tests: tuple[str, ...]
    train_contains_validation: bool = False
    """Whether the validation set is drawn from the training split, which still holds its records.

    They are then kept out of the batches as any overlap is, and are reported as held out.
    """

    @property
    def evaluated(self) -> list[str]:
        """The validation split and the test splits, each once."""
        return list(dict.fromkeys([self.validation, *self.tests]))


class DataSpec(ABC):
    """Tells the engine where a task's corpus is and how to read it. A task must give `splits`, `read` and `files`."""

    splits: Splits
    unit: str = "examples"
    """What the log calls the records of a split, in the plural."""
    overlap_keys: Callable[[Record], OverlapKeys] | None = None
    """A function that says what identifies a record, as the cache stores it or as `references` gives it.

    The engine leaves out of the batches every training record that shares a key with a validation or test record,
    and says how many. With None it leaves nothing out.
    """

    @abstractmethod
    def read(self, split: str) -> Iterator[Record]:
        """Streams a split's records, always in the same order."""

    @abstractmethod
    def files(self) -> list[Path]:
        """Returns every file and folder that the splits are read from, and refuses one that is missing."""

    def fetch(self) -> None:
        """Downloads or generates the files that are missing. By default it only refuses a missing file."""
        self.files()  # This raises the error.

    def settings(self) -> dict[str, Any]:
        """Returns the recipe keys that shape every split's records, with their values, for a `RecordsColumn`."""
        return {}

    def optional_settings(self) -> set[str]:
        """Returns the keys of `settings` that are at their defaults, and that an older cache may therefore lack."""
        return set()

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        """Returns the split's files for a `RecordsColumn`, each under the name `SPLIT` or `SPLIT.SOMETHING`.

        If `required` is true, a missing file is an error. Otherwise a corpus that is not on this machine gives sources
        without a digest.
        """
        raise NotImplementedError

    def check_columns(self) -> None:
        """Refuses a file that lacks a column, without reading much of it. An absent file is no error here."""

    def check_evaluated(self) -> None:
        """Reads the validation and test splits, so that a fault in them is found before the teacher's work."""
        for split in self.splits.evaluated:
            for _ in self.read(split):
                pass

    def sizes(self) -> dict[str, int]:
        """Reads every file and counts each split's records. A corpus that is not on this machine gives no counts."""
        if not self._has_all_files():
            return {}

        sizes = {}
        for split in (self.splits.train, *self.splits.evaluated):
            sizes[split] = sum(1 for _ in self.read(split))
        return sizes

    def _has_all_files(self) -> bool:
        try:
            self.files()
        except UserError:
            return False
        return True

    def generate(self, workers: Workers) -> None:
        """Computes any data that is missing, such as translations, before the cache is built.

        Every process of the job makes this call. Put costly work in a `Column` and call `build_cache`, which divides
        and resumes it. `workers` keeps the processes in step around that.
        """

    def load_inputs(self, records: list[Record], device: torch.device) -> list[Record]:
        """Completes records with any costly part of `read`, such as features. Only the rank that needs them does it."""
        return records

    def references(self, split: str) -> Iterator[Record]:
        """Streams a split's records, which need have only what scoring predictions takes."""
        return self.read(split)

    def find_fault(self, split: str, stored: StoredColumn) -> Fault | None:
        """Searches this split's `stored` records for anything that an earlier release of dkd misread."""
        return None

    def overlap(self, assets: Mapping[str, Path], training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        """Returns the indices of the training samples that would leak one of the scored records.

        It compares their `overlap_keys`. Override it only to do that faster, from keys that are stored in `assets`.
        """
        if self.overlap_keys is None:
            return np.empty(0, np.int64)
        return find_overlap(training, scored, self.overlap_keys)
