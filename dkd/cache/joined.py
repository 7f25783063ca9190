"""Opens a recipe's cache as a whole: checks that its columns are current, and joins their samples."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from dkd.cache import upgrade
from dkd.cache.fingerprint import StaleCache, fingerprint_inputs, refuse_stale, settings_of, source_key_of
from dkd.cache.format import ASSETS, MANIFEST, FingerprintInputs, Manifest, UnbuiltCache, damage_error, read_manifest
from dkd.cache.layout import cache_folder, columns_of
from dkd.cache.reader import SplitReader
from dkd.cache.remote import ByteRange, Remote
from dkd.config.recipe import Cache
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets, Column, Fields, Sample

NEW_VERSION_ADVICE = "Run `dkd cache RECIPE`, which writes a new version of it and reuses what it can."
_UPLOAD_ADVICE = (
    "Run `dkd cache RECIPE cache.dir=FOLDER` on a copy of it, upload the new version's folder, and set cache.dir to "
    "that folder's URL."
)


class _AssetFolders(dict[str, Path]):
    """Maps each column to its assets. A column without a separate folder gets the root folder's assets."""

    def __missing__(self, name: str) -> Path:
        if "" not in self:
            raise KeyError(name)
        return self[""]


@dataclass(frozen=True)
class CacheColumns:
    """The finished columns of one cache that a job uses. The folder may hold others too."""

    folder: Path
    manifests: dict[str, Manifest] = field(default_factory=dict)
    """The manifest of each column, by its name. A column in the cache's root folder has the name ""."""
    remote: Remote | None = None
    """Where the shards are, if they are not in the folder."""

    @property
    def fingerprint(self) -> str:
        """The fingerprint of these columns together. Other columns in the folder do not bind a run."""
        fingerprints = {name: manifest.fingerprint for name, manifest in self.manifests.items()}
        if list(fingerprints) == [""]:
            return fingerprints[""]
        return digests.of_values([fingerprints])

    @property
    def assets(self) -> Assets:
        return _AssetFolders({name: self.folder / name / ASSETS for name in self.manifests})

    def holder_of(self, name: str) -> str:
        """Returns the name of the folder that holds a column: the column's name, or "" for the cache's root folder."""
        return name if name in self.manifests else ""

    def reader(self, name: str, split: str) -> SplitReader:
        remote = self.remote / name if self.remote else None
        return SplitReader(self.folder / name, split, self.manifests[name].splits[split], remote)

    def stored_fields(self, split: str) -> Fields:
        """Returns the names of all the stored arrays, by column, for the columns that have this split."""
        fields = {}
        for name, manifest in self.manifests.items():
            if split in manifest.splits:
                fields[name] = manifest.splits[split].fields
        return fields


class JoinedReader:
    """Reads one split of the columns in `fields`, and joins each row's samples into one."""

    def __init__(self, columns: CacheColumns, split: str, fields: Fields) -> None:
        self.cache = columns
        self.fields = fields
        self.readers = {name: columns.reader(name, split) for name in self._group_by_folder(fields)}

        first_reader = next(iter(self.readers.values()))
        self.shard_samples = [shard.samples for shard in first_reader.split.shards]
        """The number of samples in each shard, which is the same in every column."""

        column_lengths = [reader.index["lengths"] for reader in self.readers.values()]
        # A lone column's lengths stay memory-mapped, where `hstack` would copy them. The shape is [samples, lengths].
        self._lengths = column_lengths[0] if len(column_lengths) == 1 else np.hstack(column_lengths)

    def __len__(self) -> int:
        return sum(self.shard_samples)

    def lengths(self) -> np.ndarray:
        """Returns the `lengths` of every sample, with the columns' lengths side by side: [samples, lengths]."""
        return self._lengths

    def read(
        self,
        rows: Sequence[int],
        fields: Fields | None = None,
        chosen: Iterable[tuple[int, ...]] | None = None,
        unused_columns: Callable[[Sample], Container[str]] = lambda _: (),
    ) -> list[Sample]:
        """Returns the joined samples at these rows.

        Args:
            rows: The samples' positions in the split.
            fields: What to read, if that is less than the reader was opened with.
            chosen: For each row, which of the sample's examples are in the batch. By default it is the first.
            unused_columns: Returns the columns that need not be read for a sample, given only its `lengths` and
                `chosen`.
        """
        row_lengths = self._lengths[list(rows)].tolist()
        samples = [
            Sample(record={}, arrays={}, lengths=tuple(lengths), chosen=example_indices)
            for lengths, example_indices in zip(row_lengths, chosen or repeat((0,)), strict=False)
        ]
        unused_by_sample = [unused_columns(sample) for sample in samples]
        arrays_by_folder = self._group_by_folder(self.fields if fields is None else fields)

        # The columns are merged from last to first, so where two have the same key, the first column's value stands.
        for name, array_names in reversed(arrays_by_folder.items()):
            positions = [position for position, unused in enumerate(unused_by_sample) if name not in unused]
            column_samples = self.readers[name].read([rows[position] for position in positions], array_names)
            for position, column_sample in zip(positions, column_samples, strict=True):
                samples[position].record.update(column_sample.record)
                samples[position].arrays.update(column_sample.arrays)
        return samples

    def records(self, rows: Sequence[int]) -> list[Record]:
        """Returns the joined records at these rows, with their arrays among their keys."""
        return [sample.record | sample.arrays for sample in self.read(rows)]

    def stream(self, size: int) -> Iterator[Record]:
        """Yields every record, reading `size` at a time."""
        for chunk in self.chunks(size, first_chunk=0, step=1):
            yield from chunk
            # This tells the watchdog that a long read is no stall.
            Progress.moved()

    def chunks(self, size: int, first_chunk: int, step: int) -> Iterator[list[Record]]:
        """Divides the records into chunks of `size`, and yields the chunks `[first_chunk::step]`."""
        for start in range(first_chunk * size, len(self), step * size):
            stop = min(start + size, len(self))
            yield self.records(range(start, stop))

    def _group_by_folder(self, fields: Fields) -> dict[str, list[str]]:
        """Returns the names of the arrays to read, by the folder that holds their column.

        That is the column's own folder, or "" for the columns that an earlier release stored together in the root
        folder.
        """
        arrays_by_folder: dict[str, list[str]] = {}
        for name, array_names in fields.items():
            arrays_by_folder.setdefault(self.cache.holder_of(name), []).extend(array_names)
        return arrays_by_folder


