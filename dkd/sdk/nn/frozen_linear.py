"""Speeds up a frozen model on a CPU, by storing each large weight in the layout that the matrix kernel reads.

An `nn.Linear` copies its whole weight into that layout in every call. While a model writes, a call has only a few
dozen rows, and the copy can take as long as the product.
"""

import torch
from torch import nn

from dkd.torch_internals import OneDnnLinear

_MIN_WEIGHTS = 1 << 16
"""A smaller matrix is copied in less time than oneDNN takes to make a kernel for a new number of rows."""


class FrozenLinear(nn.Module):
    """Computes what `linear` does, with no gradient. With `keeps_weight`, the original weight stays in memory too."""

    def __init__(self, linear: nn.Linear, *, keeps_weight: bool) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        self.kept_weight = linear.weight if keeps_weight else None
        reordered = OneDnnLinear.reorder(linear.weight.detach())
        # Only one of the two copies is a parameter, so that the model's size stays the same.
        self.reordered_weight = reordered if keeps_weight else nn.Parameter(reordered, requires_grad=False)

    @property
    def weight(self) -> torch.Tensor:
        """The weight in its usual layout, for the few models that read it themselves."""
        return self.reordered_weight.to_dense() if self.kept_weight is None else self.kept_weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.detach()
        return OneDnnLinear.forward(inputs.detach(), self.reordered_weight, bias)


def freeze_linear_layers(model: nn.Module, output_layer: nn.Module | None = None) -> None:
    """Makes a model quicker on a CPU, in place. It can then no longer be trained, moved or saved.

    Only the `output_layer` takes more memory than before. It keeps its weight, which is often the embedding's too.
    """
    # Only names are listed, so that each old weight is freed as soon as it has been replaced.
    names = [name for name, module in model.named_modules() if _gains_by_freezing(module)]
    for name in names:
        linear = model.get_submodule(name)
        assert isinstance(linear, nn.Linear)
        model.set_submodule(name, FrozenLinear(linear, keeps_weight=linear is output_layer))


def _gains_by_freezing(module: nn.Module) -> bool:
    # A subclass may compute something else, and `accelerate` gives an offloaded layer a `forward` of its own.
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    weight = module.weight
    if type(weight) is not nn.Parameter:  # It may be loaded on demand, since the whole model would not fit.
        return False
    return weight.is_cpu and weight.numel() >= _MIN_WEIGHTS and OneDnnLinear.supports(weight.dtype)
