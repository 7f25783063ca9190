"""Makes DeepSpeed's configuration. The recipe decides it, and a launcher's own DeepSpeed file may add to it.

Settings are kept flat here, under dotted keys, and are nested only at the end. Sizes are in elements, not bytes.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dkd.config.recipe import Train, flatten, nest
from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.sdk.nn.precision import Precision

# Ranks wait for each other at every bucket of gradients, so buckets are large. A rank that is alone on a CPU gains from
# a bucket that stays in the processor's cache.
_BUCKET_SIZE = 12_500_000
_BUCKET_SIZE_ALONE_ON_A_CPU = 2_500_000

_MIN_GATHER_LIMIT = 8_000_000
_MAX_GATHER_LIMIT = 1_000_000_000
_MAX_PREFETCH_SIZE = 50_000_000

_OVERLAP_KEY = "zero_optimization.overlap_comm"
_ACCUMULATION_DTYPE_KEY = "data_types.grad_accum_dtype"
_FORBIDDEN_PREFIXES = ("optimizer.", "scheduler.", "train_batch_size", "train_micro_batch_size_per_gpu")
"""A user's file may set none of these, because dkd makes the optimizer, the schedule and the batches itself."""


class _RecipeSetting(NamedTuple):
    """Holds a DeepSpeed setting that the recipe decides, with the key of its `train` section that decides it."""

    train_key: str
    value: Any


def deepspeed_config(
    train: Train, precision: Precision, student: torch.nn.Module, device: torch.device, world_size: int = 1
) -> dict[str, Any]:
    """Returns DeepSpeed's configuration: dkd's defaults, then the user's file, then what the recipe decides."""
    _warn_of_ignored_launcher_options(train, precision)
    recipe_settings = _recipe_settings(train, precision)
    user_settings = _read_user_file(train, recipe_settings)

    config = _default_settings(train, student, device, world_size, user_settings)
    config |= user_settings
    config |= {key: setting.value for key, setting in recipe_settings.items()}

    # A section about offloading is dropped as a whole, with the user's keys in it, unless the recipe asks for it.
    if not train.offload_optimizer:
        config = {key: value for key, value in config.items() if ".offload_optimizer." not in key}
    if not train.offload_parameters:
        config = {key: value for key, value in config.items() if ".offload_param." not in key}
    return nest(config)


def deepspeed_buffer_bytes(
    train: Train, parameter_count: int, dtype: torch.dtype, device: torch.device, world_size: int
) -> int:
    """Estimates what DeepSpeed's buffers take on a rank: gradients on their way, and at stage 3 gathered weights."""
    bucket_bytes = 2 * torch.float32.itemsize * _bucket_size(parameter_count, device, world_size)
    if train.zero_stage < 3:
        return bucket_bytes
    gathered_count = min(parameter_count, _gather_limit(parameter_count))
    return bucket_bytes + (dtype.itemsize + torch.float32.itemsize) * gathered_count


def _recipe_settings(train: Train, precision: Precision) -> dict[str, _RecipeSetting]:
    optimizer_device = _offload_device(train.offload_optimizer)
    parameter_device = _offload_device(train.offload_parameters)
    return {
        "zero_optimization.stage": _RecipeSetting("zero_stage", train.zero_stage),
        "zero_optimization.offload_optimizer.device": _RecipeSetting("offload_optimizer", optimizer_device),
        "zero_optimization.offload_param.device": _RecipeSetting("offload_parameters", parameter_device),
        "bf16.enabled": _RecipeSetting("precision", precision == "bf16"),
        "fp16.enabled": _RecipeSetting("precision", precision == "fp16"),
        "gradient_accumulation_steps": _RecipeSetting("accumulation", train.accumulation),
        "gradient_clipping": _RecipeSetting("clip_norm", train.clip_norm),
    }


