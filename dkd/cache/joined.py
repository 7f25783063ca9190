"""A recipe's cache as a whole: its finished columns, and their samples joined by key."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from dkd.cache.fingerprint import Stale, as_stored, fingerprint_inputs, refuse_stale
from dkd.cache.format import ASSETS, MANIFEST, Manifest, Unbuilt, damaged, read_manifest
from dkd.cache.layout import cache_folder, columns_of
from dkd.cache.reader import SplitReader
from dkd.cache.remote import Range, Remote
from dkd.config.recipe import Recipe
from dkd.io import digests
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets, Column, Fields, Sample


class _Assets(dict[str, Path]):
    def __missing__(self, name: str) -> Path:
        return dict(self)[""]


@dataclass(frozen=True)
class CacheColumns:
    folder: Path
    manifests: dict[str, Manifest] = field(default_factory=dict)
    remote: Remote | None = None
    """Where the shards are, if not in the folder."""

    @property
    def fingerprint(self) -> str:
        """Of these columns alone: others in the folder do not bind a run."""
        each = {name: manifest.fingerprint for name, manifest in self.manifests.items()}
        return each[""] if list(each) == [""] else digests.of_values([each])

    @property
    def assets(self) -> Assets:
        return _Assets({name: self.folder / name / ASSETS for name in self.manifests})

    def holder_of(self, name: str) -> str:
        """A column that has no folder of its own is in the cache's single folder."""
        return name if name in self.manifests else ""

    def reader(self, name: str, split: str) -> SplitReader:
        remote = self.remote / name if self.remote else None
        return SplitReader(self.folder / name, split, self.manifests[name].splits[split], remote)

    def stored(self, split: str) -> Fields:
        return {name: one.splits[split].fields for name, one in self.manifests.items() if split in one.splits}


class JoinedReader:
    def __init__(self, columns: CacheColumns, split: str, fields: Fields) -> None:
        self.cache, self.fields = columns, fields
        self.readers = {name: columns.reader(name, split) for name in self._by_folder(fields)}
        self.shard_samples = [shard.samples for shard in next(iter(self.readers.values())).split.shards]
        each = [reader.index["lengths"] for reader in self.readers.values()]
        self._lengths = each[0] if len(each) == 1 else np.hstack(each)

    def _by_folder(self, fields: Fields) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, arrays in fields.items():
            found.setdefault(self.cache.holder_of(name), []).extend(arrays)
        return found

    def __len__(self) -> int:
        return sum(self.shard_samples)

    def lengths(self) -> np.ndarray:
        """samples × the kinds of every part"""
        return self._lengths

    def read(
        self,
        rows: Sequence[int],
        fields: Fields | None = None,
        chosen: Iterable[tuple[int, ...]] | None = None,
        unused_columns: Callable[[Sample], Container[str]] = lambda _: (),
    ) -> list[Sample]:
        """With only these `fields`, if given, and without each sample's `unused_columns`."""
        lengths = map(tuple, self._lengths[list(rows)].tolist())
        samples = [Sample({}, {}, *known) for known in zip(lengths, chosen or repeat((0,)), strict=False)]
        unused = list(map(unused_columns, samples))
        # Where two columns have a key, the first one's value stands.
        for name, wanted in reversed(self._by_folder(self.fields if fields is None else fields).items()):
            places = [place for place, columns in enumerate(unused) if name not in columns]
            read = self.readers[name].read([rows[one] for one in places], wanted)
            for place, column in zip(places, read, strict=True):
                samples[place].record.update(column.record)
                samples[place].arrays.update(column.arrays)
        return samples

    def records(self, rows: Sequence[int]) -> list[Record]:
        return [sample.record | sample.arrays for sample in self.read(rows)]

    def stream(self, size: int) -> Iterator[Record]:
        """Every record, read `size` at a time."""
        for chunk in self.chunks(size, 0, 1):
            yield from chunk
            Progress.moved()

    def chunks(self, size: int, first: int, every: int) -> Iterator[list[Record]]:
        """Of the chunks of `size` records, the `first` and `every` so many after it."""
        for start in range(first * size, len(self), every * size):
            yield self.records(range(start, min(start + size, len(self))))


