"""Finds a student's repeated layers, which are the unit of activation checkpointing and of compiling."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from dkd.torch_internals import tree_flatten, tree_unflatten

T = TypeVar("T")


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the blocks in the module's outermost `ModuleList`s and `Sequential`s. A leaf module is not a block."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if not is_list or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from layers_of(child)
        elif list(child.children()):
            yield child


def run_layer(function: Callable[..., T], layer: nn.Module, *arguments: Any) -> T:
    """Returns `function(layer, *arguments)`, checkpointed and compiled just as the layer's `forward` would be.

    It is for a network that runs the parts of a stock layer in its own way, without the layer's `forward`.
    """
    if isinstance(layer.forward, _LayerForward):
        # Calling the module runs its hooks, which gather its weights at ZeRO-3.
        return layer(*arguments, layer_function=function)
    return function(layer, *arguments)


def enable_checkpointing(
    student: nn.Module, under_zero_3: Callable[[], AbstractContextManager[None]] | None = None
) -> int:
    """Makes each layer keep only its inputs, and run again in the backward pass. Returns the number of such layers.

    Where ZeRO-3 gathers the weights of a layer's parts one by one, the layer runs again inside `under_zero_3()`.
    """
    options: dict[str, Any] = {"use_reentrant": False}
    if under_zero_3:
        options["early_stop"] = False  # ZeRO-3 needs every module's hooks to run.
        options["determinism_check"] = "none"  # It frees the weights whose shapes would be checked.
        options["context_fn"] = lambda: (nullcontext(), under_zero_3())

    # A `transformers` model checkpoints the layers in its own forward pass. The replacement `forward` below serves
    # other layers, and those that `run_layer` runs.
    for model in student.modules():
        if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable(activation_checkpointing_kwargs=options)
            model.disable_input_require_grads()  # Only reentrant checkpointing needs that.

    layers = [layer for layer in layers_of(student) if _can_run_twice(layer)]
    for layer in layers:
        _LayerForward.install(layer).checkpoint_options = options
    return len(layers)


def _can_run_twice(layer: nn.Module) -> bool:
    """Returns false if a part would count a batch twice in running statistics, or overwrite the layer's input."""
    for part in layer.modules():
        if getattr(part, "track_running_stats", False) or getattr(part, "inplace", False):
            return False
    return True


def compile_layers(student: nn.Module, **options: Any) -> list[nn.Module]:
    """Compiles each layer, together with any checkpointing, and returns the layers. Those of one kind share code."""
    compiled_run = torch.compile(_run, **options)
    layers = list(layers_of(student))
    for layer in layers:
        _LayerForward.install(layer).run = compiled_run
    return layers


def _run(
    function: Callable[..., T], checkpoint_options: dict[str, Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    """Returns `function(*args, **kwargs)`, under activation checkpointing if there are options for it."""
    if checkpoint_options is None or not torch.is_grad_enabled():
        return function(*args, **kwargs)

    # PyTorch restores the random state only of the devices that its positional arguments are on. So every tensor is
    # passed as a positional argument.
    leaves, structure = tree_flatten((args, kwargs))

    def call_with_leaves(*leaves: Any) -> T:
        args, kwargs = tree_unflatten(leaves, structure)
        return function(*args, **kwargs)

    return checkpoint(call_with_leaves, *leaves, **checkpoint_options)


@dataclass
class _LayerForward:
    """Replaces a layer's `forward`, to add checkpointing and compiling to it."""

    layer: nn.Module
    stock_forward: Callable[..., Any]
    checkpoint_options: dict[str, Any] | None = None
    """The options of `checkpoint`, if the layer is to run again in the backward pass."""
    run: Callable[..., Any] = _run
    """This is `_run` itself, or its compiled form."""

    @staticmethod
    def install(layer: nn.Module) -> "_LayerForward":
        """Replaces the layer's `forward` unless that is done already, and returns the replacement."""
        if not isinstance(layer.forward, _LayerForward):
            layer.forward = _LayerForward(layer, layer.forward)
        return layer.forward

    def __call__(self, *args: Any, layer_function: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        """Runs the layer's stock `forward`, or in its place the `layer_function` that `run_layer` passes."""
        if layer_function:
            return self.run(MethodType(layer_function, self.layer), self.checkpoint_options, args, kwargs)

        is_checkpointed_by_transformers = getattr(self.layer, "gradient_checkpointing", False)
        checkpoint_options = None if is_checkpointed_by_transformers else self.checkpoint_options
        return self.run(self.stock_forward, checkpoint_options, args, kwargs)
