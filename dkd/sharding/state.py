"""Builds, copies and synchronizes a student's state: its parameters and persistent buffers, by name.

The engine keeps a *weightless* student (see `weights/on_demand.py`), from which it makes the copy that DeepSpeed
trains. The weightless one is given weights only to validate or to export.
"""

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
from dkd.weights.deferred import SMALL_TENSOR_BYTES, deferred_init
from dkd.weights.on_demand import WeightLoader

Module = TypeVar("Module", bound=nn.Module)


def build_student(
    task: Task[Any], assets: Assets, checkpoint_names: Collection[str] | None = None
) -> tuple[StudentModel, WeightLoader]:
    """Returns a weightless student, and a loader of its initial weights in fp32.

    At ZeRO-3 each weight is computed only when it is loaded, so no rank ever holds them all. `checkpoint_names` are
    the tensors of the checkpoint that the student will resume from, if any.
    """
    train = task.recipe.train
    # Tensors below this size stay in memory. A small train.max_gathered lowers it, so that they do not exceed that.
    smallest_deferred_bytes = SMALL_TENSOR_BYTES
    if train.max_gathered is not None:
        smallest_deferred_bytes = min(smallest_deferred_bytes, train.max_gathered)

    torch.manual_seed(task.recipe.seed)
    with deferred_init(smallest_deferred_bytes) if train.zero_stage == 3 else nullcontext():
        student = task.student_spec.build(assets)
        if checkpoint_names is not None:
            student.match_checkpoint(checkpoint_names)
        initial_weights = on_demand.extract_weights(student, torch.float32)
    return student, initial_weights


def weight_memory_budget(train: Train, device: torch.device) -> int:
    """Returns how many bytes of unsharded weights a rank may hold on the device while it predicts."""
    return on_demand.default_memory_budget(device) if train.max_gathered is None else train.max_gathered


def is_large(student: nn.Module, train: Train) -> bool:
    """Returns whether ZeRO-3 should save all the memory that it can. A small student keeps the quicker ways."""
    limit = on_demand.CPU_MEMORY_BUDGET
    if train.max_gathered is not None:
        limit = min(limit, train.max_gathered)
    return train.zero_stage == 3 and on_demand.parameter_bytes(student) > limit


def copy_with_weights(student: Module, make_weight: Callable[[str, nn.Parameter], torch.Tensor]) -> Module:
    """Returns a deep copy of a weightless student, whose parameters hold `make_weight(name, placeholder)`.

    Tied weights stay tied. A tokenizer is shared with the original, because one can take 300 MB.
    """
    # `deepcopy` uses the objects in its memo in place of copies.
    memo: dict[int, Any] = {}
    for name, parameter in student.named_parameters():
        memo[id(parameter)] = nn.Parameter(make_weight(name, parameter), parameter.requires_grad)
    for attribute in vars(student).values():
        if isinstance(attribute, PreTrainedTokenizerBase):
            memo[id(attribute)] = attribute
    return copy.deepcopy(student, memo)


def parameter_shapes(student: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in student.named_parameters()}


def frozen_weights_to_save(student: nn.Module, load_weight: WeightLoader, ranks: Ranks) -> Pieces:
    """Returns the frozen weights that this rank saves. Each goes whole to the rank that has the least so far."""
    elements_per_rank = [0] * ranks.count
    pieces = {}
    for name, parameter in student.named_parameters():
        if parameter.requires_grad:
            continue
        rank = elements_per_rank.index(min(elements_per_rank))
        elements_per_rank[rank] += parameter.numel()
        if rank == ranks.index:
            pieces[name] = Piece.whole(load_weight(name).clone(memory_format=torch.contiguous_format))
    return pieces


def persistent_buffers(student: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the buffers that belong in a checkpoint, such as a batch norm's statistics."""
    state_names = student.state_dict().keys()
    return {name: buffer for name, buffer in student.named_buffers() if name in state_names}


def assign_buffers(student: nn.Module, values: Mapping[str, torch.Tensor]) -> None:
    """Gives the named buffers copies of these values. A value may have another shape, since a buffer can grow."""
    for name, buffer in persistent_buffers(student).items():
        if name in values:
            buffer.data = values[name].detach().to(buffer, copy=True)


def load_buffers(student: nn.Module, checkpoint: StoredTensors) -> None:
    """Loads the student's buffers from a checkpoint. A buffer that the checkpoint lacks stays as it is."""
    names = [name for name in persistent_buffers(student) if name in checkpoint.shapes]
    assign_buffers(student, {name: checkpoint.whole(name) for name in names})


def broadcast_buffers(student: nn.Module, names: Iterable[str], ranks: Ranks) -> None:
    """Gives every rank the main rank's buffers, as DistributedDataParallel does, so one checkpoint resumes them all."""
    buffers_by_dtype = defaultdict(list)
    for name in names:
        buffer = student.get_buffer(name)
        buffers_by_dtype[buffer.dtype].append(buffer.data)

    # The buffers of one dtype are joined, so that they take only one broadcast.
    for buffers in buffers_by_dtype.values():
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(flat, group=ranks.training, group_src=0)
        sizes = [buffer.numel() for buffer in buffers]
        for buffer, values in zip(buffers, flat.split(sizes), strict=True):
            buffer.copy_(values.view_as(buffer))
