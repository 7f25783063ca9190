"""Measures the peak memory of a cache job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def run_cache_job(command: Sequence[str], folder: Path) -> float:
    """Runs a `dkd cache` command in `folder`, and returns its peak resident memory in MB. A failure ends the script."""
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The cache job failed.")
    return usage.ru_maxrss * 1024 / 1e6
