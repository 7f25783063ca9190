"""Activation checkpointing: a layer keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

T = TypeVar("T")
# ZeRO-3 needs each module's hooks to run to their end, and frees weights whose shapes the check would compare.
_OPTIONS: dict[str, Any] = {"use_reentrant": False, "early_stop": False, "determinism_check": "none"}


def enable(student: nn.Module) -> int:
    """For the members of its outermost `ModuleList`s. Returns their number."""
    for model in student.modules():
        if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable(activation_checkpointing_kwargs=_OPTIONS)
            model.disable_input_require_grads()  # Only the reentrant kind needs it.
    layers = list(_layers(student))
    for layer in layers:
        layer.__dict__["is_recomputed"] = True
        if not getattr(layer, "gradient_checkpointing", False):
            layer.forward = partial(_recomputed, layer.forward)
    return len(layers)


def run_layer(function: Callable[..., T], layer: nn.Module, *arguments: Any) -> T:
    """`function(layer, *arguments)`, for code that runs a layer's parts without its `forward`."""
    if getattr(layer, "is_recomputed", False):
        return _recomputed(function, layer, *arguments)
    return function(layer, *arguments)


def _recomputed(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    if not torch.is_grad_enabled():
        return function(*arguments, **options)
    return checkpoint(partial(function, **options), *arguments, **_OPTIONS)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """A layer with running statistics would count each batch twice."""
    if not isinstance(module, nn.ModuleList):
        yield from (layer for child in module.children() for layer in _layers(child))
        return
    for layer in module:
        if not any(getattr(part, "track_running_stats", False) for part in layer.modules()):
            yield layer
