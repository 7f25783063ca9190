"""Puts a teacher or an export where it runs: on one device, across several, or streamed from the host or a disk."""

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
from dkd.weights import on_demand
from dkd.weights.deferred import deferring

T = TypeVar("T")
Module = TypeVar("Module", bound=nn.Module)
_SHARE_OF_FREE_MEMORY = 0.8
"""The rest is for activations."""


@dataclass
class _CacheJob:
    device: torch.device
    settings: Cache
    scratch: str
    teacher: dict[object, Any] = field(default_factory=dict)
    """The last that was loaded, under its key."""


_job: ContextVar[_CacheJob | None] = ContextVar("job", default=None)
_room: ContextVar[int | None] = ContextVar("room", default=None)


@contextmanager
def of_teachers(device: torch.device, settings: Cache) -> Iterator[None]:
    """The cache job's work is inside this block."""
    with TemporaryDirectory(prefix="dkd-offload-") as scratch:
        token = _job.set(_CacheJob(device, settings, scratch))
        try:
            yield
        finally:
            _job.reset(token)


def teachers_device() -> torch.device:
    """Where a teacher's inputs go."""
    return job.device if (job := _job.get()) else torch.device("cpu")


def once(key: object, load: Callable[[], T]) -> T:
    """A teacher serves every split and column that asks for it in a row. It is freed before another is loaded."""
    if not (job := _job.get()):
        return load()
    if key not in job.teacher:
        if job.teacher:
            job.teacher.clear()
            release_memory()
        job.teacher[key] = load()
    return job.teacher[key]


def loading_options(device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`, which then sends each weight from its file straight to its place."""
    if not (job := _job.get()) or not job.settings.device_map:
        return {"device_map": {"": device}} if device.type == "cuda" else {}
    settings, gpus = job.settings, range(torch.cuda.device_count() if device.type == "cuda" else 0)
    limits: dict[int | str, int] = {gpu: _limit(settings.max_gpu_memory, free_gpu_memory(gpu)) for gpu in gpus}
    limits["cpu"] = _limit(settings.max_host_memory, psutil.virtual_memory().available)
    return {"device_map": settings.device_map, "max_memory": limits, "offload_folder": job.scratch}


def _limit(given: int | None, free: int) -> int:
    return int(_SHARE_OF_FREE_MEMORY * free if given is None else given)


def note_placement(model: Any, device: torch.device) -> None:
    """Of one that was loaded with the `loading_options`."""
    if (job := _job.get()) and job.settings.device_map:
        places = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device.type}
        names = dict.fromkeys(f"GPU {place}" if isinstance(place, int) else str(place) for place in places.values())
        log.info(f"The teacher's weights are on: {', '.join(names)}.")
        for part in model.modules():
            part.__dict__["is_placed"] = True
        if model.device.type == "meta":  # That of an offloaded weight. Code sends its inputs to `model.device`.
            kind = type(model)
            model.__class__ = type(kind.__name__, (kind,), {"device": device, "__module__": kind.__module__})


@contextmanager
def streaming(room: int) -> Iterator[None]:
    """In this block, `place` leaves the weights of a model of more than `room` bytes in their files."""
    token = _room.set(room)
    try:
        with deferring():
            yield
    finally:
        _room.reset(token)


def place(model: Module, device: torch.device) -> Module:
    """`model.to(device)`, for a model that may be too large for that."""
    if (room := _room.get()) is not None:
        on_demand.lend(model, on_demand.hollow_out(model), device, room)
    elif any(hasattr(part, "is_placed") for part in model.modules()):
        for part in model.modules():
            if not hasattr(part, "is_placed"):
                part._apply(lambda tensor: tensor.to(device), recurse=False)
    else:
        if (job := _job.get()) and job.settings.device_map:
            log.warning("cache.device_map does not apply to this teacher, which goes on one device.")
        model.to(device)
    return model
