"""Takes a teacher's work from a neighbouring cache, where the teacher had the very same inputs.

A column may hold all its splits, so another test set makes another cache. Its training shards are usually the same.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from dkd.cache.fingerprint import source_key_of
from dkd.cache.format import FingerprintInputs, Manifest, Shard, read_manifest
from dkd.cache.inspection import is_intact
from dkd.cache.joined import CacheColumns
from dkd.errors import UserError
from dkd.sdk.teacher import Column


def neighbours(cache: CacheColumns, names: Collection[str]) -> Iterator[CacheColumns]:
    """Yields the other caches in the same parent folder that have finished columns of these names."""
    for folder in sorted(cache.folder.parent.glob("*")):
        if folder == cache.folder:
            continue
        try:
            manifests = {name: read_manifest(folder / name) for name in names}
        except (UserError, OSError):  # Most folders are no such cache, and some may be another user's.
            continue
        yield CacheColumns(folder, manifests)


def have_same_split(
    cache: CacheColumns, other: CacheColumns, split: str, names: Iterable[str], names_with_assets: Iterable[str]
) -> bool:
    """Returns whether two caches have the same content for one split.

    The columns in `names` must have equal shards in `split`, and those in `names_with_assets` must have equal assets.
    """
    for name in names:
        if _shard_checksums(cache.manifests[name], split) != _shard_checksums(other.manifests[name], split):
            return False
    return all(
        cache.manifests[name].asset_checksums() == other.manifests[name].asset_checksums() for name in names_with_assets
    )


def _shard_checksums(manifest: Manifest, split: str) -> list[str] | None:
    if split not in manifest.splits:
        return None
    return [shard.sha256 for shard in manifest.splits[split].shards]


def take_shards(column: Column, wanted: FingerprintInputs, cache: CacheColumns) -> list[Shard]:
    """Links the shards that need not be computed again into the column's folder, and returns their receipts.

    They come from the first cache beside `cache` that ran the column with the `wanted` inputs on the same records. A
    split can be taken even if the two caches differ in their other splits.
    """
    if not column.is_reusable:
        return []

    for neighbour in neighbours(cache, [*column.needs, column.name]):
        manifest = neighbour.manifests[column.name]
        if not _are_same_but_for_needs(column, manifest.ingredients, wanted):
            continue

        shards = []
        for split_name, split in manifest.splits.items():
            if have_same_split(cache, neighbour, split_name, column.needs, column.needs_assets_of):
                shards += split.shards
        if not shards:
            continue

        source_folder = neighbour.folder / column.name
        intact_shards = [shard for shard in shards if is_intact(source_folder / shard.name, shard.sha256)]
        for shard in intact_shards:
            link_or_copy(source_folder / shard.name, cache.folder / column.name / shard.name)
        return intact_shards
    return []


def _are_same_but_for_needs(column: Column, stored: FingerprintInputs, wanted: FingerprintInputs) -> bool:
    """Returns whether the inputs differ only in the fingerprints of the columns that `column` needs."""
    needed_keys = {source_key_of(name) for name in column.needs}
    stored_digests = {key: source.digest for key, source in stored.sources.items() if key not in needed_keys}
    wanted_digests = {key: source.digest for key, source in wanted.sources.items() if key not in needed_keys}
    return (
        stored.settings == wanted.settings
        and stored_digests == wanted_digests
        and stored.format_version == wanted.format_version
    )


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-links a file, or copies it where that fails. Sharing is safe, since dkd never writes into its files."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
