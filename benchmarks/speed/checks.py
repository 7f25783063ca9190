"""Runs checks that may crash or hang. Each has a time limit of its own, and is written to a file as it ends."""

import json
import os
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

OK = "ok"
FAILED = "failed"
TIMED_OUT = "timed out"
NOT_RUN = "not run"

REPORT = "report.jsonl"
_POLL_SECONDS = 0.05
_CHARACTERS_QUOTED = 1500


class CheckFailed(Exception):
    """A check has found a fault, which the message describes."""


def require(condition: object, fault: str) -> None:
    """Fails the running check with this message, unless the condition holds."""
    if not condition:
        raise CheckFailed(fault)


@dataclass
class Attempt:
    """Holds the state of a running check. A check does its long work in other programs, so that it can be ended."""

    folder: Path
    log: Path
    deadline: float
    figures: dict[str, Any] = field(default_factory=dict)
    """The check's measurements so far. They are reported even if it fails later."""

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        kill_when: Callable[[], bool] | None = None,
    ) -> None:
        """Runs a program in the check's folder. The check fails if the program fails or passes the deadline.

        If `kill_when()` becomes true first, the program is killed, and that counts as success.
        """
        with self.log.open("a") as log:
            process = psutil.Popen(
                [str(argument) for argument in command],
                cwd=self.folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        try:
            while process.poll() is None:
                if self.seconds_left < 0:
                    raise TimeoutError
                if kill_when and kill_when():
                    return
                time.sleep(_POLL_SECONDS)
            exit_code = process.returncode
        finally:
            _kill_with_children(process)

        log_tail = self.log.read_text(errors="replace")[-_CHARACTERS_QUOTED:]
        require(exit_code == 0, f"Exit code {exit_code}: {log_tail}")


def _kill_with_children(process: psutil.Popen) -> None:
    """Kills a process and each of its descendants. A launcher starts those in sessions of their own."""
    with suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@dataclass
class Report:
    """Runs checks, from any number of threads, and appends a line for each to `report.jsonl` in `out`."""

    out: Path
    scratch: Path
    deadline: float
    """The `time.monotonic()` by which all the checks must have ended."""
    about: dict[str, Any] = field(default_factory=dict)
    """The facts that every line repeats, such as the hardware."""
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    _file_lock: threading.Lock = field(default_factory=threading.Lock)

    def make(self, name: str, check: Callable[[Attempt], None], seconds: float) -> dict[str, Any]:
        """Runs one check for at most so many seconds, and returns its row of the report."""
        start_time = time.monotonic()
        folder = self.scratch / name
        folder.mkdir()
        attempt = Attempt(folder, self.out / f"{name}.log", deadline=min(start_time + seconds, self.deadline))

        outcome = _run_check(check, attempt)
        row = outcome | {"seconds": round(time.monotonic() - start_time, 1)} | attempt.figures
        self.rows[name] = row

        end_time = datetime.now(UTC).isoformat(timespec="seconds")
        with self._file_lock, (self.out / REPORT).open("a") as file:
            print(json.dumps({"check": name, "ended": end_time} | row | self.about), file=file)
        return row


def _run_check(check: Callable[[Attempt], None], attempt: Attempt) -> dict[str, Any]:
    """Returns the check's `status`, and its `fault` if it did not pass."""
    if attempt.seconds_left <= 0:
        return {"status": NOT_RUN, "fault": "No time was left."}

    try:
        check(attempt)
    except TimeoutError:
        return {"status": TIMED_OUT, "fault": f"See {attempt.log}."}
    except CheckFailed as fault:
        return {"status": FAILED, "fault": str(fault)}
    except (Exception, SystemExit):  # A fault in one check must not cost the others.
        return {"status": FAILED, "fault": traceback.format_exc()[-_CHARACTERS_QUOTED:]}
    return {"status": OK}
