"""Finds the nearby columns that hold outputs of a column's teacher.

There are three kinds. A finished column that is marked with the same `teacher_identity` has a file of keys. An
unfinished one has a file for each finished shard. Any other is offered to `Column.earlier_outputs`, which is how the
caches of earlier releases serve.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dkd.cache.fingerprint import needed_columns
from dkd.cache.format import (
    BUILD,
    MANIFEST,
    RECEIPTS,
    STARTED,
    Manifest,
    Shard,
    Split,
    Started,
    journals_in,
    keys_name,
    shard_index_path,
    shard_keys_path,
)
from dkd.cache.inspection import is_intact
from dkd.cache.joined import CacheColumns
from dkd.cache.keys import key_rows
from dkd.cache.neighbours import nearby_caches
from dkd.cache.reader import SplitReader
from dkd.cache.stored import ColumnView
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import atomic_write
from dkd.reporting.progress import log
from dkd.sdk.reuse import hash_key
from dkd.sdk.stored_column import StoredColumn
from dkd.sdk.teacher import Column


def identity_digest(column: Column, device: torch.device) -> str | None:
    """Returns the digest of the column's `teacher_identity`, or None if the column is not reusable."""
    if not column.is_reusable:
        return None
    return digests.of_values([column.teacher_identity(device)])


class Stamp(NamedTuple):
    """A column's manifest or a shard's receipt, with the time at which it was written."""

    path: Path
    written_at: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        return cls(path, path.stat().st_mtime_ns)

    def is_current(self) -> bool:
        """Returns whether the file has been neither deleted nor written again."""
        with suppress(OSError):
            return self == Stamp.of(self.path)
        return False


@dataclass
class EarlierSplit:
    """Stored samples that outputs may be taken from: a split of a finished column, or a shard of an unfinished one."""

    folder: Path
    name: str
    """The name of the split."""
    split: Split
    stamp: Stamp
    """The file that `split` was read from. A user may remove a cache during a long job, and build another there."""
    keys_path: Path | None
    """The file of its keys. A column of another form has none, until `derive_keys` writes one."""
    column: ColumnView | None = None
    """The column, if it is finished."""
    is_of_other_form: bool = False
    """Whether it has to be read through `Column.earlier_outputs`."""

    def keys(self) -> np.ndarray:
        assert self.keys_path
        return np.load(self.keys_path, mmap_mode="r")

    def reader(self) -> SplitReader:
        if self.column:
            return SplitReader(self.folder, self.name, self.split)
        index = np.load(shard_index_path(self.folder, self.split.shards[0].name))
        index["shard"] = 0  # To this reader, the shard is the whole split.
        return SplitReader(self.folder, self.name, self.split, index=index)

    def derive_keys(self, column: Column, device: torch.device, identity: str, path: Path) -> None:
        """Works out the keys of a column of another form from the inputs that it holds, and writes them to `path`."""
        assert self.column
        earlier_outputs = column.earlier_outputs(self.column, device)
        assert earlier_outputs

        def hashed_keys() -> Iterator[list[bytes | None]]:
            try:
                for keys in earlier_outputs.keys(self.name):
                    yield [None if key is None else hash_key(identity, key) for key in keys]
            except (UserError, OSError) as error:
                log.warning(f"Only a part of {self.folder} can be reused. {error}")

        with atomic_write(path) as scratch, scratch.open("wb") as file:
            np.save(file, key_rows(hashed_keys()))
        self.keys_path = path


