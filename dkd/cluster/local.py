"""Starts the ranks of a job on this machine, as `accelerate launch` would."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence

import torch
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from dkd.devices import usable_gpus
from dkd.errors import Failure
from dkd.signals import IGNORES_HANGUP

_SECONDS_TO_SAVE = 600


def is_rank() -> bool:
    return "WORLD_SIZE" in os.environ


def default_ranks() -> int:
    """One for each GPU, or one on the CPU."""
    return max(1, usable_gpus())


def threads_a_rank(ranks: int) -> str:
    return str(max(1, torch.get_num_threads() // ranks))


def launch(ranks: int, arguments: Sequence[str]) -> int:
    """Run `dkd ARGUMENTS` on each rank, and return the job's exit code."""
    os.environ.setdefault("OMP_NUM_THREADS", threads_a_rank(ranks))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # The ranks say what went wrong.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    passed_on = ["SIGINT", "SIGTERM", "SIGUSR1", "SIGQUIT", *([] if IGNORES_HANGUP else ["SIGHUP"])]
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        signals_to_handle=",".join(passed_on),
    )
    try:
        elastic_launch(config, sys.executable)("-m", "dkd", *arguments)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise Failure(f"Rank {rank} was ended by {signal.Signals(-failure.exitcode).name}.") from None
        return failure.exitcode
    return 0
