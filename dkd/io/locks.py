"""Locks that let one job write to a folder at a time, and that a dead job does not keep."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import filelock

from dkd.errors import UserError
from dkd.reporting.progress import log

LOCK = ".lock"
# The ranks and loader workers of a killed job take a few seconds to notice and let go.
LOCK_WAIT_SECONDS = 15
LEASE_SECONDS = 60
_LEASE = ".lease"


def has_flock(folder: Path) -> bool:
    """Lustre, for one, can be mounted without it."""
    with TemporaryFile(dir=folder, prefix=".") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
                raise
            return False
    return True


def file_lock(path: Path) -> filelock.BaseFileLock:
    """An `flock`, which ends with its process. Without that, a lease: a file that its holder keeps renewing."""
    if has_flock(path.parent):
        return filelock.FileLock(path)

    def end_job(_: object) -> None:
        """This job was suspended for so long that another may be writing now."""
        os.write(2, f"error: This job has lost its lock on {path.parent}. Run the same command again.\n".encode())
        os._exit(1)

    return filelock.SoftFileLease(f"{path}{_LEASE}", lease_duration=LEASE_SECONDS, on_compromise=end_job)


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Be the folder's only writer."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = file_lock(folder / LOCK)
    patience = LOCK_WAIT_SECONDS + (LEASE_SECONDS if lock.lock_file.endswith(_LEASE) else 0)
    try:
        held = lock.acquire(timeout=0 if wait else patience)
    except filelock.Timeout:
        if not wait:
            raise UserError(f"Another job is writing to {folder}. Wait for it, or use another folder.") from None
        log.info(f"Waiting for another job, which is writing to {folder}.")
        held = lock.acquire(poll_interval=1)
    with held:
        yield


@contextmanager
def locked_if_writable(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """For work that writes nothing where it is already done, as in a folder that a team shares read-only."""
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder, wait=wait))
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM) or not folder.is_dir():
                raise
        yield


def is_locked(folder: Path) -> bool:
    """Whether a job is writing to it. The lock is only read, so the folder may be another user's."""
    with suppress(FileNotFoundError):
        return time.time() - (folder / f"{LOCK}{_LEASE}").stat().st_mtime < LEASE_SECONDS
    with suppress(OSError), (folder / LOCK).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
