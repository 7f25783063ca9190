"""SHA-256 digests of content. The digests of large files are cached on disk, so that a job starts quickly."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dkd.io.storage import write_text_atomically
from dkd.reporting.progress import Progress

MIN_CACHED_BYTES = 1 << 24
"""Files whose total size is less than this are read every time."""
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    """A file or a model that shapes a cache."""

    digest: str | None
    """The digest of its content, or None where it is not on this machine."""
    name: str | None = None
    """A name that means the same on every machine, if it has one. A path does not."""

    @classmethod
    def absent(cls) -> "Source":
        """Returns the source of something that is not on this machine. dkd then goes by the cache's stored digest."""
        return cls(None)

    @property
    def is_absent(self) -> bool:
        """Whether the file or model is not on this machine, and so has no digest."""
        return self.digest is None


def of_file(path: Path) -> str:
    """Returns the digest of a file's bytes. It always reads them, so it can tell whether a file is damaged."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
            digest.update(chunk)
            Progress.moved()
    return digest.hexdigest()


def of_values(values: Iterable[object]) -> str:
    """Returns the digest of a stream of values that JSON can hold."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()


def cached_digest(paths: Iterable[Path], kind: str, compute: Callable[[], str]) -> str:
    """Returns `compute()`, a digest or other short text made from these files, and caches it if they are large.

    It is computed again when a file's name, inode, size or change time is new. `kind` must name the computation and
    every setting that it depends on.
    """
    file_identities = []
    total_bytes = 0
    for path in paths:
        status = path.stat()
        file_identities.append([path.name, status.st_ino, status.st_size, status.st_ctime_ns])
        total_bytes += status.st_size
    if total_bytes < MIN_CACHED_BYTES:
        return compute()

    cache_file = user_cache_folder() / "digests" / of_values([kind, *file_identities])
    with suppress(OSError):
        digest = cache_file.read_text()
        if digest:
            return digest

    digest = compute()
    with suppress(OSError):  # A compute node's home may be read-only, which only costs time.
        write_text_atomically(cache_file, digest)
    return digest


def cached_file_digest(path: Path, compute: Callable[[Path], str] = of_file) -> str:
    """Returns `compute(path)`, by default the digest of the file's bytes, through `cached_digest`.

    The cached value is filed under the name of `compute`, so two functions must not share a name.
    """
    return cached_digest([path], compute.__name__, lambda: compute(path))


def user_cache_folder() -> Path:
    """Returns dkd's folder in the user's cache, which holds only what dkd can make again at any time."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "dkd")
