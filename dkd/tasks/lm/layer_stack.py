"""Finds the layers of a causal model, and cuts it down to some of them."""

import copy
from typing import Any

import torch
from torch import nn

from dkd.api import UserError, keep_layers
from dkd.tasks.lm.loading import auto_class
from dkd.tasks.lm.network import decoder_of

_CUTTING_ERRORS = (ValueError, LookupError, RuntimeError, TypeError, AttributeError, AssertionError, StopIteration)
"""Model families raise all of these when they cannot be built with fewer layers."""


def keep_model_layers(model: Any, layer_indices: list[int], key: str) -> None:
    """Cuts the model down to these layers, or refuses if the result could not be loaded again from its export.

    `key` is the recipe's key that asks for it.
    """
    config = model.config.get_text_config()
    if getattr(config, "hidden_size_per_layer_input", None) or getattr(config, "num_kv_shared_layers", None):
        raise UserError(
            f"This model's layers have embeddings of their own, or share their keys and values, so {key} "
            "cannot take some of them. Choose a smaller student.model, or use student.lora."
        )

    try:
        keep_layers(find_layer_stack(model), config, layer_indices)
        # Loading the export will build a model from the changed configuration, which must match the cut model.
        with torch.device("meta"):
            rebuilt_model = auto_class(model.config).from_config(copy.deepcopy(model.config))
    except _CUTTING_ERRORS as error:
        raise UserError(
            f"This model cannot be made of only {key} ({type(error).__name__}: {error}). Choose other "
            "layers, or a smaller student.model."
        ) from None

    if _weight_shapes(model) != _weight_shapes(rebuilt_model) or _layer_types(model) != _layer_types(rebuilt_model):
        raise UserError(f"In this model a layer's kind follows from its number. Choose {key} that keep that order.")


def find_layer_stack(model: Any) -> nn.ModuleList:
    """Returns the list of a causal model's layers. Families name it differently, so it is found by its length."""
    depth = model.config.get_text_config().num_hidden_layers
    module_lists = [module for module in decoder_of(model).modules() if isinstance(module, nn.ModuleList)]
    for module_list in module_lists:
        if len(module_list) == depth:
            return module_list
    raise UserError(f"A {model.config.model_type} has no plain list of layers, so it cannot be cut.")


def _weight_shapes(model: Any) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters()}


def _layer_types(model: Any) -> Any:
    return getattr(model.config.get_text_config(), "layer_types", None)
