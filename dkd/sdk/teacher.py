"""The teacher's side of a task: what is computed once, and stored in the cache for every student to read.

A cache is a set of columns. A column is a folder of shards with a fingerprint of its own, and is built when a run first
needs it. It is made either from the corpus or from earlier columns. Sample k of every column is about the same record,
so training joins the columns by position.

A `TeacherSpec` lists a recipe's columns. To build one, the cache job:

1. compares its `settings` and `sources` with those that are stored, and leaves a finished column alone;
2. calls `scan` in one process, to check the data, count the records and write any assets;
3. divides the records into shards, and the shards among its processes;
4. passes each shard's records to the column's `preprocessor`, and stores the samples that come back.

A column is single-device code. The job sees to several processes, resuming after a kill, and repairing damage. If the
column `is_reusable`, the job also takes every output that a nearby cache has, as `reuse.py` describes.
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
from dkd.sdk.column_options import ColumnOptions
from dkd.sdk.data import DataSpec, Record
from dkd.sdk.history import CacheHistory, ColumnHistory
from dkd.sdk.models.hub import Model
from dkd.sdk.scored_models import ScoredTeacher, UnscoredTeacher
from dkd.sdk.stored_column import Fault, StoredColumn

Assets = Mapping[str, Path]
"""Maps a column's name to its folder of assets: the files that a student starts from, such as a vocabulary."""
Fields = Mapping[str, Sequence[str]]
"""Maps the name of each column to read to the names of the arrays to read from it. Its records are always read."""


@dataclass(frozen=True)
class Sample:
    """What the cache holds for one record: a preprocessor returns it, and a collator receives it."""

    record: Record
    """The values that are stored as JSON, such as text and token ids."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The values that are stored as arrays, such as hidden states. Every sample of a split has the same names."""
    lengths: tuple[int, ...] = ()
    """The sizes that batches are planned by, such as token counts. The index has them, so planning reads no sample."""
    chosen: tuple[int, ...] = (0,)
    """The indices of the sample's examples that are in the batch, if it holds several. The loader sets this."""


@dataclass(frozen=True)
class SplitStats:
    """What `Column.scan` found in one split."""

    records: int
    """The exact number of records, by which the job divides the split into shards."""
    members: int
    """The number of files in each sample: one for its JSON, and one for each array."""
    payload_bytes: int
    """An estimate of the size of all the split's samples, by which the job refuses a disk that is too small."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many items of the corpus never became a record, by reason. They are logged, and kept with the column."""


class Preprocessor(ABC):
    """Turns records into samples. This is where a teacher runs."""

    @abstractmethod
    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        """Returns one sample for each record, in the same order.

        Args:
            records: The records of one shard. Divide them into batches that suit the teacher.
            counts: Add to this whatever is cut, unknown or left out, under a name that the user will read.

        Returns:
            The samples. A column that reads the corpus may leave a record out by returning None in its place. A
            column that has `needs` may not, since it must line up with those columns.
        """


class Column(ColumnOptions, ColumnHistory, ABC):
    """One thing to cache, such as a corpus's tokens or a teacher's logits.

    Implement `settings`, `sources`, `scan` and `preprocessor`. Then either implement `read`, to make the column from
    the corpus, or set `needs`, to make it from earlier columns.

    `ColumnOptions` has further switches, and `ColumnHistory` keeps the folders of earlier releases usable.
    """

    name: str = ""
    """The name of the column's folder inside the cache, and its key in `Assets` and `Fields`."""
    needs: Fields = MappingProxyType({})
    """The earlier columns that this one is made from. Their joined samples are its records, with the arrays as keys."""
    dtypes: Mapping[str, str] = MappingProxyType({})
    """The type to store each named array in. Other floats are stored as `cache.dtype`, and integers as they are."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the recipe keys that shape the column, with their values, which must fit in JSON.

        With `sources`, they make up its fingerprint. A key that is missing here lets a stale column be trained on, and
        a needless key makes the teacher run again for nothing.
        """

    @abstractmethod
    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns a digest of each file and model that shapes the column, under a name that messages can quote.

        Args:
            required: Whether an absent source is an error, as it is for building. Otherwise return `Source.absent()`
                for it, so that a machine with only the cache can still train.
        """

    @abstractmethod
    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Checks and measures the column's data, and returns the statistics of each split that the column holds.

        It runs in one process, before the cache's folder changes, so this is the place to refuse bad data. Write the
        column's assets into `assets[self.name]`, which is an empty folder. The other entries are earlier columns'.
        """

    @abstractmethod
    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        """Returns what makes this split's samples, with any teacher loaded on `device`.

        It is called only in a process that has shards of the split to write.
        """

    def teacher_identity(self, device: torch.device) -> object:
        """Returns all that shapes an output of a column that `is_reusable`, apart from the output's own input.

        That is the teacher's digest, its settings, and a name for the form of the outputs. It must fit in JSON. The
        default suits a column that has `needs`. One that reads the corpus overrides it, to leave out the corpus's
        files, and any setting that only selects records.
        """
        source_digests = {key: source.digest for key, source in self.sources(required=True).items()}
        return [self.name, self.format_version(), self.settings(), source_digests]

    def read(self, split: str) -> Iterator[Record]:
        """Streams a split's records, always in the same order. Only a column with no `needs` implements it."""
        raise NotImplementedError

    def check(self, some_records: Callable[[int], list[Record]], assets: Assets, device: torch.device) -> None:
        """Tries the teacher on a few records, to refuse a fault before the long work begins.

        It is called after `scan`, if no shard is finished yet. In a column that has `needs`, `some_records(n)` returns
        up to n records, spread evenly over the first split.
        """

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Returns what to log and keep of a finished split's counts. Override it to turn sums into means or shares."""
        return counts


