"""The stock model that a student starts as: a pretrained one, some of its layers or a new one, perhaps with LoRA."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from dkd import api
from dkd.tasks.lm.loading import auto_class, load_causal_model, stop_token_ids
from dkd.tasks.lm.network import decoder_of
from dkd.tasks.lm.recipe import LmRecipe, Lora

_HOW_MODELS_FAIL = (ValueError, LookupError, RuntimeError, TypeError, AttributeError, AssertionError)


def start_model(recipe: LmRecipe, *, is_new: bool) -> Any:
    name = recipe.student_start
    settings = recipe.student
    if is_new:
        config = api.load_config(name)
        model = auto_class(config).from_config(config, dtype=torch.float32)
        model.generation_config = GenerationConfig()
    else:
        model = load_causal_model(name)

    if settings.layers:
        _keep_layers(model, settings.layers)
    if settings.lora.rank:
        _add_adapters(model, settings.lora)
    _freeze_what_text_never_reaches(model)
    return model


@torch.no_grad()
def grow_vocabulary(model: Any, vocab_size: int) -> None:
    """Adds rows for the tokenizer's last tokens, which Gemma 3's 1B model lacks. Each is the mean of the others."""
    known = len(model.get_output_embeddings().weight)
    if known >= vocab_size:
        return
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[known:] = layer.weight[:known].mean(dim=0)


def set_stop_tokens(model: Any, of_teacher: Sequence[int]) -> None:
    """A base model learns to end its replies with another token than its own."""
    token_ids = list(dict.fromkeys([*stop_token_ids(model.generation_config), *of_teacher])) or None
    model.generation_config.eos_token_id = token_ids
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads settings that contradict each other, and refuses to save them.
        model.generation_config = GenerationConfig(eos_token_id=token_ids)


def merge_adapters(model: Any) -> None:
    while adapted := _adapted_layers(model):  # One may wrap another.
        name, layer = next(iter(adapted.items()))
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)


def _freeze_what_text_never_reaches(model: Any) -> None:
    """A model that also reads images keeps its image encoder as it is."""
    if model.config.get_text_config() is model.config:
        return
    for_text = {
        id(weight) for part in (decoder_of(model), model.get_output_embeddings()) for weight in part.parameters()
    }
    for weight in model.parameters():
        if id(weight) not in for_text:
            weight.requires_grad_(False)


def _add_adapters(model: Any, lora: Lora) -> None:
    import peft  # Slow to import.

    # A subclass of a linear layer, such as Llama 4's router, may return more than an adapter can add to.
    unfit = [name for name, layer in model.named_modules() if _is_more_than_linear(layer)]
    targets = {"target_modules": lora.modules or "all-linear", "exclude_modules": unfit or None}
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, **targets), model)
    except ValueError as error:
        raise api.UserError(f"student.lora.modules does not fit the student: {error}") from None

    if unused := [end for end in lora.modules if not any(name.endswith(end) for name in _adapted_layers(model))]:
        raise api.UserError(f"student.lora.modules has {unused[0]}, and the student has no such layer.")
    if any(hasattr(layer, "base_layer") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise api.UserError("Embeddings and the output layer take no adapter. Change student.lora.modules.")


def _is_more_than_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward


def _keep_layers(model: Any, kept: list[int]) -> None:
    config = model.config.get_text_config()
    if getattr(config, "hidden_size_per_layer_input", None) or getattr(config, "num_kv_shared_layers", None):
        raise api.UserError(
            "This model's layers have embeddings of their own, or share their keys and values, so student.layers "
            "cannot take some of them. Choose a smaller student.model, or use student.lora."
        )

    try:
        _cut_stack(model, kept)
        with torch.device("meta"):
            reloaded = auto_class(model.config).from_config(copy.deepcopy(model.config))
    except (*_HOW_MODELS_FAIL, StopIteration) as error:
        raise api.UserError(
            f"This model cannot be made of only student.layers ({type(error).__name__}: {error}). Choose other "
            "layers, or a smaller student.model."
        ) from None

    if _shapes(model) != _shapes(reloaded) or _layer_types(model) != _layer_types(reloaded):
        raise api.UserError(
            "In this model a layer's kind follows from its number. Choose student.layers that keep that order."
        )


def _cut_stack(model: Any, kept: list[int]) -> None:
    config = model.config.get_text_config()
    depth = config.num_hidden_layers
    stacks = (part for part in decoder_of(model).modules() if isinstance(part, nn.ModuleList) and len(part) == depth)
    stack = next(stacks)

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


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters()}


def _layer_types(model: Any) -> Any:
    return getattr(model.config.get_text_config(), "layer_types", None)


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}
