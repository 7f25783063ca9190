"""Compiles a student's forward pass and loss, as one graph where they allow it."""

import torch
import torch.fx.experimental._config as shape_config

from dkd.models.shapes import MOST_SHAPES
from dkd.task.student import Batch


@torch.no_grad()
def warm_up(student: torch.nn.Module, batch: Batch) -> None:
    """Some models set themselves up in their first pass, in ways that would split the graph. transformers' do."""
    student(batch)


def compile_student(student: torch.nn.Module, *, cuda_graphs: bool = False, backend: object = "inductor") -> None:
    """With symbolic sizes, so that one compilation serves many shapes. A CUDA graph is recorded for each shape."""
    torch.compiler.reset()  # An earlier student of this process would count towards the limit.
    torch._dynamo.config.recompile_limit = MOST_SHAPES
    torch._dynamo.config.specialize_float = True  # Rates of dropout and the like never change.
    shape_config.use_duck_shape = False  # Sizes that are equal in the first batch need not be so in the next.
    student.compile(backend=backend, dynamic=True, **({"mode": "reduce-overhead"} if cuda_graphs else {}))