def check_cache(task: Task[Any], only: Sequence[Column] | None = None, *, is_quiet: bool = False) -> CacheColumns:
    """Returns the recipe's columns, or just those in `only`, once they are known to be finished, current and complete.

    A source that is not on this machine cannot be checked. That earns a warning, unless `is_quiet` is set.

    Raises:
        UnbuiltCache: If the cache job can make, finish or repair a column.
        StaleCache: If a column was made from other things than the recipe names.
    """
    cache = _empty_cache(task)
    absent_sources = []
    for column in only or columns_of(task):
        absent_sources += _check_and_add(task, column, cache)

    if absent_sources and not is_quiet:
        names = ", ".join(dict.fromkeys(absent_sources))
        log.warning(f"Going by the cache's manifest for what is not on this machine: {names}.")
    return cache


def current_columns(task: Task[Any]) -> CacheColumns:
    """Returns the recipe's columns that are finished, current and complete, and passes over the others."""
    cache = _empty_cache(task)
    for column in columns_of(task):
        # A column can be checked only if the columns that it needs have passed.
        if all(cache.holder_of(name) in cache.manifests for name in column.needs):
            with suppress(UnbuiltCache, StaleCache):
                _check_and_add(task, column, cache)
    return cache


def stored_columns(task: Task[Any]) -> CacheColumns | None:
    """Returns the recipe's columns, whatever they were made from, or None if any is not finished."""
    folder = cache_folder(task)
    names = [column.name for column in columns_of(task)]
    if not all((folder / name / MANIFEST).exists() for name in names):
        return None
    return CacheColumns(folder, {name: read_manifest(folder / name) for name in names})


def _empty_cache(task: Task[Any]) -> CacheColumns:
    url = task.recipe.cache.url
    return CacheColumns(cache_folder(task), remote=Remote(url) if url else None)


def _check_and_add(task: Task[Any], column: Column, cache: CacheColumns) -> list[str]:
    """Checks a column and adds it to `cache`. Returns the keys of its sources that are not on this machine."""
    location = (cache.remote or cache.folder) / column.name
    manifest = read_manifest(location) if isinstance(location, Path) else location.manifest()
    settings = task.recipe.cache
    advice = _UPLOAD_ADVICE if cache.remote else NEW_VERSION_ADVICE
    if settings.pinned:
        wanted = _pinned_inputs(column, settings, manifest.ingredients, cache)
        advice = "With cache.pinned=true, only files and models may differ."
    else:
        wanted = fingerprint_inputs(column, settings, cache.manifests, required=False)
    wanted = upgrade.as_stored(wanted, manifest.ingredients, column)
    refuse_stale(location, manifest.ingredients, wanted, advice)

    if isinstance(location, Path):
        _check_local_files(location, manifest)
    else:
        _check_remote_shards(location, manifest)
    cache.manifests[column.name] = manifest
    return [key for key, source in wanted.sources.items() if source.is_absent]


def _pinned_inputs(
    column: Column, settings: Cache, stored: FingerprintInputs, cache: CacheColumns
) -> FingerprintInputs:
    """Returns the column's settings and the columns that it needs as they are now, with its stored files and models."""
    sources = dict(stored.sources)
    for name in column.needs:
        sources[source_key_of(name)] = Source(cache.manifests[cache.holder_of(name)].fingerprint)
    return FingerprintInputs(settings=settings_of(column, settings), sources=sources)


def _check_local_files(folder: Path, manifest: Manifest) -> None:
    """Checks indexes and assets by checksum, and shards only by size, since each sample is checked as it is read."""
    shard_sizes = {shard.name: shard.bytes for shard in manifest.shards()}
    for name in (*manifest.files, *shard_sizes):
        path = folder / name
        if not path.is_file():
            raise damage_error(path, "missing")

        if name in shard_sizes:
            is_sound = path.stat().st_size == shard_sizes[name]
        else:
            is_sound = digests.cached_file_digest(path) == manifest.files[name]
        if not is_sound:
            raise damage_error(path, "damaged")


def _check_remote_shards(remote: Remote, manifest: Manifest) -> None:
    """Checks that each shard was uploaded whole, by reading its last byte."""
    last_bytes = [ByteRange(shard.name, start=shard.bytes - 1, size=1) for shard in manifest.shards()]
    for byte_range, content in zip(last_bytes, remote.read(last_bytes), strict=True):
        if not content:
            raise damage_error(remote / byte_range.name, "cut short")
