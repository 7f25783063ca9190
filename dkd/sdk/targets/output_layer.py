"""A causal model's output layer and its losses in one, so that only a block of logits exists at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from dkd.sdk.targets.sparse import SparseTargets, add_product, block_count

_LEAST = torch.finfo(torch.float32).tiny


class OutputLayer(nn.Module):
    """logits = cap · tanh(scale · (weight · state + bias) / cap), with any of the three left out.

    It is a module that holds the weight, because ZeRO-3 gathers weights for the module that is running.
    """

    def __init__(self, linear: nn.Linear, scale: float = 1, cap: float | None = None) -> None:
        super().__init__()
        self.weight, self.bias, self.scale, self.cap = linear.weight, linear.bias, scale, cap

    def logits(self, states: torch.Tensor, linear: nn.Module) -> Iterator[torch.Tensor]:
        """tokens × width → blocks of tokens × vocabulary, in fp32. The model's own `linear` may have hooks to run."""
        for block in states.chunk(block_count(states, len(self.weight))):
            z = linear(block).float().to(states.device)
            if self.scale != 1:
                z = z * self.scale
            yield self.cap * (z / self.cap).tanh() if self.cap else z

    def forward(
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
    ) -> dict[str, torch.Tensor]:
        """Summed over tokens, with q = softmax(logits / temperature) and the `teacher`'s p:

        ce = −log q[label] at temperature 1, and kl = temperature² · (−Σ p log q − rest · log(1 − Σ q) − entropy)

        Only the terms with a weight are given. `rest` is the teacher's mass outside its ids, where that is compared as
        one bucket. A padding token has a negative label and targets of zero, and adds nothing. `added_logits` has some
        token ids, and tokens × those ids: what to add to their logits.

        `keeps_weights` promises that the loss adds the terms up in the ratio of `ce` to `kl`. Both then take one pass
        over the logits, where they otherwise take one each.
        """
        weight = self.weight
        if self.bias is not None:
            states, weight = nn.functional.pad(states, (0, 1), value=1), torch.cat([weight, self.bias[:, None]], dim=1)
        if added_logits is not None:  # Each becomes one more feature, which only its own token reads.
            token_ids, values = added_logits
            is_read = torch.arange(len(weight), device=weight.device)[:, None] == token_ids
            states = torch.cat([states, values], dim=1)
            weight = torch.cat([weight, is_read.to(weight.dtype)], dim=1)

        def sums(heat: float, ce: float, kl: float) -> torch.Tensor:
            cap = self.cap / heat if self.cap else None
            return _Losses.apply(states * (self.scale / heat), weight, labels, teacher, rest, ce, kl, cap)

        if temperature == 1 and keeps_weights:
            both = sums(1, ce, kl)
            return {term: both[place] for place, term in enumerate(("ce", "kl")) if (ce, kl)[place]}
        terms = {"ce": sums(1, 1, 0)[0]} if ce else {}
        return terms | ({"kl": temperature**2 * sums(temperature, 0, 1)[1]} if kl else {})


class _Losses(torch.autograd.Function):
    """Takes the gradient of ce · CE + kl · KL while a block's logits are at hand, which saves computing them again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        teacher: SparseTargets,
        rest: torch.Tensor | None,
        ce: float,
        kl: float,
        cap: float | None,
    ) -> torch.Tensor:
        ctx.weights, start, dx = (ce, kl), 0, []
        sums = [x.new_zeros((), dtype=torch.float32) for _ in range(2)]
        dweight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for block in x.chunk(block_count(x, len(weight))):
            own = slice(start, start := start + len(block))
            z = (block @ weight.T).float()  # Near the teacher, the gradient is a small difference of large chances.
            if cap:
                slope = 1 - z.div_(cap).tanh_().square()
                z.mul_(cap)
            q = torch.softmax(z, 1, out=z)
            # The loss is −Σ targets · log q, so its gradient for the logits is q · Σ targets − targets.
            has_label = labels[own, None] >= 0
            ids = labels[own, None].clamp(min=0)
            targets = ce * has_label.float()
            sums[0] -= (has_label * _log(q.gather(1, ids))).sum()
            dense = None
            if kl:
                p, at = teacher.probs[own].float(), teacher.ids[own]
                picked = q.gather(1, at) if at.shape[1] else q[:, : p.shape[1]]
                sums[1] -= (p * _log(picked)).sum() + teacher.entropy[own].sum()
                if rest is not None:
                    outside = q.scatter(1, at, 0).sum(1, keepdim=True).clamp(min=1e-6)
                    sums[1] -= (rest[own, None] * outside.log()).sum()
                    p = p - rest[own, None] * picked / outside
                if at.shape[1]:
                    ids, targets = torch.cat([ids, at], dim=1), torch.cat([targets, kl * p], dim=1)
                else:
                    dense = kl * p
            total = targets.sum(1, keepdim=True) + (0 if dense is None else dense.sum(1, keepdim=True))
            dz = q.mul_(total).scatter_add_(1, ids, -targets)
            if dense is not None:
                dz[:, : dense.shape[1]] -= dense
            dz = (dz.mul_(slope) if cap else dz).to(x.dtype)
            dx.append(dz @ weight)
            if dweight is not None:
                add_product(dweight, dz.T, block)
        ctx.save_for_backward(torch.cat(dx), dweight)
        return torch.stack(sums)

    @staticmethod
    def backward(ctx: Any, given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (dx, dweight), (ce, kl) = ctx.saved_tensors, ctx.weights
        scale = (ce * given[0] + kl * given[1]) / (ce**2 + kl**2)
        return dx * scale, None if dweight is None else (dweight * scale).to(dx.dtype), *[None] * 6


def _log(chances: torch.Tensor) -> torch.Tensor:
    """A token's reported loss stops at 87, where fp32 does. Its gradient is exact even then."""
    return chances.clamp(min=_LEAST).log()
