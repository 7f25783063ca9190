"""Runs a recipe's student on its batches outside the trainer, to count, trace and time what a rank does."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.backends.debugging import aot_eager

from dkd.cache.joined import JoinedReader, check_cache
from dkd.sdk.nn.layers import layers_of
from dkd.sdk.student import Batch, StudentModel
from dkd.sdk.task import Task
from dkd.sharding.compiling import compile_by_layer, compile_whole
from dkd.sharding.step import StepInputs
from dkd.torch_internals import tree_leaves
from dkd.training.curriculum import TrainingPlan
from dkd.training.leakage import overlapping_rows
from dkd.training.loader import StepDataset


def steps_of(task: Task[Any], *, has_fixed_shapes: bool = True, rank: int = 0, ranks: int = 1) -> StepDataset:
    """Returns one rank's steps from the task's finished cache. A new student is in the result's `student`."""
    cache = check_cache(task)
    split = task.data_spec.splits.train
    reader = JoinedReader(cache, split, task.student_spec.training_fields(cache.stored_fields(split)))
    plan = TrainingPlan(task, reader, overlapping_rows(task, cache))

    torch.manual_seed(task.recipe.seed)
    student = task.student_spec.build(cache.assets)
    return StepDataset(task, student, reader, plan, rank, ranks, has_fixed_shapes)


def with_a_gpus_attention(student: StudentModel) -> StudentModel:
    """Gives any text encoder PyTorch's fused attention, which it is loaded with only where there is CUDA."""
    network = getattr(student, "network", None)
    text_encoder = getattr(network, "text_encoder", None)
    if text_encoder:
        text_encoder.set_attn_implementation("sdpa")
    return student


def with_weights_in(student: StudentModel, dtype: torch.dtype) -> StudentModel:
    """Casts the student in place as DeepSpeed does, which leaves its buffers as they are."""
    for parameter in student.parameters():
        parameter.data = parameter.data.to(dtype)
    return student


def forward_and_backward(student: StudentModel, step: StepInputs) -> dict[str, torch.Tensor]:
    """Runs both passes on a step that has one micro-batch, and returns its loss terms."""
    ((batch, _),) = step.micro_batches
    sums = student(batch)
    terms = {term: sums[term] / step.counts[term] for term in step.weights}
    torch.stack([weight * terms[term] for term, weight in step.weights.items()]).sum().backward()
    return terms


def shape_of(batch: Batch) -> tuple[object, ...]:
    """Returns all that a CUDA graph is recorded for: the shapes of the batch's tensors, and its other values."""
    return tuple(tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(batch))


def a_step_of_each_shape(steps: StepDataset, epoch: int = 0) -> list[StepInputs]:
    """Returns the inputs of one step for each shape of batch that the epoch has."""
    inputs_by_shape = {}
    for step in range(steps.plan.steps_in(epoch) + 1, steps.plan.steps_in(epoch + 1) + 1):
        inputs = steps.read(step)
        inputs_by_shape[shape_of(inputs.micro_batches[0].batch)] = inputs
    return list(inputs_by_shape.values())


class Tracer:
    """Compiles a student with a back end that runs each graph as it was traced.

    It goes layer by layer, as `train.compile` does, or takes the whole pass, as `train.cuda_graphs` does.
    """

    def __init__(self, student: StudentModel, *, traces_backward: bool, is_whole: bool = False) -> None:
        self.student = student
        self.traces_backward = traces_backward
        self.is_whole = is_whole
        self.compilations = 0
        self._graphs_run = 0
        self._layers_run = 0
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
        """Returns the most graph breaks in any step. A layer or a pass that the compiler gave up on counts as one."""
        counters = torch._dynamo.utils.counters
        most_breaks = 0
        for step in steps:
            self._graphs_run = 0
            self._layers_run = 0
            counters.clear()
            forward_and_backward(self.student, step)

            expected_graphs = 1 if self.is_whole else max(1, self._layers_run)
            reported_breaks = sum(counters["graph_break"].values())
            most_breaks = max(most_breaks, abs(self._graphs_run - expected_graphs), reported_breaks)
        return most_breaks
