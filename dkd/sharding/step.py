"""Defines what goes into one optimizer step of `ZeroEngine`, and what comes out.

The inputs are named tuples so that torch's loader can pin their tensors, and so that they move to a device as a whole.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dkd.sdk.student import Batch


class MicroBatch(NamedTuple):
    """Holds the input of one forward and backward pass."""

    batch: Batch
    is_filler: bool
    """ZeRO needs every rank in every pass. So a rank with no sample left runs a copy, whose loss counts for nothing."""


class StepInputs(NamedTuple):
    """Holds one rank's part of a global batch, with all that is needed to weigh its loss."""

    micro_batches: list[MicroBatch]
    weights: dict[str, float]
    """The loss weight of each term that this step computes."""
    counts: dict[str, int]
    """The number that each term's sum over the global batch is divided by."""
    examples: int
    """The number of examples in the global batch."""
    tokens: int
    """The number of tokens in the global batch, or 0 if batches are not by tokens."""
    flops: int
    """The floating-point operations of this rank's micro-batches, or 0 if the student does not count them."""


@dataclass(frozen=True)
class StepResult:
    """Holds what a step measured on the global batch. It is the same on every rank."""

    loss: float
    terms: dict[str, float]
    """The unweighted mean of each loss term."""
    grad_norm: float | None
    """The norm before clipping. It is None if fp16 overflowed, and DeepSpeed skipped the update to lower its scale."""
    flag_counts: list[float]
    """The number of ranks that set each of the flags that `finish_step` was given."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm or 0)
