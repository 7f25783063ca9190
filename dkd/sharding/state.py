"""A student's state by name: its parameters, and its persistent buffers, such as a batch norm's statistics."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedTokenizerBase

from dkd.config.recipe import Train
from dkd.distributed.ranks import Ranks
from dkd.runs.shards import Piece, Pieces, StoredTensors
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets
from dkd.weights import on_demand
from dkd.weights.deferred import SMALLEST_BYTES, deferring
from dkd.weights.on_demand import Fetch

Module = TypeVar("Module", bound=nn.Module)


def build_student(
    task: Task[Any], assets: Assets, stored_names: Collection[str] | None = None
) -> tuple[StudentModel, Fetch]:
    """A hollow student, and its first weights in fp32. At ZeRO-3 each of those is made only when it is asked for.

    `stored_names` are those of the weights in the checkpoint that it will resume from.
    """
    train = task.recipe.train
    smallest = SMALLEST_BYTES if train.max_gathered is None else min(SMALLEST_BYTES, train.max_gathered)
    torch.manual_seed(task.recipe.seed)
    with deferring(smallest) if train.zero_stage == 3 else nullcontext():
        student = task.student_spec.build(assets)
        if stored_names is not None:
            student.match_checkpoint(stored_names)
        return student, on_demand.hollow_out(student, torch.float32)


def room_for_weights(train: Train, device: torch.device) -> int:
    return on_demand.room_on(device) if train.max_gathered is None else train.max_gathered


def is_large(student: nn.Module, train: Train) -> bool:
    """Whether ZeRO-3 is to save all the memory that it can. A small student keeps the quicker ways."""
    usual = on_demand.room_on(torch.device("cpu"))
    limit = usual if train.max_gathered is None else min(usual, train.max_gathered)
    return train.zero_stage == 3 and on_demand.size_of(student) > limit


def with_parameters(student: Module, values: Callable[[str, nn.Parameter], torch.Tensor]) -> Module:
    """A copy of a hollow student. Tied weights stay tied. A tokenizer is shared, since one can take 300 MB."""
    new = {id(old): nn.Parameter(values(name, old), old.requires_grad) for name, old in student.named_parameters()}
    tokenizers = {id(value): value for value in vars(student).values() if isinstance(value, PreTrainedTokenizerBase)}
    return copy.deepcopy(student, new | tokenizers)


def shapes_of(student: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in student.named_parameters()}


def frozen_share(student: nn.Module, fetch: Fetch, ranks: Ranks) -> Pieces:
    """The frozen weights that this rank stores: whole tensors, each given to the rank that has the least so far."""
    sizes, mine = [0] * ranks.count, {}
    for name, parameter in student.named_parameters():
        if not parameter.requires_grad:
            rank = sizes.index(min(sizes))
            sizes[rank] += parameter.numel()
            if rank == ranks.index:
                mine[name] = Piece.whole(fetch(name).clone(memory_format=torch.contiguous_format))
    return mine


def buffer_names(student: nn.Module) -> list[str]:
    persistent = student.state_dict().keys()
    return [name for name, _ in student.named_buffers() if name in persistent]


def buffers_of(student: nn.Module) -> dict[str, torch.Tensor]:
    return {name: student.get_buffer(name) for name in buffer_names(student)}


def assign_buffers(student: nn.Module, values: Mapping[str, torch.Tensor]) -> None:
    """A buffer may have grown."""
    for name, buffer in buffers_of(student).items():
        if name in values:
            buffer.data = values[name].detach().to(buffer, copy=True)


def load_buffers(student: nn.Module, stored: StoredTensors) -> None:
    """One that is not stored stays as it is: checkpoints of version 1 have none."""
    assign_buffers(student, {name: stored.whole(name) for name in buffer_names(student) if name in stored.shapes})


def broadcast_buffers(student: nn.Module, names: Iterable[str], ranks: Ranks) -> None:
    """Every rank takes the main rank's, as in DistributedDataParallel, so that one checkpoint resumes them all."""
    by_type = defaultdict(list)
    for buffer in map(student.get_buffer, names):
        by_type[buffer.dtype].append(buffer.data)
    for buffers in by_type.values():
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(flat, group=ranks.training, group_src=0)
        for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(values.view_as(buffer))
