"""The checks of `dkd doctor`, which say whether this machine can run a recipe, and what to do if not.

They write nothing.
"""

import os
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from dkd.cache.layout import cache_folder
from dkd.config.shipped import STAND_IN_RECIPE
from dkd.distributed.devices import local_device, usable_gpus
from dkd.errors import UserError, first_line
from dkd.pipeline import input_paths
from dkd.sdk.models import hub
from dkd.sdk.nn.precision import choose_precision
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task
from dkd.tracking.store import Store
from dkd.training import fitting, memory

OK = "ok"
WARNING = "warning"
FAILED = "FAILED"

_CHECKS_THAT_NEED_A_RECIPE = ("memory", "data and models", "data files")
_MIN_FREE_DISK_BYTES = 5_000_000_000
_MIN_SHARED_MEMORY_BYTES = 500_000_000


class Diagnosis(NamedTuple):
    """The outcome of one check. The fields' names are the keys of `dkd doctor --json`."""

    status: str
    """`OK`, `WARNING` or `FAILED`."""
    found: str
    """What the check found, in whole sentences."""
    remedy: str = ""


def diagnose_recipe(task: Task[Any], num_ranks: int | None = None) -> dict[str, Diagnosis]:
    """Runs every check for a recipe. `num_ranks` counts all nodes' ranks, and defaults to this machine's GPUs."""
    recipe = task.recipe
    checks: dict[str, Callable[[], Diagnosis]] = {
        "devices": lambda: _check_devices(task),
        "memory": lambda: _check_memory(task, num_ranks or max(1, usable_gpus())),
        "compiler": _check_compiler,
        "DeepSpeed": _check_deepspeed,
        "disk for the run": lambda: _check_disk(recipe.output, "output"),
        "disk for the cache": lambda: _check_disk(cache_folder(task), "cache.dir"),
        "shared memory": _check_shared_memory,
        "data and models": lambda: _check_inputs(task),
        "data files": lambda: _check_data_files(task),
        "scores": lambda: _check_scores(task),
        "tracking store": lambda: _check_tracking(task),
    }
    if recipe.cache.url:
        del checks["disk for the cache"]

    diagnoses = {}
    for name, check in checks.items():
        try:
            diagnoses[name] = check()
        except (UserError, OSError) as error:
            diagnoses[name] = Diagnosis(FAILED, str(error))  # The error's message includes the remedy.
    return diagnoses


def diagnose_machine() -> dict[str, Diagnosis]:
    """Returns the outcomes of the checks that hold for any recipe, which it runs on a stand-in recipe."""
    diagnoses = diagnose_recipe(load_task(STAND_IN_RECIPE, ["train.precision=auto"]))
    return {name: diagnosis for name, diagnosis in diagnoses.items() if name not in _CHECKS_THAT_NEED_A_RECIPE}


def _check_devices(task: Task[Any]) -> Diagnosis:
    gpu_names = ", ".join(torch.cuda.get_device_name(index) for index in range(usable_gpus()))
    train_precision = choose_precision(task.recipe.train.precision, local_device())
    cores = len(os.sched_getaffinity(0))
    return Diagnosis(
        OK, f"{gpu_names or 'no GPU'}; {cores} cores; torch {torch.__version__}; trains in {train_precision}."
    )


def _check_memory(task: Task[Any], num_ranks: int) -> Diagnosis:
    """Compares what one rank needs with a GPU's memory, or on a CPU with that rank's share of the free memory."""
    device = local_device()
    try:
        estimate = fitting.estimate_memory(task, device, num_ranks)
    except hub.NotDownloaded:  # The check of the data and models reports that.
        estimate = None
    if estimate is None:
        return Diagnosis(OK, "The student's size is not known before its models are here and its cache is built.")

    text = fitting.describe_estimate(estimate, task, num_ranks)
    text += (
        f" Writing a checkpoint in the background takes {decimal(estimate.checkpoint_copy)} more, if the host has it."
    )
    if device.type == "cpu":
        # `num_ranks` counts the ranks of all nodes. This machine is taken to run as many of them as it has cores for.
        local_ranks = min(num_ranks, len(os.sched_getaffinity(0)))
        free_bytes = memory.free_host_memory()
        capacity = free_bytes // local_ranks - estimate.offloaded
        text += f" This machine has {decimal(free_bytes)} free for all of its ranks"
        text += f", taken to be {local_ranks} (at most one a core)."
    else:
        capacity = torch.cuda.get_device_properties(device).total_memory
        text += f" A GPU has {decimal(capacity)}."

    if estimate.on_device <= capacity:
        return Diagnosis(OK, text)
    state_fits = estimate.state < capacity
    return Diagnosis(WARNING, text, memory.memory_advice(task.recipe.train, includes_activation_savings=state_fits))


