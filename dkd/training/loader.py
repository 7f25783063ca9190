"""Reads this rank's share of each planned batch, ahead of the step that needs it."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset

from dkd import signals
from dkd.cache.joined import JoinedReader
from dkd.errors import Failure
from dkd.ranks import Ranks
from dkd.task import Batch, Sample, Task
from dkd.training.plan import BatchPlan, Picks, divide

T = TypeVar("T")
_MOST_WORKERS = 8


class MicroBatch(NamedTuple):
    batch: Batch
    is_filler: bool
    """ZeRO needs every rank in every pass, so one with no example left runs a copy that counts for nothing."""


class Step(NamedTuple):
    number: int
    micro_batches: list[MicroBatch]
    counts: dict[str, int]
    """Like `examples` and `tokens`, of the global batch."""
    examples: int
    tokens: int


@dataclass
class Steps(Dataset[Step | Failure | OSError]):
    task: Task[Any]
    collate: Callable[[Sequence[Sample]], Batch]
    reader: JoinedReader
    plan: BatchPlan
    ranks: Ranks

    def __getitem__(self, number: int) -> Step | Failure | OSError:
        try:
            return self._read(number)
        except (Failure, OSError) as error:  # Raised in a worker, it would come back with a traceback in it.
            return error

    def _read(self, number: int) -> Step:
        picks = self.plan.batch(number)
        shares = divide(picks, self.ranks.index, self.ranks.count, self.task.recipe.train.accumulation)
        micro_batches = [MicroBatch(self._batch(share or picks[:1]), is_filler=not share) for share in shares]
        lengths, examples = self.plan.lengths[picks.rows].astype(int), picks.examples
        return Step(number, micro_batches, self.task.counts(lengths, examples), examples, self.plan.tokens(lengths))

    def _batch(self, picks: Picks) -> Batch:
        samples = self.reader.read(picks.rows.tolist())
        return self.collate([replace(s, chosen=pick.examples) for s, pick in zip(samples, picks, strict=True)])

    def stream(self, numbers: range) -> Iterator[Step]:
        """On the rank's device. A sample that one rank cannot read stops all of them, before the step begins."""
        device, workers = self.ranks.device, self.task.recipe.train.workers
        workers = default_workers(device) if workers is None else workers
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=numbers,
            collate_fn=lambda step: step,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=signals.obey_parent,
            pin_memory=device.type == "cuda",
        )
        with signals.shielded_children():
            steps = iter(loader)
        for step in sent_ahead(steps, device) if device.type == "cuda" else steps:
            with self.ranks.together():
                if isinstance(step, Exception):
                    raise step
            yield step


def default_workers(device: torch.device) -> int:
    if device.type == "cpu":  # Here they would only take cores from the step.
        return 1
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(1, cores - 1), _MOST_WORKERS)


def sent_ahead(steps: Iterator[T], device: torch.device) -> Iterator[T]:
    """Copies each step on a stream of its own, while the one before computes.

    Its memory needs no guard against reuse, because the host waits for the device at the end of every step.
    """
    backend = torch.get_device_module(device)
    copier = backend.Stream()

    def send(step: T) -> tuple[T, Any]:
        with backend.stream(copier):
            return send_to_device(step, device, non_blocking=True), copier.record_event()

    sent = map(send, steps)
    following = next(sent, None)
    while following:
        (step, copied), following = following, next(sent, None)
        backend.current_stream().wait_event(copied)
        yield step
