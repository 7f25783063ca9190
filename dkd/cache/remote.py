"""A finished cache behind an fsspec URL. Every request is tried again for about a minute."""

import errno
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec

from dkd.cache.format import MANIFEST, Manifest, damaged
from dkd.errors import Failure, UserError, first_line
from dkd.io.urls import joined, redact, without_secrets

T = TypeVar("T")

SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 16, 32)
_LASTING = (errno.ENOSPC, errno.EDQUOT)  # Of the disk that a file is copied to.
_SYSTEMS: dict[int, Any] = {}
"""Never freed. A forked worker that closed its parent's connections would take them out of the parent's epoll set."""


class Range(NamedTuple):
    name: str
    start: int
    size: int


@dataclass(frozen=True)
class Remote:
    url: str

    def __truediv__(self, name: str) -> "Remote":
        return Remote(joined(self.url, name) if name else self.url)

    def __str__(self) -> str:
        return without_secrets(self.url)

    def manifest(self) -> Manifest:
        if not (found := self.find_manifest()):
            raise UserError(f"There is no finished cache at {self}. Upload all of one, or check cache.dir.")
        return found

    def find_manifest(self) -> Manifest | None:
        with suppress(FileNotFoundError):
            content = (self / MANIFEST)._ask(lambda system, path: system.cat_file(path))
            return Manifest.parse(content, str(self / MANIFEST))
        return None

    def column_names(self) -> list[str]:
        def find(system: Any, path: str) -> list[str]:
            own = [""] if system.exists(joined(path, MANIFEST)) else []
            return own + sorted(name.split("/")[-2] for name in system.glob(joined(path, f"*/{MANIFEST}")))

        return self._ask(find)

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """All at once, where the file system can. A file that is too short gives fewer bytes."""

        def read(system: Any, folder: str) -> list[bytes]:
            paths, starts = [joined(folder, one.name) for one in ranges], [one.start for one in ranges]
            results = system.cat_ranges(paths, starts, [one.start + one.size for one in ranges], on_error="return")
            for one, result in zip(ranges, results, strict=True):
                if isinstance(result, FileNotFoundError):
                    raise damaged(self / one.name, "missing")
                if isinstance(result, Exception) and getattr(result, "errno", None) != errno.EINVAL:
                    raise result
            return [result if isinstance(result, bytes) else b"" for result in results]

        return self._ask(read)

    def copy_to(self, target: Path) -> None:
        self._ask(lambda system, path: system.get_file(path, str(target)))

    def has_digest(self, sha256: str) -> bool:
        def digest(system: Any, path: str) -> str:
            with system.open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        try:
            return self._ask(digest) == sha256
        except FileNotFoundError:
            return False

    def _ask(self, request: Callable[[Any, str], T]) -> T:
        try:  # Anew each time: fsspec keeps a connection for each process, and loader workers are forked.
            system, path = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            reason = redact(first_line(error), self.url)
            raise UserError(f"{self} cannot be read ({reason}). Check it, or install that.") from None
        _SYSTEMS[id(system)] = system
        for pause in (*SECONDS_BETWEEN_TRIES, None):
            try:
                return request(system, path.rstrip("/"))
            except (FileNotFoundError, Failure):
                raise
            except Exception as error:  # Each file system has errors of its own.
                if getattr(error, "errno", None) in _LASTING:
                    raise
                reason = redact(first_line(error) or type(error).__name__, self.url)
                if pause is None or isinstance(error, PermissionError):
                    break
            time.sleep(pause)
        raise UserError(f"Could not read {self} ({reason}). Check the server and the credentials.")
