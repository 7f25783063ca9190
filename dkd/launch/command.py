"""Runs a recipe from Python, in a separate process, so the caller's process is left with no ranks, GPUs or handlers."""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import Any

from dkd.config.files import PRIVATE_OVERRIDES, override_without_secrets
from dkd.config.recipe import flatten
from dkd.errors import Failure, UserError

_LOG_LINES_FOR_AN_ERROR = 30


def run(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, ranks: int | None = None
) -> dict[str, Any]:
    """Does what `dkd run` does, with its log on `sys.stderr`, and returns the content of the run's `results.json`.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Changes to the recipe, under dotted keys or as nested mappings.
        ranks: The number of processes on this machine. By default there is one for each GPU, or one on the CPU.

    Raises:
        UserError: The recipe or its files have a mistake, for which the command exits with 2.
        Failure: The run failed for any other reason.
    """
    # Overrides that hold a secret go into the environment, because every user can see a command line.
    public_overrides = []
    secret_overrides = os.environ.get(PRIVATE_OVERRIDES, "").splitlines()
    for key, value in flatten(dict(overrides or {})).items():
        override = f"{key}={_override_text(value)}"
        if override == override_without_secrets(override):
            public_overrides.append(override)
        else:
            secret_overrides.append(override)
    env = os.environ | {PRIVATE_OVERRIDES: "\n".join(secret_overrides)}

    command = [sys.executable, "-m", "dkd", "run", "--json"]
    if ranks is not None:
        command.append(f"--ranks={ranks}")
    command += ["--", os.fspath(recipe), *public_overrides]

    last_lines: deque[str] = deque(maxlen=_LOG_LINES_FOR_AN_ERROR)
    with TemporaryFile() as stdout:
        with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, errors="replace", env=env) as job:
            try:
                for line in job.stderr or ():
                    sys.stderr.write(line)
                    last_lines.append(line)
            except KeyboardInterrupt:
                job.terminate()
                _, remaining_log = job.communicate()  # The job saves a checkpoint before it exits.
                sys.stderr.write(remaining_log)
                raise

        if job.returncode:
            # The job's message follows the last "error: " in its log. If there is none, all these lines are used.
            reason = "".join(last_lines).rpartition(f"{Failure.label}: ")[2].strip()
            error_type = UserError if job.returncode == UserError.exit_code else Failure
            raise error_type(reason)

        stdout.seek(0)
        return json.load(stdout)


def _override_text(value: object) -> str:
    """Returns a Python value as the text after an override's `=`."""
    if isinstance(value, list | tuple):
        return ",".join(_override_text(item) for item in value)
    return "null" if value is None else str(value)
