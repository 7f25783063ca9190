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

OK, FAILED, TIMED_OUT, NOT_RUN = "ok", "failed", "timed out", "not run"
REPORT = "report.jsonl"
_SECONDS_BETWEEN_LOOKS, _CHARACTERS_QUOTED = 0.05, 1500


class CheckFailed(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise CheckFailed(fault)


@dataclass
class Attempt:
    """A check at work. Its long work is in programs, so that it can be ended."""

    folder: Path
    log: Path
    deadline: float
    figures: dict[str, Any] = field(default_factory=dict)
    """They are reported even if the check fails later."""

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(
        self, command: Sequence[object], env: Mapping[str, str] | None = None, kill_when: Callable[[], bool] = bool
    ) -> None:
        with self.log.open("a") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(list(map(str, command)), cwd=self.folder, env={**os.environ, **(env or {})}, **pipes)
        try:
            while (code := process.poll()) is None:
                if self.seconds_left < 0:
                    raise TimeoutError
                if kill_when():
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            _kill(process)
        require(not code, f"Exit code {code}: {self.log.read_text(errors='replace')[-_CHARACTERS_QUOTED:]}")


def _kill(process: psutil.Popen) -> None:
    """With its children, which a launcher starts in sessions of their own."""
    with suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@dataclass
class Report:
    out: Path
    scratch: Path
    deadline: float
    """Of all the checks together."""
    about: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    _writing: threading.Lock = field(default_factory=threading.Lock)

    def make(self, name: str, check: Callable[[Attempt], None], seconds: float) -> dict[str, Any]:
        started, folder = time.monotonic(), self.scratch / name
        folder.mkdir()
        attempt = Attempt(folder, self.out / f"{name}.log", min(started + seconds, self.deadline))
        outcome = (
            {"status": NOT_RUN, "fault": "No time was left."} if attempt.seconds_left <= 0 else _try(check, attempt)
        )
        row = self.rows[name] = outcome | {"seconds": round(time.monotonic() - started, 1)} | attempt.figures
        ended = datetime.now(UTC).isoformat(timespec="seconds")
        with self._writing, (self.out / REPORT).open("a") as file:
            print(json.dumps({"check": name, "ended": ended} | row | self.about), file=file)
        return row


def _try(check: Callable[[Attempt], None], attempt: Attempt) -> dict[str, Any]:
    try:
        check(attempt)
    except TimeoutError:
        return {"status": TIMED_OUT, "fault": f"See {attempt.log}."}
    except CheckFailed as fault:
        return {"status": FAILED, "fault": str(fault)}
    except (Exception, SystemExit):  # A fault in one check must not cost the others.
        return {"status": FAILED, "fault": traceback.format_exc()[-_CHARACTERS_QUOTED:]}
    return {"status": OK}
