"""How much memory a student needs on each rank, how much there is, and what to do where that is too little."""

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

FOR_A_TEACHER = (
    "Lower the teacher's batch (teacher.batch_size or teacher.batch_tokens) or cache.shard_size, run it in bf16, "
    "or spread it with cache.device_map=auto."
)
_CGROUPS = Path("/sys/fs/cgroup")


class Estimate(NamedTuple):
    """In bytes on one rank, without activations."""

    device: int
    offloaded: int


def estimate(count: ParameterCount, train: Train, precision: Precision, ranks: int) -> Estimate:
    stage, size = train.zero_stage, DTYPES[precision].itemsize
    weights = size * (count.trained + count.frozen) // (ranks if stage == 3 else 1)
    if stage >= 2:
        gradients = 4 * count.trained // ranks
    else:  # Micro-batches are added up in fp32.
        gradients = (size + (4 if size < 4 and train.accumulation > 1 else 0)) * count.trained
    has_master_weights = size < 4 or train.offload_optimizer
    optimizer = (12 if has_master_weights else 8) * count.trained // (ranks if stage else 1)
    offloaded = weights if train.offload_parameters else 0
    if train.offload_optimizer:
        offloaded += optimizer + (gradients if stage >= 2 else 0)
    return Estimate(weights + gradients + optimizer - offloaded, offloaded)


def advice(train: Train, *, activations: bool = True) -> str:
    """The keys that would save memory, with the cheapest first. Some save only `activations`."""
    is_divided = train.zero_stage == 3
    changes = {
        f"train.accumulation={2 * train.accumulation}": activations,
        "train.activation_checkpointing=true": activations and not train.activation_checkpointing,
        "train.precision=bf16": train.precision == "fp32",
        "train.zero_stage=3": not is_divided,
        "more ranks": True,
        "train.offload_optimizer=true": not train.offload_optimizer,
        "train.offload_parameters=true": is_divided and not train.offload_parameters,
        "a lower train.max_gathered, if it was predicting": activations and is_divided,
    }
    return f"Try, in this order: {', '.join(change for change, helps in changes.items() if helps)}."


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        said = first_line(error).partition(". GPU ")[0] or "the host has none left"
        raise Failure(f"Out of memory ({said}). {remedy}") from None


def free_host_memory() -> int:
    """Returns the bytes that are free now, within any limit that Slurm or a container has set."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroup_limits())])


def total_host_memory() -> int:
    """Returns the bytes that this job could have if nothing else ran, with the swap space."""
    physical = min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])
    return physical + psutil.swap_memory().total


def _cgroup_limits() -> list[tuple[int, int]]:
    """Returns each limit that applies to this process, with the bytes that count towards it."""
    limits: list[tuple[int, int]] = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = _CGROUPS / controllers / path.lstrip("/")
                limits += filter(None, map(_limit_of, (group, *group.parents)))
    return limits


def _limit_of(group: Path) -> tuple[int, int] | None:
    """Cached files do not count, since the kernel drops them. The names are those of cgroups version 2, and 1."""
    for limit, used in ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"):
        with suppress(OSError, ValueError):  # No limit is written as `max`.
            (held,) = re.findall(rf"^{used} (\d+)$", (group / "memory.stat").read_text(), re.MULTILINE)
            return int((group / limit).read_text()), int(held)
    return None
