"""A student's state by name: its parameters, and its persistent buffers, such as a batch norm's statistics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import nn

from dkd.distributed.ranks import Ranks


def buffer_names(student: nn.Module) -> list[str]:
    persistent = student.state_dict().keys()
    return [name for name, _ in student.named_buffers() if name in persistent]


def buffers_of(student: nn.Module) -> dict[str, torch.Tensor]:
    return {name: student.get_buffer(name) for name in buffer_names(student)}


def weights_of(student: nn.Module) -> dict[str, torch.Tensor]:
    """As a checkpoint holds them."""
    buffers = {name: one.clone(memory_format=torch.contiguous_format) for name, one in buffers_of(student).items()}
    return {name: parameter.detach() for name, parameter in student.named_parameters()} | buffers


def assign_weights(student: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    for name, parameter in student.named_parameters():
        parameter.data.copy_(weights[name])
    assign_buffers(student, weights)


def assign_buffers(student: nn.Module, values: Mapping[str, torch.Tensor]) -> None:
    """A buffer may have grown. One that `values` lacks stays as it is: checkpoints of version 1 have none."""
    for name, buffer in buffers_of(student).items():
        if name in values:
            buffer.data = values[name].detach().to(buffer, copy=True)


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
