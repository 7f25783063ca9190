"""Implements dropout that draws one 64-bit number for four elements. On a CPU, PyTorch's is five times as slow."""

import torch
from torch import nn

_LEVELS = 1 << 16
"""Each element gets a random int16, which has this many possible values."""
_DRAWS_PER_INT64 = 4


def dropout(x: torch.Tensor, rate: float, *, add_to: torch.Tensor | None = None) -> torch.Tensor:
    """Applies dropout to `x`, and adds the result to the residual `add_to` if there is one.

    On a CPU the rate is rounded down to a multiple of 2⁻¹⁶. A GPU and the compiler have fused kernels of their own.
    """
    if not rate or not x.is_cpu or torch.compiler.is_compiling():
        x = nn.functional.dropout(x, rate)
        return x if add_to is None else add_to + x

    # Each element draws one of the `_LEVELS` values of an int16, and is dropped if that is among the lowest ones.
    dropped_levels = int(rate * _LEVELS)
    threshold = torch.iinfo(torch.int16).min + dropped_levels
    # With `out`, the comparison writes its 0s and 1s straight in the type of `x`.
    keep_mask = torch.ge(_random_int16(x.shape), threshold, out=torch.empty(x.shape, dtype=x.dtype))

    scale = _LEVELS / (_LEVELS - dropped_levels)
    if add_to is None:
        return (x * keep_mask).mul_(scale)
    return torch.addcmul(add_to, x, keep_mask, value=scale)


def _random_int16(shape: torch.Size) -> torch.Tensor:
    """Returns uniform draws over all int16 values, cut from a quarter as many int64 draws."""
    count = shape.numel()
    int64_count = (count + _DRAWS_PER_INT64 - 1) // _DRAWS_PER_INT64
    bits = torch.empty(int64_count, dtype=torch.int64).random_(torch.iinfo(torch.int64).min, None)
    return bits.view(torch.int16)[:count].view(shape)


class Dropout(nn.Dropout):
    """Acts like `nn.Dropout`, with the faster draws of `dropout`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p if self.training else 0)


def set_dropout(model: nn.Module, rate: float) -> None:
    """Replaces every dropout module of a stock model with the faster kind, at this rate."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(rate).train(child.training))
