"""Gives a task a read-only view of a column on disk, which shows no manifest, index or shard."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dkd.cache.format import ASSETS, MANIFEST, REVISION, STARTED, Manifest, Started, read_manifest, stored_inputs
from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.stored_column import StoredColumn

_RECORDS_PER_READ = 256


def open_column(folder: Path) -> StoredColumn:
    """Opens the column in `folder`, as it is now. The folder may be unfinished or absent: see `is_finished`.

    A column's folder is `cache_folder / column.name`, which is also the parent of `assets[column.name]`.
    """
    cache = CacheColumns(folder)
    if (folder / MANIFEST).exists():
        cache.manifests[""] = read_manifest(folder)
    return ColumnView(cache, name="")


@dataclass(frozen=True)
class ColumnView(StoredColumn):
    """Reads one column of a cache."""

    cache: CacheColumns
    name: str
    joined_with: Sequence[str] = ()
    """Other columns of the cache, whose keys are added to each record."""

    @property
    def is_finished(self) -> bool:
        return self.name in self.cache.manifests

    @property
    def assets(self) -> Path:
        return self.cache.folder / self.name / ASSETS

    @property
    def sources(self) -> dict[str, Source]:
        if self.is_finished:
            return self._manifest().ingredients.sources
        inputs = stored_inputs(self.cache.folder / self.name)
        return inputs.sources if inputs else {}

    @property
    def settings(self) -> dict[str, Any]:
        return self._manifest().ingredients.settings

    @property
    def splits(self) -> dict[str, list[str]]:
        return {name: split.fields for name, split in self._manifest().splits.items()}

    @property
    def format_version(self) -> int:
        if not self.is_finished:
            with suppress(FileNotFoundError):
                return Started.read(self.cache.folder / self.name / STARTED).ingredients.format_version
        return self._manifest().ingredients.format_version

    @property
    def predates_fault_checks(self) -> bool:
        return self._manifest().ingredients.revision < REVISION

    @property
    def needed(self) -> dict[str, StoredColumn]:
        return {name: ColumnView(self.cache, self.cache.holder_of(name)) for name in self.joined_with}

    @property
    def content_digest(self) -> str:
        return digests.of_values(shard.sha256 for shard in self._manifest().shards())

    def records(self, split: str, arrays: Sequence[str] = ()) -> Iterator[Record]:
        self._refuse_unfinished()
        fields: dict[str, Sequence[str]] = {}
        own_arrays = list(arrays)
        for name, column in self.needed.items():
            fields[name] = [array for array in own_arrays if array in column.splits[split]]
            own_arrays = [array for array in own_arrays if array not in fields[name]]
        fields[self.name] = own_arrays
        return JoinedReader(self.cache, split, fields).stream(_RECORDS_PER_READ)

    def _manifest(self) -> Manifest:
        self._refuse_unfinished()
        return self.cache.manifests[self.name]

    def _refuse_unfinished(self) -> None:
        """Refuses a column that is still unfinished. If it was finished after it was opened, its manifest is added."""
        if not self.is_finished:
            self.cache.manifests[self.name] = read_manifest(self.cache.folder / self.name)