@dataclass
class NearbyColumns:
    """What the caches nearby have for one column. The main rank finds it, and sends it to the others."""

    identity: str | None
    """The digest of the column's `teacher_identity`, if the column is reusable."""
    splits: list[EarlierSplit] = field(default_factory=list)
    """The samples that outputs may be taken from, with those to prefer first."""
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """Every finished shard, index and asset nearby, by its checksum."""
    shard_names: set[str] = field(default_factory=set)
    """The names of the shards in this column's earlier versions."""
    journals: list[Path] = field(default_factory=list)
    """The journals of the columns that have the same teacher."""

    @classmethod
    def find(cls, column: Column, cache_folder: Path, cache: Cache, device: torch.device) -> "NearbyColumns":
        nearby = cls(identity_digest(column, device))
        if not cache.reuse:
            return nearby

        for folder, name in _column_folders(cache_folder):
            if folder / name == cache_folder / column.name:
                continue
            with suppress(UserError, OSError):  # It may be damaged, another user's, or another program's.
                if (folder / name / MANIFEST).exists():
                    nearby._add_finished(column, folder, name, device)
                else:
                    nearby._add_unfinished(folder / name)

        nearby.splits = [earlier for earlier in nearby.splits if _has_wanted_types(earlier.split, column, cache)]
        nearby.splits.sort(key=lambda earlier: earlier.is_of_other_form)
        return nearby

    def finished_sources(self) -> list[StoredColumn]:
        """Returns each finished column that outputs may be taken from."""
        columns = {earlier.folder: earlier.column for earlier in self.splits if earlier.column}
        return list(columns.values())

    def _add_finished(self, column: Column, cache_folder: Path, name: str, device: torch.device) -> None:
        folder = cache_folder / name
        stamp = Stamp.of(folder / MANIFEST)
        manifest = Manifest.read(folder / MANIFEST)
        for file, sha256 in manifest.checksums().items():
            self.files[sha256].append(folder / file)
        if not self.identity:
            return

        view = _with_needed_columns(cache_folder, name, manifest)
        has_keys = manifest.ingredients.teacher_identity == self.identity
        if has_keys:
            self.journals += journals_in(folder)
        if not has_keys and not (view and column.earlier_outputs(view, device)):
            return
        if not all(is_intact(folder / file, sha256) for file, sha256 in manifest.files.items()):
            log.warning(f"{folder} has a damaged index or asset, and so is not reused.")
            return

        view = view or ColumnView(CacheColumns(cache_folder, {name: manifest}), name)
        for split_name, split in manifest.splits.items():
            if not has_keys:
                self.splits.append(EarlierSplit(folder, split_name, split, stamp, None, view, is_of_other_form=True))
            elif keys_name(split_name) in manifest.files:
                keys_path = folder / keys_name(split_name)
                self.splits.append(EarlierSplit(folder, split_name, split, stamp, keys_path, view))
        if name == column.name:
            self.shard_names.update(shard.name for shard in manifest.shards())

    def _add_unfinished(self, folder: Path) -> None:
        if not self.identity or Started.read(folder / STARTED).ingredients.teacher_identity != self.identity:
            return
        self.journals += journals_in(folder)
        for path in sorted((folder / BUILD).glob(RECEIPTS)):
            with suppress(ValueError):  # The receipt is damaged.
                stamp = Stamp.of(path)
                shard = Shard.model_validate_json(path.read_bytes())
                keys_path = shard_keys_path(folder, shard.name)
                if keys_path.exists() and shard_index_path(folder, shard.name).exists():
                    split_name = shard.name.rpartition("-")[0]
                    self.splits.append(EarlierSplit(folder, split_name, Split.from_shards([shard]), stamp, keys_path))
                    self.files[shard.sha256].append(folder / shard.name)


def _column_folders(cache_folder: Path) -> list[tuple[Path, str]]:
    """Returns the cache and the name of every column nearby, the newest first. It shares the most with a new one."""
    times = {}
    for cache in nearby_caches(cache_folder):
        for marker in (STARTED, MANIFEST):
            with suppress(OSError):
                if (cache / marker).exists():
                    times[cache, ""] = (cache / marker).stat().st_mtime_ns
                for path in cache.glob(f"[!.]*/{marker}"):
                    times[cache, path.relative_to(cache).parts[0]] = path.stat().st_mtime_ns
    return sorted(times, key=lambda column: times[column], reverse=True)


def _with_needed_columns(cache_folder: Path, name: str, manifest: Manifest) -> ColumnView | None:
    """Returns a view of a column with those that it was made from, or None if any of them is gone or was replaced."""
    cache = CacheColumns(cache_folder, {name: manifest})
    fingerprints = needed_columns(manifest.ingredients)
    for needed_name, fingerprint in fingerprints.items():
        # A column that has no folder of its own is in the cache's root folder.
        holder = needed_name if (cache_folder / needed_name).is_dir() else ""
        try:
            cache.manifests[holder] = Manifest.read(cache_folder / holder / MANIFEST)
        except (UserError, OSError):
            return None
        if cache.manifests[holder].fingerprint != fingerprint:
            return None
    return ColumnView(cache, name, joined_with=list(fingerprints))


def _has_wanted_types(split: Split, column: Column, cache: Cache) -> bool:
    """Returns whether no array is stored with fewer digits than the column would store it with."""
    for shard in split.shards:
        for name, stats in shard.fields.items():
            stored_type = np.dtype(stats.dtype)
            wanted_type = np.dtype(column.dtypes.get(name, cache.dtype))
            if stored_type.kind == "f" and stored_type.itemsize < wanted_type.itemsize:
                return False
    return True
