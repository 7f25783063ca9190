"""Dropout that draws one 64-bit number for four elements. PyTorch's is five times as slow on a CPU."""

import torch
from torch import nn

_LEVELS = 1 << 16


def dropout(x: torch.Tensor, rate: float, *, add_to: torch.Tensor | None = None) -> torch.Tensor:
    """On a CPU the rate is rounded down to a multiple of 2⁻¹⁶. A GPU and the compiler have fused kernels."""
    if rate and x.is_cpu and not torch.compiler.is_compiling():
        dropped = int(rate * _LEVELS)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        draws = bits[: x.numel()].view(x.shape)
        kept = torch.ge(draws, dropped - _LEVELS // 2, out=torch.empty(x.shape, dtype=x.dtype))
        scale = _LEVELS / (_LEVELS - dropped)
        return (x * kept).mul_(scale) if add_to is None else torch.addcmul(add_to, x, kept, value=scale)
    x = nn.functional.dropout(x, rate)
    return x if add_to is None else add_to + x


class Dropout(nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p if self.training else 0)


def set_dropout(model: nn.Module, rate: float) -> None:
    """Put this kind, at this rate, in the place of each of a stock model's."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(rate).train(child.training))