def _default_settings(
    train: Train, student: torch.nn.Module, device: torch.device, world_size: int, user_settings: dict[str, Any]
) -> dict[str, Any]:
    """Returns the settings that a user's file may override. A few of them depend on what that file sets."""
    stage = train.zero_stage
    parameter_count = sum(parameter.numel() for parameter in student.parameters())
    # ZeRO-3 keeps parameters up to the size of the largest vector gathered, which covers all biases and norms.
    vector_sizes = [parameter.numel() for parameter in student.parameters() if parameter.ndim < 2]
    settings = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed needs a number, and uses it for reports only.
        "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam needs no compiler, and has one kind of state.
        "zero_optimization.reduce_bucket_size": _bucket_size(parameter_count, device, world_size),
        # At stages 1 and 2, overlapping makes the host wait for the device after each backward pass. 3 waits anyway.
        _OVERLAP_KEY: device.type == "cuda" and (train.overlap_reduction or stage == 3),
        "timers.throughput.enabled": False,  # The timer waits for the whole device, the next batch's copy included.
        "bf16.check_grad_overflow": False,  # The norm shows an overflow, with no extra pass over the gradients.
        "zero_optimization.stage3_param_persistence_threshold": max(vector_sizes, default=0),
        "communication_data_type": "fp32",
    }

    # In the other cases, gradients stay on the parameters until the last micro-batch, and `ZeroEngine` sums them.
    if stage >= 2 or train.offload_optimizer or (stage == 1 and user_settings.get(_OVERLAP_KEY)):
        settings[_ACCUMULATION_DTYPE_KEY] = "fp32"

    if stage in (1, 2):
        settings["zero_optimization.reduce_scatter"] = False  # True is an all-reduce too, with two more copies.
        settings["zero_optimization.parameter_alignment"] = True  # Or one odd bias misaligns every weight after it.
        # `ZeroEngine` computes the gradient's norm. In these two cases DeepSpeed insists on computing it too.
        has_accumulation_dtype = _ACCUMULATION_DTYPE_KEY in settings | user_settings
        needs_norm = train.offload_optimizer or (stage == 1 and has_accumulation_dtype)
        settings["zero_optimization.compute_grad_norm"] = needs_norm

    if stage == 3:
        # DeepSpeed's own limits would keep a student of up to a billion parameters unsharded on every rank.
        gather_limit = _gather_limit(parameter_count)
        settings |= {
            "zero_optimization.stage3_max_live_parameters": gather_limit,
            "zero_optimization.stage3_max_reuse_distance": gather_limit,
            "zero_optimization.stage3_prefetch_bucket_size": min(gather_limit // 4, _MAX_PREFETCH_SIZE),
            "zero_optimization.sub_group_size": gather_limit,  # Adam is given a copy of so many gradients at a time.
            # gloo's reduce-scatter is an all-reduce too, with two more copies.
            "zero_optimization.reduce_scatter": device.type != "cpu",
        }
    return settings


def _bucket_size(parameter_count: int, device: torch.device, world_size: int) -> int:
    is_alone_on_a_cpu = device.type == "cpu" and world_size == 1
    return min(parameter_count, _BUCKET_SIZE_ALONE_ON_A_CPU if is_alone_on_a_cpu else _BUCKET_SIZE)


def _gather_limit(parameter_count: int) -> int:
    """Returns how many parameters ZeRO-3 may keep gathered at once: a sixteenth of the student, within bounds."""
    return min(max(parameter_count // 16, _MIN_GATHER_LIMIT), _MAX_GATHER_LIMIT)


def _offload_device(is_offloaded: bool) -> str:
    return "cpu" if is_offloaded else "none"


def _warn_of_ignored_launcher_options(train: Train, precision: Precision) -> None:
    """Warns of each option of `accelerate launch` that contradicts the recipe. They arrive as environment variables."""
    settings = {
        "MIXED_PRECISION": _RecipeSetting("precision", precision),
        "DEEPSPEED_ZERO_STAGE": _RecipeSetting("zero_stage", train.zero_stage),
        "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": _RecipeSetting(
            "offload_optimizer", _offload_device(train.offload_optimizer)
        ),
        "DEEPSPEED_OFFLOAD_PARAM_DEVICE": _RecipeSetting(
            "offload_parameters", _offload_device(train.offload_parameters)
        ),
        "GRADIENT_ACCUMULATION_STEPS": _RecipeSetting("accumulation", train.accumulation),
        "GRADIENT_CLIPPING": _RecipeSetting("clip_norm", float(train.clip_norm)),
    }
    for option, setting in settings.items():
        launcher_value = os.environ.get(f"ACCELERATE_{option}")
        # accelerate exports "no" when it was given no precision at all.
        if launcher_value not in (None, "no", "auto", str(setting.value)):
            log.warning(
                f"The launcher's {option.lower()}={launcher_value} is ignored: "
                f"the recipe has {_describe_key(train, setting.train_key)}."
            )


def _read_user_file(train: Train, recipe_settings: dict[str, _RecipeSetting]) -> dict[str, Any]:
    """Returns the settings in the launcher's DeepSpeed file, if it has one. Refuses any that contradict the recipe."""
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if path == "none":
        return {}

    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"The DeepSpeed file {path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"The DeepSpeed file {path} should hold one JSON object.")

    settings = {key: value for key, value in flatten(content).items() if value != "auto"}
    for key, value in settings.items():
        if key in recipe_settings and value != recipe_settings[key].value:
            recipe_value = _describe_key(train, recipe_settings[key].train_key)
            raise UserError(
                f"{path} sets {key} to {json.dumps(value)}, and the recipe has {recipe_value}. "
                'Make them agree, or write "auto" in the file.'
            )
        if key.startswith(_FORBIDDEN_PREFIXES):
            train_keys = [name for name, _ in train if name.startswith(("lr", "schedule", "batch_"))]
            recipe_values = ", ".join(_describe_key(train, name) for name in train_keys)
            raise UserError(
                f"{path} sets {key} to {json.dumps(value)}, and the recipe has Adam with {recipe_values}. "
                "Remove it from the file."
            )
    return settings


def _describe_key(train: Train, key: str) -> str:
    return f"train.{key}={getattr(train, key)}"
