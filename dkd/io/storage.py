"""Writes files and folders so that they appear whole or not at all, whenever the job is killed."""

import errno
import logging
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

_BYTES_WORTH_A_LINE = 10**9
_MAX_SOCKET_PATH_BYTES = 107


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which replaces `path` once all of it is on disk.

    If the block raises an error, `path` stays as it was.
    """
    if not path.name:  # `.` has no name to build the scratch path from.
        path = path.resolve()
    scratch = scratch_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # First clear up after any job that was killed while it wrote this path.
    restore_replaced_folder(path)
    _delete(scratch)

    try:
        with naming_write_errors(path), watching_writes(scratch):
            yield scratch
            # All of it must be on disk before the rename, or a crash could leave the name on half-written content.
            for entry in (*scratch.rglob("*"), scratch):
                if not entry.is_symlink():
                    fsync_path(entry)
                    Progress.moved()

        if not path.is_dir():
            scratch.replace(path)
        elif path.samefile(os.curdir):
            _replace_contents(path, scratch)
        else:
            _replace_folder(path, scratch)
        fsync_path(path.parent)
    finally:
        _delete(scratch)


def scratch_path(path: Path) -> Path:
    """Returns the hidden path beside `path` at which it is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


def _backup_path(folder: Path) -> Path:
    """Returns where an old folder stands while a new one takes its name."""
    return folder.with_name(f".{folder.name}.replaced")


def _replace_folder(folder: Path, replacement: Path) -> None:
    """Replaces a folder, which one rename cannot do. The old one is deleted only once the new one has its name."""
    backup = _backup_path(folder)
    _delete(backup)
    folder.rename(backup)
    replacement.rename(folder)
    fsync_path(folder.parent)
    discard_folder(backup)


def restore_replaced_folder(folder: Path) -> None:
    """Renames a folder's backup to the folder, if a job was killed between the renames of `_replace_folder`."""
    backup = _backup_path(folder)
    if backup.is_dir() and not folder.exists():
        backup.rename(folder)


def _replace_contents(folder: Path, replacement: Path) -> None:
    """Replaces only the working directory's contents, so that the user's shell is not left in a deleted folder.

    `folder` is the working directory, and `replacement` is the scratch folder that has its new contents.
    """
    new_names = {path.name for path in replacement.iterdir()}
    for name in new_names:
        target = folder / name
        if target.is_dir() and not target.is_symlink():
            _replace_folder(target, replacement / name)
        else:
            (replacement / name).replace(target)

    for path in list(folder.iterdir()):
        if path.name not in new_names:
            _delete(path)
    fsync_path(folder)


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Turns any failure to write in the block, such as a full disk, into an `OSError` that names its file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), error.filename or str(path)) from None
    except Exception as error:
        # These are exactly the types that safetensors and tokenizers raise for a full disk.
        if type(error) not in (SafetensorError, Exception):
            raise
        raise OSError(errno.EIO, first_line(error), str(path)) from None


def apply_default_permissions(folder: Path, files: Iterable[Path] | None = None) -> None:
    """Gives `files`, by default the folder's safetensors files, the permissions that the umask gave the folder.

    safetensors writes files that only their owner can read.
    """
    for path in files or folder.rglob("*.safetensors"):
        if not path.is_symlink():
            with suppress(PermissionError):  # Some network file systems have no modes.
                path.chmod(folder.stat().st_mode & 0o666)  # The folder's mode, without the bits to execute.


def write_text_atomically(path: Path, text: str) -> None:
    """Writes a UTF-8 file, whole or not at all, and creates its folder if need be."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_new(files: dict[Path, bytes], what: str) -> list[Path]:
    """Writes the missing files, in order, and returns the paths of all the `files`.

    `files` maps each path to its content. If any path exists with other content, nothing is written. `what` is a noun
    phrase for the expected content, such as "the sample", which completes the error "PATH exists, and is not …".
    """
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} exists, and is not {what}. Move it away, or use another folder.")

    for path, content in files.items():
        if not path.exists():
            with atomic_write(path) as scratch:
                scratch.write_bytes(content)
    return list(files)


def discard_folder(folder: Path) -> None:
    """Deletes a folder in such a way that a kill never leaves half of it under its name."""
    trash = folder.with_name(f".{folder.name}.discarded")
    _delete(trash)
    folder.rename(trash)
    # NFS keeps a file that some process still has open, under another name. That is no reason to end a job.
    shutil.rmtree(trash, ignore_errors=True)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def fsync_path(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def can_hold_sockets(folder: str, suffix_bytes: int) -> bool:
    """Returns whether the folder's path, with `suffix_bytes` more bytes after it, is short enough for a Unix socket.

    A cluster's TMPDIR is often too long for that.
    """
    return len(os.fsencode(folder)) + suffix_bytes <= _MAX_SOCKET_PATH_BYTES


def refuse_full_disk(folder: Path, needed: int, key: str) -> None:
    """Refuses to write a cache of `needed` bytes where it would not fit. `key` is the recipe key that moves it."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The cache needs about {decimal(needed)}, and {folder} has {decimal(free)} free. "
            f"Free some space, or set {key} to another disk."
        )
    if needed:
        level = logging.INFO if needed >= _BYTES_WORTH_A_LINE else logging.DEBUG
        log.log(level, f"The cache needs about {decimal(needed)} in {folder}, which has {decimal(free)} free.")


class DamagedFileError(UserError):
    """A file of dkd's own is damaged."""


class JsonDocument(BaseModel):
    """A JSON file of dkd's own, which carries its format version. A subclass declares the file's other fields."""

    NEWEST_VERSION: ClassVar[int] = 1
    """The newest format that this release can read."""

    format_version: int = 1

    def write(self, path: Path) -> None:
        """Writes the file, whole or not at all."""
        write_text_atomically(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads the file, and refuses one that is damaged or that a newer release wrote."""
        return cls.parse(path.read_bytes(), str(path))

    @classmethod
    def parse(cls, content: bytes, path: str) -> Self:
        """Parses the content of the file at `path`, which is only named in messages and may be a URL."""
        try:
            # The version comes first, since a newer format may not have this class's fields.
            version = JsonDocument.model_validate_json(content).format_version
            if version > cls.NEWEST_VERSION:
                raise UserError(
                    f"{path} has format version {version}, and this dkd reads up to {cls.NEWEST_VERSION}. Upgrade dkd."
                )
            return cls.model_validate_json(content)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            folder = path.rpartition("/")[0]
            raise DamagedFileError(
                f"{path} is damaged, or was not written by dkd ({reason}). "
                f"Restore it, or delete {folder} and run the command again."
            ) from None
