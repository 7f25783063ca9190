"""Activation checkpointing: a layer keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

T = TypeVar("T")


def enable(student: nn.Module, under_zero_3: Callable[[], AbstractContextManager[None]] | None = None) -> int:
    """For the blocks in its outermost `ModuleList`s and `Sequential`s. Returns their number.

    Where the weights are divided, each layer runs again inside a block of `under_zero_3`.
    """
    options: dict[str, Any] = {"use_reentrant": False}
    if under_zero_3:  # It needs each module's hooks to run, and frees weights whose shapes would be checked.
        options |= {"early_stop": False, "determinism_check": "none"}
        options["context_fn"] = lambda: (nullcontext(), under_zero_3())
    for model in student.modules():
        if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable(activation_checkpointing_kwargs=options)
            model.disable_input_require_grads()  # Only the reentrant kind needs it.
    layers = list(_layers(student))
    for layer in layers:
        layer.__dict__["checkpointing"] = options
        if not getattr(layer, "gradient_checkpointing", False):
            layer.forward = partial(_recomputed, options, layer.forward)
    return len(layers)


def run_layer(function: Callable[..., T], layer: nn.Module, *arguments: Any) -> T:
    """`function(layer, *arguments)`, for code that runs a layer's parts without its `forward`."""
    if options := getattr(layer, "checkpointing", None):
        return _recomputed(options, function, layer, *arguments)
    return function(layer, *arguments)


def _recomputed(options: dict[str, Any], function: Callable[..., T], /, *arguments: Any, **named: Any) -> T:
    if not torch.is_grad_enabled():
        return function(*arguments, **named)
    # PyTorch restores the random state only of the devices that its positional arguments are on.
    leaves, structure = tree_flatten((arguments, named))

    def run(*leaves: Any) -> T:
        arguments, named = tree_unflatten(leaves, structure)
        return function(*arguments, **named)

    return checkpoint(run, *leaves, **options)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """A layer with running statistics would count each batch twice, and one that works in place lose its input."""
    for child in module.children():
        if not isinstance(module, nn.ModuleList | nn.Sequential) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers(child)
        elif list(child.children()) and not any(_changes_state(part) for part in child.modules()):
            yield child


def _changes_state(part: nn.Module) -> bool:
    return getattr(part, "track_running_stats", False) or getattr(part, "inplace", False)
