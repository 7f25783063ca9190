"""Loads a stock BLIP for question answering, or builds a tiny random one."""

from typing import Any

import transformers

from dkd.images.model_names import SEEDED_BLIP
from dkd.sdk.models.initialization import fixed_seed
from dkd.sdk.models.loading import load_config, load_model

_ROLE = "a BLIP for question answering"


def blip_config(name: str) -> Any:
    """Returns a BLIP's configuration, and refuses a model of another type."""
    if name == SEEDED_BLIP:
        shape = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "initializer_range": 0.2}
        tokens = {"vocab_size": 260, "pad_token_id": 0, "sep_token_id": 2, "bos_token_id": 259}  # It reads bytes.
        return transformers.BlipConfig(
            text_config=shape | tokens | {"num_hidden_layers": 3},
            vision_config=shape | {"num_hidden_layers": 1, "image_size": 48, "patch_size": 12},
            initializer_range=0.2,
        )
    return load_config(name, model_types=["blip"], role=_ROLE)


def load_blip(name: str) -> Any:
    """Returns a `BlipForQuestionAnswering`, in evaluation mode."""
    config = blip_config(name)
    if name == SEEDED_BLIP:
        with fixed_seed(0):
            return transformers.BlipForQuestionAnswering(config).eval()
    return load_model(transformers.BlipForQuestionAnswering, name, config=config, new="pooler", role=_ROLE)
