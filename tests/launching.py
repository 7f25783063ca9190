"""Starts real processes for the tests.

Starting ranks is slow, so one launch can take many cases. This file is also the script that such ranks run.
"""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from dkd.config.files import SHIPPED_FOLDER

ROOT = Path(__file__).parent.parent
DKD = [sys.executable, "-m", "dkd"]
# Left to find the CPU by itself, DeepSpeed says so on the launcher's stdout.
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
ALL = os.environ.get("ALL") == "1"
lengthy = pytest.mark.skipif(not ALL, reason="lengthy: `make test ALL=1` runs it")
_ALL_LAYOUTS = list(product((1, 2, 3), (0, 1, 2, 3), (1, 3)))
_USUAL_LAYOUTS = [(1, 0, 1), (2, 0, 3), (2, 2, 1), (2, 3, 1), (3, 1, 1), (3, 2, 3)]
LAYOUTS = _ALL_LAYOUTS if ALL else _USUAL_LAYOUTS
"""Each layout is the ranks, the ZeRO stage and the micro-batches. The others are compared with the first."""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces and mounts")


def accelerate(ranks, *flags, config="cpu"):
    """Returns the start of an `accelerate launch` command line, with one of the shipped configurations."""
    config_file = SHIPPED_FOLDER / "accelerate" / f"{config}.yaml"
    return [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        f"--config_file={config_file}",
        f"--num_processes={ranks}",
        *flags,
    ]


def start(command, env=ON_CPU, **options):
    """Starts a command with its output piped, and `env` added to its environment. `options` go to `Popen`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([str(part) for part in command], env=os.environ | env, **(pipes | options))


def finish(process):
    """Waits for a process from `start`, and returns its `Outcome`. One that hangs is killed."""
    from tests.conftest import Outcome

    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err)


def launch(command, env=ON_CPU):
    """Runs a command to its end, and returns its `Outcome`."""
    return finish(start(command, env))


def launch_cases(ranks, cases, folder, env=ON_CPU):
    """Runs each case, which is a list of dkd's arguments, on the same ranks. Returns every rank's failure in each."""
    (folder / "cases.json").write_text(json.dumps(cases))
    launch([*accelerate(ranks), __file__, folder], env).ok()
    failures_by_rank = [json.loads((folder / f"failures-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [failures[name] for failures in failures_by_rank] for name in cases}


def _run_cases(folder):
    """Runs on each rank, and writes the message of each case's failure, or null where there was none."""
    from dkd.cli.app import app
    from dkd.errors import Failure

    failures = {}
    for name, arguments in json.loads((folder / "cases.json").read_text()).items():
        try:
            failures[name] = app(arguments, standalone_mode=False)
        except Failure as failure:
            failures[name] = str(failure)
    (folder / f"failures-{os.environ['RANK']}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    _run_cases(Path(sys.argv[1]))
