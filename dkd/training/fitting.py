"""Says whether a recipe's student can train on this machine, before there is a cache."""

from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from dkd.errors import UserError
from dkd.reporting.progress import counted, log
from dkd.sdk.nn import precision
from dkd.sdk.student import ByExamples, ParameterCount
from dkd.sdk.task import Task
from dkd.sharding.zero_config import working_bytes
from dkd.training import memory

_RUNTIME_ON_A_CPU = 700_000_000
"""Python with torch, `transformers` and DeepSpeed."""
_RUNTIME_ON_A_GPU = 1_500_000_000
"""An allowance for CUDA's context and NCCL's buffers."""
_WITH_HOLES_IN_THE_HEAP = {"fp32": 1.5, "bf16": 2.5, "fp16": 2.5}
"""A CPU keeps the blocks that a step has freed, and the next step's tensors do not fit them all. In 16 bits the
kernels that oneDNN keeps for each shape lie between them. The factors are from measured runs."""
_CLEARLY_TOO_MUCH = 4 / 3
"""Times the memory that there is. An estimate may be a third above the true peak."""


class Need(NamedTuple):
    """The memory that each rank needs to train, in bytes."""

    parameters: ParameterCount
    state: int
    """Weights, gradients and the optimizer's state, on the rank's device."""
    activations: int | None
    """None where the task cannot tell."""
    overhead: int
    offloaded: int
    checkpoint_copy: int
    """What the host takes in addition, if it has that to spare, to write a checkpoint while training goes on."""

    @property
    def on_device(self) -> int:
        return self.state + (self.activations or 0) + self.overhead


def estimate_need(task: Task[Any], device: torch.device, ranks: int) -> Need | None:
    """Returns None where the task does not know its student's size. `ranks` are those of all nodes."""
    count = task.student_spec.parameter_count()
    if count is None:
        return None

    train = task.recipe.train
    chosen = precision.choose(train.precision, device)
    dtype = precision.DTYPES[chosen]
    state = memory.estimate(count, train, chosen, ranks)
    activations = task.student_spec.activation_bytes(ranks * train.accumulation, dtype, device)
    overhead = working_bytes(train, sum(count), dtype, device, ranks)
    if device.type == "cpu":
        if activations and train.zero_stage < 3:
            activations = int(activations * _WITH_HOLES_IN_THE_HEAP[chosen])
        # Below ZeRO-3 a rank has the whole student twice in fp32 as it starts, which may be more than all the rest.
        at_the_start = 2 * torch.float32.itemsize * sum(count) if train.zero_stage < 3 else 0
        overhead = _RUNTIME_ON_A_CPU + max(overhead, at_the_start - state.device - (activations or 0))
    else:
        overhead += _RUNTIME_ON_A_GPU
    return Need(
        parameters=count,
        state=state.device,
        activations=activations,
        overhead=overhead,
        offloaded=state.offloaded,
        checkpoint_copy=12 * count.trained // ranks,
    )


def describe(need: Need, task: Task[Any], ranks: int) -> str:
    parts = [f"{decimal(need.state)} for the weights, gradients and optimizer"]
    if need.activations is not None:
        parts.append(f"{decimal(need.activations)} for activations")
    parts.append(f"{decimal(need.overhead)} for the libraries, buffers and loading")

    layout = f"on {counted(ranks, 'ranks')} at ZeRO-{task.recipe.train.zero_stage}"
    text = f"About {sum(need.parameters):,} parameters, {layout}, need {decimal(need.on_device)} a rank"
    text += " before activations" if need.activations is None else ""
    text += f": {', '.join(parts)}."
    if need.offloaded:
        text += f" Another {decimal(need.offloaded)} a rank is offloaded to the host."
    return text


def check_fit(task: Task[Any], device: torch.device, ranks: int, ranks_on_this_node: int, *, trains_here: bool) -> None:
    """Refuses a student that clearly cannot train on these ranks.

    It only warns if the student may train on others, or if its task gives no estimate of its own.
    """
    need = estimate_need(task, device, ranks)
    if need is None:
        return

    if device.type == "cpu":
        capacity = memory.total_host_memory() // ranks_on_this_node - need.offloaded
    else:
        capacity = torch.cuda.get_device_properties(device).total_memory
    if need.on_device <= _CLEARLY_TOO_MUCH * capacity:
        return
    need = _within_the_corpus(need, task)
    if need.on_device <= _CLEARLY_TOO_MUCH * capacity:
        return

    facts = f"{describe(need, task, ranks)} A rank has {decimal(max(0, capacity))} here."
    advice = memory.advice(task.recipe.train, activations=need.state < capacity)
    if trains_here and need.activations is not None:
        raise UserError(f"The student cannot fit, so the teacher was not run. {facts} {advice}")
    log.warning(f"The student may be too large to train on these ranks. {facts} {advice}")


def _within_the_corpus(need: Need, task: Task[Any]) -> Need:
    """A corpus may have fewer examples than a batch. A task that batches by tokens has seen to that itself."""
    batching = task.student_spec.batching()
    if not (need.activations and isinstance(batching, ByExamples)):
        return need
    records = task.data_spec.sizes().get(task.data_spec.splits.train, batching.examples)
    return need._replace(activations=need.activations * min(records, batching.examples) // batching.examples)
