"""Copies a cache to a node's own disk: all of it for `cache.stage`, and otherwise what a URL's reader needs there."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from dkd.cache.format import damaged
from dkd.cache.joined import CacheColumns
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic, refuse_full_disk
from dkd.reporting.progress import Progress


@dataclass(frozen=True)
class Staging:
    source: CacheColumns
    stage: Path | None

    @property
    def columns(self) -> CacheColumns:
        """What to read, once `bring` has run on this node. Jobs with the same content share its folder."""
        source = self.source
        if not (self.stage or source.remote):
            return source
        content = digests.of_values([{name: one.checksums() for name, one in source.manifests.items()}])[:16]
        if self.stage:
            return CacheColumns(self.stage / f"dkd-{content}", source.manifests)
        return CacheColumns(digests.own_folder() / "indexes" / content, source.manifests, source.remote)

    def bring(self) -> None:
        """Only a file that matches its checksum gets its name, so a killed copy resumes from its last file."""
        if (folder := self.columns.folder) == self.source.folder:
            return
        wanted, sizes = dict[Path, str](), dict[Path, int]()
        for column, manifest in self.source.manifests.items():
            files = manifest.checksums() if self.stage else manifest.files
            wanted |= {Path(column, name): sha256 for name, sha256 in files.items()}
            sizes |= {Path(column, shard.name): shard.bytes for shard in manifest.shards() if self.stage}
        with locked(folder, wait=True), Progress("stage", "files", len(wanted)) as progress:
            absent = sum(size for name, size in sizes.items() if not (folder / name).exists())
            refuse_full_disk(folder, absent, "cache.stage")
            for name, sha256 in wanted.items():
                if not (folder / name).exists() or digests.remembered(folder / name) != sha256:
                    self._copy(name, sha256, folder / name)
                progress.advance()

    def _copy(self, name: Path, sha256: str, target: Path) -> None:
        remote = self.source.remote
        origin = remote / name.as_posix() if remote else self.source.folder / name
        with atomic(target) as scratch:
            try:
                shutil.copyfile(origin, scratch) if isinstance(origin, Path) else origin.copy_to(scratch)
            except FileNotFoundError:
                raise damaged(origin, "missing") from None
            if digests.of_file(scratch) != sha256:
                raise damaged(origin, "damaged")
