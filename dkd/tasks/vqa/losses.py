"""The functions behind the paper's four loss terms (its equations 7 to 10).

Each returns one value for each example, and computes in fp32.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import binary_cross_entropy_with_logits


def mse_by_head(
    student: torch.Tensor, teacher: torch.Tensor, layers: Sequence[int], heads: Sequence[int]
) -> torch.Tensor:
    """Returns Σ_layers Σ_heads MSE(student, teacher), for inputs of shape [examples, layers, heads, values].

    The `layers` and `heads` to sum over are counted from 1. An empty list selects all of them.
    """
    errors = (student.float() - teacher.float()).square().mean(dim=-1)  # [examples, layers, heads]
    errors = _select(errors, layers, dim=1)
    errors = _select(errors, heads, dim=2)
    return errors.sum(dim=(1, 2))  # [examples]


def bce(logits: torch.Tensor, target_probs: torch.Tensor) -> torch.Tensor:
    """Returns −Σ_answers [p·log σ(z) + (1 − p)·log(1 − σ(z))], for logits z and targets p of [examples, answers]."""
    losses = binary_cross_entropy_with_logits(logits.float(), target_probs.float(), reduction="none")
    return losses.sum(dim=1)  # [examples]


def kl(logits: torch.Tensor, target_probs: torch.Tensor) -> torch.Tensor:
    """Returns KL(p ‖ q) = Σ_answers [p·log p − p·log q], where q = softmax(logits), for inputs of [examples, answers].

    Each example's targets are scaled to sum to 1, which gives p. An example whose targets are all 0 has a loss of 0.
    """
    target_probs = target_probs.float()
    p = target_probs / target_probs.sum(dim=1, keepdim=True).clamp(min=1e-12)
    log_q = logits.float().log_softmax(dim=1)
    return (torch.xlogy(p, p) - p * log_q).sum(dim=1)  # [examples]


def _select(values: torch.Tensor, positions: Sequence[int], dim: int) -> torch.Tensor:
    """Returns the slices of `values` at these positions, counted from 1, or every slice if there are no positions."""
    if not positions:
        return values
    # `index_select` would need a tensor of indices, which has to be copied to the GPU and waited for.
    slices = [values.select(dim, position - 1) for position in sorted(set(positions))]
    return torch.stack(slices, dim)
