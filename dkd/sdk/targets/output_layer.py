"""Fuses a model's output layer with its loss, so that only one block of logits exists at a time.

These are modules that hold the weight, because ZeRO-3 gathers weights for the module that is running.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from dkd.sdk.targets.blockwise import AutogradLoss, Terms, blockwise_loss, split_into_blocks
from dkd.sdk.targets.losses import CrossEntropyAndKL, SmoothedCrossEntropy
from dkd.sdk.targets.sparse import SparseTargets

_GPU_VOCABULARY_MULTIPLE = 8
"""A GPU's fastest kernels need a multiple of this. Only a temporary copy is padded, so no stored tensor changes."""


class FusedOutputLayer(nn.Module):
    """Applies a model's output layer and any loss on its logits. It shares its parameters with `linear`.

        logits = cap · tanh(scale · (weight · hidden_state + bias) / cap)

    The bias, the scale and the cap may each be absent. For example:

        def z_loss(logits, is_real):
            return {"z": (logits.logsumexp(dim=1).square() * is_real).sum()}

        terms = FusedOutputLayer(model.lm_head)(hidden_states, z_loss, is_real)
    """

    def __init__(self, linear: nn.Linear, scale: float = 1, cap: float | None = None) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.scale = scale
        self.cap = cap
        self.training_weight: Callable[[torch.Tensor], torch.Tensor] | None = None
        """If this is set, the losses use what it makes of the weight, such as a rounded copy."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        loss: Callable[..., Terms],
        *targets: Any,
        term_weights: Mapping[str, float] | None = None,
    ) -> Terms:
        """Returns the terms of `loss(logits, *targets)`, unweighted and summed over `hidden_states`, [tokens, width].

        `loss` is a plain differentiable function of a block of logits, [tokens, vocab_size] in fp32. It returns a dict
        of terms, each summed over the block. It may be called more than once for a block, so it must not draw random
        numbers. Each tensor in `targets`, however nested, has a row for each token, and is cut down to the block's.

        `term_weights` promises that the terms will be added up in that ratio. That saves computing the logits again in
        the backward pass, but gives a wrong gradient for any other ratio. A single term needs no such promise.
        """
        hidden_states, weight = self._fold_in_bias(hidden_states)
        block_loss = AutogradLoss.of(loss, hidden_states, len(weight), targets)
        return blockwise_loss(
            hidden_states * self.scale, weight, block_loss, targets, term_weights=term_weights, cap=self.cap
        )

    def logits(self, states: torch.Tensor, linear: nn.Module) -> Iterator[torch.Tensor]:
        """Yields the logits of `states`, which are [tokens, width], in blocks of [tokens, vocab_size], in fp32.

        They come from the model's own `linear`, since it may have hooks to run.
        """
        for block in split_into_blocks(states, len(self.weight)):
            logits = linear(block).float().to(states.device)
            if self.scale != 1:
                logits = logits * self.scale
            if self.cap:
                logits = self.cap * (logits / self.cap).tanh()
            yield logits

    def _fold_in_bias(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns hidden states and a weight whose product includes the bias, as one more feature that is always 1."""
        weight = self.training_weight(self.weight) if self.training_weight else self.weight
        if self.bias is None:
            return hidden_states, weight
        return pad(hidden_states, (0, 1), value=1), torch.cat([weight, self.bias[:, None]], dim=1)


