"""Real launches. Starting ranks is slow, so one launch can take many cases: this file is also its script."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from dkd.config.files import SHIPPED

ROOT = Path(__file__).parent.parent
DKD = [sys.executable, "-m", "dkd"]
# Left to find the CPU by itself, DeepSpeed says so on the launcher's stdout.
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
ALL = os.environ.get("ALL") == "1"
lengthy = pytest.mark.skipif(not ALL, reason="lengthy: `make test ALL=1` runs it")
LAYOUTS = (  # Ranks, ZeRO stage and micro-batches. The first is the one that the others are compared with.
    list(product((1, 2, 3), (0, 1, 2, 3), (1, 3)))
    if ALL
    else [(1, 0, 1), (2, 0, 3), (2, 2, 1), (2, 3, 1), (3, 1, 1), (3, 2, 3)]
)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces and mounts")


def accelerate(ranks, *flags, config="cpu"):
    file = SHIPPED / "accelerate" / f"{config}.yaml"
    return [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        f"--config_file={file}",
        f"--num_processes={ranks}",
        *flags,
    ]


def start(command, env=ON_CPU, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([str(part) for part in command], env=os.environ | env, **pipes | options)


def finish(process):
    from tests.conftest import Outcome

    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err)


def launch(command, env=ON_CPU):
    return finish(start(command, env))


def launch_cases(ranks, cases, folder, env=ON_CPU):
    """Run each case, a list of arguments to dkd, on the same ranks. Returns every rank's failure in each."""
    (folder / "cases.json").write_text(json.dumps(cases))
    launch([*accelerate(ranks), __file__, folder], env).ok()
    by_rank = [json.loads((folder / f"failures-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [failures[name] for failures in by_rank] for name in cases}


def _run_cases(folder):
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
