"""Reads this rank's share of each planned batch, ahead of the step that needs it."""

import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from dkd.cache.joined import JoinedReader
from dkd.distributed import heap, signals
from dkd.errors import Failure
from dkd.io.storage import holds_sockets
from dkd.sdk.batching.shapes import Shapes
from dkd.sdk.student import Batch, PaddingCollator, StudentModel
from dkd.sdk.task import Task
from dkd.sdk.teacher import Fields, Sample
from dkd.training.plan import BatchIndices, BatchPlan, divide

T = TypeVar("T")
_MOST_WORKERS = 8
_SOCKET_DEPTH = 40  # A worker hands its tensors over through a socket in the temporary folder.
# How much of a run the fixed shapes are fitted to. None of this depends on its length, which a resume may change.
_EPOCHS_TO_MEASURE, _STEPS_TO_MEASURE = 10, 4000
_EXAMPLES_TO_MEASURE, _EXAMPLES_TO_READ = 300_000, 20_000


class MicroBatch(NamedTuple):
    batch: Batch
    is_filler: bool
    """ZeRO needs every rank in every pass, so one with no example left runs a copy that counts for nothing."""


class Step(NamedTuple):
    number: int
    micro_batches: list[MicroBatch]
    weights: dict[str, float]
    """Of the loss terms that this step computes."""
    counts: dict[str, int]
    """Like `examples` and `tokens`, of the global batch."""
    examples: int
    tokens: int
    flops: int
    """Of this rank's share."""


@dataclass
class StepDataset(Dataset[Step | Failure | OSError]):
    task: Task[Any]
    student: StudentModel
    """It collates batches and counts their FLOPs, and never runs here."""
    reader: JoinedReader
    plan: BatchPlan
    total: int
    rank: int = 0
    ranks: int = 1
    has_fixed_shapes: bool = False

    def __post_init__(self) -> None:
        self.collator = self.student.collator()
        self.shapes: Shapes | None = None
        if self.has_fixed_shapes and isinstance(self.collator, PaddingCollator):
            self.shapes = self._fit_shapes(self.collator)

    def __getitem__(self, number: int) -> Step | Failure | OSError:
        try:
            return self.read(number)
        except (Failure, OSError) as error:  # Raised in a worker, it would come back with a traceback in it.
            return error

    def read(self, number: int) -> Step:
        picks, weights = self.plan.batch(number), self.task.student_spec.weights_at(number / self.total)
        fields = self.task.student_spec.fields_for(weights, self.reader.fields)
        micro_batches = [
            MicroBatch(self.collator(self._samples(share, fields), self.shapes), is_filler)
            for share, is_filler in self._shares(picks)
        ]
        lengths, examples = self.plan.lengths[picks.rows].astype(int), picks.examples
        counts, tokens = self.task.student_spec.counts(lengths, examples), self.plan.tokens(lengths)
        flops = sum(self.student.flops(one.batch) for one in micro_batches if not one.is_filler)
        return Step(number, micro_batches, weights, counts, examples, tokens, flops)

    def first_batch(self) -> list[Sample]:
        return self._samples(self.plan.batch(1), self.reader.fields)

    def one_sample(self) -> Batch:
        return self.collator(self._samples(self.plan.batch(1)[:1], self.reader.fields))

    def _shares(self, picks: BatchIndices) -> list[tuple[BatchIndices, bool]]:
        """Each micro-batch's samples, and whether they are filler."""
        shares = divide(picks, self.rank, self.ranks, self.task.recipe.train.accumulation)
        return [(share or picks[:1], not share) for share in shares]

    def _samples(self, picks: BatchIndices, fields: Fields) -> list[Sample]:
        return self.reader.read(picks.rows.tolist(), fields, picks.groups, self.collator.unused_columns)

    def _fit_shapes(self, collator: PaddingCollator) -> Shapes:
        fields = dict.fromkeys(collator.measured_columns, ())
        needed, examples_left = [], _EXAMPLES_TO_READ if fields else _EXAMPLES_TO_MEASURE
        for number in range(1, _STEPS_TO_MEASURE + 1):
            if examples_left <= 0 or self.plan.epoch_of(number) == _EPOCHS_TO_MEASURE:
                break
            for share, _ in self._shares(self.plan.batch(number)):
                needed.append(collator.measure(self._samples(share, fields)))
                examples_left -= share.examples
        return Shapes.fit(needed, collator.cost)

    def stream(self, numbers: range, device: torch.device) -> Generator[Step, None, None]:
        """On the device. It raises, on this rank alone, in place of a step that cannot be read."""
        workers = self.task.recipe.train.workers
        workers = default_workers(device) if workers is None else workers
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=numbers,
            collate_fn=lambda step: step,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=_start_worker,
            pin_memory=device.type != "cpu",
        )
        with signals.shielded_children():
            steps = iter(loader)
        for step in steps if device.type == "cpu" else sent(steps, device):
            if isinstance(step, Exception):
                raise step
            yield step


def _start_worker(number: int) -> None:
    signals.obey_parent(number)
    heap.keep_freed_memory()
    if not holds_sockets(tempfile.gettempdir(), _SOCKET_DEPTH):  # The rank would wait for ever for its batch.
        tempfile.tempdir = "/tmp"


def default_workers(device: torch.device) -> int:
    if device.type == "cpu":  # Here they would only take cores from the step.
        return 1
    # srun may have bound this rank to its own cores already. Any other launcher leaves it those of the whole node.
    allowed = len(os.sched_getaffinity(0))
    share = int(os.environ.get("SLURM_CPUS_ON_NODE", allowed)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(1, min(allowed, share) - 1), _MOST_WORKERS)


def to_device(step: T, device: torch.device) -> T:
    """Without waiting for the copies."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), step)


def sent(steps: Iterator[T], device: torch.device) -> Iterator[T]:
    """Copies each step on a stream of its own, so that the step before can still be computing.

    Its memory needs no guard against reuse, because the host waits for the device at the end of every step.
    """
    backend = torch.get_device_module(device)
    copier = backend.Stream()
    for step in steps:
        with backend.stream(copier):
            on_device = to_device(step, device)
        backend.current_stream().wait_stream(copier)
        yield on_device
