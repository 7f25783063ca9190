"""Tells a slow write from one that hangs, so that only the second counts towards `timeouts.stall`."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dkd.reporting.progress import Progress

_SECONDS_BETWEEN_LOOKS = 1


@contextmanager
def watching_writes(path: Path) -> Iterator[None]:
    """In this block it is progress that a file or folder grows, or that the kernel has less left to flush."""
    is_over = threading.Event()

    def poll() -> None:
        size, least_unflushed = 0, math.inf
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            with suppress(OSError):  # A file may be renamed meanwhile.
                now, unflushed = _size(path), _unflushed_kilobytes()
                if now != size or unflushed < least_unflushed:
                    size, least_unflushed = now, unflushed
                    Progress.moved()

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _size(path: Path) -> int:
    """With the blocks in use, since a file may be given its whole length first."""
    return sum(status.st_size + status.st_blocks for status in (one.stat() for one in (path, *path.rglob("*"))))


def _unflushed_kilobytes() -> int:
    with suppress(FileNotFoundError):
        return sum(map(int, re.findall(r"^(?:Dirty|Writeback): +(\d+)", Path("/proc/meminfo").read_text(), re.M)))
    return 0
