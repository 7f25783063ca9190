"""Loads the teacher, or a student's first weights, and reads the settings that go with them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from dkd import api
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.tokens import Encoder


def auto_class(config: Any) -> Any:
    """Returns the class that loads such a model. Some that also read images have no causal class."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if reads_images and not is_causal and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_causal_model(name: str | Path, **options: Any) -> Any:
    return api.load_model(auto_class(api.load_config(name)), name, **options)


def load_teacher(recipe: LmRecipe, device: torch.device) -> CausalModel:
    name = recipe.teacher.model
    dtype = api.DTYPES[recipe.teacher.precision]

    def load() -> CausalModel:
        return CausalModel(load_causal_model(name, dtype=dtype, device=device), name, device)

    return api.load_once((name, dtype, device), load)


def teachers_encoder(recipe: LmRecipe) -> Encoder:
    tokenizer = api.load_tokenizer(recipe.teacher.model)
    config = api.load_config(recipe.teacher.model)
    settings = transformers.GenerationConfig.from_model_config(config)
    with suppress(OSError):  # It need not have a generation_config.json.
        settings = transformers.GenerationConfig.from_pretrained(tokenizer.name_or_path)
    return Encoder(tokenizer, recipe.data, [token for token in stop_token_ids(settings) if token < len(tokenizer)])


def stop_token_ids(generation_config: Any) -> list[int]:
    given = generation_config.eos_token_id
    return [token for token in (given if isinstance(given, list) else [given]) if token is not None]