def check_cache(task: Task[Any], only: Sequence[Column] | None = None, *, is_quiet: bool = False) -> CacheColumns:
    """The recipe's columns, once they are known to be finished, current and complete."""
    columns = _no_columns(task)
    absent = [key for column in only or columns_of(task) for key in _add_checked(task, column, columns)]
    if absent and not is_quiet:
        names = ", ".join(dict.fromkeys(absent))
        log.warning(f"Going by the cache's manifest for what is not on this machine: {names}.")
    return columns


def current_columns(task: Task[Any]) -> CacheColumns:
    """Those of the recipe's columns that are finished, current and complete. The cache may lack the others."""
    columns = _no_columns(task)
    for column in columns_of(task):
        if all(columns.holder_of(name) in columns.manifests for name in column.needs):
            with suppress(Unbuilt, Stale):
                _add_checked(task, column, columns)
    return columns


def _no_columns(task: Task[Any]) -> CacheColumns:
    url = task.recipe.cache.url
    return CacheColumns(cache_folder(task), remote=Remote(url) if url else None)


def _add_checked(task: Task[Any], column: Column, columns: CacheColumns) -> list[str]:
    """Returns the column's sources that are not on this machine."""
    place = (columns.remote or columns.folder) / column.name
    wanted = fingerprint_inputs(column, task.recipe.cache, columns.manifests, required=False)
    manifest = read_manifest(place) if isinstance(place, Path) else place.manifest()
    wanted = as_stored(wanted, manifest.ingredients, column)
    try:
        refuse_stale(place, manifest.ingredients, wanted, column.remedy)
    except Stale as stale:
        raise (Unbuilt if column.is_cheap else Stale)(str(stale)) from None

    if isinstance(place, Path):
        _check_files(place, manifest)
    else:
        _check_shard_ends(place, manifest)
    columns.manifests[column.name] = manifest
    return [key for key, source in wanted.sources.items() if source.digest is None]


def is_from_same_data(task: Task[Any], earlier: Recipe, fingerprint: str) -> bool | None:
    """Whether the task's corpus and teacher are those that an `earlier` recipe's cache had, with this fingerprint.

    None where neither's cache is there to tell.
    """
    with suppress(Unbuilt, Stale):  # The job itself says that its own cache is stale.
        return check_cache(task, is_quiet=True).fingerprint == fingerprint
    if not isinstance(earlier.cache.dir, Path) or earlier.cache.dir == cache_folder(task):
        return None
    cache = task.recipe.cache.model_copy(update={"dir": earlier.cache.dir})
    with_earlier_cache = type(task)(task.recipe.model_copy(update={"cache": cache}))
    try:
        return check_cache(with_earlier_cache, is_quiet=True).fingerprint == fingerprint or None
    except Stale:
        stored = stored_columns(with_earlier_cache)
        return False if stored and stored.fingerprint == fingerprint else None
    except Unbuilt:
        return None


def stored_columns(task: Task[Any]) -> CacheColumns | None:
    """The finished columns in the recipe's cache folder, whatever they were made from."""
    folder, names = cache_folder(task), [column.name for column in columns_of(task)]
    if not all((folder / name / MANIFEST).exists() for name in names):
        return None
    return CacheColumns(folder, {name: read_manifest(folder / name) for name in names})


def _check_files(folder: Path, manifest: Manifest) -> None:
    sizes = {shard.name: shard.bytes for shard in manifest.shards()}
    for name in (*manifest.files, *sizes):
        path = folder / name
        if not path.is_file():
            raise damaged(path, "missing")
        if path.stat().st_size != sizes[name] if name in sizes else digests.remembered(path) != manifest.files[name]:
            raise damaged(path, "damaged")


def _check_shard_ends(remote: Remote, manifest: Manifest) -> None:
    ends = [Range(shard.name, shard.bytes - 1, 1) for shard in manifest.shards()]
    for end, found in zip(ends, remote.read(ends), strict=True):
        if not found:
            raise damaged(remote / end.name, "cut short")
