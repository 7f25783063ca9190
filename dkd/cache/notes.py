"""Keeps hidden notes beside a cache's columns: which runs use it, and whether a job is building it.

A note is no part of any column. A cache may be read-only or another user's, so a note that cannot be written is
passed over.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dkd.io import digests
from dkd.io.locks import would_block

NOTE_PREFIX = ".dkd-"
_RUN_PREFIX = f"{NOTE_PREFIX}run-"
_SHARED_PREFIX = f"{NOTE_PREFIX}shared-"
_CACHE_NOTE = f"{NOTE_PREFIX}cache"
"""It says that the folder is a recipe's cache. Each job that builds the cache holds a shared lock on it."""


def note_run(cache: Path, run: Path) -> None:
    """Notes that the run in the folder `run` trains on the cache."""
    note = cache / f"{_RUN_PREFIX}{digests.of_values([str(run)])[:12]}"
    with suppress(OSError):
        note.write_bytes(os.fsencode(run))


def noted_runs(cache: Path) -> list[Path]:
    """Returns the folders of the runs that were noted in the cache. Some may have been moved or deleted since."""
    runs = []
    for note in cache.glob(f"{_RUN_PREFIX}*"):
        with suppress(OSError):
            runs.append(Path(os.fsdecode(note.read_bytes())))
    return runs


def note_shared_folders(cache: Path, names: Iterable[str]) -> None:
    """Notes that dkd wrote these subfolders of the cache, although they are no columns."""
    for name in names:
        if (cache / name).is_dir():
            with suppress(OSError):
                (cache / f"{_SHARED_PREFIX}{name}").touch()


def is_shared_folder(folder: Path) -> bool:
    """Returns whether `note_shared_folders` has noted this subfolder of a cache."""
    return folder.with_name(f"{_SHARED_PREFIX}{folder.name}").exists()


@contextmanager
def building(cache: Path) -> Iterator[None]:
    """Marks the cache as being built for the block. Any number of jobs may do so at once, and a kill ends the mark."""
    is_new = not cache.exists()
    try:
        with ExitStack() as stack:
            with suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
                note = stack.enter_context((cache / _CACHE_NOTE).open("a+b"))
                fcntl.flock(note, fcntl.LOCK_SH)
            yield
    finally:
        # A job that is refused before it writes anything leaves no folder behind.
        with suppress(OSError):
            if is_new and list(cache.iterdir()) == [cache / _CACHE_NOTE] and not is_being_built(cache):
                (cache / _CACHE_NOTE).unlink()
                cache.rmdir()


def is_noted_as_cache(folder: Path) -> bool:
    return (folder / _CACHE_NOTE).exists()


def is_being_built(cache: Path) -> bool:
    """Returns whether a live job is inside `building` for this cache."""
    return would_block(cache / _CACHE_NOTE, fcntl.LOCK_EX)