class OutputLayer(FusedOutputLayer):
    """Applies a causal model's output layer with the usual losses of distillation: cross-entropy and KL divergence."""

    def forward(  # type: ignore[override]
        self,
        states: torch.Tensor,
        labels: torch.Tensor,
        teacher: SparseTargets | None,
        ce: float,
        kl: float,
        temperature: float = 1,
        rest: torch.Tensor | None = None,
        *,
        added_logits: tuple[torch.Tensor, torch.Tensor] | None = None,
        keeps_weights: bool = False,
    ) -> Terms:
        """Returns the terms whose weight, `ce` or `kl`, is not 0. They are unweighted, and summed over the tokens.

        With q = softmax(logits / temperature), and p for the `teacher`'s probabilities:

            ce = −log q[label], always at temperature 1
            kl = temperature² · (−Σ p · log q[ids] − rest · log(1 − Σ q[ids]) − entropy)

        `states` is [tokens, width]. Padding has a negative label and a teacher's row of zeros, and adds nothing.
        `rest` is the teacher's mass outside its ids, for each token, if that is to be compared as one bucket.
        `added_logits` has some token ids, and a tensor of [tokens, those ids] to add to their logits.

        `keeps_weights` promises that the terms will be added up in the ratio of `ce` to `kl`. At temperature 1 they
        then share one pass over the logits. Otherwise they take one each.
        """
        if kl and teacher is None:
            raise ValueError(f"kl={kl} needs the teacher's targets.")
        states, weight = self._fold_in_bias(states)
        if added_logits is not None:
            states, weight = _fold_in_added_logits(states, weight, *added_logits)

        def sum_terms(term_weights: dict[str, float], temperature: float) -> Terms:
            has_teacher = "kl" in term_weights
            targets = (labels, teacher, rest) if has_teacher else (labels, None, None)
            loss = CrossEntropyAndKL(has_teacher=has_teacher)
            # Dividing both the states and the cap by the temperature divides the capped logits by it.
            cap = self.cap / temperature if self.cap else None
            return blockwise_loss(
                states * (self.scale / temperature), weight, loss, targets, term_weights=term_weights, cap=cap
            )

        if kl and temperature == 1 and keeps_weights:
            both_terms = sum_terms({"ce": ce, "kl": kl}, temperature=1)
            return both_terms if ce else {"kl": both_terms["kl"]}

        terms = {}
        if ce:
            terms["ce"] = sum_terms({"ce": 1}, temperature=1)["ce"]
        if kl:
            terms["kl"] = temperature**2 * sum_terms({"ce": 0, "kl": 1}, temperature)["kl"]
        return terms


def _fold_in_added_logits(
    hidden_states: torch.Tensor, weight: torch.Tensor, token_ids: torch.Tensor, added_logits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Makes each column of `added_logits` one more feature, which only the weight's row for its token id reads."""
    one_hot = torch.arange(len(weight), device=weight.device)[:, None] == token_ids  # [vocab_size, ids]
    return torch.cat([hidden_states, added_logits], dim=1), torch.cat([weight, one_hot.to(weight.dtype)], dim=1)


class SmoothedOutputLayer(nn.Module):
    """Applies an output layer that is tied to an `embedding` of [vocab_size, width], with label smoothing."""

    def __init__(self, embedding: nn.Parameter, smoothing: float) -> None:
        super().__init__()
        self.weight = embedding
        self.smoothing = smoothing

    def forward(
        self,
        hidden_states: torch.Tensor,
        labels: torch.Tensor,
        is_real: torch.Tensor | None = None,
        teacher: SparseTargets | None = None,
    ) -> Terms:
        """Returns the terms, summed over the tokens that are not filler. They may be weighted in any way.

        With z = weight · hidden_state, q = softmax(z), and ε for the smoothing:

            ce = −log q[label] + ε · (z[label] − mean(z))
            kl = KL(teacher ‖ q), if there is a teacher
        """
        if teacher is None:
            return {"ce": self._cross_entropy_alone(hidden_states, labels, is_real)}

        # A negative label adds nothing to the cross-entropy.
        real_labels = labels if is_real is None else labels.where(is_real, -1)
        loss = CrossEntropyAndKL(has_teacher=True)
        terms = blockwise_loss(hidden_states, self.weight, loss, (real_labels, teacher, None))

        # z[label] − mean(z) is linear in the weight, so it needs no logits. `centered_rows` is [tokens, width].
        centered_rows = self.weight.index_select(0, labels) - self.weight.mean(0, dtype=torch.float32)
        smoothing_term = self.smoothing * (hidden_states.float() * centered_rows).sum(dim=1)  # [tokens]
        if is_real is not None:
            smoothing_term = smoothing_term * is_real
        return {"ce": terms["ce"] + smoothing_term.sum(), "kl": terms["kl"]}

    def _cross_entropy_alone(
        self, hidden_states: torch.Tensor, labels: torch.Tensor, is_real: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns the summed cross-entropy with smoothing, by the faster loss that serves when there is no teacher."""
        if is_real is not None:
            # With its hidden state at zero, a filler token adds nothing to the weight's gradient.
            hidden_states = hidden_states * is_real[:, None]

        vocab_size = len(self.weight)
        loss = SmoothedCrossEntropy(
            self.smoothing,
            vocab_size,
            mean_weight_row=self.weight.detach().mean(0, dtype=torch.float32),
            hidden_states_sum=hidden_states.detach().sum(0, dtype=torch.float32),
        )

        padding_rows = 0 if hidden_states.is_cpu else -vocab_size % _GPU_VOCABULARY_MULTIPLE
        weight = pad(self.weight, (0, 0, 0, padding_rows)) if padding_rows else self.weight
        # The blocks leave out the term −ε · mean(z), since it needs no logits.
        return blockwise_loss(hidden_states, weight, loss, (labels, is_real))["ce"] - loss.mean_logit_term()
