"""Loads Hugging Face models whole, and narrows their embeddings."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils.logging import disable_progress_bar

from dkd.errors import UserError, first_line, is_out_of_memory
from dkd.sdk.models import hub
from dkd.weights import placement

_NEED_HUB_KERNELS = ("fp8", "mxfp8", "mxfp4")

disable_progress_bar()  # Those of loading and saving would fill a log file with carriage returns.


@contextmanager
def loading(name: str, role: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f"{name} needs a library that is not installed: {' '.join(str(error).split())}") from None
    except (OSError, ValueError, KeyError, RuntimeError, AttributeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Could not load {name} as {role} ({first_line(error)}). Get it again, or choose another."
        ) from None


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from a fixed seed, and leave torch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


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
    _dequantize_on_loading(config)
    options |= placement.loading_options(device) if device else {}
    model, report = model_type.from_pretrained(folder, config=config, state_dict=weights, dtype=dtype, **options)
    # transformers would fill these with random numbers.
    if missing := sorted(key for key in report["missing_keys"] if not (may_lack and re.search(may_lack, key))):
        raise ValueError(f"its weights lack {missing[0]}")
    if device:
        placement.note_placement(model, device)
        placement.place(model, device)
    return model


def _dequantize_on_loading(config: Any) -> None:
    """To run as they are, FP8 and MXFP4 weights need kernels that `transformers` would download from the hub."""
    for owner in (config, config.get_text_config()):
        quantization = getattr(owner, "quantization_config", None)
        if isinstance(quantization, dict) and quantization.get("quant_method") in _NEED_HUB_KERNELS:
            quantization["dequantize"] = True


def refuse_unloadable(name: str) -> None:
    """Refuses a quantized model whose library is not installed, from its configuration alone."""
    with suppress(OSError, ValueError):  # Loading it gives the message for a damaged file.
        config = json.loads((hub.locate(name, tokenizer=False) / "config.json").read_bytes())
        quantization = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
        if not quantization or quantization.get("quant_method") in _NEED_HUB_KERNELS:
            return

        from transformers.quantizers import AutoHfQuantizer

        method = quantization.get("quant_method", "bitsandbytes")
        try:
            AutoHfQuantizer.from_config(quantization, pre_quantized=True).validate_environment(device_map=None)
        except (ImportError, RuntimeError, ValueError, NameError) as error:
            raise UserError(
                f"{name} is quantized with {method}, which cannot run here: {' '.join(str(error).split())} "
                "Install what it needs, or use the model that it was quantized from."
            ) from None


def start_embedding(embedding: torch.Tensor, table: torch.Tensor) -> None:
    """Project the pretrained rows on their principal axes. Tokens with no such row (zeros) stay random."""
    known = table.any(dim=1)
    rows = table[known].double()
    rows -= rows.mean(dim=0)
    axes = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, : embedding.shape[1]]
    axes *= axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()  # An axis's sign is arbitrary.
    projected = rows @ axes
    embedding[known, : axes.shape[1]] = (projected / projected.std() * embedding.shape[1] ** -0.5).float()
