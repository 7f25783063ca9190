"""Finds the caches near a cache, whose teachers' outputs and shards it may share.

Those are the caches in the same parent folder, and the later versions of each: `CACHE/version-DIGEST`.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dkd.cache.format import VERSION_PATTERN, Manifest, read_manifest
from dkd.cache.joined import CacheColumns
from dkd.errors import UserError


def first_version(folder: Path) -> Path:
    """Returns the cache that this one is a later version of, or else this one."""
    return folder.parent if folder.match(VERSION_PATTERN) else folder


def nearby_caches(folder: Path) -> list[Path]:
    """Returns the folders that may hold a cache near the one in `folder`, and that one too.

    Where anyone may write, as in `/tmp`, other users' folders are left out. They could hold any outputs at all.
    """
    own_root = first_version(folder)
    roots = {own_root}
    with suppress(OSError):
        is_public = own_root.parent.stat().st_mode & stat.S_IWOTH
        for path in own_root.parent.iterdir():
            with suppress(OSError):
                is_trusted = not is_public or path.lstat().st_uid == os.getuid()
                if path.is_dir() and is_trusted and not path.name.startswith("."):
                    roots.add(path)

    caches = []
    for root in sorted(roots):
        caches += [root, *sorted(root.glob(VERSION_PATTERN))]
    return caches


def neighbours(cache: CacheColumns, names: Collection[str]) -> Iterator[CacheColumns]:
    """Yields the other caches nearby that have finished columns of these names."""
    for folder in nearby_caches(cache.folder):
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


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-links a file, or copies it where that fails. Sharing is safe, since dkd never writes into its files."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
