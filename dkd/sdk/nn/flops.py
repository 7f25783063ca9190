"""Counts the arithmetic of training, and measures how much of it a device can do."""

import time
from functools import cache

import torch
from torch import nn

_LONG_ENOUGH, _LARGEST, _SECONDS_A_SIZE = 0.01, 8192, 0.1


def flops_per_row(*modules: nn.Module, is_bottom: bool = False) -> int:
    """For one row through their linear layers: the forward multiplication, and those for both gradients.

    In the modules at the bottom of a network, no gradient passes through the layers that are frozen.
    """
    layers = [layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear)]
    passes = (3 if layer.weight.requires_grad else 1 if is_bottom else 2 for layer in layers)
    return sum(2 * n * layer.in_features * layer.out_features for n, layer in zip(passes, layers, strict=True))


@cache
def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The device's best FLOP/s, over square matrix multiplications that are just large enough to time."""
    size, best = 256, 0.0
    while True:
        left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
        times: list[float] = []
        while len(times) < 4 or sum(times) < _SECONDS_A_SIZE:
            times.append(_seconds(left, right, out))
        best = max(best, 2 * size**3 / min(times))
        if min(times) > _LONG_ENOUGH or size == _LARGEST:
            return best
        size *= 2


def _seconds(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> float:
    started = time.perf_counter()
    torch.mm(left, right, out=out)
    torch.get_device_module(out.device).synchronize(out.device)
    return time.perf_counter() - started
