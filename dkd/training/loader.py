"""Reads this rank's part of each planned batch, ahead of the step that needs it."""

import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from dkd.cache.joined import JoinedReader
from dkd.distributed import heap, signals
from dkd.errors import Failure
from dkd.io.storage import can_hold_sockets
from dkd.sdk.batching.shapes import Shapes
from dkd.sdk.student import Batch, PaddingCollator, StudentModel
from dkd.sdk.task import Task
from dkd.sdk.teacher import Fields, Sample
from dkd.sharding.step import MicroBatch, StepInputs
from dkd.torch_internals import tree_map_only
from dkd.training.curriculum import TrainingPlan
from dkd.training.plan import BatchIndices, split_batch

T = TypeVar("T")

_MAX_WORKERS = 8
_SOCKET_DEPTH = 40
"""A worker hands its tensors over through a socket, whose path is this much longer than the temporary folder's."""

# Fixed shapes are fitted to the start of a run, up to the first of these limits. No limit depends on the run's length,
# because a resume may change that.
_MAX_EPOCHS_TO_MEASURE = 10
_MAX_STEPS_TO_MEASURE = 4000
_MAX_EXAMPLES_TO_MEASURE = 300_000
_MAX_EXAMPLES_TO_READ = 20_000  # It applies where measuring needs the shards, and not only the index.


@dataclass
class StepDataset(Dataset[StepInputs | Failure | OSError]):
    """Maps a step, counted from 1, to this rank's collated inputs for that step."""

    task: Task[Any]
    student: StudentModel
    """The student supplies the collator and counts FLOPs. Its weights are never used here."""
    reader: JoinedReader
    plan: TrainingPlan
    rank: int = 0
    world_size: int = 1
    has_fixed_shapes: bool = False

    def __post_init__(self) -> None:
        self.collator = self.student.collator()
        self.shapes: Shapes | None = None
        if self.has_fixed_shapes and isinstance(self.collator, PaddingCollator):
            self.shapes = self._fit_shapes(self.collator)

    def __getitem__(self, step: int) -> StepInputs | Failure | OSError:
        """Returns the step's inputs, or the error that reading them gave, which `stream` then raises."""
        try:
            return self.read(step)
        except (Failure, OSError) as error:
            # If a worker raised it, the DataLoader would raise a copy with a traceback in its message.
            return error

    def read(self, step: int) -> StepInputs:
        """Reads and collates this rank's micro-batches for a step, on the CPU."""
        global_batch = self.plan.batch(step)
        fields = self.plan.fields(step)

        micro_batches = []
        flops = 0
        for indices in self._split(global_batch):
            # ZeRO needs every rank in every pass. So an empty micro-batch gets a sample whose loss is ignored.
            is_filler = not indices
            batch = self.collator(self._read_samples(_or_filler(indices, global_batch), fields), self.shapes)
            micro_batches.append(MicroBatch(batch, is_filler))
            if not is_filler:
                flops += self.student.flops(batch)

        # The lengths cover the whole global batch, because each loss term is divided by a count over that batch.
        lengths = self.plan.lengths[global_batch.rows].astype(int)
        examples = global_batch.examples
        return StepInputs(
            micro_batches=micro_batches,
            weights=self.plan.loss_weights(step),
            counts=self.task.student_spec.counts(lengths, examples),
            examples=examples,
            tokens=self.plan.tokens(lengths),
            flops=flops,
        )

    def first_batch(self) -> list[Sample]:
        """Returns the samples of the first global batch, with all their training fields."""
        return self._read_samples(self.plan.batch(1), self.reader.fields)

    def warmup_batch(self) -> Batch:
        """Returns a batch of just one sample, for the pass that comes before compiling."""
        return self.collator(self._read_samples(self.plan.batch(1)[:1], self.reader.fields))

    def stream(self, steps: range, device: torch.device) -> Generator[StepInputs, None, None]:
        """Yields the inputs of these steps on the device, while worker processes read ahead.

        If a step cannot be read, the error is raised when that step's turn comes, and on this rank alone.
        """
        workers = self.task.recipe.train.workers
        if workers is None:
            workers = default_workers(device)
        # An item is a whole step, already collated. So the loader neither batches items nor converts them.
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=lambda inputs: inputs,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=_start_worker,
            pin_memory=device.type != "cpu",
        )
        with signals.shielded_children():
            iterator: Iterator[Any] = iter(loader)
        if device.type != "cpu":
            iterator = copy_on_side_stream(iterator, device)

        for inputs in iterator:
            if isinstance(inputs, Exception):
                raise inputs
            yield inputs

    def _split(self, global_batch: BatchIndices) -> list[BatchIndices]:
        return split_batch(global_batch, self.rank, self.world_size, self.task.recipe.train.accumulation)

    def _read_samples(self, indices: BatchIndices, fields: Fields) -> list[Sample]:
        return self.reader.read(indices.rows.tolist(), fields, indices.groups, self.collator.unused_columns)

    def _fit_shapes(self, collator: PaddingCollator) -> Shapes:
        """Measures this rank's micro-batches at the start of the run, and fits a few shapes to them."""
        # These are the columns to read, with none of their arrays. With no columns, the index alone has the lengths.
        fields = dict.fromkeys(collator.measured_columns, ())
        examples_left = _MAX_EXAMPLES_TO_READ if fields else _MAX_EXAMPLES_TO_MEASURE

        batch_shapes = []
        for step in range(1, _MAX_STEPS_TO_MEASURE + 1):
            if examples_left <= 0 or self.plan.epoch_of(step) == _MAX_EPOCHS_TO_MEASURE:
                break
            global_batch = self.plan.batch(step)
            for indices in self._split(global_batch):
                indices = _or_filler(indices, global_batch)
                batch_shapes.append(collator.measure(self._read_samples(indices, fields)))
                examples_left -= indices.examples
        return Shapes.fit(batch_shapes, collator.cost)


def _or_filler(micro_batch: BatchIndices, global_batch: BatchIndices) -> BatchIndices:
    """Returns the micro-batch, or in place of an empty one the global batch's first sample."""
    return micro_batch or global_batch[:1]


def _start_worker(worker_id: int) -> None:
    signals.obey_parent()
    heap.keep_freed_memory()
    # If the worker could not open its socket, the rank would wait for ever for its batch.
    if not can_hold_sockets(tempfile.gettempdir(), _SOCKET_DEPTH):
        tempfile.tempdir = "/tmp"


def default_workers(device: torch.device) -> int:
    """Returns how many loader processes a rank starts. On a GPU it is the rank's cores, less one for the step."""
    if device.type == "cpu":  # More workers would only take cores from the step.
        return 1

    # srun may have bound this rank to some cores already. Any other launcher leaves it all the node's cores.
    allowed_cores = len(os.sched_getaffinity(0))
    node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", allowed_cores))
    ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank_cores = min(allowed_cores, node_cores // ranks_on_node)
    return min(max(1, rank_cores - 1), _MAX_WORKERS)


def to_device(tree: T, device: torch.device) -> T:
    """Returns the same nested structure with every tensor on the device. It does not wait for the copies."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), tree)


def copy_on_side_stream(items: Iterator[T], device: torch.device) -> Iterator[T]:
    """Yields each item on the device. The copy has its own stream, so the step before can still be computing.

    The copies need no `record_stream` to guard their memory against reuse, because the host waits for the device at the
    end of every step.
    """
    backend = torch.get_device_module(device)
    copy_stream = backend.Stream()
    for item in items:
        with backend.stream(copy_stream):
            item_on_device = to_device(item, device)
        backend.current_stream().wait_stream(copy_stream)
        yield item_on_device
