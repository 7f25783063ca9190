"""A student's repeated layers, which are the unit of activation checkpointing and of compiling."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

T = TypeVar("T")


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the blocks in the module's outermost `ModuleList`s and `Sequential`s."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if not is_list or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from layers_of(child)
        elif list(child.children()):
            yield child


def run_layer(function: Callable[..., T], layer: nn.Module, *arguments: Any) -> T:
    """Returns `function(layer, *arguments)`, for code that runs a layer's parts without its `forward`."""
    if isinstance(layer.forward, _Forward):  # This way the layer's hooks run, which gather its weights at ZeRO-3.
        return layer(*arguments, layer_function=function)
    return function(layer, *arguments)


def enable_checkpointing(
    student: nn.Module, under_zero_3: Callable[[], AbstractContextManager[None]] | None = None
) -> int:
    """Makes each layer keep only its inputs, and run again in the backward pass. Returns the number of such layers.

    Where ZeRO-3 gathers the weights of a layer's parts one by one, the layer runs again inside `under_zero_3()`.
    """
    options: dict[str, Any] = {"use_reentrant": False}
    if under_zero_3:  # It needs each module's hooks to run, and frees weights whose shapes would be checked.
        options |= {"early_stop": False, "determinism_check": "none"}
        options["context_fn"] = lambda: (nullcontext(), under_zero_3())
    for model in student.modules():
        if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable(activation_checkpointing_kwargs=options)
            model.disable_input_require_grads()  # Only the reentrant kind needs it.

    layers = [layer for layer in layers_of(student) if not any(map(_changes_state, layer.modules()))]
    for layer in layers:
        _Forward.of(layer).checkpointing = options
    return len(layers)


def compile_layers(student: nn.Module, **options: Any) -> list[nn.Module]:
    """Compiles each layer, together with any checkpointing, and returns them. Layers of one kind share their code."""
    compiled = torch.compile(_run, **options)
    layers = list(layers_of(student))
    for layer in layers:
        _Forward.of(layer).run = compiled
    return layers


def _run(
    function: Callable[..., T],
    checkpointing: dict[str, Any] | None,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> T:
    if checkpointing is None or not torch.is_grad_enabled():
        return function(*arguments, **keywords)

    # PyTorch restores the random state only of the devices that its positional arguments are on.
    leaves, structure = tree_flatten((arguments, keywords))

    def call(*leaves: Any) -> T:
        arguments, keywords = tree_unflatten(leaves, structure)
        return function(*arguments, **keywords)

    return checkpoint(call, *leaves, **checkpointing)


@dataclass
class _Forward:
    """Takes the place of a layer's `forward`."""

    layer: nn.Module
    stock_forward: Callable[..., Any]
    checkpointing: dict[str, Any] | None = None
    """The options of `checkpoint`, if the layer is to run again in the backward pass."""
    run: Callable[..., Any] = _run

    @staticmethod
    def of(layer: nn.Module) -> "_Forward":
        if not isinstance(layer.forward, _Forward):
            layer.forward = _Forward(layer, layer.forward)
        return layer.forward

    def __call__(self, *arguments: Any, layer_function: Callable[..., Any] | None = None, **keywords: Any) -> Any:
        if layer_function:
            return self.run(MethodType(layer_function, self.layer), self.checkpointing, arguments, keywords)
        is_checkpointed_by_transformers = getattr(self.layer, "gradient_checkpointing", False)
        checkpointing = None if is_checkpointed_by_transformers else self.checkpointing
        return self.run(self.stock_forward, checkpointing, arguments, keywords)


def _changes_state(part: nn.Module) -> bool:
    """A layer with running statistics would count each batch twice, and one that works in place lose its input."""
    return getattr(part, "track_running_stats", False) or getattr(part, "inplace", False)
