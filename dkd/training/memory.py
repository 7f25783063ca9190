"""Says how much memory a student's state takes, how much the host has, and what to do if that is too little."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dkd.config.recipe import Train
from dkd.errors import Failure, first_line, is_out_of_memory
from dkd.sdk.nn.precision import DTYPES, Precision
from dkd.sdk.student import ParameterCount

TEACHER_MEMORY_ADVICE = (
    "Lower the teacher's batch (teacher.batch_size or teacher.batch_tokens) or cache.shard_size, run it in bf16, "
    "or spread it with cache.device_map=auto."
)
"""This is the advice for a cache job that runs out of memory."""

FP32_BYTES = 4
_CGROUPS = Path("/sys/fs/cgroup")


class StateBytes(NamedTuple):
    """Holds the bytes that one rank's weights, gradients and optimizer state take."""

    device: int
    """The bytes on the rank's device."""
    offloaded: int
    """The bytes that are on the host instead."""


def estimate_state_bytes(count: ParameterCount, train: Train, precision: Precision, world_size: int) -> StateBytes:
    """Returns what the weights, the gradients and Adam's state take on one of `world_size` ranks.

    ZeRO divides Adam's state among the ranks from stage 1, the gradients from stage 2, and the weights at stage 3.
    """
    stage = train.zero_stage
    element_bytes = DTYPES[precision].itemsize
    is_16_bit = element_bytes < FP32_BYTES

    weight_bytes = element_bytes * (count.trained + count.frozen)
    if stage == 3:
        weight_bytes //= world_size

    if stage >= 2:
        gradient_bytes = FP32_BYTES * count.trained // world_size
    elif is_16_bit and train.accumulation > 1:  # The micro-batches' gradients are summed in an fp32 copy.
        gradient_bytes = (element_bytes + FP32_BYTES) * count.trained
    else:
        gradient_bytes = element_bytes * count.trained

    # Adam has two moments. In 16 bits, or when it is offloaded, it has an fp32 copy of the weights as well.
    fp32_copies = 3 if is_16_bit or train.offload_optimizer else 2
    optimizer_bytes = fp32_copies * FP32_BYTES * count.trained
    if stage >= 1:
        optimizer_bytes //= world_size

    offloaded_bytes = 0
    if train.offload_parameters:
        offloaded_bytes += weight_bytes
    if train.offload_optimizer:
        offloaded_bytes += optimizer_bytes
        if stage >= 2:
            offloaded_bytes += gradient_bytes
    return StateBytes(weight_bytes + gradient_bytes + optimizer_bytes - offloaded_bytes, offloaded_bytes)


def memory_advice(train: Train, *, includes_activation_savings: bool = True) -> str:
    """Returns a sentence that lists the changes that would save memory, with the cheapest first.

    Without `includes_activation_savings`, it leaves out the changes that save only on activations. They cannot help
    when the weights, gradients and optimizer state alone do not fit.
    """
    is_zero_3 = train.zero_stage == 3
    helps_by_change = {
        f"train.accumulation={2 * train.accumulation}": includes_activation_savings,
        "train.activation_checkpointing=true": includes_activation_savings and not train.activation_checkpointing,
        "train.precision=bf16": train.precision == "fp32",
        "train.zero_stage=3": not is_zero_3,
        "more ranks": True,
        "train.offload_optimizer=true": not train.offload_optimizer,
        "train.offload_parameters=true": is_zero_3 and not train.offload_parameters,
        "a lower train.max_gathered, if it was predicting": includes_activation_savings and is_zero_3,
    }
    changes = [change for change, helps in helps_by_change.items() if helps]
    return f"Try, in this order: {', '.join(changes)}."


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turns running out of memory in the block into a `Failure` that gives this remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        # CUDA's message goes on with a long account of the GPU's memory. A `MemoryError` has no message at all.
        cause = first_line(error).partition(". GPU ")[0] or "the host has none left"
        raise Failure(f"Out of memory ({cause}). {remedy}") from None


def free_host_memory() -> int:
    """Returns the bytes that are free now, within any limit that Slurm or a container has set."""
    free_in_cgroups = [cgroup.limit - cgroup.used for cgroup in _limiting_cgroups()]
    return min([psutil.virtual_memory().available, *free_in_cgroups])


def total_host_memory() -> int:
    """Returns the bytes that this job could have if nothing else ran, including the swap space."""
    cgroup_limits = [cgroup.limit for cgroup in _limiting_cgroups()]
    return min([psutil.virtual_memory().total, *cgroup_limits]) + psutil.swap_memory().total


class _CgroupMemory(NamedTuple):
    """Holds a control group's limit, and the bytes that count towards it."""

    limit: int
    used: int


def _limiting_cgroups() -> list[_CgroupMemory]:
    """Returns the memory of each control group that limits this process, including the ancestors of its group."""
    cgroups = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):  # Version 2 of cgroups names no controller.
                continue
            process_group = _CGROUPS / controllers / path.lstrip("/")
            for folder in (process_group, *process_group.parents):
                cgroup = _read_cgroup(folder)
                if cgroup:
                    cgroups.append(cgroup)
    return cgroups


def _read_cgroup(folder: Path) -> _CgroupMemory | None:
    """Returns a control group's memory, or None if it has no limit. Cached files are not counted as used."""
    # The first pair of names is that of version 2 of cgroups, and the second that of version 1.
    for limit_file, usage_key in [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")]:
        with suppress(OSError, ValueError):  # A group without a limit has `max` in place of a number.
            statistics = (folder / "memory.stat").read_text()
            # The file has a `key bytes` line for each key. The other version lacks this key, which raises `ValueError`.
            (used,) = re.findall(rf"^{usage_key} (\d+)$", statistics, re.MULTILINE)
            return _CgroupMemory(int((folder / limit_file).read_text()), int(used))
    return None
