"""Runs several dkd commands on the same ranks, since starting those is slow: python -m speed.on_ranks FILE

FILE has a JSON object with the `commands`. If its `skips_validation` is true, each training run ends before its first
validation, and so spends no time on scores or an export.
"""

import gc
import json
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import torch

from dkd.cli.app import app
from dkd.training.loop import TrainingLoop


class _ReachedValidation(Exception):
    """Ends a run whose steps have all been timed."""


def main(request_file: Path) -> None:
    request = json.loads(request_file.read_text())
    with ExitStack() as patches:
        if request["skips_validation"]:
            patches.enter_context(mock.patch.object(TrainingLoop, "_validate", side_effect=_ReachedValidation))

        for command in request["commands"]:
            print("dkd", *command, flush=True)
            with suppress(_ReachedValidation):
                app(command, standalone_mode=False)

            gc.collect()
            if torch.cuda.is_available():
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
