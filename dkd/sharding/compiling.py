"""Compiles a student: layer by layer, or its whole forward pass and loss as one graph."""

from collections.abc import Callable

import torch

from dkd.config.recipe import Train
from dkd.sdk.nn import layers
from dkd.sdk.student import Batch
from dkd.torch_internals import configure_compiler

_RECOMPILE_LIMIT = 64
"""Every kind of layer in a student, trainable or frozen, counts towards this one limit."""


def compile_student(student: torch.nn.Module, train: Train, warmup_batch: Callable[[], Batch]) -> list[torch.nn.Module]:
    """Compiles the student in place. Returns the layers that were compiled one by one, if any.

    It compiles layer by layer where it can, and ZeRO-3 allows no other way. It compiles the whole pass if the student
    has no list of layers, or for CUDA graphs, which need that.
    """
    has_layers = any(True for _ in layers.layers_of(student))
    if train.zero_stage == 3 or (has_layers and not train.cuda_graphs):
        return compile_by_layer(student)

    warm_up(student, warmup_batch())
    compile_whole(student, cuda_graphs=train.cuda_graphs)
    return []


def compile_by_layer(student: torch.nn.Module, backend: object = "inductor") -> list[torch.nn.Module]:
    """Compiles each layer and returns the layers. Sizes are symbolic, so one compilation serves many shapes."""
    _reset_compiler()
    return layers.compile_layers(student, backend=backend, dynamic=True)


def compile_whole(student: torch.nn.Module, backend: object = "inductor", *, cuda_graphs: bool = False) -> None:
    """Compiles the student's `forward` with symbolic sizes. With `cuda_graphs`, each shape records its own graph."""
    _reset_compiler()
    mode = "reduce-overhead" if cuda_graphs else None
    student.compile(backend=backend, dynamic=True, mode=mode)


@torch.no_grad()
def warm_up(student: torch.nn.Module, batch: Batch) -> None:
    """Runs one eager pass. Some models, as in transformers, set themselves up in it in ways that break a graph."""
    student(batch)


def _reset_compiler() -> None:
    torch.compiler.reset()  # An earlier student of this process would count towards the limit.
    configure_compiler(_RECOMPILE_LIMIT)
