"""Downloads public files and checks them. An interrupted download resumes from where it stopped."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.urls import join_url, redact
from dkd.reporting.progress import Progress, log

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


class DownloadError(UserError):
    """A download failed, or gave the wrong content. Any secret in `url`, such as a token, is kept out of the text."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(redact(message, url))


@dataclass(frozen=True)
class RemoteFile:
    """A published file, which can be downloaded from its own address or from a mirror."""

    url: str
    checksum: str | None = None
    """The checksum as `ALGORITHM:HEX`, where one is known."""
    path: str | None = None
    """The file's path in the folder that it is downloaded to, if that is not the end of the URL."""

    @property
    def name(self) -> str:
        return self.path or self.url.rpartition("/")[2]

    def resolve_url(self, mirror: str | None) -> str:
        """Returns the URL to read from. `mirror` is the URL of a folder that has the file under the same name."""
        return join_url(mirror, self.name) if mirror else self.url

    def download(self, folder: Path, mirror: str | None = None) -> Path:
        """Downloads the file into `folder`, unless it is there already, and returns its path."""
        path = folder / self.name
        if path.exists():
            if not self._has_checksum(path):
                raise UserError(f"{path} is not the published file. Move it away, or use another folder.")
            return path

        url = self.resolve_url(mirror)
        partial_path = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _download_remainder(url, partial_path, self.name)
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise DownloadError(f"Could not download {url} ({reason}).", url) from None

        if not self._has_checksum(partial_path):
            partial_path.unlink()
            raise DownloadError(f"{url} does not have the checksum {self.checksum}, so it was thrown away.", url)
        return partial_path.replace(path)

    def _has_checksum(self, path: Path) -> bool:
        """Returns whether the file matches `checksum`. Any file does if no checksum is known."""
        if self.checksum is None:
            return True
        algorithm, _, expected = self.checksum.partition(":")
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == expected


class PublicCorpus(ABC):
    """A corpus that dkd can download by name. A subclass says how, in `download`, and callers use `fetch`."""

    size: str
    """How much there is to download, in words for the user."""

    @abstractmethod
    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        """Downloads and prepares whatever `folder` lacks, and returns the corpus's files."""

    def fetch(self, name: str, folder: Path, mirror: str | None = None) -> list[Path]:
        """Tells the user what is coming, and runs `download` once no other job is writing to `folder`."""
        log.info(f"Getting {name} ({self.size}) into {folder}")
        with locked(folder, wait=True):
            return self.download(folder, mirror)


def _download_remainder(url: str, partial_path: Path, title: str) -> None:
    """Appends to `partial_path` what an earlier attempt did not get. `title` labels the progress bar."""
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    request = Request(url, headers={"Range": f"bytes={offset}-"})
    try:
        response = urlopen(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        # A server refuses a range that begins at the file's end, so the earlier attempt had got all of it.
        is_complete = offset > 0 and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if is_complete:
            return
        raise

    # A server that ignores the range sends the whole file, so the download starts again.
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        offset = 0
    total_bytes = offset + int(response.headers.get("Content-Length", 0))
    progress = Progress(title, "kB", total_bytes // 1000 or None, offset // 1000)

    with response, partial_path.open("ab" if offset else "wb") as file, progress:
        for chunk in iter(lambda: response.read(_CHUNK_BYTES), b""):
            file.write(chunk)
            progress.advance(file.tell() // 1000 - progress.done)
        if file.tell() < total_bytes:
            raise ConnectionError("the connection closed early; the same command resumes from there")
