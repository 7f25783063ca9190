"""Shows messages and progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as RichProgress

SECONDS_BETWEEN_LINES = 30
"""The interval at which progress is first logged as a plain line. It grows as the work goes on."""
_MAX_SECONDS_BETWEEN_LINES = 300
_INTERVAL_AS_SHARE_OF_TIME_SO_FAR = 0.25
SECONDS_WORTH_A_LINE = 10
"""Routine work that takes less than this is logged only as a detail."""

VERBOSE = "DKD_VERBOSE"
"""The environment variable that, set to 1, adds details to the log, such as each column's folder and shards."""

log = logging.getLogger("dkd")
"""dkd's logger. Its messages go to stderr, and during training also to the run's log file."""

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class LastingStream:
    """Wraps stderr so that work continues after its pipe or terminal has closed. What is written then is dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._redirect_to_null()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._redirect_to_null()

    def _redirect_to_null(self) -> None:
        """Points the stream's file descriptor at the null device, so that no later write or flush can fail."""
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), self._stream.fileno())


class _StderrHandler(logging.Handler):
    """Prints messages above any live bar. On a terminal, it leaves out the lines that repeat what a bar shows."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_shown_on_bar", False) and _console.is_terminal:
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _console.print(prefix + record.getMessage())


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores a failed write. On a full disk the line is still on stderr, and the next checkpoint says why."""


@cache
def warn_once(message: str) -> None:
    """Logs a warning, unless this process has logged the same one before."""
    log.warning(message)


def start_logging(*, speak: bool) -> None:
    """Sends dkd's messages to stderr. Set `speak` on one rank of a job. Without it, only errors are logged."""
    log.handlers = [_StderrHandler()]
    log.propagate = False
    level = logging.DEBUG if os.environ.get(VERBOSE, "") not in ("", "0") else logging.INFO
    log.setLevel(level if speak else logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(_is_not_notice_of_cpu)


def _is_not_notice_of_cpu(record: logging.LogRecord) -> bool:
    """Filters out what DeepSpeed prints on stdout when `save_pretrained` imports it on a machine with no GPU."""
    return not record.getMessage().startswith("Setting accelerator to CPU")


@contextmanager
def log_file(path: Path) -> Iterator[None]:
    """Appends dkd's messages to a file as well, each with its time, for the length of the block."""
    handler = _LogFileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


class Progress:
    """Shows how far long work has come, its rate and the time left. Use it as a context manager, and call `advance`.

    It also tells the watchdog that the job is alive: a job counts as stuck only while some `Progress` is open and
    none advances.

    Args:
        title: The name of the work, such as "cache".
        unit: What is counted, in the plural, such as "records".
        total: The count at which the work is complete, if that is known.
        done: The count at which a resumed job starts.
        bar: Whether a terminal gets a live bar.
        summary: Whether long work ends with a line that says how long it took. Work inside other work never does.
    """

    _open: ClassVar[list["Progress"]] = []
    _last_activity_time: ClassVar[float] = 0

    @classmethod
    def seconds_idle(cls) -> float | None:
        """Returns the time since any work began, advanced or ended, or None if no work is in progress."""
        if not Progress._open:
            return None
        return time.monotonic() - Progress._last_activity_time

    @classmethod
    def moved(cls) -> None:
        """Tells the watchdog that work is advancing, although it has nothing to count yet."""
        Progress._last_activity_time = time.monotonic()

    @classmethod
    def expected(cls) -> Self:
        """Returns a `Progress` that shows nothing. Its block counts as work, in which a job can be found stuck."""
        return cls("", "", bar=False)

    def __init__(
        self, title: str, unit: str, total: int | None = None, done: int = 0, *, bar: bool = True, summary: bool = True
    ) -> None:
        self.title = title
        self.unit = unit
        self.total = total
        self.done = done
        """The number of units that are done so far."""
        self.note = ""
        """Text to show after the counts, such as the latest loss."""

        self._has_summary = summary
        self._done_at_start = done
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._shows_bar = bar and _console.is_terminal and log.isEnabledFor(logging.INFO)
        self._bar = RichProgress(
            TextColumn(title, markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=_console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not self._shows_bar,
        )
        self._bar_task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        Progress.moved()
        Progress._open.append(self)
        if self._shows_bar:
            self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        Progress.moved()
        Progress._open.remove(self)
        if self._shows_bar:
            self._bar.stop()

        newly_done_count = self.done - self._done_at_start
        if error_type is None and newly_done_count > 0:
            seconds = time.monotonic() - self._start_time
            is_nested = any(outer.title for outer in Progress._open)
            is_notable = self._has_summary and not is_nested and seconds >= SECONDS_WORTH_A_LINE
            line = f"{self.title}: {format_count(newly_done_count, self.unit)} in {format_duration(seconds)}"
            log.log(logging.INFO if is_notable else logging.DEBUG, line)

    def advance(self, amount: int = 1) -> None:
        """Counts `amount` more units as done."""
        self.done += amount
        Progress.moved()

        now = time.monotonic()
        status = self._format_status(now)
        self._bar.update(self._bar_task, completed=self.done, description=status)
        interval = _INTERVAL_AS_SHARE_OF_TIME_SO_FAR * (self._last_line_time - self._start_time)
        interval = min(max(interval, SECONDS_BETWEEN_LINES), _MAX_SECONDS_BETWEEN_LINES)
        if now - self._last_line_time >= interval:
            self._last_line_time = now
            # The flag keeps this line off a terminal, where the bar says the same. A log file still gets it.
            log.info(f"{self.title}: {status}", extra={"is_shown_on_bar": True})

    def _format_status(self, now: float) -> str:
        """Returns a line such as "1,500/3,000 records, 12.5/s, 2 min left"."""
        seconds = max(now - self._start_time, 1e-9)
        rate = (self.done - self._done_at_start) / seconds

        count = f"{self.done:,}/{self.total:,}" if self.total else f"{self.done:,}"
        pace = f"{1 / rate:,.1f} s each" if 0 < rate < 1 else f"{rate:,.1f}/s"
        status = f"{count} {self.unit}, {pace}"
        if self.total and rate:
            status += f", {format_duration((self.total - self.done) / rate)} left"
        return f"{status}, {self.note}" if self.note else status


def format_count(count: int, plural: str) -> str:
    """Returns a count with its noun, as "1 shard" or "1,200 shards"."""
    noun = plural.removesuffix("s") if count == 1 else plural
    return f"{count:,} {noun}"


def format_number(value: float) -> str:
    """Returns an int with commas between its thousands, or a float with two decimals."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def format_duration(seconds: float) -> str:
    """Returns a length of time as "0.4 s", "75 s", "4 min" or "2 h 5 min"."""
    if seconds < 1:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"
