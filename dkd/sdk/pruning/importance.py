"""Scores the parts of a model by their activations on some data, as Minitron does (Muralidharan et al. 2024).

| part | its importance |
|---|---|
| a neuron, or a group of heads | the size of its activations, times the size of the weights that read them |
| a channel | its share of the energy that enters and leaves the model's norms |
| a layer | 1 − cos(its input, its output) |
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from dkd.sdk.pruning.axes import Prunable

Importance = dict[str, torch.Tensor]
"""Maps each of the `Prunable.sites`, and the stack's name, to a score for each unit. Only their order matters."""


@torch.no_grad()
def measure_importance(prunable: Prunable, model: Any, run: Callable[[], None]) -> Importance:
    """Calls `run`, which passes some data through the model, and returns what that shows. Padding would count too."""
    stack = prunable.stack
    layers = [f"{stack.path}.{index}" for index in range(stack.size)] if stack else []
    sums = _Sums()
    with ExitStack() as hooks:

        def watch(name: str, hook: Callable[..., None]) -> None:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))

        for axis in prunable.axes:
            if axis.readers:
                for reader in set(prunable.sites(axis).values()):
                    watch(reader, partial(sums.add_reader, reader))
            elif axis.is_residual:
                for norm in prunable.norms(axis, model):
                    watch(norm, partial(sums.add_norm, axis.name))

        for layer in layers:
            watch(layer, partial(sums.add_layer, layer))
        run()

    importance = {}
    for axis in prunable.axes:
        if axis.readers:
            for reader in set(prunable.sites(axis).values()):
                weight_energy = model.get_submodule(reader).weight.float().square().sum(dim=0)  # [inputs]
                importance[reader] = (sums.values[reader] * weight_energy).view(axis.size, -1).sum(dim=1)
        elif axis.is_residual:
            importance[axis.name] = sums.values[axis.name]
    if stack:
        importance[stack.name] = torch.stack([sums.values[layer] for layer in layers])
    return {site: scores.cpu() for site, scores in importance.items()}


class _Sums:
    """Adds up statistics over tokens. Each `add_*` method is a forward hook, once it has been given a key."""

    def __init__(self) -> None:
        self.values: dict[str, torch.Tensor] = {}

    def add_reader(self, key: str, module: nn.Module, inputs: Any, options: Any, output: Any) -> None:
        self._add(key, _by_token(inputs[0]).square())

    def add_norm(self, key: str, module: nn.Module, inputs: Any, options: Any, output: Any) -> None:
        for hidden_states in (inputs[0], output):
            self._add(key, nn.functional.normalize(_by_token(hidden_states), dim=1).square())

    def add_layer(self, key: str, module: nn.Module, inputs: Any, options: Any, output: Any) -> None:
        before = inputs[0] if inputs else options["hidden_states"]
        after = output if isinstance(output, torch.Tensor) else output[0]
        self._add(key, 1 - torch.cosine_similarity(_by_token(before), _by_token(after), dim=1))

    def _add(self, key: str, by_token: torch.Tensor) -> None:
        self.values[key] = self.values.get(key, 0) + by_token.sum(dim=0)


def _by_token(hidden_states: torch.Tensor) -> torch.Tensor:
    """Returns [tokens, width] in fp32."""
    return hidden_states.flatten(0, -2).float()
