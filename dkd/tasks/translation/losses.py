"""Implements neuron selectivity transfer (NST), the loss between the student's encoder and the teacher's.

The losses on the decoder's logits are those of `SmoothedOutputLayer`.
"""

import torch

from dkd.api import Packing

_MIN_SQUARED_NORM = 1e-24


def selectivity(hidden_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Returns X Xᵀ / width for each sentence, where X is scaled to unit rows (tokens) and then unit columns (neurons).

    `hidden_states` is packed, [tokens, width]. The result is [sentences, length, length], with zeros for padding.
    """
    x = _normalize(hidden_states.float(), dim=1)  # [tokens, width]
    x = _normalize(packing.to_grid(x), dim=1)  # [sentences, length, width]
    return x @ x.mT / x.shape[2]


def _normalize(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Scales x to unit length along `dim`. Across rows, this is several times as fast as torch's `normalize`."""
    squared_norm = x.square().sum(dim, keepdim=True)
    return x * squared_norm.clamp(min=_MIN_SQUARED_NORM).rsqrt()


def nst(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Returns the NST loss, summed over the sentences, from the student's and the teacher's `selectivity` matrices.

    The squared MMD between student and teacher neurons, with kernel (a·b)², is ‖S Sᵀ/dₛ − T Tᵀ/dₜ‖².
    """
    return (student - teacher).square().sum()
