"""The loss terms, each summed over a batch."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from dkd.sdk.batching.packed import Packing
from dkd.sdk.targets.sparse import SparseTargets, add_product, block_count, kl_divergence, log_probs_at

_VOCABULARY_MULTIPLE = 8  # A GPU's fastest kernels need it. Only the logits are padded, so no stored tensor changes.


def selectivity(states: torch.Tensor, packing: Packing) -> torch.Tensor:
    """X Xᵀ / width for each sentence, where X has unit rows (tokens) and then unit columns (neurons).

    tokens × width → sentences × tokens × tokens, with zeros for padding
    """
    x = _unit(packing.spread(_unit(states.float(), dim=1)), dim=1)
    return x @ x.mT / x.shape[2]


def _unit(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Several times as quick as `normalize`, across rows."""
    return x * x.square().sum(dim, keepdim=True).clamp(min=1e-24).rsqrt()


def nst(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Neuron selectivity transfer, from two `selectivity` matrices.

    The squared MMD between student and teacher neurons, with kernel (a·b)², is ‖S Sᵀ/dₛ − T Tᵀ/dₜ‖².
    """
    return (student - teacher).square().sum()


class OutputLayer(nn.Module):
    """The tied output layer and its losses in one, so that all the logits never exist at once.

    It is a module that holds the weight, because ZeRO-3 gathers weights for the module that is running.
    """

    def __init__(self, embedding: nn.Parameter, smoothing: float) -> None:
        super().__init__()
        self.weight, self.smoothing = embedding, smoothing

    def forward(
        self,
        states: torch.Tensor,
        labels: torch.Tensor,
        is_real: torch.Tensor | None = None,
        teacher: SparseTargets | None = None,
    ) -> dict[str, torch.Tensor]:
        """Summed over real tokens, with z = weight · state and q = softmax(z):

        ce = −log q[label] + ε·(z[label] − mean(z)), and with a `teacher`, kd = KL(teacher ‖ q)
        """
        if teacher is None:
            return {"ce": _CrossEntropy.apply(states, self.weight, labels, is_real, self.smoothing)}
        log_q = log_probs_at(states, self.weight, torch.cat([labels[:, None], teacher.ids], dim=1))
        centred = self.weight.index_select(0, labels) - self.weight.mean(0, dtype=torch.float32)
        above_mean = (states.float() * centred).sum(dim=1)
        ce = self.smoothing * above_mean - log_q[:, 0]
        return {"ce": (ce if is_real is None else ce * is_real).sum(), "kd": kl_divergence(log_q[:, 1:], teacher).sum()}


class _CrossEntropy(torch.autograd.Function):
    """Takes a block of tokens at a time, and its gradients with it, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, is_real: Any, smoothing: float
    ) -> Any:
        if is_real is not None:  # A row of zeros adds nothing to the weight's gradient.
            x = x * is_real[:, None]
        # The term in mean(z) is linear, so it needs no logits.
        words, mean_row, sum_of_x = len(weight), weight.mean(0, dtype=torch.float32), x.sum(0, dtype=torch.float32)
        if spare := 0 if x.is_cpu else -words % _VOCABULARY_MULTIPLE:
            weight = pad(weight, (0, 0, 0, spare))
        losses, dblocks = [], []
        smoothed = -smoothing / words * sum_of_x
        dweight = smoothed.repeat(len(weight), 1) if ctx.needs_input_grad[1] else None
        dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # fp16 has no room for small chances.
        blocks = block_count(x, words)
        for block, label in zip(x.chunk(blocks), labels[:, None].chunk(blocks), strict=True):
            z = (block @ weight.T).to(dtype)
            if spare:
                z[:, words:].fill_(-torch.inf)
            right, p = z.gather(1, label).float(), torch.softmax(z, 1, out=z)
            chance = p.gather(1, label).float()
            # A token's reported loss stops at 87, where fp32 does. Its gradient is exact even then.
            losses.append(smoothing * right - chance.clamp(min=torch.finfo(p.dtype).tiny).log())
            # On a CPU, `scatter_` would copy all of p to fp32.
            rows = torch.arange(p.shape[0], device=p.device)[:, None]
            error = p.index_put_((rows, label), (chance - (1 - smoothing)).to(dtype)).to(x.dtype)
            dblocks.append(torch.addmm(mean_row.to(x.dtype), error, weight, beta=-smoothing))
            if dweight is not None:
                add_product(dweight, error.T, block)
        loss, dx = torch.cat(losses), torch.cat(dblocks)
        if is_real is not None:
            loss, dx = loss * is_real[:, None], dx * is_real[:, None]
        ctx.save_for_backward(dx, None if dweight is None else dweight[:words])
        return loss.sum() - smoothing * mean_row @ sum_of_x

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dx, dweight = ctx.saved_tensors
        return dx * scale, None if dweight is None else (dweight * scale).to(dx.dtype), None, None, None
