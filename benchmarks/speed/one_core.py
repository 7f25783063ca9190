"""Keeps a benchmark, and the commands that it starts, on one core."""

import os

import torch


def on_one_core() -> None:
    """Pins this process to its first core, with one thread. Its children inherit both."""
    first_core = min(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {first_core})
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
