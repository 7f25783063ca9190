"""Copies a cache to a node's own disk: all of it for `cache.stage`, or else the indexes and assets of one at a URL."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from dkd.cache.format import damage_error
from dkd.cache.joined import CacheColumns
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic_write, refuse_full_disk
from dkd.reporting.progress import Progress


@dataclass(frozen=True)
class Staging:
    """Makes a cache readable on this node. One of its ranks calls `copy_to_node`, and then all read `columns`."""

    source: CacheColumns
    """The cache where it is kept, in a folder or at a URL."""
    stage: Path | None
    """The folder to copy the whole cache into, if any."""

    @property
    def columns(self) -> CacheColumns:
        """The cache to read. A copy's folder is named after its content, so jobs with the same cache share it."""
        source = self.source
        if not self.stage and not source.remote:
            return source

        checksums = {name: manifest.checksums() for name, manifest in source.manifests.items()}
        digest = digests.of_values([checksums])[:16]
        if self.stage:
            return CacheColumns(self.stage / f"dkd-{digest}", source.manifests)
        return CacheColumns(digests.user_cache_folder() / "indexes" / digest, source.manifests, source.remote)

    def copy_to_node(self) -> None:
        """Copies the files that the node lacks. Each gets its name once it is checked, so a killed copy resumes."""
        folder = self.columns.folder
        # A local cache with no `stage` is read where it is.
        if folder == self.source.folder:
            return

        checksums: dict[Path, str] = {}
        shard_sizes: dict[Path, int] = {}
        for column_name, manifest in self.source.manifests.items():
            # Without a `stage`, the shards stay at their URL, and only the indexes and assets are copied.
            for shard in manifest.shards() if self.stage else []:
                checksums[Path(column_name, shard.name)] = shard.sha256
                shard_sizes[Path(column_name, shard.name)] = shard.bytes
            for name, sha256 in manifest.files.items():
                checksums[Path(column_name, name)] = sha256

        with locked(folder, wait=True), Progress("stage", "files", len(checksums)) as progress:
            missing_bytes = sum(size for path, size in shard_sizes.items() if not (folder / path).exists())
            refuse_full_disk(folder, missing_bytes, "cache.stage")

            for relative_path, sha256 in checksums.items():
                target = folder / relative_path
                if not target.exists() or digests.cached_file_digest(target) != sha256:
                    self._copy(relative_path, sha256, target)
                progress.advance()

    def _copy(self, relative_path: Path, sha256: str, target: Path) -> None:
        """Copies one of the cache's files to `target`, and refuses it unless it has the checksum `sha256`."""
        origin = (self.source.remote or self.source.folder) / relative_path.as_posix()
        with atomic_write(target) as scratch:
            try:
                if isinstance(origin, Path):
                    shutil.copyfile(origin, scratch)
                else:
                    origin.copy_to(scratch)
            except FileNotFoundError:
                raise damage_error(origin, "missing") from None

            if digests.of_file(scratch) != sha256:
                raise damage_error(origin, "damaged")
