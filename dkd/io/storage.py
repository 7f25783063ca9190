"""Files and folders that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError
from rich.filesize import decimal
from safetensors import SafetensorError

from dkd.errors import UserError, first_line
from dkd.io.writes import watching_writes
from dkd.reporting.progress import Progress, log

_LONGEST_SOCKET_PATH = 107


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which replaces `path` once it is all on disk."""
    path = path if path.name else path.resolve()
    scratch = scratch_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    restore(path)
    _delete(scratch)
    try:
        with naming(path), watching_writes(scratch):
            yield scratch
            for written in (*scratch.rglob("*"), scratch):
                if not written.is_symlink():
                    flush(written)
                    Progress.moved()
        if not path.is_dir():
            scratch.replace(path)
        elif path.samefile(os.curdir):
            _replace_contents(path, scratch)
        else:
            _swap(path, scratch)
        flush(path.parent)
    finally:
        _delete(scratch)


def restore(folder: Path) -> None:
    """Gives a folder its name back, if a job was killed just as `atomic` had set it aside for a new one."""
    if _aside(folder).is_dir() and not folder.exists():
        _aside(folder).rename(folder)


def _swap(folder: Path, new: Path) -> None:
    """The old folder is deleted only once the new one has its name."""
    _delete(_aside(folder))
    folder.rename(_aside(folder))
    new.rename(folder)
    flush(folder.parent)
    discard(_aside(folder))


def _aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _replace_contents(folder: Path, new: Path) -> None:
    """For the working directory. If that were replaced, the user's shell would be left in a deleted folder."""
    names = {path.name for path in new.iterdir()}
    for name in names:
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            _swap(folder / name, new / name)
        else:
            (new / name).replace(folder / name)
    for path in list(folder.iterdir()):
        if path.name not in names:
            _delete(path)
    flush(folder)


def scratch_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes any failure to write, such as a full disk, an `OSError` that names its file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), error.filename or str(path)) from None
    except Exception as error:
        if type(error) not in (SafetensorError, Exception):  # What safetensors and tokenizers raise for a full disk.
            raise
        raise OSError(errno.EIO, first_line(error), str(path)) from None


def give_usual_mode(folder: Path, files: Iterable[Path] | None = None) -> None:
    """safetensors writes files that only their owner can read. They get what the umask gave their new folder."""
    for path in files or folder.rglob("*.safetensors"):
        if not path.is_symlink():
            with suppress(PermissionError):  # Some network file systems have no modes.
                path.chmod(folder.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_new(files: dict[Path, bytes], what: str) -> list[Path]:
    """Write the files that are missing. If one is there with other content, write none."""
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} exists, and is not {what}. Move it away, or use another folder.")
    for path, content in files.items():
        if not path.exists():
            with atomic(path) as scratch:
                scratch.write_bytes(content)
    return list(files)


def discard(folder: Path) -> None:
    """Delete a folder, such that a kill never leaves half of it under its name."""
    scratch = folder.with_name(f".{folder.name}.discarded")
    _delete(scratch)
    # NFS keeps a file that some process still has open, under another name. That is no reason to end a job.
    shutil.rmtree(folder.rename(scratch), ignore_errors=True)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def holds_sockets(folder: str, depth: int) -> bool:
    """Whether a socket's path that is so many bytes longer is still allowed. A cluster's TMPDIR is often too long."""
    return len(os.fsencode(folder)) + depth <= _LONGEST_SOCKET_PATH


def refuse_full_disk(folder: Path, needed: int, key: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The cache needs about {decimal(needed)}, and {folder} has {decimal(free)} free. "
            f"Free some space, or set {key} to another disk."
        )
    if needed:
        log.info(f"The cache needs about {decimal(needed)} in {folder}, which has {decimal(free)} free.")


class Unreadable(UserError):
    """A file of dkd's own that is damaged."""


class Document(BaseModel):
    """A JSON file of dkd's own, which carries its format version."""

    NEWEST_VERSION: ClassVar[int] = 1

    format_version: int = 1

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), str(path))

    @classmethod
    def parse(cls, content: bytes, path: str) -> Self:
        try:
            version = Document.model_validate_json(content).format_version
            if version > cls.NEWEST_VERSION:
                raise UserError(
                    f"{path} has format version {version}, and this dkd reads up to {cls.NEWEST_VERSION}. Upgrade dkd."
                )
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise Unreadable(
                f"{path} is damaged, or was not written by dkd ({error.errors()[0]['msg']}). "
                f"Restore it, or delete {path.rpartition('/')[0]} and run the command again."
            ) from None
