"""Takes a teacher's work from a neighbouring cache, where the teacher had the very same inputs.

VQA's columns hold all their splits, so another test set makes another cache. Its training shards are usually the same.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dkd.cache.format import ASSETS, FingerprintInputs, Manifest, Shard, read_manifest
from dkd.cache.inspection import is_intact
from dkd.cache.joined import CacheColumns
from dkd.errors import UserError
from dkd.sdk.teacher import Column

Names = Iterable[str]


def neighbours(cache: CacheColumns, names: Names) -> Iterator[CacheColumns]:
    """The other caches in the same folder that have these columns."""
    names = list(names)
    for folder in sorted(cache.folder.parent.glob("*")):
        found = None
        with suppress(UserError, OSError):  # Most folders are no such cache, and some may be another user's.
            found = CacheColumns(folder, {name: read_manifest(folder / name) for name in names})
        if found and folder != cache.folder:
            yield found


def have_same(one: CacheColumns, other: CacheColumns, split: str, names: Names, with_assets: Names) -> bool:
    """Whether the split is the same in these columns of two caches, byte for byte."""

    def shards(manifest: Manifest) -> list[str] | None:
        return [shard.sha256 for shard in manifest.splits[split].shards] if split in manifest.splits else None

    def assets(manifest: Manifest) -> dict[str, str]:
        return {name: sha256 for name, sha256 in manifest.files.items() if name.startswith(f"{ASSETS}/")}

    compared = [*((shards, name) for name in names), *((assets, name) for name in with_assets)]
    return all(checksums(one.manifests[name]) == checksums(other.manifests[name]) for checksums, name in compared)


def take_shards(column: Column, wanted: FingerprintInputs, cache: CacheColumns) -> list[Shard]:
    """Puts the shards that need not be computed again into the column's folder, and returns their receipts."""
    if not column.is_reusable:
        return []
    inputs = {f"the part {name}" for name in column.needs}

    def own(some: FingerprintInputs) -> object:
        digests = {key: one.digest for key, one in some.sources.items() if key not in inputs}
        return some.settings, digests, some.format_version

    for other in neighbours(cache, [*column.needs, column.name]):
        manifest = other.manifests[column.name]
        splits = [one for one in manifest.splits if have_same(cache, other, one, column.needs, column.needs_assets_of)]
        shards = [shard for split in splits for shard in manifest.splits[split].shards]
        if own(manifest.ingredients) == own(wanted) and shards:
            shards = [one for one in shards if is_intact(other.folder / column.name / one.name, one.sha256)]
            for shard in shards:
                link_or_copy(other.folder / column.name / shard.name, cache.folder / column.name / shard.name)
            return shards
    return []


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """dkd replaces its files and never writes into them, so two caches can share one."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
