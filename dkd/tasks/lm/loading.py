"""Loads the teacher, a student's first weights or an export, and reads the settings that go with them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import Field

from dkd.api import (
    DTYPES,
    Export,
    Source,
    digests_across_releases,
    load_config,
    load_generation_config,
    load_model,
    load_once,
    load_tokenizer,
    place,
    source_of_model,
)
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmDataConfig, LmRecipe
from dkd.tasks.lm.tokens import Encoder


class Description(Export):
    """Describes an exported language model, in its `dkd.json`."""

    task: str = "lm"
    as_chat: bool = True
    """The run's `data.as_chat`, which says whether a prompt goes into the chat template."""
    quantization: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """The run's `student.quantize`. Every matrix of the export, and its embedding too, is then on that type's grid."""


def auto_class(config: Any) -> Any:
    """Returns the class that loads a model with this configuration. Some that also read images have no causal class."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if reads_images and not is_causal and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_causal_model(name: str | Path, **options: Any) -> Any:
    """Loads a language model with the class that suits it. The `options` are those of `api.load_model`."""
    model_class = auto_class(load_config(name))
    return load_model(model_class, name, **options)


def inference_dtype(device: torch.device) -> torch.dtype | str:
    """Returns the type that a model's users will run it in: fp32 on a CPU, and its saved type on a GPU."""
    return torch.float32 if device.type == "cpu" else "auto"


def load_for_inference(name: str | Path, device: torch.device) -> Any:
    """Loads a language model as its users will run it."""
    return place(load_causal_model(name, dtype=inference_dtype(device)), device)


def load_teacher(recipe: LmRecipe, device: torch.device) -> CausalModel:
    """Loads the teacher in `teacher.precision`, or returns the one that this cache job has loaded already."""
    name = recipe.teacher.model
    dtype = DTYPES[recipe.teacher.precision]

    def load() -> CausalModel:
        return CausalModel.frozen(load_causal_model(name, dtype=dtype, device=device), name, device)

    return load_once((name, dtype, device), load)


def is_teacher(source: Source | None, recipe: LmRecipe) -> bool:
    """Returns whether a stored column's source is this teacher with its weights, whichever release wrote it."""
    if source is None:
        return False
    return source.digest in digests_across_releases(lambda: source_of_model(recipe.teacher.model, required=True).digest)


def load_teacher_encoder(recipe: LmRecipe) -> Encoder:
    """Returns the encoder of records that has the teacher's tokenizer and stop tokens."""
    tokenizer = load_tokenizer(recipe.teacher.model)
    return make_encoder(tokenizer, load_generation_config(recipe.teacher.model), recipe.data)


def make_encoder(tokenizer: Any, generation_config: Any, settings: LmDataConfig) -> Encoder:
    """Returns an encoder that knows a model's stop tokens, apart from any that the tokenizer lacks."""
    known_stop_token_ids = [token_id for token_id in stop_token_ids(generation_config) if token_id < len(tokenizer)]
    return Encoder(tokenizer, settings, known_stop_token_ids)


def stop_token_ids(generation_config: Any) -> list[int]:
    """Returns the `eos_token_id` of a generation config as a list. It may be given as one id, several or none."""
    eos_token_ids = generation_config.eos_token_id
    if not isinstance(eos_token_ids, list):
        eos_token_ids = [eos_token_ids]
    return [token_id for token_id in eos_token_ids if token_id is not None]
