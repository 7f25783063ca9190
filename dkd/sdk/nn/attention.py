"""Computes multi-head attention on a padded grid of short sequences."""

from typing import TYPE_CHECKING

import torch
from torch.nn.functional import scaled_dot_product_attention

from dkd.sdk.nn.dropout import dropout
from dkd.torch_internals import CpuFlashAttention

if TYPE_CHECKING:
    from dkd.sdk.batching.packed import Packing

_SCORES_PER_BLOCK = 1 << 26


def multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    heads: int,
    *,
    keys: "Packing | torch.Tensor | None" = None,
    is_causal: bool = False,
    dropout_rate: float = 0,
) -> torch.Tensor:
    """Splits the projected `query`, `key` and `value` into heads, attends, and joins the heads again.

    The three inputs and the result are [sequences, length, width]. `keys` says which keys are padding, and so get no
    attention. It is either their `Packing`, or a mask of [sequences, length] that is false on padding.

    `keys` cannot be combined with `is_causal`, since the fused kernel takes only one of the two. Put the padding after
    the real tokens, as a `Packing` does, and causal attention hides it from all of them.
    """
    if is_causal and keys is not None:
        raise ValueError("is_causal cannot be combined with keys. Put the padding last, and leave keys out.")

    mask = None
    if keys is not None:
        key_mask = keys if isinstance(keys, torch.Tensor) else keys.attention_mask
        mask = key_mask[:, None, None]  # [sequences, 1, 1, keys]

    query = _split_heads(query, heads)
    key = _split_heads(key, heads)
    value = _split_heads(value, heads)
    kernel = _attention_by_matmul if query.is_cpu else scaled_dot_product_attention
    output = kernel(query, key, value, mask, dropout_rate, is_causal)
    return output.transpose(1, 2).flatten(2)


def attention_with_logsumexp(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns attention's output, and the log-sum-exp of each query's scores in fp32. It is for inference.

    The inputs and the output are [sequences, heads, length, head_size], and the keys and values may have fewer heads.
    The log-sum-exp is [sequences, heads, queries]. A `mask` of [sequences, 1, queries, keys] is added to the scores.
    """
    sequences, heads, queries, head_size = query.shape
    if scale is None:
        scale = head_size**-0.5
    if not query.is_cpu or value.shape[3] != head_size:
        return _attention_in_blocks(query, key, value, mask, scale)

    if mask is not None and queries > 1:
        return CpuFlashAttention.forward(query, key, value, mask, scale)

    # These queries all have one mask, so the heads that share a key head can be the rows of one larger product.
    if mask is None:
        mask = query.new_zeros(1, 1, 1, key.shape[2])
    grouped_query = query.reshape(sequences, key.shape[1], -1, head_size)
    rows = grouped_query.shape[2]
    if rows == 1:  # In 16 bits, the kernel takes several times as long for one row as for two.
        grouped_query = grouped_query.repeat(1, 1, 2, 1)
    output, logsumexp = CpuFlashAttention.forward(grouped_query, key, value, mask, scale)
    return output[:, :, :rows].reshape(query.shape), logsumexp[:, :, :rows].reshape(sequences, heads, queries)


def _attention_in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Does `attention_with_logsumexp` with plain products, for a few queries at a time.

    The scores are in fp32, as in a fused kernel. Those of some models would overflow in fp16.
    """
    sequences, heads, queries, head_size = query.shape
    _, key_heads, keys, _ = key.shape
    key = key.to(torch.float32, memory_format=torch.contiguous_format)
    block_size = max(1, _SCORES_PER_BLOCK // (sequences * heads * keys))

    outputs = []
    logsumexps = []
    for start in range(0, queries, block_size):
        block = slice(start, start + block_size)
        grouped_query = (query[:, :, block].float() * scale).reshape(sequences, key_heads, -1, head_size)
        scores = (grouped_query @ key.mT).view(sequences, heads, -1, keys)
        if mask is not None:
            scores = scores + mask[:, :, block]
        probs = scores.softmax(dim=3).to(value.dtype)
        output = probs.view(sequences, key_heads, -1, keys) @ value
        outputs.append(output.view(sequences, heads, -1, value.shape[3]))
        logsumexps.append(scores.logsumexp(dim=3))
    return torch.cat(outputs, dim=2), torch.cat(logsumexps, dim=2)


def _split_heads(states: torch.Tensor, heads: int) -> torch.Tensor:
    """Turns [sequences, length, width] into [sequences, heads, length, head_size]."""
    return states.unflatten(2, (heads, -1)).transpose(1, 2)


def _attention_by_matmul(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_rate: float,
    is_causal: bool,
) -> torch.Tensor:
    """Attends with plain products, since the CPU's fused kernel has no dropout and a slow backward pass in 16 bits.

    The inputs and the result are [sequences, heads, length, head_size]. `mask` is true where a key may be attended to.
    """
    if is_causal:
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()

    scores = query.contiguous() @ key.contiguous().mT  # [sequences, heads, queries, keys]
    scale = query.shape[3] ** -0.5
    if mask is None:
        scores = scores * scale
    else:
        bias = torch.where(mask, 0, -torch.inf).to(scores.dtype)
        scores = torch.add(bias, scores, alpha=scale)
    return dropout(scores.softmax(dim=3), dropout_rate) @ value
