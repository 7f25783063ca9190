"""Throughput, waiting and memory between one logged step and the next, and whether a batch can fill a GPU."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dkd.training.loader import Step, StepDataset

# A pass launches thousands of kernels, which takes the host tens of milliseconds.
_SHORTEST_PASS_SECONDS = 0.002
_FEWEST_EXAMPLES = 8  # For a student that does not count its FLOPs.
_STEPS_TO_LOOK_AT = 3


class ThroughputMeter:
    """Tokens and examples are of all ranks. The rest is this rank's own."""

    def __init__(self, device: torch.device, peak_rate: float) -> None:
        self.device, self.peak_rate = device, peak_rate
        self.restart()

    def restart(self) -> None:
        self.since, self.waited = time.perf_counter(), 0.0
        self.tokens = self.examples = self.flops = 0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        asked = time.perf_counter()
        yield
        self.waited += time.perf_counter() - asked

    def count(self, step: Step) -> None:
        self.tokens += step.tokens
        self.examples += step.examples
        self.flops += step.flops

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.since
        rate = self.flops / seconds
        return {
            **({"tokens_per_second": round(self.tokens / seconds, 1)} if self.tokens else {}),
            "examples_per_second": round(self.examples / seconds, 1),
            **({"gflops": round(rate / 1e9, 3), "peak_share": round(rate / self.peak_rate, 5)} if rate else {}),
            "data_wait_share": round(self.waited / seconds, 5),
            "peak_memory_mb": round(self._peak_bytes() / 1e6),
            "time": round(time.time(), 3),
        }

    def _peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def small_batch_warning(steps: StepDataset, peak_rate: float) -> str | None:
    """If this rank's micro-batches are far too small for a GPU that does so many FLOP/s."""
    step = max(map(steps.read, range(1, _STEPS_TO_LOOK_AT + 1)), key=lambda one: (one.flops, one.examples))
    passes = len(step.micro_batches)
    seconds, examples = step.flops / passes / peak_rate, step.examples / passes / steps.ranks
    if seconds >= _SHORTEST_PASS_SECONDS or (not step.flops and examples >= _FEWEST_EXAMPLES):
        return None
    share = f"{step.tokens / passes / steps.ranks:,.0f} tokens" if step.tokens else f"{examples:,.1f} examples"
    work = f", which is {seconds * 1e3:.2g} ms of work at its best rate" if step.flops else ""
    key = "train.batch_tokens" if step.tokens else "train.batch_size"
    return (
        f"A GPU gets about {share} at a time{work}, so it will mostly wait for the host. "
        f"Raise {key} and retune train.lr, or use fewer GPUs or micro-batches."
    )
