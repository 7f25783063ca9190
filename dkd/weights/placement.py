"""Puts a teacher or an export where it runs: on one device, across several, or streamed from the host or a disk.

A task's code only calls `place`. What that does depends on the block that the engine has opened around the task's
code: `placing_teachers` in the cache job, or `streaming` while a large export loads.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psutil
import torch
from torch import nn

from dkd.config.recipe import Cache
from dkd.distributed.devices import free_gpu_memory, release_memory
from dkd.reporting.progress import log
from dkd.torch_internals import apply_to_direct_tensors
from dkd.weights import on_demand
from dkd.weights.deferred import deferred_init

T = TypeVar("T")
Module = TypeVar("Module", bound=nn.Module)

_FRACTION_FOR_WEIGHTS = 0.8
"""A teacher's weights may take this much of a device's free memory by default. The rest is for activations."""
_PLACED_MARK = "is_placed"
"""A module has this attribute if a device map has placed it, so that `place` leaves it alone."""


@dataclass
class _CacheJob:
    """Holds what a cache job knows about where its teachers go."""

    device: torch.device
    settings: Cache
    offload_folder: str
    loaded_teacher: dict[object, Any] = field(default_factory=dict)
    """The teacher that was loaded last, under its key. There is never more than one."""


_cache_job: ContextVar[_CacheJob | None] = ContextVar("cache_job", default=None)
_streaming_budget: ContextVar[int | None] = ContextVar("streaming_budget", default=None)


def place(model: Module, device: torch.device) -> Module:
    """Moves a model to the device and returns it. Use it in place of `model.to(device)` for a model that may be large.

    An export that exceeds its memory budget keeps its weights in their files, and loads each when it is read. The parts
    of a teacher that `cache.device_map` has spread over several devices stay where they are.
    """
    memory_budget = _streaming_budget.get()
    if memory_budget is not None:
        on_demand.materialize(model, on_demand.extract_weights(model), device, memory_budget)
        return model

    if any(hasattr(module, _PLACED_MARK) for module in model.modules()):
        for module in model.modules():
            if not hasattr(module, _PLACED_MARK):
                apply_to_direct_tensors(module, lambda tensor: tensor.to(device))
        return model

    if _job_with_device_map():
        log.warning("cache.device_map does not apply to this teacher, which goes on one device.")
    model.to(device)
    return model


def load_once(key: object, load: Callable[[], T]) -> T:
    """Returns `load()`, or what the last call returned if that had the same `key`.

    So a cache job loads a teacher once for all the splits and columns that ask for it in a row. It frees that teacher
    before it loads another. Outside a cache job, nothing is remembered.
    """
    job = _cache_job.get()
    if not job:
        return load()

    if key not in job.loaded_teacher:
        if job.loaded_teacher:
            free_loaded_teacher()
        job.loaded_teacher[key] = load()
    return job.loaded_teacher[key]


def free_loaded_teacher() -> None:
    """Frees the teacher that `load_once` remembers, and any other that is no longer used."""
    job = _cache_job.get()
    if job:
        job.loaded_teacher.clear()
    release_memory()


@contextmanager
def placing_teachers(device: torch.device, settings: Cache) -> Iterator[None]:
    """Places the teachers that are loaded in the block as the recipe's `cache` section says.

    A block inside another is part of the same job, and so shares its loaded teacher.
    """
    if _cache_job.get():
        yield
        return

    with TemporaryDirectory(prefix="dkd-offload-") as offload_folder:
        token = _cache_job.set(_CacheJob(device, settings, offload_folder))
        try:
            yield
        finally:
            _cache_job.reset(token)


@contextmanager
def streaming(memory_budget: int) -> Iterator[None]:
    """Makes `place` leave a model's weights in their files, if they take more than `memory_budget` bytes."""
    token = _streaming_budget.set(memory_budget)
    try:
        with deferred_init():
            yield
    finally:
        _streaming_budget.reset(token)


def teacher_device() -> torch.device:
    """Returns the device that a teacher's inputs go to: the cache job's, or the CPU outside a cache job."""
    job = _cache_job.get()
    return job.device if job else torch.device("cpu")


def from_pretrained_options(device: torch.device) -> dict[str, Any]:
    """Returns the arguments that make `from_pretrained` send each weight from its file straight to its device."""
    job = _job_with_device_map()
    if not job:
        # In a device map, the key "" stands for the whole model.
        return {"device_map": {"": device}} if device.type == "cuda" else {}

    max_memory: dict[int | str, int] = {}
    if device.type == "cuda":
        for gpu in range(torch.cuda.device_count()):
            max_memory[gpu] = _memory_limit(job.settings.max_gpu_memory, free_gpu_memory(gpu))
    max_memory["cpu"] = _memory_limit(job.settings.max_host_memory, psutil.virtual_memory().available)
    return {"device_map": job.settings.device_map, "max_memory": max_memory, "offload_folder": job.offload_folder}


def record_placement(model: Any, device: torch.device) -> None:
    """Logs where a model that was loaded with `from_pretrained_options` is, and marks it so that `place` skips it."""
    if not _job_with_device_map():
        return

    # A model that fits on one device may have no map. In a map, the key "" stands for the whole model.
    device_map = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device.type}
    locations = [f"GPU {target}" if isinstance(target, int) else str(target) for target in device_map.values()]
    log.info(f"The teacher's weights are on: {', '.join(dict.fromkeys(locations))}.")
    for module in model.modules():
        module.__dict__[_PLACED_MARK] = True

    # Code sends its inputs to `model.device`, which is the meta device if the first weight is offloaded. The property
    # is read-only, so a subclass overrides it.
    if model.device.type == "meta":
        model_class = type(model)
        attributes = {"device": device, "__module__": model_class.__module__}
        model.__class__ = type(model_class.__name__, (model_class,), attributes)


def _job_with_device_map() -> _CacheJob | None:
    """Returns the cache job that is running, if its recipe sets `cache.device_map`."""
    job = _cache_job.get()
    return job if job and job.settings.device_map else None


def _memory_limit(configured_bytes: int | None, free_bytes: int) -> int:
    if configured_bytes is None:
        return int(_FRACTION_FOR_WEIGHTS * free_bytes)
    return int(configured_bytes)
