"""Locks that let one job at a time write to a folder, and that a dead job does not keep."""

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
LOCK_WAIT_SECONDS = 15
"""How long to wait for a lock. The ranks and loader workers of a killed job take a few seconds to notice and let go."""
LEASE_SECONDS = 60
"""How long a lease lasts if its holder does not renew it."""
_LEASE_SUFFIX = ".lease"


def has_flock(folder: Path) -> bool:
    """Returns whether the folder's file system supports `flock`. Lustre, for one, can be mounted without it."""
    with TemporaryFile(dir=folder, prefix=".") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
                raise
            return False
    return True


def file_lock(path: Path) -> filelock.BaseFileLock:
    """Returns an `flock`, which ends with its process, or else a lease: a file that its holder keeps renewing."""
    if has_flock(path.parent):
        return filelock.FileLock(path)

    def end_job(_: object) -> None:
        """Exits at once, because this job was suspended for so long that another may be writing now."""
        message = f"error: This job has lost its lock on {path.parent}. Run the same command again.\n"
        os.write(2, message.encode())  # That is stderr.
        os._exit(1)

    return filelock.SoftFileLease(f"{path}{_LEASE_SUFFIX}", lease_duration=LEASE_SECONDS, on_compromise=end_job)


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Makes this job the folder's only writer for the block, and creates the folder if need be.

    If another job has the lock, this one is refused, or with `wait` waits for as long as it takes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = file_lock(folder / LOCK)
    timeout = LOCK_WAIT_SECONDS
    if lock.lock_file.endswith(_LEASE_SUFFIX):  # A dead job's lease has to run out first.
        timeout += LEASE_SECONDS

    try:
        # With `wait`, this first try does not block, so that a message can be logged before any waiting begins.
        acquired_lock = lock.acquire(timeout=0 if wait else timeout)
    except filelock.Timeout:
        if not wait:
            raise UserError(f"Another job is writing to {folder}. Wait for it, or use another folder.") from None
        log.info(f"Waiting for another job, which is writing to {folder}.")
        acquired_lock = lock.acquire(poll_interval=1)  # This second try has no time limit.

    with acquired_lock:
        yield


@contextmanager
def locked_if_writable(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Makes this job the folder's only writer for the block, unless the folder is read-only.

    It is for work that writes nothing where it is already done, as in a folder that a team shares. If another job has
    the lock, this one is refused, or with `wait` waits for it.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait=wait))
        except OSError as error:
            is_read_only = error.errno in (errno.EROFS, errno.EACCES, errno.EPERM) and folder.is_dir()
            if not is_read_only:
                raise
        yield


def is_locked(folder: Path) -> bool:
    """Returns whether a job is writing to the folder. The lock is only read, so the folder may be another user's."""
    # A file system without `flock` has a lease file instead, which a live job keeps renewing.
    with suppress(FileNotFoundError):
        renewed_at = (folder / f"{LOCK}{_LEASE_SUFFIX}").stat().st_mtime
        return time.time() - renewed_at < LEASE_SECONDS

    # Trying for a shared lock is a probe: it fails only while a writer holds the exclusive one.
    return would_block(folder / LOCK, fcntl.LOCK_SH)


def would_block(path: Path, operation: int) -> bool:
    """Returns whether another job's lock on a file keeps this `flock` operation from succeeding now."""
    mode = "r+b" if operation == fcntl.LOCK_EX else "rb"  # NFS gives an exclusive lock only to a writer.
    with suppress(OSError), path.open(mode) as file:
        try:
            fcntl.flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
