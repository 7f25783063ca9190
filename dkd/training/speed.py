"""Times a predictor for the table that ends a run."""

import os
import platform
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median_low

import torch
from pydantic import BaseModel

from dkd.reporting.progress import Progress, format_count
from dkd.sdk.data import Record
from dkd.sdk.metrics import MetricsSpec
from dkd.sdk.predictor import Predictor

MAX_BATCHES = 8
"""A model is timed on at most this many batches."""
MAX_SECONDS = 10
"""Unless it must match another model's batches, a model is given no further batch after this long."""
_MIN_SECONDS_ON_CPU = 0.05
_MIN_SECONDS_ON_GPU = 2
"""A GPU's first pass pays for new kernels and memory, so it takes several passes to find the median."""
_MAX_PASSES = 9
_WARMUP_RECORDS = 2
_BUSY_SHARE = 0.15
"""A measurement is doubtful if a thread spent this share of it waiting for a free core."""


class Speed(BaseModel):
    """One measurement of a model."""

    examples_per_second: float
    seconds: float
    """The length of one pass over the batches."""
    batches: int
    """The number of batches that it was timed on."""
    was_busy: bool
    """Whether other programs slowed it by an amount that could not be taken out."""


def hardware_name(device: torch.device) -> str:
    """Names the processors. The host's counts for a GPU too, since it often bounds the speed of generation."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} with {_processor_name()}"
    return _processor_name()


def _processor_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return f"{platform.machine()} CPU"


def describe_conditions(device: torch.device, threads: int, batch_size: int) -> str:
    """Returns what a table's speeds were measured on, in words."""
    if device.type == "cuda":
        return f"{hardware_name(device)}, batches of {batch_size}"
    return f"{hardware_name(device)}, {format_count(threads, 'threads')}, batches of {batch_size}"


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """Has torch compute with this many threads for the length of the block."""
    usual_threads = torch.get_num_threads()
    if threads != usual_threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != usual_threads:
            torch.set_num_threads(usual_threads)


def measure_speed(
    predictor: Predictor,
    batches: Sequence[list[Record]],
    metrics_spec: MetricsSpec,
    device: torch.device,
    *,
    min_seconds: float = 0,
    max_seconds: float = MAX_SECONDS,
) -> Speed:
    """Times a loaded model on batches that are already read. The job's other ranks must be idle meanwhile.

    A model that has taken `max_seconds` is given no further batch. One that takes less than `min_seconds` goes over
    the batches again, and its median pass counts.
    """
    stopwatch = _Stopwatch(predictor, device)
    stopwatch.time(batches[0][:_WARMUP_RECORDS])

    timed_batches = []
    first_pass_seconds = 0.0
    for batch in batches:
        timed_batches.append(batch)
        first_pass_seconds += stopwatch.time(batch)
        if first_pass_seconds > max_seconds:
            break

    min_seconds = max(min_seconds, _MIN_SECONDS_ON_GPU if device.type == "cuda" else _MIN_SECONDS_ON_CPU)
    pass_seconds = [first_pass_seconds]
    while sum(pass_seconds) < min_seconds and len(pass_seconds) < _MAX_PASSES:
        pass_seconds.append(sum(stopwatch.time(batch) for batch in timed_batches))

    seconds = median_low(pass_seconds)
    examples = sum(metrics_spec.count_examples(batch) for batch in timed_batches)
    return Speed(
        examples_per_second=examples / seconds,
        seconds=seconds,
        batches=len(timed_batches),
        was_busy=stopwatch.disturbed_seconds > _BUSY_SHARE * stopwatch.total_seconds,
    )


class _Stopwatch:
    """Times a predictor's batches, and notices when other programs take its cores."""

    def __init__(self, predictor: Predictor, device: torch.device) -> None:
        self.predictor = predictor
        self.device = device
        self.total_seconds = 0.0
        self.disturbed_seconds = 0.0

    def time(self, records: list[Record]) -> float:
        """Runs one batch, and returns the seconds that it took."""
        waits_before = _seconds_waited_for_a_core()
        cpu_start = time.process_time()
        start = time.perf_counter()
        self._infer(records)
        seconds = time.perf_counter() - start
        cpu_seconds = time.process_time() - cpu_start
        waits = _seconds_waited_for_a_core()
        Progress.moved()

        waited = max((waits[thread] - waits_before.get(thread, 0) for thread in waits), default=0)
        self.total_seconds += seconds
        # A lone thread loses just the time that it waits. Several threads also lose time in waiting for each other.
        if self.device.type == "cpu" and torch.get_num_threads() == 1:
            return max(seconds - waited, min(seconds, cpu_seconds))
        self.disturbed_seconds += waited
        return seconds

    def _infer(self, records: list[Record]) -> None:
        infer = getattr(self.predictor, "infer", None)
        if infer:
            infer(records)
        else:
            self.predictor.predict(records, Counter())
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _seconds_waited_for_a_core() -> dict[str, float]:
    """Returns how long each of this process's threads has been ready to run, with no core. Only Linux says."""
    waits = {}
    with suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError, IndexError, ValueError):  # The thread may have ended.
                waits[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waits
