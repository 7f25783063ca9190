"""Compiles a student: layer by layer, or its whole forward pass and loss as one graph."""

from collections.abc import Callable

import torch
import torch.fx.experimental._config as shape_config

from dkd.config.recipe import Train
from dkd.sdk.nn import layers
from dkd.sdk.student import Batch

_MOST_COMPILATIONS = 64
"""All the kinds of layer in a student count towards this one limit, trained and frozen."""


def compile_student(student: torch.nn.Module, train: Train, one_sample: Callable[[], Batch]) -> list[torch.nn.Module]:
    """Returns the layers that are compiled one by one. ZeRO-3 allows no other way, and a CUDA graph needs the whole."""
    has_layers = any(True for _ in layers.layers_of(student))
    if train.zero_stage == 3 or (has_layers and not train.cuda_graphs):
        return compile_by_layer(student)
    warm_up(student, one_sample())
    compile_whole(student, cuda_graphs=train.cuda_graphs)
    return []


def compile_by_layer(student: torch.nn.Module, backend: object = "inductor") -> list[torch.nn.Module]:
    """With symbolic sizes, so that one compilation serves many shapes."""
    _reset_compiler()
    return layers.compile_layers(student, backend=backend, dynamic=True)


def compile_whole(student: torch.nn.Module, backend: object = "inductor", *, cuda_graphs: bool = False) -> None:
    """With symbolic sizes too. A CUDA graph is recorded for each shape."""
    _reset_compiler()
    student.compile(backend=backend, dynamic=True, **({"mode": "reduce-overhead"} if cuda_graphs else {}))


@torch.no_grad()
def warm_up(student: torch.nn.Module, batch: Batch) -> None:
    """Some models set themselves up in their first pass, in ways that would split a whole graph. transformers' do."""
    student(batch)


def _reset_compiler() -> None:
    torch.compiler.reset()  # An earlier student of this process would count towards the limit.
    torch._dynamo.config.recompile_limit = _MOST_COMPILATIONS
    torch._dynamo.config.specialize_float = True  # Rates of dropout and the like never change.
    # `transformers` sets and resets a global inside each layer, which would keep a checkpointed one from compiling.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    shape_config.use_duck_shape = False  # Sizes that are equal in the first batch need not be so in the next.
