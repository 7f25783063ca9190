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
"""This environment variable has the number of GPUs that Ray gave to a sweep's trial."""
_OLDEST_DRIVER_BY_CUDA_VERSION = {"12": 525, "13": 580}
_CPU_HINT = "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."


def local_device() -> torch.device:
    """Returns this process's GPU, once it is known to work, or the CPU if there is none or the user asked for it."""
    gpu_count = usable_gpus()
    if gpu_count == 0:
        # oneDNN would keep kernels for 1,024 shapes, which is gigabytes where every batch has its own.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
        return torch.device("cpu")

    ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_on_node > gpu_count:
        raise UserError(_explain_too_few_gpus(ranks_on_node, gpu_count))

    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    try:
        # This is a probe. Only running a kernel and waiting for it shows that the GPU works.
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # The GPU may be older than this build's kernels, or held by another job.
        raise UserError(
            f"torch {torch.__version__} cannot compute on {device} ({first_line(error)}). "
            f"docs/guides/gpus.md says which build suits which GPU. {_CPU_HINT}"
        ) from None
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention makes a new plan for each shape of batch.
    return device


def usable_gpus() -> int:
    """Returns how many GPUs this process can use. Raises if it has been given some, and can use none of them."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # The last is Slurm's word for none.
        return 0

    with warnings.catch_warnings(action="ignore"):  # The error below says the same as torch's warning.
        if torch.cuda.is_available():
            return torch.cuda.device_count()

    evidence = _evidence_of_gpus()
    if evidence:
        raise UserError(f"{evidence}, and torch cannot use them. {_explain_unusable_cuda()} {_CPU_HINT}")
    return 0


def free_gpu_memory(device: torch.device | int) -> int:
    """Returns the bytes that new tensors could take, including those that torch has reserved and does not use."""
    unreserved_bytes, _ = torch.cuda.mem_get_info(device)
    return unreserved_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def release_memory() -> None:
    """Gives back the memory of a model that is no longer used, on the host and on every GPU.

    torch would keep a GPU's freed blocks for the stream that used them, where neither NCCL nor ZeRO-3 can have them.
    """
    gc.collect()  # A model with hooks refers to itself.
    torch.cuda.empty_cache()
    heap.return_freed_memory()


def _evidence_of_gpus() -> str | None:
    """Returns a clause that says why this process should have GPUs, or None if nothing suggests that."""
    slurm_count = os.environ.get("SLURM_GPUS_ON_NODE", "0")
    if slurm_count not in ("", "0"):
        return f"Slurm gave this job GPUs (SLURM_GPUS_ON_NODE={slurm_count})"
    for variable in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        gpu_ids = os.environ.get(variable)
        if gpu_ids:
            return f"Slurm gave this job GPUs ({variable}={gpu_ids})"

    ray_count = os.environ.get(GPUS_FROM_RAY, "0")
    if ray_count != "0":
        return f"Ray gave this trial GPUs ({ray_count})"

    with suppress(OSError), warnings.catch_warnings(action="ignore"):  # With no driver there is no NVML to load.
        nvml_count = count_gpus_with_nvml()
        if nvml_count > 0:
            return f"This machine has GPUs (NVML sees {nvml_count})"
    return None


def _explain_unusable_cuda() -> str:
    """Returns why torch cannot use this machine's GPUs, and what to install."""
    cuda_version = torch.version.cuda
    if not cuda_version:
        return (
            f"torch {torch.__version__} is the CPU build, which a login node gets. Install the CUDA build: "
            "in a checkout, delete .venv and run `CUDA=1 make venv`."
        )

    cuda_message = "no device is visible"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # CUDA is started only to hear why it cannot start.
        cuda_message = first_line(error).rstrip(".")

    major_version = cuda_version.partition(".")[0]
    oldest_driver = _OLDEST_DRIVER_BY_CUDA_VERSION.get(major_version)
    driver = f"an NVIDIA driver of version {oldest_driver} or later" if oldest_driver else "a recent NVIDIA driver"
    return (
        f"torch {torch.__version__} is built for CUDA {cuda_version}, which needs {driver}, "
        f"and CUDA says: {cuda_message}. "
        "Update the driver, or install torch for CUDA 12: in a checkout, delete .venv and run `CUDA=12 make venv`."
    )


def _explain_too_few_gpus(ranks_on_node: int, gpu_count: int) -> str:
    allocated_gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    if allocated_gpus >= ranks_on_node or "SLURM_GPUS_PER_TASK" in os.environ:
        return (
            f"Slurm lets this rank see only {gpu_count} of the GPUs of its node's {ranks_on_node} ranks, as it does "
            "with --gpus-per-task. DeepSpeed and NCCL need each rank to see them all. Add --gpu-bind=none to srun."
        )
    return f"{ranks_on_node} ranks were started on a machine with {gpu_count} GPUs. Start one rank a GPU. {_CPU_HINT}"
