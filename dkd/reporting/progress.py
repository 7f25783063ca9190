"""Messages and progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

SECONDS_BETWEEN_LINES = 30

log = logging.getLogger("dkd")
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class LastingStream:
    """Wraps stderr. Once its pipe or terminal has closed, it drops what is written, and the work continues."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping_failures():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_failures():
            self._stream.flush()

    @contextmanager
    def _dropping_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (getattr(record, "on_bar", False) and _console.is_terminal):
            _console.print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the line is still on stderr, and the next checkpoint names the cause."""


def start_logging(*, speak: bool) -> None:
    """One rank speaks for the job."""
    log.handlers = [_Stderr()]
    log.propagate = False
    log.setLevel(logging.INFO if speak else logging.ERROR)


@contextmanager
def log_file(path: Path) -> Iterator[None]:
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class Progress:
    """How far long work has come, its rate and the time left. `done` is where a resumed job starts."""

    _open: ClassVar[list["Progress"]] = []
    _last_moved: ClassVar[float] = 0

    @classmethod
    def seconds_idle(cls) -> float | None:
        """Since any work began, advanced or ended. None where there is none in progress."""
        return time.monotonic() - cls._last_moved if cls._open else None

    @classmethod
    def moved(cls) -> None:
        """For work that is advancing, and has nothing to count yet."""
        cls._last_moved = time.monotonic()

    @classmethod
    def expected(cls) -> Self:
        """Shows nothing, but makes its block work in progress, in which a job can be found stuck."""
        return cls("", "", bar=False)

    def __init__(self, title: str, unit: str, total: int | None = None, done: int = 0, *, bar: bool = True) -> None:
        self.title, self.unit, self.total, self.done = title, unit, total, done
        self.note = ""
        self._first = done
        self._started = self._last_line = time.monotonic()
        self._bar = Bar(
            TextColumn(title, markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=_console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (bar and _console.is_terminal and log.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        Progress.moved()
        Progress._open.append(self)
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        Progress.moved()
        Progress._open.remove(self)
        if not self._bar.disable:
            self._bar.stop()
        if error_type is None and self.done > self._first:
            took = _clock(time.monotonic() - self._started)
            log.info(f"{self.title}: {counted(self.done - self._first, self.unit)} in {took}")

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        Progress.moved()
        now = time.monotonic()
        rate = (self.done - self._first) / max(now - self._started, 1e-9)
        of_total = f"/{self.total:,}" if self.total else ""
        left = f", {_clock((self.total - self.done) / rate)} left" if self.total and rate else ""
        pace = f"{1 / rate:,.1f} s each" if 0 < rate < 1 else f"{rate:,.1f}/s"
        status = f"{self.done:,}{of_total} {self.unit}, {pace}{left} {self.note}".rstrip()
        self._bar.update(self._task, completed=self.done, description=status)
        if now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(f"{self.title}: {status}", extra={"on_bar": True})


def counted(number: int, plural: str) -> str:
    return f"{number:,} {plural.removesuffix('s') if number == 1 else plural}"


def figure(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:.2f}"


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
