"""Says whether a recipe's student can train on this machine, before there is a cache."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.filesize import decimal

from dkd.errors import UserError
from dkd.reporting.progress import format_count, log
from dkd.sdk.nn.precision import DTYPES, choose_precision
from dkd.sdk.student import ByExamples, ParameterCount
from dkd.sdk.task import Task
from dkd.sharding.zero_config import deepspeed_buffer_bytes
from dkd.training import memory
from dkd.training.memory import FP32_BYTES

_CPU_RUNTIME_BYTES = 700_000_000
"""Python takes this much with torch, transformers and DeepSpeed loaded."""
_GPU_RUNTIME_BYTES = 1_500_000_000
"""This is an allowance for CUDA's context and NCCL's buffers."""
_HEAP_FRAGMENTATION = {"fp32": 1.5, "bf16": 2.5, "fp16": 2.5}
"""A CPU's activations take this many times their size, as measured in runs.

The heap keeps the blocks that a step has freed, and the next step's tensors do not fit them all. In 16 bits, the
kernels that oneDNN keeps for each shape lie between them.
"""
_ESTIMATE_TOLERANCE = 4 / 3
"""An estimate may be a third above the true peak. So a student is refused only above this multiple of the memory."""


@dataclass(frozen=True)
class MemoryEstimate:
    """Holds the memory that each rank needs to train, in bytes."""

    parameters: ParameterCount
    state: int
    """The weights, the gradients and the optimizer's state that are on the rank's device."""
    activations: int | None
    """The activations of one micro-batch, or None if the task cannot tell."""
    overhead: int
    """The libraries, DeepSpeed's buffers, and any peak while the student is loaded."""
    offloaded: int
    """The part of the state that is on the host instead."""
    checkpoint_copy: int
    """The copy that the host makes, if it has that to spare, to write a checkpoint while training goes on."""

    @property
    def on_device(self) -> int:
        return self.state + (self.activations or 0) + self.overhead


def estimate_memory(task: Task[Any], device: torch.device, world_size: int) -> MemoryEstimate | None:
    """Estimates the memory of each of `world_size` ranks. Returns None if the task does not know its student's size."""
    parameters = task.student_spec.parameter_count()
    if parameters is None:
        return None

    train = task.recipe.train
    precision = choose_precision(train.precision, device)
    dtype = DTYPES[precision]
    total_parameters = parameters.trained + parameters.frozen
    state = memory.estimate_state_bytes(parameters, train, precision, world_size)
    # A batch is divided into one part for each rank and micro-batch, and a rank holds one part at a time.
    activations = task.student_spec.activation_bytes(world_size * train.accumulation, dtype, device)
    overhead = deepspeed_buffer_bytes(train, total_parameters, dtype, device, world_size)

    if device.type == "cpu" and train.zero_stage < 3:
        if activations:
            activations = int(activations * _HEAP_FRAGMENTATION[precision])
        # As it starts, a rank has the whole student twice in fp32, which may be more than all that training needs.
        startup_bytes = 2 * FP32_BYTES * total_parameters
        overhead = max(overhead, startup_bytes - state.device - (activations or 0))
    overhead += _CPU_RUNTIME_BYTES if device.type == "cpu" else _GPU_RUNTIME_BYTES

    checkpoint_bytes = 3 * FP32_BYTES * parameters.trained  # It holds the weights and Adam's two moments.
    return MemoryEstimate(
        parameters=parameters,
        state=state.device,
        activations=activations,
        overhead=overhead,
        offloaded=state.offloaded,
        checkpoint_copy=checkpoint_bytes // world_size,
    )


def describe_estimate(estimate: MemoryEstimate, task: Task[Any], world_size: int) -> str:
    """Returns the estimate in one or two sentences."""
    parts = [f"{decimal(estimate.state)} for the weights, gradients and optimizer"]
    if estimate.activations is not None:
        parts.append(f"{decimal(estimate.activations)} for activations")
    parts.append(f"{decimal(estimate.overhead)} for the libraries, buffers and loading")

    layout = f"on {format_count(world_size, 'ranks')} at ZeRO-{task.recipe.train.zero_stage}"
    text = f"About {sum(estimate.parameters):,} parameters, {layout}, need {decimal(estimate.on_device)} a rank"
    if estimate.activations is None:
        text += " before activations"
    text += f": {', '.join(parts)}."
    if estimate.offloaded:
        text += f" Another {decimal(estimate.offloaded)} a rank is offloaded to the host."
    return text


def check_fit(
    task: Task[Any], device: torch.device, world_size: int, ranks_on_this_node: int, *, trains_here: bool
) -> None:
    """Refuses a student that clearly cannot train on these ranks.

    If `trains_here` is false it only warns, since a later job may have other ranks. It also only warns if the task has
    no estimate of its activations, since its count of parameters may then be a guess.
    """
    estimate = estimate_memory(task, device, world_size)
    if estimate is None:
        return

    if device.type == "cpu":
        capacity = memory.total_host_memory() // ranks_on_this_node - estimate.offloaded
    else:
        capacity = torch.cuda.get_device_properties(device).total_memory
    limit = _ESTIMATE_TOLERANCE * capacity
    if estimate.on_device > limit:  # The corpus is looked at only where that could matter.
        estimate = _limit_batch_to_corpus(estimate, task)
    if estimate.on_device <= limit:
        return

    facts = f"{describe_estimate(estimate, task, world_size)} A rank has {decimal(max(0, capacity))} here."
    state_fits = estimate.state < capacity
    advice = memory.memory_advice(task.recipe.train, includes_activation_savings=state_fits)
    if trains_here and estimate.activations is not None:
        raise UserError(f"The student cannot fit, so the teacher was not run. {facts} {advice}")
    log.warning(f"The student may be too large to train on these ranks. {facts} {advice}")


def _limit_batch_to_corpus(estimate: MemoryEstimate, task: Task[Any]) -> MemoryEstimate:
    """Scales the activations down if the corpus has fewer examples than a batch.

    A task that batches by tokens already allows for a small corpus in its own estimate, which is returned as it is.
    """
    batching = task.student_spec.batching()
    if not (estimate.activations and isinstance(batching, ByExamples)):
        return estimate

    corpus_size = task.data_spec.sizes().get(task.data_spec.splits.train, batching.examples)
    batch_size = min(corpus_size, batching.examples)
    return replace(estimate, activations=estimate.activations * batch_size // batching.examples)
