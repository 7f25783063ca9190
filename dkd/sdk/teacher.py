"""A task's teacher outputs: the columns of its cache.

A column is a folder with a fingerprint of its own, and is built when a run first needs it. It reads the corpus, or
earlier columns. Sample k of every column is about the same record, and the engine joins them.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from dkd.config.recipe import Recipe
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import DataSpec, Record
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.models import hub

Assets = Mapping[str, Path]
"""By column: the folder of what a student starts from, such as a vocabulary."""
Fields = Mapping[str, Sequence[str]]
"""The columns to read, and which arrays of each."""


@dataclass(frozen=True)
class Sample:
    record: Record
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    lengths: tuple[int, ...] = ()
    """Kept in the index, so that batches are planned without reading the samples."""
    chosen: tuple[int, ...] = (0,)
    """In a batch: which of the sample's examples are in it."""


@dataclass(frozen=True)
class SplitStats:
    """What a first pass over a split found. The cache job estimates its disk space from this."""

    records: int
    members: int
    """Files in each sample: its JSON, and one for each array."""
    payload_bytes: int
    counts: Mapping[str, int] = field(default_factory=dict)
    """Of what never became a record."""


class Preprocessor(ABC):
    @abstractmethod
    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        """A sample for each record. Add to `counts` whatever is cut, unknown or left out.

        Only a column that reads the corpus may leave a record out, by giving None.
        """


class Column(ABC):
    name: str = ""
    """Of its folder, inside the cache's."""
    needs: Fields = MappingProxyType({})
    """Earlier columns. If there are any, their joined samples are this column's records."""
    needs_numbers: bool = False
    """Give each of those records its `number` in the corpus, counted from 0."""
    is_reusable: bool = False
    """Its shards may be taken from another cache in which its own settings, sources and inputs are the same."""
    needs_assets_of: Sequence[str] = ()
    """For that: the earlier columns whose assets are among its inputs."""
    dtypes: Mapping[str, str] = MappingProxyType({})
    """The stored type of an array, by name. Otherwise floats are stored as `cache.dtype`, and the rest as they are."""
    in_data_stage: bool = False
    """Build it in a stage before the teacher's, whose training reads it."""
    is_cheap: bool = False
    """Build it again when it is stale, where any other column is refused."""
    remedy: str = "Set cache.dir to a new folder, or delete this one, and run `dkd cache RECIPE`."
    """What the user is told to do when it is stale."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The recipe keys that shape the column, with their values."""

    @abstractmethod
    def sources(self, *, required: bool) -> dict[str, Source]:
        """The files and models that shape the column. If `required`, an absent one is an error."""

    @abstractmethod
    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Check and measure each split that the column holds, and write its assets."""

    @abstractmethod
    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor: ...

    def scan_share(self, index: int, count: int) -> Any:
        """Do any costly part of `scan` for one of `count` shares of the records. The ranks take a share each."""
        return None

    def scan_from_shares(self, shares: Sequence[Any], assets: Assets) -> dict[str, SplitStats]:
        """Finish the `scan`, given what `scan_share` returned for every share."""
        return self.scan(assets)

    def read(self, split: str) -> Iterator[Record]:
        """For a column that needs no other: stream a split, always in the same order."""
        raise NotImplementedError

    def read_scanned(self, split: str, assets: Assets) -> Iterator[Record]:
        """In place of `read`, for a column whose records depend on the assets that its `scan` wrote."""
        return self.read(split)

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """Look for what an earlier release got wrong, in a finished folder that such a release wrote."""
        return None

    def can_finish_earlier_folder(self, assets: Assets) -> bool:
        """Whether its records, as `scan` has just found them, line up with those of an earlier format version."""
        return True

    def optional_settings(self) -> set[str]:
        """Keys of `settings` at their defaults, and of `sources`, that a cache from before they existed may lack."""
        return set()

    def unused_settings(self, device: torch.device) -> set[str]:
        """Keys of `optional_settings` that have no effect on this device. A column that is built there omits them."""
        return set()

    def format_version(self) -> int:
        """Of a new folder. It rises where the same settings and sources now give other contents than they once did."""
        return 1

    def check(self, some_records: Callable[[int], list[Record]], assets: Assets, device: torch.device) -> None:
        """For a column that needs others: try so many training records, and refuse a fault before the long work."""

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """What is printed and kept of a split's counts."""
        return counts


@dataclass
class RecordsColumn(Column, Preprocessor):
    """A validation or test split's records as they are. No teacher reads them, so another test set reruns none."""

    is_cheap = True
    remedy = "Run `dkd cache RECIPE`, which writes it again."

    data: DataSpec
    split: str

    def __post_init__(self) -> None:
        self.name = self.name_for(self.split)

    @staticmethod
    def name_for(split: str) -> str:
        return f"records.{split}"

    def settings(self) -> dict[str, Any]:
        return self.data.settings()

    def optional_settings(self) -> set[str]:
        return self.data.optional_settings()

    def sources(self, *, required: bool) -> dict[str, Source]:
        return self.data.sources(self.split, required=required)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        sizes = [len(json.dumps(record)) for record in self.read(self.split)]
        return {self.split: SplitStats(len(sizes), 1, sum(sizes))}

    def read(self, split: str) -> Iterator[Record]:
        return self.data.read(split)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [Sample(record) for record in records]

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return self.data.find_fault(self.split, stored)


class TeacherSpec(ABC):
    recipe: Recipe
    shared_folders: Sequence[str] = ()
    """Folders in the cache whose entries are named by their content, so that a cache beside it may link to them."""

    @abstractmethod
    def columns(self) -> list[Column]:
        """Those that this recipe reads, each after those that it needs."""

    @abstractmethod
    def cache_name(self) -> tuple[str, object]:
        """A readable name, and the settings that tell this cache from others of that name."""

    def models(self) -> list[hub.Model]:
        """Those that `dkd fetch` downloads for the cache job."""
        return []

    def folder(self) -> Path:
        cache, (name, settings) = self.recipe.cache, self.cache_name()
        suffix = digests.of_values([cache.dtype, cache.shard_size, settings])[:6]
        return cache.dir if isinstance(cache.dir, Path) else Path("caches", f"{name}-{suffix}").resolve()

    def check(self, assets: Assets | None) -> None:
        """Refuse bad settings early. It is called after the downloads, and with `assets` after the data stage."""

    def training_recipe(self) -> Recipe | None:
        """Of a run of the same task whose export is the teacher, where that has to be trained first."""
        return None

    def single_folder_columns(self) -> list[Column]:
        """The training columns that the task's caches once had together in one folder, if they did."""
        return []
