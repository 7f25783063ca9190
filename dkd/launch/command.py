"""Runs a recipe from Python, in a process of its own, so that the caller's keeps no ranks, devices or signals."""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import Any

from dkd.config.files import PRIVATE_OVERRIDES, public_override
from dkd.config.recipe import flatten
from dkd.errors import Failure, UserError

_LINES_KEPT = 30


def run(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, ranks: int | None = None
) -> dict[str, Any]:
    """`dkd run`, with its log on `sys.stderr`. Returns the content of the run's `results.json`.

    Raises `UserError` for what the command exits 2 for, and otherwise `Failure`.
    """
    written = [f"{key}={_text(value)}" for key, value in flatten(dict(overrides or {})).items()]
    private = [one for one in written if one != public_override(one)]
    command = [sys.executable, "-m", "dkd", "run", "--json", *([] if ranks is None else [f"--ranks={ranks}"]), "--"]
    command += [os.fspath(recipe), *(one for one in written if one not in private)]
    env = os.environ | {PRIVATE_OVERRIDES: "\n".join([*os.environ.get(PRIVATE_OVERRIDES, "").splitlines(), *private])}
    last: deque[str] = deque(maxlen=_LINES_KEPT)
    with TemporaryFile() as results:
        with subprocess.Popen(command, stdout=results, stderr=subprocess.PIPE, errors="replace", env=env) as job:
            try:
                for line in job.stderr or ():
                    sys.stderr.write(line)
                    last.append(line)
            except KeyboardInterrupt:
                job.terminate()
                sys.stderr.write(job.communicate()[1])  # It saves a checkpoint first.
                raise
        if job.returncode:
            reason = "".join(last).rpartition(f"{Failure.label}: ")[2].strip()
            raise (UserError if job.returncode == UserError.exit_code else Failure)(reason)
        results.seek(0)
        return json.load(results)


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return "null" if value is None else str(value)
