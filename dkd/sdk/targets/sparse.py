"""A teacher's next-token distributions in a few numbers each, and losses on them that never hold all the logits.

Keeping only the top k tokens would bias the student towards them (Anshumann et al. 2025). So the top k are kept
exactly, and the rest of the mass is spread over tokens that are drawn from it. The expected loss and gradient are then
those of the whole distribution.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

_LOGITS_ON_A_CPU, _LOGITS_ON_A_GPU = 1 << 23, 1 << 27
"""At a time."""
_ROWS_AT_A_TIME = 2048


class SparseTargets(NamedTuple):
    ids: torch.Tensor
    """tokens × entries. An id may be repeated. With no entries, `probs` has the first tokens of the vocabulary."""
    probs: torch.Tensor
    """tokens × entries. A row of zeros adds nothing to a loss."""
    entropy: torch.Tensor
    """tokens: of the whole distribution."""


def block_count(states: torch.Tensor, words: int) -> int:
    """Into how many blocks to split tokens × width, so that the logits of one take little memory."""
    return max(1, -(-states.shape[0] * words // _logits_in_a_block(states.device)))


def output_layer_bytes(
    tokens: int, vocab_size: int, width: int, dtype: torch.dtype, device: torch.device, *, is_trained: bool
) -> int:
    """Returns about what a fused output layer takes: a block of logits, and its weight's gradient twice."""
    in_both_types = torch.float32.itemsize + dtype.itemsize
    logits = min(tokens * vocab_size, _logits_in_a_block(device))
    return in_both_types * (logits + (2 * vocab_size * width if is_trained else 0))


def _logits_in_a_block(device: torch.device) -> int:
    return _LOGITS_ON_A_CPU if device.type == "cpu" else _LOGITS_ON_A_GPU


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds `left @ right` to an fp32 `total`. A total in 16 bits would be rounded again with every block."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif total.is_cuda and not torch.compiler.is_compiling():
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif left.dtype == torch.float16:  # Even one block's product could overflow.
        total.addmm_(left.float(), right.float())
    elif torch.compiler.is_compiling():
        total.add_(left @ right)
    else:  # A few rows at a time stay in a CPU's cache, and leave no large hole in its heap.
        for total_rows, left_rows in zip(total.split(_ROWS_AT_A_TIME), left.split(_ROWS_AT_A_TIME), strict=True):
            total_rows.add_(left_rows @ right)


def sparsify(
    log_probs: torch.Tensor, top_k: int | None, samples: int, seed: int | np.random.Generator
) -> SparseTargets:
    """From tokens × vocabulary. With no `top_k`, every entry is kept."""
    probs, (tokens, words) = log_probs.exp(), log_probs.shape
    entropy = torch.special.entr(probs).sum(dim=1)
    if top_k is None or top_k + samples >= words:
        return SparseTargets(torch.arange(words, device=probs.device).repeat(tokens, 1), probs, entropy)
    head, head_ids = probs.topk(top_k, dim=1)
    cumulative = probs.scatter(1, head_ids, 0).cumsum(dim=1)
    tail = cumulative[:, -1:]
    # One draw from each equal share of the tail, which has less variance than independent draws.
    shares = (np.arange(samples) + np.random.default_rng(seed).random((tokens, samples))) / max(1, samples)
    drawn = torch.searchsorted(cumulative, tail * torch.from_numpy(shares).to(tail), right=True).clamp(max=words - 1)
    weights = (tail / max(1, samples)).expand(-1, samples)
    return SparseTargets(torch.cat([head_ids, drawn], dim=1), torch.cat([head, weights], dim=1), entropy)


def log_probs_at(states: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """log softmax(states · weightᵀ) at these ids, in fp32.

    tokens × width, vocabulary × width and tokens × entries → tokens × entries
    """
    return _LogProbs.apply(states, weight, ids)


def kl_divergence(log_probs: torch.Tensor, targets: SparseTargets) -> torch.Tensor:
    """tokens: KL(teacher ‖ student) = −Σ p log q − H(p), given the student's `log_probs` at the targets' ids."""
    return -(targets.probs.float() * log_probs).sum(dim=1) - targets.entropy.float()


class _LogProbs(torch.autograd.Function):
    """Takes a block of tokens at a time, and computes its logits again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight, ids)
        blocks = zip(*_blocks(weight, x, ids), strict=True)
        return torch.cat([(rows @ weight.T).log_softmax(1, torch.float32).gather(1, at) for rows, at in blocks])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, ids = ctx.saved_tensors
        dx, dweight = [], torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, at, given in zip(*_blocks(weight, x, ids, gradient), strict=True):
            dlogits = (rows @ weight.T).softmax(1, torch.float32).mul_(-given.sum(dim=1, keepdim=True))
            dlogits = dlogits.scatter_add_(1, at, given).to(x.dtype)
            dx.append(dlogits @ weight)
            if dweight is not None:
                add_product(dweight, dlogits.T, rows)
        return torch.cat(dx), None if dweight is None else dweight.to(weight.dtype), None


def _blocks(weight: torch.Tensor, *by_token: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    return [tensor.chunk(block_count(by_token[0], len(weight))) for tensor in by_token]
