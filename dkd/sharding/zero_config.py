"""DeepSpeed's configuration: the recipe decides it, and a launcher's own DeepSpeed file may add to it."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from dkd.config.recipe import Train, flatten, nest
from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.sdk.nn.precision import Precision

# Ranks wait for each other at every bucket. A rank that is alone on a CPU gains from one that stays in the cache.
_BUCKET, _BUCKET_ALONE_ON_A_CPU = 12_500_000, 2_500_000
_GATHERED_AT_LEAST, _GATHERED_AT_MOST, _PREFETCHED_AT_MOST = 8_000_000, 1_000_000_000, 50_000_000
_OVERLAP, _ACCUMULATE_IN = "zero_optimization.overlap_comm", "data_types.grad_accum_dtype"
_SET_BY_THE_RECIPE = ("optimizer.", "scheduler.", "train_batch_size", "train_micro_batch_size_per_gpu")


def deepspeed_config(
    train: Train, precision: Precision, student: torch.nn.Module, device: torch.device, ranks: int = 1
) -> dict[str, Any]:
    decided = {  # DeepSpeed's key: the recipe's key, and the value.
        "zero_optimization.stage": ("zero_stage", train.zero_stage),
        "zero_optimization.offload_optimizer.device": ("offload_optimizer", _offloaded_to(train.offload_optimizer)),
        "zero_optimization.offload_param.device": ("offload_parameters", _offloaded_to(train.offload_parameters)),
        "bf16.enabled": ("precision", precision == "bf16"),
        "fp16.enabled": ("precision", precision == "fp16"),
        "gradient_accumulation_steps": ("accumulation", train.accumulation),
        "gradient_clipping": ("clip_norm", train.clip_norm),
    }
    _note_launcher_values(train, precision)
    parameters = list(student.parameters())
    bucket = _bucket_size(sum(parameter.numel() for parameter in parameters), device, ranks)
    vectors = [parameter.numel() for parameter in parameters if parameter.ndim < 2]
    defaults = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed needs a number, and uses it for reports only.
        "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam needs no compiler, and has one kind of state.
        "zero_optimization.reduce_bucket_size": bucket,
        # At stages 1 and 2 this makes the host wait for the device after each backward pass. Stage 3 waits anyway.
        _OVERLAP: device.type == "cuda" and (train.overlap_reduction or train.zero_stage == 3),
        "timers.throughput.enabled": False,  # It waits for the whole device, the next batch's copy included.
        "bf16.check_grad_overflow": False,  # The norm shows it, with no pass over the gradients.
        "zero_optimization.stage3_param_persistence_threshold": max(vectors, default=0),
        "communication_data_type": "fp32",
    }
    users = _users_file(train, decided)
    # Otherwise gradients stay on the parameters until the last micro-batch, and `ZeroEngine` adds them up in fp32.
    if train.zero_stage >= 2 or train.offload_optimizer or (train.zero_stage == 1 and users.get(_OVERLAP)):
        defaults[_ACCUMULATE_IN] = "fp32"
    if train.zero_stage in (1, 2):
        defaults["zero_optimization.reduce_scatter"] = False  # True is an all-reduce too, with two more copies.
        defaults["zero_optimization.parameter_alignment"] = True  # Or one odd bias misaligns every weight after it.
        # `ZeroEngine` takes the norm. DeepSpeed insists on taking it too in these two cases.
        insists = train.offload_optimizer or (train.zero_stage == 1 and _ACCUMULATE_IN in defaults | users)
        defaults["zero_optimization.compute_grad_norm"] = insists
    if train.zero_stage == 3:
        defaults |= _stage_3_limits(sum(parameter.numel() for parameter in parameters), device)
    config = defaults | users | {key: value for key, (_, value) in decided.items()}
    for section, is_on in (
        (".offload_optimizer.", train.offload_optimizer),
        (".offload_param.", train.offload_parameters),
    ):
        config = {key: value for key, value in config.items() if is_on or section not in key}
    return nest(config)


def working_bytes(train: Train, parameters: int, dtype: torch.dtype, device: torch.device, ranks: int) -> int:
    """Returns about what DeepSpeed's buffers take on a rank: gradients on their way, and gathered weights."""
    buckets = 2 * torch.float32.itemsize * _bucket_size(parameters, device, ranks)
    if train.zero_stage < 3:
        return buckets
    return buckets + (dtype.itemsize + torch.float32.itemsize) * min(parameters, _most_gathered(parameters))


def _bucket_size(parameters: int, device: torch.device, ranks: int) -> int:
    return min(parameters, _BUCKET_ALONE_ON_A_CPU if device.type == "cpu" and ranks == 1 else _BUCKET)


def _most_gathered(parameters: int) -> int:
    return min(max(parameters // 16, _GATHERED_AT_LEAST), _GATHERED_AT_MOST)


def _stage_3_limits(parameters: int, device: torch.device) -> dict[str, Any]:
    """In numbers of weights. DeepSpeed's own would keep a student of up to a billion whole on every rank."""
    held = _most_gathered(parameters)
    limits = {
        "stage3_max_live_parameters": held,
        "stage3_max_reuse_distance": held,
        "stage3_prefetch_bucket_size": min(held // 4, _PREFETCHED_AT_MOST),
        "sub_group_size": held,  # Adam is given a copy of so many gradients at a time.
        "reduce_scatter": device.type != "cpu",  # gloo's is an all-reduce too, with two more copies.
    }
    return {f"zero_optimization.{key}": value for key, value in limits.items()}


def _offloaded_to(is_offloaded: bool) -> str:
    return "cpu" if is_offloaded else "none"


def _note_launcher_values(train: Train, precision: Precision) -> None:
    for variable, key, value in [
        ("MIXED_PRECISION", "precision", precision),
        ("DEEPSPEED_ZERO_STAGE", "zero_stage", train.zero_stage),
        ("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "offload_optimizer", _offloaded_to(train.offload_optimizer)),
        ("DEEPSPEED_OFFLOAD_PARAM_DEVICE", "offload_parameters", _offloaded_to(train.offload_parameters)),
        ("GRADIENT_ACCUMULATION_STEPS", "accumulation", train.accumulation),
        ("GRADIENT_CLIPPING", "clip_norm", float(train.clip_norm)),
    ]:
        # accelerate exports "no" when it was given no precision at all.
        if (given := os.environ.get(f"ACCELERATE_{variable}")) not in (None, "no", "auto", str(value)):
            own = f"train.{key}={getattr(train, key)}"
            log.warning(f"The launcher's {variable.lower()}={given} is ignored: the recipe has {own}.")


def _users_file(train: Train, decided: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if path == "none":
        return {}
    try:
        tree = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"The DeepSpeed file {path} is not valid JSON: {error}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"The DeepSpeed file {path} should hold one JSON object.")
    settings = {key: value for key, value in flatten(tree).items() if value != "auto"}
    for key, value in settings.items():
        if key in decided and value != decided[key][1]:
            name = decided[key][0]
            raise UserError(
                f"{path} sets {key} to {json.dumps(value)}, and the recipe has train.{name}="
                f'{getattr(train, name)}. Make them agree, or write "auto" in the file.'
            )
        if key.startswith(_SET_BY_THE_RECIPE):
            own = (f"train.{name}={given}" for name, given in train if name.startswith(("lr", "schedule", "batch_")))
            raise UserError(
                f"{path} sets {key} to {json.dumps(value)}, and the recipe has Adam with {', '.join(own)}. "
                "Remove it from the file."
            )
    return settings
