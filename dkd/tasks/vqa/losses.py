"""The paper's four terms (its equations 7 to 10), for each example. They are computed in fp32."""

from collections.abc import Sequence

import torch
from torch.nn.functional import binary_cross_entropy_with_logits


def mse_by_head(
    student: torch.Tensor, teacher: torch.Tensor, layers: Sequence[int], heads: Sequence[int]
) -> torch.Tensor:
    """examples × layers × heads × values → examples: Σ over the chosen layers and heads of the MSE.

    Both are counted from 1, and none chosen means all.
    """
    errors = (student.float() - teacher.float()).square().mean(dim=-1)
    for dimension, chosen in ((1, layers), (2, heads)):
        if chosen:  # A tensor of indices would have to be copied to a GPU, and waited for.
            errors = torch.stack([errors.select(dimension, one - 1) for one in sorted(set(chosen))], dimension)
    return errors.sum(dim=(1, 2))


def bce(logits: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """examples × answers → examples: −Σ over answers of p·log σ(z) + (1 − p)·log(1 − σ(z))."""
    return binary_cross_entropy_with_logits(logits.float(), probabilities.float(), reduction="none").sum(dim=1)


def kl(logits: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """examples × answers → examples: KL(p ‖ softmax(z)), with p scaled to add up to 1. Where all of p is 0, it is 0."""
    p = probabilities.float() / probabilities.float().sum(dim=1, keepdim=True).clamp(min=1e-12)
    return (torch.xlogy(p, p) - p * logits.float().log_softmax(dim=1)).sum(dim=1)
