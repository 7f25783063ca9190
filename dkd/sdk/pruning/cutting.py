"""Makes a stock model of some of another's neurons, heads, channels, tokens and layers."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dkd.sdk.pruning.axes import ModelShape, Prunable
from dkd.sdk.pruning.importance import Importance

Selection = dict[str, torch.Tensor]
"""Maps each site to the indices of the units that it keeps, in order. A site that is not named keeps them all."""


def most_important(prunable: Prunable, importance: Importance, shape: ModelShape) -> Selection:
    """Returns the units that a model of this shape keeps."""
    sites_by_axis = {axis.name: set(prunable.sites(axis).values()) for axis in prunable.axes}
    selection = {}
    for name, count in shape.items():
        for site in sites_by_axis.get(name, [name]):
            ranking = importance[site].argsort(descending=True, stable=True)
            selection[site] = ranking[:count].sort().values
    return selection


@torch.no_grad()
def cut_model(prunable: Prunable, model: Any, selection: Mapping[str, torch.Tensor]) -> Any:
    """Returns a new model of the selected units. It shares with `model` the weights that nothing is cut from.

    It computes what `model` would with the other neurons, heads and channels set to zero, and the other layers skipped.
    """
    weights = model.state_dict()
    shape = {}
    for axis in prunable.axes:
        for name, site in prunable.sites(axis).items():
            units = selection.get(site)
            if units is None or len(units) == axis.size:
                continue
            shape[axis.name] = len(units)
            for dimension in prunable.dimensions[axis.name][name]:
                positions = axis.positions(units, weights[name].shape[dimension])
                weights[name] = weights[name].index_select(dimension, positions.to(weights[name].device))

        if axis.is_residual and axis.name in shape:
            # A norm now takes its mean over fewer channels. This gives the kept ones the size that they had.
            for norm in prunable.norms(axis, model):
                weights[f"{norm}.weight"] = weights[f"{norm}.weight"] * math.sqrt(axis.size / shape[axis.name])

    with torch.device("meta"):
        cut = prunable.model_class.from_config(prunable.configured(shape), dtype=model.dtype)
    cut.load_state_dict(weights, assign=True)
    cut.tie_weights()
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name not in weights:  # Such a buffer, like the rotary frequencies, follows from sizes that are never cut.
            module_name, _, buffer_name = name.rpartition(".")
            setattr(cut.get_submodule(module_name), buffer_name, buffer)
    cut.generation_config = copy.deepcopy(model.generation_config)

    stack = prunable.stack
    if stack and stack.name in selection and len(selection[stack.name]) < stack.size:
        stack.keep(cut, selection[stack.name].tolist())
    return cut.train(model.training)


def keep_layers(stack: nn.ModuleList, config: Any, indices: list[int]) -> None:
    """Keeps only these layers of a model's `stack`, renumbers them, and changes its `config` to match."""
    depth = len(stack)
    layers = [stack[index] for index in indices]
    del stack[:]
    stack.extend(layers)
    for new_index, layer in enumerate(layers):
        for module in layer.modules():
            if hasattr(module, "layer_idx"):
                vars(module)["layer_idx"] = new_index

    # Some settings have an entry for each layer, such as whether it has a sliding window.
    for key, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            setattr(config, key, [value[index] for index in indices])
    config.num_hidden_layers = len(indices)
