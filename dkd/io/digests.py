"""SHA-256 digests of content. Those of large sources are remembered, so that a job starts quickly."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dkd.io.storage import write_text
from dkd.reporting.progress import Progress

REMEMBER_FROM_BYTES = 1 << 24
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Source:
    """A file or a model that shapes a cache."""

    digest: str | None
    """Of its content; None where it is not on this machine."""
    name: str | None = None
    """A name that means the same on every machine, if it has one. A path does not."""


def of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            Progress.moved()
    return digest.hexdigest()


def of_values(values: Iterable[object]) -> str:
    """The digest of a stream of values that JSON can hold."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()


def remembered(path: Path, digest: Callable[[Path], str] = of_file) -> str:
    """`digest(path)`, computed again only if the file's inode, size or change time is new."""
    return remembered_for([path], digest.__name__, lambda: digest(path))


def remembered_for(paths: Iterable[Path], kind: str, digest: Callable[[], str]) -> str:
    """The same, for a digest of this `kind` that several files decide."""
    statuses = [_status(path) for path in paths]
    if sum(size for _, _, size, _ in statuses) < REMEMBER_FROM_BYTES:
        return digest()
    identity = of_values([kind, *statuses])
    note = own_folder() / "digests" / identity
    with suppress(OSError):
        if known := note.read_text():
            return known
    value = digest()
    with suppress(OSError):  # A compute node's home may be read-only, which only costs time.
        write_text(note, value)
    return value


def own_folder() -> Path:
    """For what dkd can make again at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dkd")


def _status(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_ctime_ns
