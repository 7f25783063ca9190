"""Describes a model's network in llama.cpp's terms, or refuses a setting that llama.cpp would compute otherwise."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dkd.tasks.lm.llama_cpp.errors import Unwritable

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,
}
"""llama.cpp's architecture for each `model_type`. Qwen 2.5 is a `qwen2`, and SmolLM2 is a `llama`."""
_YARN_DEFAULTS = {
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}
"""llama.cpp reads none of these settings of YaRN from a file of these families."""
_GEMMA_USUAL_PERIOD = 6
_GEMMA_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    """One of the families that dkd writes, with the configuration of a model's text part."""

    kind: gguf.MODEL_ARCH
    config: Any

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        """Returns the architecture of a model with this configuration, or raises `Unwritable`."""
        if config.model_type not in _ARCHITECTURES:
            raise Unwritable(f"it is a {config.model_type}, and dkd writes only Llama, Qwen 2 to 3, and Gemma 3")
        if getattr(config, "quantization_config", None):
            raise Unwritable("its weights are quantized already")

        architecture = cls(_ARCHITECTURES[config.model_type], config.get_text_config())
        architecture._check_layers()
        architecture._check_rope()
        return architecture

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.kind]

    @property
    def head_dim(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def _is_gemma(self) -> bool:
        return self.kind == gguf.MODEL_ARCH.GEMMA3

    @property
    def _rope(self) -> dict[str, Any]:
        """The settings of the rotary positions in the layers that attend to the whole context."""
        parameters = self.config.rope_parameters
        return parameters["full_attention"] if self._is_gemma else parameters

    @property
    def _is_sliding(self) -> list[bool]:
        """Whether each layer attends only to a sliding window."""
        return [layer_type == "sliding_attention" for layer_type in getattr(self.config, "layer_types", None) or ()]

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Adds the network's sizes and settings to a file's header."""
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)

        rope = self._rope
        writer.add_rope_dimension_count(self.head_dim)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

        if any(self._is_sliding):
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(self._window_period())
            writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        if self._is_gemma and config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)

    def rope_divisors(self) -> np.ndarray | None:
        """Returns what Llama 3's scaling divides each rotary frequency by, as [head_dim / 2]. Other kinds have none."""
        if self._rope["rope_type"] != "llama3":
            return None
        scaled_frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
        exponents = torch.arange(0, self.head_dim, 2) / self.head_dim
        plain_frequencies = self._rope["rope_theta"] ** -exponents
        return (plain_frequencies / scaled_frequencies).numpy()

    def adapt(self, name: str, weight: np.ndarray) -> np.ndarray:
        """Returns a weight as llama.cpp's network needs it. `name` is the weight's name in `transformers`."""
        if self.kind == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
            # transformers rotates a head's first half against its second. llama.cpp's Llama rotates neighbours.
            halves = weight.reshape(-1, 2, self.head_dim // 2, *weight.shape[1:])  # [heads, 2, head_dim / 2, ...]
            return halves.swapaxes(1, 2).reshape(weight.shape)

        if self._is_gemma and name.endswith("norm.weight"):
            weight = weight + 1  # Gemma stores how far each gain is from 1.
            if name.endswith("q_norm.weight"):
                weight = weight * self._query_correction()
        return weight

    def _query_correction(self) -> float:
        """Returns the factor for Gemma's queries that turns llama.cpp's scale of attention into the model's own.

        llama.cpp reads no scale from the file. It takes that of the published model which has this many layers.
        """
        config = self.config
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS
        assumed_scalar = config.hidden_size // config.num_attention_heads if is_27b else self.head_dim
        return math.sqrt(assumed_scalar / config.query_pre_attn_scalar)

    def _window_period(self) -> int:
        """Returns the N for which every Nth layer attends to the whole context, and the others to a window."""
        is_sliding = self._is_sliding
        if all(is_sliding):
            raise Unwritable(
                "none of its layers attends to the whole context, and llama.cpp needs one that does. Other "
                "student.layers would keep one"
            )

        # The usual period is tried first, since older builds of llama.cpp assume it.
        for period in (_GEMMA_USUAL_PERIOD, *range(1, len(is_sliding) + 1)):
            if is_sliding == [(index + 1) % period != 0 for index in range(len(is_sliding))]:
                return period
        full_layers = [index for index, slides in enumerate(is_sliding) if not slides]
        raise Unwritable(
            f"of its {len(is_sliding)} layers, {full_layers} attend to the whole context, and llama.cpp needs those to "
            "be every Nth. Other student.layers would keep that order"
        )

    def _check_layers(self) -> None:
        config = self.config
        activation = config.hidden_activation if self._is_gemma else config.hidden_act
        if activation != ("gelu_pytorch_tanh" if self._is_gemma else "silu"):
            raise Unwritable(f"its activation is {activation}, which llama.cpp's {self.name} does not have")

        unsupported_settings = ["attn_logit_softcapping", "use_bidirectional_attention"]
        if self.kind in (gguf.MODEL_ARCH.QWEN3, gguf.MODEL_ARCH.GEMMA3):
            unsupported_settings.append("attention_bias")
        for setting in unsupported_settings:
            if getattr(config, setting, None):
                raise Unwritable(f"it has {setting}, which llama.cpp's {self.name} does not have")

        if self.kind == gguf.MODEL_ARCH.QWEN2 and self.head_dim * config.num_attention_heads != config.hidden_size:
            raise Unwritable("its heads together are not as wide as its hidden_size, which llama.cpp's qwen2 needs")
        if any(self._is_sliding):
            if not self._is_gemma:
                raise Unwritable(f"it has a sliding window, which llama.cpp's {self.name} does not have")
            self._window_period()

    def _check_rope(self) -> None:
        rope = self._rope
        rope_type = rope["rope_type"]
        known_types = ["default", "linear"]
        if not self._is_gemma:  # llama.cpp would apply YaRN to Gemma's sliding layers too.
            known_types.append("yarn")
        if self.kind == gguf.MODEL_ARCH.LLAMA:
            known_types.append("llama3")
        if rope_type not in known_types:
            raise Unwritable(f"its rope_type is {rope_type}, which llama.cpp's {self.name} does not have")
        if self._is_gemma and self.config.rope_parameters["sliding_attention"]["rope_type"] != "default":
            raise Unwritable("its sliding layers scale their rotary positions, which llama.cpp's do not")

        fixed_settings: dict[str, Any] = {"partial_rotary_factor": 1}
        if rope_type == "yarn":
            fixed_settings |= _YARN_DEFAULTS
        for setting, value in fixed_settings.items():
            if rope.get(setting) not in (None, value):
                raise Unwritable(f"its rotary positions have {setting}={rope[setting]}, which llama.cpp would ignore")
