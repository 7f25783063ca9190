"""Lets a student that was written for fp32 run with 16-bit weights.

In a 16-bit run the parameters are cast and the buffers stay in fp32. Many of PyTorch's kernels refuse such a mix.
"""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from dkd.torch_internals import tree_map_only

_SINGLE_DTYPE_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.GroupNorm,
)
"""The layers that refuse an input whose type differs from that of their weights."""


def cast_inputs_to_weights(network: nn.Module) -> None:
    """Makes the network's layers cast their inputs to the type of their weights, if it has a buffer of floats.

    Adding such a buffer, like a table of positions, to 16-bit activations gives fp32, which the next layer refuses.
    """
    if not any(buffer.is_floating_point() for buffer in network.buffers()):
        return
    for layer in network.modules():
        if isinstance(layer, _SINGLE_DTYPE_LAYERS):
            layer.register_forward_pre_hook(_cast_inputs, with_kwargs=True)


def _cast_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Casts a layer's float inputs to the type of its weights. It is a forward pre-hook."""
    weight = next(layer.parameters(), None)
    if weight is None:  # A norm may have no parameters.
        return args, kwargs

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(weight.dtype) if is_float else value

    cast_args = tuple(cast(value) for value in args)
    cast_kwargs = {name: cast(value) for name, value in kwargs.items()}
    return cast_args, cast_kwargs


def has_running_statistics(network: nn.Module) -> bool:
    """Returns whether the network has a norm that keeps running statistics, and so needs `NormsInFp32`."""
    return any(getattr(layer, "track_running_stats", False) for layer in network.modules())


class NormsInFp32(TorchFunctionMode):
    """Computes batch norm and instance norm in fp32, since their weights have 16 bits and their statistics 32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (nn.functional.batch_norm, nn.functional.instance_norm):
            return function(*args, **kwargs)

        input_dtype = args[0].dtype
        fp32_args, fp32_kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        return function(*fp32_args, **fp32_kwargs).to(input_dtype)
