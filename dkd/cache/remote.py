"""Reads a finished cache behind an fsspec URL. Every request is tried again for about a minute."""

import errno
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec

from dkd.cache.format import MANIFEST, Manifest, damage_error
from dkd.errors import Failure, UserError, first_line
from dkd.io.urls import join_url, redact, without_secrets

T = TypeVar("T")

SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 16, 32)
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
"""These come from the disk that a file is copied to, so trying again would not help."""
_OPEN_FILE_SYSTEMS: dict[int, Any] = {}
"""Keeps each file system from being freed. A forked worker that closed its parent's connections would take them out of
the parent's epoll set."""


class ByteRange(NamedTuple):
    """A part of the file that has this name in a column's folder."""

    name: str
    start: int
    size: int


@dataclass(frozen=True)
class Remote:
    """The URL of a cache, a column or a file. It is joined with `/` as a `Path` is, and prints without its secrets."""

    url: str

    def __truediv__(self, name: str) -> "Remote":
        return Remote(join_url(self.url, name) if name else self.url)

    def __str__(self) -> str:
        return without_secrets(self.url)

    def manifest(self) -> Manifest:
        """Returns the manifest of the column at this URL, and refuses a URL that has none."""
        manifest = self.find_manifest()
        if not manifest:
            raise UserError(f"There is no finished cache at {self}. Upload all of one, or check cache.dir.")
        return manifest

    def find_manifest(self) -> Manifest | None:
        location = self / MANIFEST
        try:
            content = location._request(lambda file_system, path: file_system.cat_file(path))
        except FileNotFoundError:
            return None
        return Manifest.parse(content, str(location))

    def column_names(self) -> list[str]:
        """Returns the names of the finished columns at this URL. A column in the root folder has the name ""."""

        def list_columns(file_system: Any, folder: str) -> list[str]:
            names = [""] if file_system.exists(join_url(folder, MANIFEST)) else []
            manifest_paths = file_system.glob(join_url(folder, f"*/{MANIFEST}"))
            # A column's name is that of the folder that holds its manifest.
            return names + sorted(path.split("/")[-2] for path in manifest_paths)

        return self._request(list_columns)

    def read(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Reads the ranges, all at once if the file system can. A file that is too short gives fewer bytes."""

        def read_ranges(file_system: Any, folder: str) -> list[bytes]:
            paths = [join_url(folder, byte_range.name) for byte_range in ranges]
            starts = [byte_range.start for byte_range in ranges]
            stops = [byte_range.start + byte_range.size for byte_range in ranges]
            # Each result is either a range's bytes, or the exception that reading that range raised.
            results = file_system.cat_ranges(paths, starts, stops, on_error="return")

            for byte_range, result in zip(ranges, results, strict=True):
                if isinstance(result, FileNotFoundError):
                    raise damage_error(self / byte_range.name, "missing")
                is_past_the_end = getattr(result, "errno", None) == errno.EINVAL
                if isinstance(result, Exception) and not is_past_the_end:
                    raise result
            return [result if isinstance(result, bytes) else b"" for result in results]

        return self._request(read_ranges)

    def copy_to(self, target: Path) -> None:
        self._request(lambda file_system, path: file_system.get_file(path, str(target)))

    def has_digest(self, sha256: str) -> bool:
        """Returns whether the file at this URL exists and has this checksum. It reads the whole file."""

        def compute_digest(file_system: Any, path: str) -> str:
            with file_system.open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        try:
            return self._request(compute_digest) == sha256
        except FileNotFoundError:
            return False

    def _request(self, action: Callable[[Any, str], T]) -> T:
        """Calls `action` with the URL's file system and path, and tries again after an error that may pass."""
        # The file system is looked up each time: fsspec keeps one for each process, and loader workers are forked.
        try:
            file_system, path = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            reason = redact(first_line(error), self.url)
            raise UserError(f"{self} cannot be read ({reason}). Check it, or install that.") from None
        _OPEN_FILE_SYSTEMS[id(file_system)] = file_system

        for pause in (*SECONDS_BETWEEN_TRIES, None):  # No pause follows the last try.
            try:
                return action(file_system, path.rstrip("/"))
            except (FileNotFoundError, Failure):
                raise
            except Exception as error:  # Each file system has errors of its own.
                if getattr(error, "errno", None) in _DISK_FULL_ERRORS:
                    raise
                reason = redact(first_line(error) or type(error).__name__, self.url)
                if pause is None or isinstance(error, PermissionError):
                    break
            time.sleep(pause)
        raise UserError(f"Could not read {self} ({reason}). Check the server and the credentials.")
