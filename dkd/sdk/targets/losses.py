"""Implements the built-in losses on a block of logits, with their gradients in closed form.

Each is a cross-entropy −Σ targets · log q, where q = softmax(logits). Its gradient with respect to the logits is

    q · Σ targets − targets

which can be computed in the logits' own memory. Autograd needs several more blocks, and a pass over each.
`tests/sdk/targets/test_output_layer.py` has the same losses as plain functions, which these must equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dkd.sdk.targets.blockwise import BlockLoss, Terms, TermWeights

_MIN_TAIL_MASS = 1e-6
"""The student's mass outside the teacher's ids counts as at least this, which bounds the gradient of its log."""


class CrossEntropyAndKL(BlockLoss):
    """Compares the student's q with the labels, and with a teacher's sparse distribution p if there is one.

        ce = −log q[label]
        kl = −Σ p · log q[ids] − tail_mass · log(1 − Σ q[ids]) − entropy

    The targets are `labels`, `teacher` and `tail_mass`, and the last two may be None. A padding token has a negative
    label and a teacher's row of zeros, and so adds nothing.
    """

    def __init__(self, *, has_teacher: bool) -> None:
        self.term_names = ("ce", "kl") if has_teacher else ("ce",)

    def terms(self, logits: torch.Tensor, targets: Sequence[Any]) -> Terms:
        """Returns the terms. It skips the gradient only where there is a teacher and no `tail_mass`."""
        labels, teacher, tail_mass = targets
        if teacher is None or tail_mass is not None:
            return super().terms(logits, targets)

        log_q = logits.log_softmax(1)  # [tokens, vocab_size]
        ce = -log_q.gather(1, labels[:, None].clamp(min=0))[:, 0] * (labels >= 0)  # [tokens]
        kl = -(teacher.probs.float() * teacher.select(log_q)).sum(1) - teacher.entropy.float()  # [tokens]
        return {"ce": ce.sum(), "kl": kl.sum()}

    def terms_and_gradient(
        self, logits: torch.Tensor, targets: Sequence[Any], term_weights: TermWeights
    ) -> tuple[Terms, torch.Tensor]:
        labels, teacher, tail_mass = targets
        q = torch.softmax(logits, 1, out=logits)  # [tokens, vocab_size]

        has_label = labels[:, None] >= 0  # [tokens, 1]
        label_ids = labels[:, None].clamp(min=0)
        label_masses = term_weights["ce"] * has_label.float()
        ce = -(has_label * _safe_log(q.gather(1, label_ids))).sum()
        if teacher is None:
            return {"ce": ce}, _cross_entropy_gradient(q, label_ids, label_masses)

        p = teacher.probs.float()  # [tokens, entries]
        q_at_ids = teacher.select(q)
        kl = -(p * _safe_log(q_at_ids)).sum() - teacher.entropy.sum()
        if tail_mass is not None:
            # This adds up the other entries, because 1 − Σ q[ids] would round a small mass away.
            student_tail_mass = q.scatter(1, teacher.ids, 0).sum(1, keepdim=True).clamp(min=_MIN_TAIL_MASS)
            kl = kl - (tail_mass[:, None] * student_tail_mass.log()).sum()
            # The bucket has the gradient of a cross-entropy against these negative targets.
            p = p - tail_mass[:, None] * q_at_ids / student_tail_mass

        # Both terms are cross-entropies, so their weighted sum is a single one, against the weighted targets.
        teacher_masses = term_weights["kl"] * p
        is_sparse = teacher.ids.shape[1] > 0  # A teacher with no ids has a probability for the whole vocabulary.
        if is_sparse:
            ids = torch.cat([label_ids, teacher.ids], dim=1)
            gradient = _cross_entropy_gradient(q, ids, torch.cat([label_masses, teacher_masses], dim=1))
        else:
            gradient = _cross_entropy_gradient(q, label_ids, label_masses, dense_masses=teacher_masses)
        return {"ce": ce, "kl": kl}, gradient


def _cross_entropy_gradient(
    q: torch.Tensor, ids: torch.Tensor, masses: torch.Tensor, dense_masses: torch.Tensor | None = None
) -> torch.Tensor:
    """Overwrites q with q · Σ targets − targets.

    The targets are `masses` at `ids` (both [tokens, entries]), plus any `dense_masses` at the vocabulary's first ids.
    """
    total_mass = masses.sum(1, keepdim=True)
    if dense_masses is not None:
        total_mass = total_mass + dense_masses.sum(1, keepdim=True)

    gradient = q.mul_(total_mass).scatter_add_(1, ids, -masses)
    if dense_masses is not None:
        gradient[:, : dense_masses.shape[1]] -= dense_masses
    return gradient


@dataclass
class SmoothedCrossEntropy(BlockLoss):
    """Computes the cross-entropy against labels with smoothing ε, which is the fastest case. With z for the logits:

        ce = −log q[label] + ε · z[label] − ε · mean(z)

    The targets add up to 1, so the gradient is q itself with one entry a row changed, and can stay in bf16. The last
    term is linear, so it needs no logits. The blocks leave it out: its gradient comes from `mean_weight_row` and
    `hidden_states_sum`, and the caller subtracts `mean_logit_term` from the result.

    The targets are `labels` and `is_real`, which is false on filler tokens, or None if there are none. The caller
    zeroes a filler's hidden state, so that it adds nothing to the weight's gradient.
    """

    term_names = ("ce",)

    smoothing: float
    vocab_size: int
    """The weight may have rows of padding beyond this many, which get no probability."""
    mean_weight_row: torch.Tensor
    """[width]: the mean of the weight's rows, in fp32."""
    hidden_states_sum: torch.Tensor
    """[width]: the sum of all the tokens' hidden states, in fp32."""

    def mean_logit_term(self) -> torch.Tensor:
        """Returns ε · mean(z), summed over the tokens."""
        return self.smoothing * self.mean_weight_row @ self.hidden_states_sum

    def logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.float16 else dtype  # fp16 cannot hold small probabilities.

    def terms_and_gradient(
        self, logits: torch.Tensor, targets: Sequence[Any], term_weights: TermWeights
    ) -> tuple[Terms, torch.Tensor]:
        """Returns the term and its gradient. It ignores `term_weights`, since a single term always has weight 1."""
        labels, is_real = targets
        labels = labels[:, None]
        if logits.shape[1] > self.vocab_size:
            logits[:, self.vocab_size :].fill_(-torch.inf)

        z_of_label = logits.gather(1, labels).float()  # [tokens, 1]
        q = torch.softmax(logits, 1, out=logits)  # [tokens, vocab_size]
        q_of_label = q.gather(1, labels).float()  # [tokens, 1]
        ce = self.smoothing * z_of_label - _safe_log(q_of_label)
        if is_real is not None:
            ce = ce * is_real[:, None]

        # On a CPU, `scatter_` would copy all of q to fp32.
        rows = torch.arange(q.shape[0], device=q.device)[:, None]
        gradient = q.index_put_((rows, labels), (q_of_label - (1 - self.smoothing)).to(q.dtype))
        return {"ce": ce.sum()}, gradient

    def initial_weight_gradient(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight's gradient from the term −ε · mean(z), which the blocks leave out. All rows are equal."""
        gradient_of_a_row = -self.smoothing / self.vocab_size * self.hidden_states_sum
        return gradient_of_a_row.repeat(len(weight), 1)

    def hidden_states_gradient(self, grad_logits: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Returns grad_logits · weight − ε · mean_weight_row. The second part is the gradient of −ε · mean(z)."""
        return torch.addmm(self.mean_weight_row.to(weight.dtype), grad_logits, weight, beta=-self.smoothing)


def _safe_log(probs: torch.Tensor) -> torch.Tensor:
    """Returns log(probs), but at least −87, where fp32 underflows. That caps a reported loss, and not its gradient."""
    return probs.clamp(min=torch.finfo(torch.float32).tiny).log()
