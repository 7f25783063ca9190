"""Downloads a public file and checks it. An interrupted download resumes from where it stopped."""

import hashlib
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Protocol
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.urls import joined, redact
from dkd.reporting.progress import Progress, log

TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20


class DownloadError(UserError):
    pass


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str | None = None
    """`ALGORITHM:HEX`, where one is known."""
    path: str | None = None
    """In the corpus's folder, if that is not the end of the URL."""

    @property
    def name(self) -> str:
        return self.path or self.url.rpartition("/")[2]

    def at(self, mirror: str | None) -> str:
        """`mirror` is the URL of a folder that has the file under the same name."""
        return joined(mirror, self.name) if mirror else self.url

    def matches(self, path: Path) -> bool:
        if self.checksum is None:
            return True
        algorithm, _, expected = self.checksum.partition(":")
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == expected


class Public(Protocol):
    @property
    def size(self) -> str: ...

    def get(self, folder: Path, mirror: str | None) -> list[Path]: ...


def get_corpus(name: str, corpus: Public, folder: Path, mirror: str | None = None) -> list[Path]:
    log.info(f"Getting {name} ({corpus.size}) into {folder}")
    with locked(folder, wait=True):
        return corpus.get(folder, mirror)


def download(remote: Remote, folder: Path, mirror: str | None = None) -> Path:
    path = folder / remote.name
    if path.exists():
        if not remote.matches(path):
            raise UserError(f"{path} is not the published file. Move it away, or use another folder.")
        return path
    url, partial = remote.at(mirror), path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        _append(url, partial, remote.name)
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(redact(f"Could not download {url} ({getattr(error, 'reason', error)}).", url)) from None
    if not remote.matches(partial):
        partial.unlink()
        raise DownloadError(redact(f"{url} does not have the checksum {remote.checksum}, so it was thrown away.", url))
    return partial.replace(path)


def _append(url: str, partial: Path, title: str) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={have}-"}), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if have and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    have = have if response.status == HTTPStatus.PARTIAL_CONTENT else 0
    size = have + int(response.headers.get("Content-Length", 0))
    progress = Progress(title, "kB", size // 1000 or None, have // 1000)
    with response, partial.open("ab" if have else "wb") as file, progress:
        while chunk := response.read(_CHUNK):
            file.write(chunk)
            progress.advance(file.tell() // 1000 - progress.done)
        if file.tell() < size:
            raise ConnectionError("the connection closed early; the same command resumes from there")