class ParallelScanColumn(Column):
    """A column whose scan is costly, such as one that tokenizes the corpus, and so is shared among the processes.

    Implement `scan_share` and `scan_from_shares` in place of `scan`, and `read_scanned` in place of `read`.
    """

    @abstractmethod
    def scan_share(self, index: int, count: int) -> Any:
        """Scans share `index` of `count` shares of the records, and returns its findings, which must be picklable."""

    @abstractmethod
    def scan_from_shares(self, shares: Sequence[Any], assets: Assets) -> dict[str, SplitStats]:
        """Does the rest of `scan` in one process, given what `scan_share` returned for each share, in order."""

    @abstractmethod
    def read_scanned(self, split: str, assets: Assets) -> Iterator[Record]:
        """Streams a split's records as `read` does, with the help of the assets that the scan wrote."""

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        return self.scan_from_shares([self.scan_share(0, 1)], assets)


@dataclass
class RecordsColumn(Column, Preprocessor):
    """Stores the records of a validation or test split as they are.

    No teacher reads them. So when the split changes, the column is simply written again, and no teacher reruns.
    """

    is_cheap = True
    remedy = "Run `dkd cache RECIPE`, which writes it again."

    data: DataSpec
    split: str

    def __post_init__(self) -> None:
        self.name = self.name_for(self.split)

    @staticmethod
    def name_for(split: str) -> str:
        """Returns the name of the column that holds a split's records."""
        return f"records.{split}"

    def settings(self) -> dict[str, Any]:
        return self.data.settings()

    def sources(self, *, required: bool) -> dict[str, Source]:
        return self.data.sources(self.split, required=required)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        sizes = [len(json.dumps(record)) for record in self.read(self.split)]
        return {self.split: SplitStats(records=len(sizes), members=1, payload_bytes=sum(sizes))}

    def read(self, split: str) -> Iterator[Record]:
        return self.data.read(split)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [Sample(record) for record in records]

    def optional_settings(self) -> set[str]:
        return self.data.optional_settings()

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return self.data.find_fault(self.split, stored)


class TeacherSpec(CacheHistory, ABC):
    """Says which columns a recipe's cache has, and where that cache is.

    Set `recipe`, and implement `columns` and `cache_name`. `CacheHistory` keeps the caches of earlier releases usable.
    """

    recipe: Recipe

    @abstractmethod
    def columns(self) -> list[Column]:
        """Returns the columns that this recipe reads, each after the columns that it needs.

        Leave out a column that no loss of the recipe reads. A later recipe that does read it adds it to the same cache.
        """

    @abstractmethod
    def cache_name(self) -> tuple[str, object]:
        """Returns a readable name for the cache, and the settings that tell it from other caches of that name.

        Recipes that return the same pair share a folder, unless they set `cache.dir`. The settings must fit in JSON.
        """

    def models(self) -> list[Model]:
        """Returns the models that the columns load, for `dkd fetch` to download."""
        return []

    def folder(self) -> Path:
        """Returns the cache's usual folder: `cache.dir`, or else one in `caches/` that is named after `cache_name`."""
        cache = self.recipe.cache
        name, settings = self.cache_name()
        if isinstance(cache.dir, Path):
            return cache.dir
        suffix = digests.of_values([cache.dtype, cache.shard_size, settings])[:6]
        return Path("caches", f"{name}-{suffix}").resolve()

    def check(self, assets: Assets | None) -> None:
        """Refuses bad settings before the long work, by raising a `UserError`.

        It is called with None once the models are downloaded. If any columns are `in_data_stage`, it is called again
        once they are built, with their assets.
        """

    def scored_teacher(self) -> ScoredTeacher | UnscoredTeacher | None:
        """Returns the teacher for the table that ends a run, or None if the recipe learns from no teacher."""
        return None

    def training_recipe(self) -> Recipe | None:
        """Returns the recipe that trains the teacher, or None if the teacher is not trained or fine-tuned.

        The recipe belongs to the same task. It runs first, and the teacher's columns then load its export.
        """
        return None
