"""TRANSITIONAL: the old names, until their users have moved to `loading`, `quantized` and `initialization`."""

import re
from pathlib import Path
from typing import Any

import torch

from dkd.sdk.models.initialization import fixed_seed as seeded
from dkd.sdk.models.initialization import init_embedding as start_embedding
from dkd.sdk.models.loading import explain_load_errors as loading
from dkd.sdk.models.quantized import dequantize_on_loading, refuse_unloadable
from dkd.weights import placement

__all__ = ["load_weights", "loading", "refuse_unloadable", "seeded", "start_embedding"]


def load_weights(
    model_type: Any,
    folder: Path | None,
    config: Any,
    may_lack: str | None = "pooler",
    weights: dict[str, torch.Tensor] | None = None,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | None = None,
    **arguments: Any,
) -> Any:
    """From a folder, or else from `weights`. The `arguments` go to the model's constructor.

    A teacher is given its `device`, and then follows any `cache.device_map`.
    """
    options = {"weights_only": True, "trust_remote_code": False, "output_loading_info": True} | arguments
    dequantize_on_loading(config)
    options |= placement.loading_options(device) if device else {}
    model, report = model_type.from_pretrained(folder, config=config, state_dict=weights, dtype=dtype, **options)
    # transformers would fill these with random numbers.
    if missing := sorted(key for key in report["missing_keys"] if not (may_lack and re.search(may_lack, key))):
        raise ValueError(f"its weights lack {missing[0]}")
    if device:
        placement.note_placement(model, device)
        placement.place(model, device)
    return model
