"""Deals with pretrained models whose weights are stored quantized."""

import json
from contextlib import suppress
from typing import Any

from dkd.errors import UserError
from dkd.sdk.models import hub

_NEED_HUB_KERNELS = ("fp8", "mxfp8", "mxfp4")
"""These formats run as they are stored only with kernels that `transformers` would download from the hub."""


def dequantize_on_loading(config: Any) -> None:
    """Changes `config` so that FP8 and MXFP4 weights are loaded as ordinary floats."""
    # A model that also reads images may have the setting in the section for its text model.
    for section in (config, config.get_text_config()):
        quantization = getattr(section, "quantization_config", None)
        if isinstance(quantization, dict) and quantization.get("quant_method") in _NEED_HUB_KERNELS:
            quantization["dequantize"] = True


def refuse_unloadable(name: str) -> None:
    """Refuses a quantized model whose library is not installed. It reads only the model's configuration."""
    with suppress(OSError, ValueError):  # A damaged file is reported when the model is loaded.
        config_file = hub.locate(name, tokenizer=False) / "config.json"
        config = json.loads(config_file.read_bytes())
        quantization = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
        # The formats in `_NEED_HUB_KERNELS` are loaded as ordinary floats, so they need no library.
        if not quantization or quantization.get("quant_method") in _NEED_HUB_KERNELS:
            return

        from transformers.quantizers import AutoHfQuantizer

        try:
            quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
            quantizer.validate_environment(device_map=None)
        except (ImportError, RuntimeError, ValueError, NameError) as error:
            method = quantization.get("quant_method", "bitsandbytes")
            reason = " ".join(str(error).split())
            raise UserError(
                f"{name} is quantized with {method}, which cannot run here: {reason} "
                "Install what it needs, or use the model that it was quantized from."
            ) from None
