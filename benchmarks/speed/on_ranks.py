"""Runs several dkd commands on the same ranks, since starting those is slow: python -m speed.on_ranks FILE

FILE has a JSON object with the `commands`. With `skips_validation`, a training ends before its first validation, and
so spends no time on checkpoints or scores.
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


class _Timed(Exception):
    pass


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text())
    with ExitStack() as stack:
        if given["skips_validation"]:
            stack.enter_context(mock.patch.object(TrainingLoop, "_validate", side_effect=_Timed))
        for command in given["commands"]:
            print("dkd", *command, flush=True)
            with suppress(_Timed):
                app(command, standalone_mode=False)
            gc.collect()
            if torch.cuda.is_available():
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
