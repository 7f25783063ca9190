"""A recipe's student and its steps, outside the trainer: to count, trace and time what a rank does with them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves

from dkd.cache.joined import JoinedReader, check_cache
from dkd.sdk.nn.layers import layers_of
from dkd.sdk.student import Batch, StudentModel
from dkd.sdk.task import Task
from dkd.sharding.compiling import compile_by_layer, compile_whole
from dkd.sharding.step import StepInputs
from dkd.training.curriculum import TrainingPlan
from dkd.training.leakage import overlapping_rows
from dkd.training.loader import StepDataset


def steps_of(task: Task[Any], *, has_fixed_shapes: bool = True, rank: int = 0, ranks: int = 1) -> StepDataset:
    """With a new student, from a finished cache."""
    parts, split, recipe = check_cache(task), task.data_spec.splits.train, task.recipe
    reader = JoinedReader(parts, split, task.student_spec.training_fields(parts.stored(split)))
    plan = TrainingPlan(task, reader, overlapping_rows(task, parts))
    torch.manual_seed(recipe.seed)
    return StepDataset(task, task.student_spec.build(parts.assets), reader, plan, rank, ranks, has_fixed_shapes)


def with_a_gpus_attention(student: StudentModel) -> StudentModel:
    """A text encoder is loaded with PyTorch's fused attention only where there is CUDA."""
    if encoder := getattr(getattr(student, "network", None), "text_encoder", None):
        encoder.set_attn_implementation("sdpa")
    return student


def with_weights_in(student: StudentModel, dtype: torch.dtype) -> StudentModel:
    """As DeepSpeed casts it: buffers stay as they are."""
    for parameter in student.parameters():
        parameter.data = parameter.data.to(dtype)
    return student


def forward_and_backward(student: StudentModel, step: StepInputs) -> dict[str, torch.Tensor]:
    """Returns the loss terms of the step's one micro-batch."""
    ((batch, _),) = step.micro_batches
    sums = student(batch)
    terms = {term: sums[term] / step.counts[term] for term in step.weights}
    torch.stack([weight * terms[term] for term, weight in step.weights.items()]).sum().backward()
    return terms


def shape_of(batch: Batch) -> tuple[object, ...]:
    """All that a CUDA graph is recorded for."""
    return tuple(tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(batch))


def a_step_of_each_shape(steps: StepDataset, epoch: int = 0) -> list[StepInputs]:
    numbers = range(steps.plan.steps_in(epoch) + 1, steps.plan.steps_in(epoch + 1) + 1)
    return list({shape_of(step.micro_batches[0].batch): step for step in map(steps.read, numbers)}.values())


class Tracer:
    """Compiles a student with a back end that runs each graph as it was traced.

    It goes layer by layer, as `train.compile` does, or takes the whole pass, as `train.cuda_graphs` does.
    """

    def __init__(self, student: StudentModel, *, traces_backward: bool, is_whole: bool = False) -> None:
        self.student = student
        self.traces_backward = traces_backward
        self.is_whole = is_whole
        self.compilations = self._graphs_run = self._layers_run = 0
        if is_whole:
            compile_whole(student, self._compile)
        else:
            compile_by_layer(student, self._compile)
            for layer in layers_of(student):
                layer.register_forward_pre_hook(self._count_layer)

    def _count_layer(self, *_: Any) -> None:
        self._layers_run += 1

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self.compilations += 1
        compiled = aot_eager(graph, inputs) if self.traces_backward else graph

        def run(*arguments: Any) -> Any:
            self._graphs_run += 1
            return compiled(*arguments)

        return run

    def graph_breaks(self, steps: Iterable[StepInputs]) -> int:
        """Returns the most in any step. A layer or a pass that the compiler gave up on counts as one too."""
        most = 0
        for step in steps:
            self._graphs_run = self._layers_run = 0
            torch._dynamo.utils.counters.clear()
            forward_and_backward(self.student, step)
            expected = 1 if self.is_whole else max(1, self._layers_run)
            most = max(
                most, abs(self._graphs_run - expected), sum(torch._dynamo.utils.counters["graph_break"].values())
            )
        return most
