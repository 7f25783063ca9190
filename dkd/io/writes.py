"""Tells a slow write from one that hangs, so that only a hang counts towards `timeouts.stall`."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dkd.reporting.progress import Progress

_SECONDS_BETWEEN_LOOKS = 1
_UNFLUSHED_KILOBYTES = re.compile(r"^(?:Dirty|Writeback): +(\d+)", re.MULTILINE)


@contextmanager
def watching_writes(path: Path) -> Iterator[None]:
    """Tells the watchdog that the job is alive whenever `path` grows, or the kernel has less left to flush."""
    finished = threading.Event()

    def poll() -> None:
        last_size = 0
        last_unflushed = math.inf
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            with suppress(OSError):  # A file may be renamed meanwhile.
                size = _measure_growth(path)
                unflushed = _unflushed_kilobytes()
                if size != last_size or unflushed < last_unflushed:
                    last_size = size
                    last_unflushed = unflushed
                    Progress.moved()

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _measure_growth(path: Path) -> int:
    """Returns a number, in no unit, that grows as `path` is written. Blocks count, as a file may be preallocated."""
    total = 0
    for entry in (path, *path.rglob("*")):
        status = entry.stat()
        total += status.st_size + status.st_blocks
    return total


def _unflushed_kilobytes() -> int:
    """Returns how much the whole machine has yet to write to disk, or 0 where the system does not say."""
    try:
        meminfo = Path("/proc/meminfo").read_text()
    except FileNotFoundError:
        return 0
    return sum(int(kilobytes) for kilobytes in _UNFLUSHED_KILOBYTES.findall(meminfo))