def _check_compiler() -> Diagnosis:
    compiler = os.environ.get("CC", "cc").partition(" ")[0]  # CC may have options after the program.
    path = shutil.which(compiler)
    if path:
        return Diagnosis(OK, f"{path}.")
    return Diagnosis(WARNING, f"There is no {compiler}.", "train.compile and eflomal need one: install gcc, or set CC.")


def _check_deepspeed() -> Diagnosis:
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        import deepspeed  # noqa: F401
    except Exception as error:  # On import it looks for CUDA's tools, and fails in many ways.
        remedy = "Install it again beside this torch. With a GPU, set CUDA_HOME to the CUDA toolkit."
        return Diagnosis(FAILED, f"It cannot be imported ({first_line(error)}).", remedy)
    return Diagnosis(OK, f"{version('deepspeed')}, with accelerate {version('accelerate')}.")


def _check_disk(folder: Path, recipe_key: str) -> Diagnosis:
    """Checks that a folder, which need not exist yet, could be written and has free space.

    `recipe_key` is the key that sets the folder, which the remedy names.
    """
    existing_path = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
        return Diagnosis(
            FAILED, f"{existing_path} is not a folder that you can write to.", f"Set {recipe_key} to one that is."
        )

    free_bytes = shutil.disk_usage(existing_path).free
    text = f"{decimal(free_bytes)} free in {existing_path}."
    if free_bytes < _MIN_FREE_DISK_BYTES:
        return Diagnosis(WARNING, text, f"Free some, or set {recipe_key} to another disk.")
    return Diagnosis(OK, text)


def _check_shared_memory() -> Diagnosis:
    free_bytes = shutil.disk_usage("/dev/shm").free
    text = f"{decimal(free_bytes)} free in /dev/shm."
    if free_bytes < _MIN_SHARED_MEMORY_BYTES:
        return Diagnosis(WARNING, text, "Batches and NCCL pass through it. In Docker, add --shm-size=8g.")
    return Diagnosis(OK, text)


def _check_inputs(task: Task[Any]) -> Diagnosis:
    try:
        paths = input_paths(task)
    except UserError as error:
        return Diagnosis(WARNING, str(error))  # It is no failure, because `dkd run` may yet download what is missing.
    return Diagnosis(OK, f"All {len(paths)} are here.")


def _check_data_files(task: Task[Any]) -> Diagnosis:
    task.data_spec.check_columns()
    sizes = task.data_spec.sizes()
    if not sizes:
        status = OK if task.recipe.cache.url else WARNING
        return Diagnosis(status, "They are not on this machine, and were not read.")
    counts = ", ".join(f"{split} has {size:,}" for split, size in sizes.items())
    return Diagnosis(OK, f"All were read: {counts}.")


def _check_scores(task: Task[Any]) -> Diagnosis:
    task.metrics_spec.check()
    return Diagnosis(OK, f"{task.metrics_spec.chosen} picks the best checkpoint.")


def _check_tracking(task: Task[Any]) -> Diagnosis:
    tracking = task.recipe.tracking
    if tracking.is_off:
        return Diagnosis(OK, "It is off.")

    # Opening a database that does not exist would create it.
    if tracking.database and not tracking.database.exists():
        disk = _check_disk(tracking.database.parent, "tracking.uri")
        if disk.status == FAILED:
            return disk
        return Diagnosis(OK, f"The first run makes {tracking.database}.")

    store = Store(tracking)
    with store.explaining_errors():
        store.client.get_experiment_by_name(tracking.experiment)
    return Diagnosis(OK, f"{store.name} answers.")
