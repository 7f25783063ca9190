"""The stock model that a student starts as: a pretrained one, some of its layers or a new one, perhaps with LoRA."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig

from dkd import api
from dkd.tasks.lm.network import decoder_of
from dkd.tasks.lm.recipe import LmRecipe, Lora
from dkd.tasks.lm.token_column import end_tokens


def start_model(recipe: LmRecipe, *, is_new: bool) -> Any:
    name, settings = recipe.student_start, recipe.student
    if is_new:
        model = AutoModelForCausalLM.from_config(api.load_config(name), dtype=torch.float32)
        model.generation_config = GenerationConfig()
    else:
        model = api.load_model(AutoModelForCausalLM, name)
    if settings.layers:
        _keep_layers(model, settings.layers)
    if settings.lora.rank:
        _add_adapters(model, settings.lora)
    return model


def set_end_tokens(model: Any, tokenizer: Any, of_replies: Sequence[int]) -> None:
    """A base model learns to end its replies with another token than its own."""
    model.generation_config.eos_token_id = ends = end_tokens(model, tokenizer, of_replies) or None
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads settings that contradict each other, and refuses to save them.
        model.generation_config = GenerationConfig(eos_token_id=ends)


def merge_adapters(model: Any) -> None:
    while adapted := _adapted_layers(model):  # One may wrap another.
        name, layer = next(iter(adapted.items()))
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)


def _add_adapters(model: Any, lora: Lora) -> None:
    import peft  # Slow to import.

    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules or "all-linear")
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise api.UserError(f"student.lora.modules does not fit the student: {error}") from None
    if unused := [end for end in lora.modules if not any(name.endswith(end) for name in _adapted_layers(model))]:
        raise api.UserError(f"student.lora.modules has {unused[0]}, and the student has no such layer.")
    if any(hasattr(one, "base_layer") for one in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise api.UserError("Embeddings and the output layer take no adapter. Change student.lora.modules.")


def _keep_layers(model: Any, kept: list[int]) -> None:
    config = model.config.get_text_config()
    depth = config.num_hidden_layers
    stack = next(one for one in decoder_of(model).modules() if isinstance(one, nn.ModuleList) and len(one) == depth)
    layers = [stack[number] for number in kept]
    del stack[:]
    stack.extend(layers)
    for number, layer in enumerate(layers):
        for part in layer.modules():
            if hasattr(part, "layer_idx"):
                vars(part)["layer_idx"] = number
    for key, value in list(vars(config).items()):  # Such as which layers have a sliding window.
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            setattr(config, key, [value[number] for number in kept])
    config.num_hidden_layers = len(kept)
    with torch.device("meta"):
        reloaded = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    ours, stock = ({name: value.shape for name, value in one.named_parameters()} for one in (model, reloaded))
    if ours != stock:
        raise api.UserError(
            "In this model a layer's kind follows from its number. Choose student.layers that keep that order."
        )


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}
