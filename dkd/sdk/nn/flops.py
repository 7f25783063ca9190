"""Counts the arithmetic of training, and measures how much arithmetic a device can do."""

import time
from functools import cache

import torch
from torch import nn

_SMALLEST_MATRIX = 256
_LARGEST_MATRIX = 8192
_RELIABLE_SECONDS = 0.01
"""A multiplication that takes this long can be timed well, so no larger one is tried."""
_MIN_REPEATS = 4
_MIN_SECONDS_PER_SIZE = 0.1


def flops_per_token(*modules: nn.Module, is_bottom: bool = False) -> int:
    """Counts the FLOPs of training the modules' linear layers on one token, or on any other single input vector.

    A layer multiplies once in the forward pass, once for its input's gradient, and once for its weight's gradient
    unless it is frozen. `is_bottom` says that nothing below the modules is trainable. Their frozen layers then need no
    gradient for their input either.
    """
    frozen_products = 1 if is_bottom else 2
    flops = 0
    for module in modules:
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                products = 3 if layer.weight.requires_grad else frozen_products
                flops += products * 2 * layer.in_features * layer.out_features  # 2: a multiply and an add.
    return flops


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the device's best FLOP/s, on square matrices that grow until their product is slow enough to time."""
    best_rate = 0.0
    size = _SMALLEST_MATRIX
    while True:
        seconds = _time_matmul(size, device, dtype)
        # The product has size³ multiplications, and as many additions.
        best_rate = max(best_rate, 2 * size**3 / seconds)
        if seconds > _RELIABLE_SECONDS or size == _LARGEST_MATRIX:
            return best_rate
        size *= 2


def _time_matmul(size: int, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the seconds of the fastest of several multiplications of two matrices of [size, size]."""
    left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
    timings: list[float] = []
    while len(timings) < _MIN_REPEATS or sum(timings) < _MIN_SECONDS_PER_SIZE:
        start = time.perf_counter()
        torch.mm(left, right, out=product)
        torch.get_device_module(product.device).synchronize(product.device)
        timings.append(time.perf_counter() - start)
    return min(timings)
