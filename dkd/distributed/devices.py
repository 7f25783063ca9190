"""Chooses the device that this process computes on. A job that has been given GPUs never falls back to the CPU."""

import gc
import os
import warnings
from contextlib import suppress

import torch

from dkd.distributed import heap
from dkd.errors import UserError, first_line
from dkd.torch_internals import count_gpus_with_nvml

GPUS_FROM_RAY = "DKD_GPUS_FROM_RAY"
"""A variable with the number of GPUs that Ray gave to a sweep's trial."""
_OLDEST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version.
_OR_THE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."


def local_device() -> torch.device:
    """This process's GPU, or the CPU where there is none or the user asked for it."""
    if not (found := usable_gpus()):
        # oneDNN would keep kernels for 1,024 shapes, which is gigabytes where every batch has its own.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
        return torch.device("cpu")
    if (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > found:
        raise UserError(_too_few_gpus(wanted, found))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # Such as a GPU that is older than this build's kernels, or that another job holds.
        raise UserError(
            f"torch {torch.__version__} cannot compute on {device} ({first_line(error)}). "
            f"docs/gpus.md says which build suits which GPU. {_OR_THE_CPU}"
        ) from None
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention makes a new plan for each shape of batch.
    return device


def usable_gpus() -> int:
    """How many this process can use. It refuses if that is none of those that it has been given."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # The last is Slurm's word for none.
        return 0
    with warnings.catch_warnings(action="ignore"):  # The refusal says the same.
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if given := _given_gpus():
        raise UserError(f"{given}, and torch cannot use them. {_cause()} {_OR_THE_CPU}")
    return 0


def free_gpu_memory(device: torch.device | int) -> int:
    """Returns the bytes that new tensors could take, with those that torch has reserved and does not use."""
    unreserved, _ = torch.cuda.mem_get_info(device)
    return unreserved + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def release_memory() -> None:
    """Gives back what a model that is no longer used has held, on the host and on every GPU.

    torch would keep a GPU's freed blocks for the stream that used them, where neither NCCL nor ZeRO-3 can have them.
    """
    gc.collect()  # A model with hooks refers to itself.
    torch.cuda.empty_cache()
    heap.return_freed_memory()


def _given_gpus() -> str | None:
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "0")) not in ("", "0"):
        return f"Slurm gave this job GPUs (SLURM_GPUS_ON_NODE={count})"
    for variable in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if ids := os.environ.get(variable):
            return f"Slurm gave this job GPUs ({variable}={ids})"
    if (count := os.environ.get(GPUS_FROM_RAY, "0")) != "0":
        return f"Ray gave this trial GPUs ({count})"
    with suppress(OSError), warnings.catch_warnings(action="ignore"):  # With no driver there is no NVML to load.
        if (seen := count_gpus_with_nvml()) > 0:
            return f"This machine has GPUs (NVML sees {seen})"
    return None


def _cause() -> str:
    if not (cuda := torch.version.cuda):
        return (
            f"torch {torch.__version__} is the CPU build, which a login node gets. Install the CUDA build: "
            "in a checkout, delete .venv and run `CUDA=1 make venv`."
        )
    said = "no device is visible"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        said = first_line(error)
    oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0])
    driver = f"an NVIDIA driver of version {oldest} or later" if oldest else "a recent NVIDIA driver"
    return (
        f"torch {torch.__version__} is built for CUDA {cuda}, which needs {driver}, and CUDA says: {said.rstrip('.')}. "
        "Update the driver, or install torch for CUDA 12: in a checkout, delete .venv and run `CUDA=12 make venv`."
    )


def _too_few_gpus(wanted: int, found: int) -> str:
    if int(os.environ.get("SLURM_GPUS_ON_NODE") or 0) >= wanted or "SLURM_GPUS_PER_TASK" in os.environ:
        return (
            f"Slurm lets this rank see only {found} of the GPUs of its node's {wanted} ranks, as it does with "
            "--gpus-per-task. DeepSpeed and NCCL need each rank to see them all. Add --gpu-bind=none to srun."
        )
    return f"{wanted} ranks were started on a machine with {found} GPUs. Start one rank a GPU. {_OR_THE_CPU}"
