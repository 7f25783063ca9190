"""Measures a run's throughput and memory, and judges whether its batches can keep a GPU busy."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dkd.sharding.step import StepInputs
from dkd.training.loader import StepDataset

_MIN_PASS_SECONDS = 0.002
"""A GPU with less work in a pass is mostly idle, since launching a pass's kernels takes the host tens of ms."""
_MIN_EXAMPLES_PER_PASS = 8
"""This limit applies instead where a student does not count its FLOPs."""
_STEPS_TO_INSPECT = 3


class ThroughputMeter:
    """Measures the steps since its last restart. Tokens and examples count all ranks, and the rest only this rank."""

    def __init__(self, device: torch.device, peak_rate: float) -> None:
        """Starts measuring. `peak_rate` is the device's best rate in FLOP/s."""
        self.device = device
        self.peak_rate = peak_rate
        self.restart()

    def restart(self) -> None:
        self.start_time = time.perf_counter()
        self.data_wait_seconds = 0.0
        self.tokens = 0
        self.examples = 0
        self.flops = 0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Counts the time in the block as time spent waiting for the loader."""
        start_time = time.perf_counter()
        yield
        self.data_wait_seconds += time.perf_counter() - start_time

    def count(self, inputs: StepInputs) -> None:
        """Adds a finished step to the totals."""
        self.tokens += inputs.tokens
        self.examples += inputs.examples
        self.flops += inputs.flops

    def read(self) -> dict[str, float]:
        """Returns the figures for a line of `metrics.jsonl`."""
        seconds = time.perf_counter() - self.start_time
        figures = {}
        if self.tokens:
            figures["tokens_per_second"] = round(self.tokens / seconds, 1)
        figures["examples_per_second"] = round(self.examples / seconds, 1)
        if self.flops:
            flops_per_second = self.flops / seconds
            figures["gflops"] = round(flops_per_second / 1e9, 3)
            figures["peak_share"] = round(flops_per_second / self.peak_rate, 5)
        figures["data_wait_share"] = round(self.data_wait_seconds / seconds, 5)
        figures["peak_memory_mb"] = round(self._peak_memory_bytes() / 1e6)
        figures["time"] = round(time.time(), 3)
        return figures

    def _peak_memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts it in KiB.


def small_batch_warning(dataset: StepDataset, peak_rate: float) -> str | None:
    """Returns a warning if this rank's micro-batches are far too small for a GPU that does `peak_rate` FLOP/s."""
    first_steps = map(dataset.read, range(1, _STEPS_TO_INSPECT + 1))
    largest_step = max(first_steps, key=lambda inputs: (inputs.flops, inputs.examples))
    pass_count = len(largest_step.micro_batches)
    # A step's FLOPs are those of this rank, while its examples and tokens are those of all ranks.
    seconds_per_pass = largest_step.flops / pass_count / peak_rate
    examples_per_pass = largest_step.examples / pass_count / dataset.world_size
    tokens_per_pass = largest_step.tokens / pass_count / dataset.world_size

    if seconds_per_pass >= _MIN_PASS_SECONDS:
        return None
    # If the student does not count its FLOPs, the time above is 0, so the number of examples decides.
    if not largest_step.flops and examples_per_pass >= _MIN_EXAMPLES_PER_PASS:
        return None

    if largest_step.tokens:
        size = f"{tokens_per_pass:,.0f} tokens"
        key = "train.batch_tokens"
    else:
        size = f"{examples_per_pass:,.1f} examples"
        key = "train.batch_size"
    work = f", which is {seconds_per_pass * 1e3:.2g} ms of work at its best rate" if largest_step.flops else ""
    return (
        f"A GPU gets about {size} at a time{work}, so it will mostly wait for the host. "
        f"Raise {key} and retune train.lr, or use fewer GPUs or micro-batches."
    )
