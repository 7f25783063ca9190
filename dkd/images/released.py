"""Reads the regions that earlier releases stored, for the photographs that they can be shown to come from.

Such a column has no digest of each photograph, but one of their whole folder. So it is used only if that folder is
unchanged, or has only gained photographs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from dkd.cache.format import MANIFEST
from dkd.images.photographs import Photographs, extractor_source
from dkd.images.regions import ImageRecord, Regions, regions_in
from dkd.sdk.history import EarlierOutputs
from dkd.sdk.models import hub
from dkd.sdk.stored_column import StoredColumn
from dkd.sdk.teacher import Sample
from dkd.standalone.pixels import is_stretched

_SOURCE_KEYS = (("data.images", "data.extractor"), ("the photographs", "the extractor"))
"""The names of the two sources: in a VQA cache, and in a folder of features."""


@dataclass
class ReleasedPhotographs:
    """Finds the photographs that a stored column of regions was computed from, among today's."""

    stored: StoredColumn
    photographs: Photographs

    def path_of(self, record: ImageRecord) -> Path | None:
        """Returns the photograph of a stored record, or None if it may have changed or was read in another way."""
        path = self._unchanged_paths.get(_name_of(record))
        if path and self.stored.format_version == 1 and is_stretched(path):
            return None
        return path

    @cached_property
    def _unchanged_paths(self) -> dict[str, Path]:
        """The photographs that make up the stored digest, by name. It is empty if none can be found that do."""
        sources = self.stored.sources
        stored_digests = [sources[key].digest for key, _ in _SOURCE_KEYS if key in sources]
        for paths in self._possible_folders():
            if self.photographs.digest_of(paths.values()) in stored_digests:
                return paths
        return {}

    def _possible_folders(self) -> Iterator[dict[str, Path]]:
        """Yields guesses at what the folder held: every photograph, those older than the column, or those in it."""
        paths = {record["name"]: record["path"] for record in self.photographs.find(self.photographs.everything())}
        yield paths

        written_at = (self.stored.assets.parent / MANIFEST).stat().st_mtime_ns
        yield {name: path for name, path in paths.items() if path.stat().st_ctime_ns <= written_at}

        stored_names: set[str] = set()
        for split in self.stored.splits:
            stored_names.update(map(_name_of, self.stored.records(split)))
        yield {name: path for name, path in paths.items() if name in stored_names}


def _name_of(record: ImageRecord) -> str:
    return str(record.get("name", record["image"]))


class ReleasedRegions(ReleasedPhotographs, EarlierOutputs):
    """Gives each of a stored column's regions the digest of its photograph as a key."""

    @classmethod
    def find(cls, stored: StoredColumn, photographs: Photographs) -> Self | None:
        """Returns a reader if the column holds regions from the same extractor."""
        # A column of what sentences retrieve has the same sources, and holds no regions.
        if not all("boxes" in arrays for arrays in stored.splits.values()):
            return None

        for _, extractor_key in _SOURCE_KEYS:
            if extractor_key in stored.sources:
                current_digests = hub.digests_across_releases(
                    lambda: extractor_source(photographs.extractor, required=True).digest
                )
                if stored.sources[extractor_key].digest in current_digests:
                    return cls(stored, photographs)
        return None

    def keys(self, split: str) -> Iterator[list[str | None]]:
        if not self._unchanged_paths:
            return
        for record in self.stored.records(split):
            path = self.path_of(record)
            yield [self.photographs.file_digest(path) if path else None]

    def outputs(self, sample: Sample) -> list[Regions]:
        return [regions_in(sample)]
