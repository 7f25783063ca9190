"""Runs dkd, and writes the memory that each stage took to peaks.json: python -m tests.tasks.lm.peaks ARGUMENT..."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

from dkd.cli.app import app
from dkd.distributed import heap
from dkd.sharding.zero import ZeroEngine
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.target_column import TargetsColumn

STAGES = {
    "cache": (TargetsColumn, "compute"),
    "training": (ZeroEngine, "start_step"),
    "validation": (LmPredictor, "predict"),
}
"""Maps each stage to the class and the method that do its work."""


def status_bytes(key):
    """Returns one of the kernel's memory figures for this process."""
    status = Path("/proc/self/status").read_text()
    kilobytes = re.search(rf"{key}:\s*(\d+)", status)[1]
    return 1024 * int(kilobytes)


def measuring(function, peaks):
    """Wraps a function, so that each call appends its peak memory and its growth to `peaks`."""

    def measured(*arguments):
        heap.return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Writing 5 resets the peak.
        before = status_bytes("VmRSS")
        result = function(*arguments)
        peaks.append({"peak": status_bytes("VmHWM"), "growth": status_bytes("VmHWM") - before})
        return result

    return measured


if __name__ == "__main__":
    peaks = {stage: [] for stage in STAGES}
    for stage, (owner, name) in STAGES.items():
        mock.patch.object(owner, name, measuring(getattr(owner, name), peaks[stage])).start()
    app([*sys.argv[1:], "--ranks=1"], standalone_mode=False)
    Path("peaks.json").write_text(json.dumps(peaks))
