"""Makes tiny seeded models of the real classes, with each family's own kind of rotary positions."""

import copy

import torch
import transformers

from dkd.tasks.lm.loading import auto_class

_SHAPE = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 263,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_SCALED_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
_WINDOWS = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "sliding_window": 8}
_ROPE_BY_LAYER_TYPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
_EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16}

SETTINGS = {
    "llama": {"rope_parameters": _PLAIN_ROPE},
    "llama-scaled": {
        "rope_parameters": _SCALED_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "qwen2": {"rope_parameters": _SCALED_ROPE | {"rope_type": "yarn"}},
    "qwen3": {"rope_parameters": _PLAIN_ROPE},
    "qwen3_moe": {"rope_parameters": _PLAIN_ROPE, "num_experts": 2, **_EXPERTS},
    "mistral": {"rope_parameters": _PLAIN_ROPE},
    "mixtral": {"rope_parameters": _PLAIN_ROPE, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gemma2": {"rope_parameters": _PLAIN_ROPE, **_WINDOWS},
    "gemma3_text": {"rope_parameters": _ROPE_BY_LAYER_TYPE, **_WINDOWS},
    "phi": {"rope_parameters": _PLAIN_ROPE | {"partial_rotary_factor": 0.25}},
    "phi3-longrope": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 16},
    "gpt_neox": {"rope_parameters": _PLAIN_ROPE | {"partial_rotary_factor": 0.5}},
    "olmo2": {"rope_parameters": _PLAIN_ROPE},
    "smollm3": {"rope_parameters": _PLAIN_ROPE},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, **_WINDOWS},
    "llama4_text": {"rope_parameters": _PLAIN_ROPE, "num_local_experts": 2, "intermediate_size_mlp": 16},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 3,
        **_PER_LAYER_INPUTS,
        **_WINDOWS,
    },
    "gemma4_text": {"global_head_dim": 16, **_PER_LAYER_INPUTS, **_WINDOWS},
    "mistral3": {"rope_parameters": _PLAIN_ROPE},
    "qwen2_5_vl": {"rope_parameters": _PLAIN_ROPE | {"mrope_section": [2, 3, 3]}},
}
"""Maps each family to its settings. A name is a model type, with any variant after a hyphen."""
_VISION_CONFIGS = {
    "mistral3": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8},
    "qwen2_5_vl": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


def tiny_model(family, **settings):
    """Returns a seeded model of this family, in evaluation mode. The `settings` override its configuration."""
    settings = copy.deepcopy(_SHAPE | SETTINGS[family] | settings)
    if family in _VISION_CONFIGS:
        settings = {"text_config": settings, "vision_config": dict(_VISION_CONFIGS[family])}
    model_type, _, _ = family.partition("-")
    config = transformers.AutoConfig.for_model(model_type, **settings)

    torch.manual_seed(0)
    return auto_class(config).from_config(config).eval()
