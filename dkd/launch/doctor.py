"""Says whether this machine can run a recipe, and what to do where it cannot. It writes nothing."""

import os
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from dkd.cache.layout import cache_folder
from dkd.distributed.devices import local_device, usable_gpus
from dkd.errors import UserError, first_line
from dkd.pipeline import input_paths
from dkd.sdk.models import hub
from dkd.sdk.nn import precision
from dkd.sdk.task import Task
from dkd.tracking.store import Store
from dkd.training import fitting, memory

OK, WARNING, FAILED = "ok", "warning", "FAILED"
INPUTS, FILES, MEMORY = "data and models", "data files", "memory"
_LITTLE_DISK, _LITTLE_SHARED_MEMORY = 5_000_000_000, 500_000_000


class Check(NamedTuple):
    status: str
    found: str
    remedy: str = ""


def examine(task: Task[Any], ranks: int | None = None) -> dict[str, Check]:
    """`ranks` are those of all nodes. By default there is one for each GPU here."""
    recipe = task.recipe
    checks: dict[str, Callable[[], Check]] = {
        "devices": lambda: _devices(task),
        MEMORY: lambda: _memory(task, ranks or max(1, usable_gpus())),
        "compiler": _compiler,
        "DeepSpeed": _deepspeed,
        "disk for the run": lambda: _disk(recipe.output, "output"),
        **({} if recipe.cache.url else {"disk for the cache": lambda: _disk(cache_folder(task), "cache.dir")}),
        "shared memory": _shared_memory,
        INPUTS: lambda: _inputs(task),
        FILES: lambda: _files(task),
        "scores": lambda: _scores(task),
        "tracking store": lambda: _store(task),
    }
    return {name: _made(check) for name, check in checks.items()}


def _made(check: Callable[[], Check]) -> Check:
    try:
        return check()
    except (UserError, OSError) as error:  # Its message has the remedy.
        return Check(FAILED, str(error))


def _devices(task: Task[Any]) -> Check:
    names = ", ".join(map(torch.cuda.get_device_name, range(usable_gpus())))
    chosen = precision.choose(task.recipe.train.precision, local_device())
    cores = len(os.sched_getaffinity(0))
    return Check(OK, f"{names or 'no GPU'}; {cores} cores; torch {torch.__version__}; trains in {chosen}.")


def _memory(task: Task[Any], ranks: int) -> Check:
    device = local_device()
    try:
        need = fitting.estimate_need(task, device, ranks)
    except hub.NotDownloaded:  # The check of the data and models says so.
        need = None
    if need is None:
        return Check(OK, "The student's size is not known before its models are here and its cache is built.")

    found = fitting.describe(need, task, ranks)
    found += f" Writing a checkpoint in the background takes {decimal(need.checkpoint_copy)} more, if the host has it."
    if device.type == "cpu":
        capacity = memory.free_host_memory()
        fits = need.on_device + need.offloaded <= capacity
        found += f" This machine has {decimal(capacity)} free for all of its ranks."
    else:
        capacity = torch.cuda.get_device_properties(device).total_memory
        fits = need.on_device <= capacity
        found += f" A GPU has {decimal(capacity)}."
    if fits:
        return Check(OK, found)
    return Check(WARNING, found, memory.advice(task.recipe.train, activations=need.state < capacity))


def _compiler() -> Check:
    wanted = os.environ.get("CC", "cc").partition(" ")[0]
    if path := shutil.which(wanted):
        return Check(OK, f"{path}.")
    return Check(WARNING, f"There is no {wanted}.", "train.compile and eflomal need one: install gcc, or set CC.")


def _deepspeed() -> Check:
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        import deepspeed  # noqa: F401
    except Exception as error:  # On import it looks for CUDA's tools, and fails in many ways.
        remedy = "Install it again beside this torch. With a GPU, set CUDA_HOME to the CUDA toolkit."
        return Check(FAILED, f"It cannot be imported ({first_line(error)}).", remedy)
    return Check(OK, f"{version('deepspeed')}, with accelerate {version('accelerate')}.")


def _disk(folder: Path, key: str) -> Check:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Check(FAILED, f"{nearest} is not a folder that you can write to.", f"Set {key} to one that is.")
    found = f"{decimal(free := shutil.disk_usage(nearest).free)} free in {nearest}."
    remedy = f"Free some, or set {key} to another disk."
    return Check(WARNING, found, remedy) if free < _LITTLE_DISK else Check(OK, found)


def _shared_memory() -> Check:
    found = f"{decimal(free := shutil.disk_usage('/dev/shm').free)} free in /dev/shm."
    remedy = "Batches and NCCL pass through it. In Docker, add --shm-size=8g."
    return Check(WARNING, found, remedy) if free < _LITTLE_SHARED_MEMORY else Check(OK, found)


def _inputs(task: Task[Any]) -> Check:
    try:
        return Check(OK, f"All {len(input_paths(task))} are here.")
    except UserError as error:  # `dkd run` may yet get it.
        return Check(WARNING, str(error))


def _files(task: Task[Any]) -> Check:
    task.data_spec.check_columns()
    if not (sizes := task.data_spec.sizes()):
        return Check(OK if task.recipe.cache.url else WARNING, "They are not on this machine, and were not read.")
    return Check(OK, f"All were read: {', '.join(f'{split} has {size:,}' for split, size in sizes.items())}.")


def _scores(task: Task[Any]) -> Check:
    task.metrics_spec.check()
    return Check(OK, f"{task.metrics_spec.chosen} picks the best checkpoint.")


def _store(task: Task[Any]) -> Check:
    tracking = task.recipe.tracking
    if tracking.is_off:
        return Check(OK, "It is off.")
    if tracking.database and not tracking.database.exists():
        room = _disk(tracking.database.parent, "tracking.uri")
        return room if room.status == FAILED else Check(OK, f"The first run makes {tracking.database}.")
    with (store := Store(tracking)).refusing():
        store.client.get_experiment_by_name(tracking.experiment)
    return Check(OK, f"{store.name} answers.")
