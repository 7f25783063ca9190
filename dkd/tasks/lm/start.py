"""Makes the stock model that a student starts as: pretrained, pruned or random, and perhaps with LoRA."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from dkd.api import UserError, load_config
from dkd.tasks.lm.layer_stack import keep_model_layers
from dkd.tasks.lm.loading import auto_class, load_causal_model, stop_token_ids
from dkd.tasks.lm.network import decoder_of
from dkd.tasks.lm.recipe import LmRecipe, Lora


def start_model(recipe: LmRecipe, *, has_random_weights: bool, prune: Callable[[Any], Any] | None = None) -> Any:
    """Returns the recipe's student as a `transformers` model, with random weights or else pretrained ones."""
    if has_random_weights:
        config = load_config(recipe.student_start)
        model = auto_class(config).from_config(config, dtype=torch.float32)
        model.generation_config = GenerationConfig()
    else:
        model = load_causal_model(recipe.student_start)

    if recipe.student.layers:
        keep_model_layers(model, recipe.student.layers, key="student.layers")
    if prune:
        model = prune(model)
    if recipe.student.lora.rank:
        _add_adapters(model, recipe.student.lora)
    _freeze_non_text_parts(model)
    return model


@torch.no_grad()
def grow_vocabulary(model: Any, vocab_size: int) -> None:
    """Adds rows for the tokenizer's last tokens, which Gemma 3's 1B model lacks. Each is the mean of the old rows."""
    old_size = len(model.get_output_embeddings().weight)
    if old_size >= vocab_size:
        return

    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[old_size:] = layer.weight[:old_size].mean(dim=0)


def set_stop_tokens(model: Any, teacher_stop_token_ids: Sequence[int]) -> None:
    """Adds the teacher's stop tokens to the model's list, since a base model learns to end its replies with them."""
    all_ids = [*stop_token_ids(model.generation_config), *teacher_stop_token_ids]
    eos_token_ids = list(dict.fromkeys(all_ids)) or None
    model.generation_config.eos_token_id = eos_token_ids
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # transformers loads settings that contradict each other, and then refuses to save them.
        model.generation_config = GenerationConfig(eos_token_id=eos_token_ids)


def merge_adapters(model: Any) -> None:
    """Merges every LoRA adapter into its layer, which leaves a stock model."""
    while True:
        # An adapted layer may wrap another, whose name then changes. So they are looked up again each time.
        adapted_layers = _adapted_layers(model)
        if not adapted_layers:
            break
        name, layer = next(iter(adapted_layers.items()))
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)


def _freeze_non_text_parts(model: Any) -> None:
    """Freezes the weights that text never reaches, such as the image encoder of a model that also reads images."""
    if model.config.get_text_config() is model.config:  # The model reads only text.
        return

    text_weights = [*decoder_of(model).parameters(), *model.get_output_embeddings().parameters()]
    text_weight_ids = {id(weight) for weight in text_weights}
    for weight in model.parameters():
        if id(weight) not in text_weight_ids:
            weight.requires_grad_(False)


def _add_adapters(model: Any, lora: Lora) -> None:
    """Freezes the model and adds LoRA adapters to it, or refuses `lora.modules` that do not fit it."""
    import peft  # It is slow to import.

    # A subclass of a linear layer, such as Llama 4's router, may return more than an adapter can add to.
    excluded_names = [name for name, layer in model.named_modules() if _is_customized_linear(layer)]
    try:
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=lora.modules or "all-linear",
            exclude_modules=excluded_names or None,
        )
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UserError(f"student.lora.modules does not fit the student: {error}") from None

    # peft objects only if none of the names matches a layer, so each name is checked here.
    adapted_names = list(_adapted_layers(model))
    for suffix in lora.modules:
        if not any(name.endswith(suffix) for name in adapted_names):
            raise UserError(f"student.lora.modules has {suffix}, and the student has no such layer.")
    if _has_adapter(model.get_input_embeddings()) or _has_adapter(model.get_output_embeddings()):
        raise UserError("Embeddings and the output layer take no adapter. Change student.lora.modules.")


def _is_customized_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if _has_adapter(layer)}


def _has_adapter(layer: nn.Module) -> bool:
    return hasattr(layer, "base_layer")
