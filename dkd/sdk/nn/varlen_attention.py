"""Provides kernels for causal attention within each of several sequences that are packed end to end.

Every kernel takes `query`, `key` and `value` as [tokens, heads, head_size], and returns that shape. The keys and values
may have fewer heads than the queries. `offsets` has the index at which each sequence starts, and then the number of
tokens. `scale` multiplies the scores, and `window` is how many tokens a query sees, counting itself.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import varlen_attn

from dkd.torch_internals import CpuFlashAttention, varlen_efficient_attention

_QUERIES_PER_BLOCK = 1024
_MAX_FLASH_HEAD_SIZE = 256
_GPU_HEAD_SIZE_MULTIPLE = 8
_AMPERE_COMPUTE_CAPABILITY = 8
_MAX_PADDING_RATIO = 8
"""The memory-efficient kernel trains on a batch only if padding would make it at most this many times as large."""
# torch 2.11 takes grouped heads without being asked, and has no such argument.
_GROUPED_HEADS_OPTION = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def choose_kernel(query: torch.Tensor, padded_tokens: int, window: int | None) -> Callable[..., torch.Tensor] | None:
    """Returns a kernel that takes all the sequences at once, or None if no kernel suits them.

    `query` is [1, heads, tokens, head_size]. `padded_tokens` is how many tokens there would be if every sequence were
    as long as the longest.
    """
    _, _, tokens, head_size = query.shape
    if query.is_cpu:
        return _cpu_attention
    if head_size % _GPU_HEAD_SIZE_MULTIPLE:
        return None

    is_before_ampere = query.is_cuda and torch.cuda.get_device_capability(query.device)[0] < _AMPERE_COMPUTE_CAPABILITY
    if query.dtype != torch.float32 and head_size <= _MAX_FLASH_HEAD_SIZE and not is_before_ampere:
        return _flash_attention

    # Autograd does not pass a window on to the memory-efficient kernel's backward pass, and that pass allocates a
    # workspace for all the padded tokens.
    has_large_workspace = query.requires_grad and padded_tokens > _MAX_PADDING_RATIO * tokens
    if window or has_large_workspace:
        return None
    return _memory_efficient_attention


def _flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    max_length: int,
    scale: float | None,
    window: int | None,
) -> Any:
    """Attends on a GPU in 16 bits."""
    earlier_key_count = window - 1 if window else -1  # A model's window counts the token itself. -1 is no limit.
    options: dict[str, Any] = {"scale": scale, "window_size": (earlier_key_count, 0), **_GROUPED_HEADS_OPTION}
    return varlen_attn(query, key, value, offsets, offsets, max_length, max_length, **options)


def _memory_efficient_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    max_length: int,
    scale: float | None,
    window: None,
) -> torch.Tensor:
    """Attends on a GPU in fp32, with the kernel of torch's nested tensors."""
    _, query_heads, head_size = query.shape
    if scale is not None:
        # The compiler cannot trace this kernel's backward pass with any scale but the default, 1 / √head size.
        query = query * (scale * head_size**0.5)

    # The kernel needs a key and a value for each query head.
    group_size = query_heads // key.shape[1]
    key = key.repeat_interleave(group_size, dim=1)
    value = value.repeat_interleave(group_size, dim=1)
    return varlen_efficient_attention(query, key, value, offsets, max_length)


class AttentionBlock(NamedTuple):
    """Selects some queries of one sequence, and the keys that they attend to."""

    queries: slice
    keys: slice
    mask: torch.Tensor | None
    """[1, 1, queries, keys]: what is added to the scores. None stands for plain causal attention."""


def attention_blocks(
    offsets: torch.Tensor, window: int | None, query: torch.Tensor, *, is_fused: bool
) -> Iterator[AttentionBlock]:
    """Yields each sequence whole where a fused kernel needs no mask for it, and otherwise in blocks of queries.

    Blocks keep a mask from growing with the square of the length. The masks have the type and device of `query`.
    `offsets` has the index at which each sequence starts, and then the number of tokens. `window` is how many tokens a
    query sees, counting itself. `is_fused` says that the caller's kernel can be causal without a mask.
    """
    for start, end in pairwise(offsets.tolist()):
        length = end - start
        visible_tokens = min(window or length, length)
        # A sequence needs no mask if the window covers all of it. An empty sequence yields no block.
        if is_fused and 0 < visible_tokens == length:
            yield AttentionBlock(queries=slice(start, end), keys=slice(start, end), mask=None)
            continue

        for first_query in range(start, end, _QUERIES_PER_BLOCK):
            stop = min(first_query + _QUERIES_PER_BLOCK, end)
            first_key = max(start, first_query - visible_tokens + 1)
            query_positions = torch.arange(first_query, stop, device=query.device)[:, None]
            key_positions = torch.arange(first_key, stop, device=query.device)

            is_hidden = (key_positions > query_positions) | (key_positions <= query_positions - visible_tokens)
            mask = query.new_zeros(is_hidden.shape).masked_fill_(is_hidden, torch.finfo(query.dtype).min)
            yield AttentionBlock(queries=slice(first_query, stop), keys=slice(first_key, stop), mask=mask[None, None])


def _cpu_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    max_length: int,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """Attends with torch's fused CPU kernel, one sequence at a time."""
    output, _ = _cpu_forward(query, key, value, offsets, scale, window)
    return output


def _heads_first(states: torch.Tensor, tokens: slice) -> torch.Tensor:
    """Returns a view of some tokens of `states`, which is [tokens, heads, ...], as [1, heads, tokens, ...]."""
    return states[tokens].transpose(0, 1)[None]


# The loop over the sequences is an operator of its own, so that the compiler sees one node whatever their lengths.
@torch.library.custom_op("dkd::packed_attention", mutates_args=())
def _cpu_forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    scale: float | None,
    window: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output, and the log-sum-exp of each query's scores, which the backward pass needs."""
    output, logsumexp = _empty_outputs(query)
    for queries, keys, mask in attention_blocks(offsets, window, query, is_fused=True):
        block_output, block_logsumexp = CpuFlashAttention.forward(
            _heads_first(query, queries), _heads_first(key, keys), _heads_first(value, keys), mask, scale
        )
        _heads_first(output, queries).copy_(block_output)
        _heads_first(logsumexp, queries).copy_(block_logsumexp)
    return output, logsumexp


@torch.library.custom_op("dkd::packed_attention_backward", mutates_args=())
def _cpu_backward(
    grad_output: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    output: torch.Tensor,
    logsumexp: torch.Tensor,
    scale: float | None,
    window: int | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the gradients of the query, the key and the value."""
    grad_query, grad_key, grad_value = _zero_gradients(grad_output, query, key, value)
    for queries, keys, mask in attention_blocks(offsets, window, query, is_fused=True):
        block_grad_query, block_grad_key, block_grad_value = CpuFlashAttention.backward(
            _heads_first(grad_output, queries),
            _heads_first(query, queries),
            _heads_first(key, keys),
            _heads_first(value, keys),
            _heads_first(output, queries),
            _heads_first(logsumexp, queries),
            mask,
            scale,
        )
        # The gradients are added up, because several blocks of queries may attend to the same keys.
        _heads_first(grad_query, queries).add_(block_grad_query)
        _heads_first(grad_key, keys).add_(block_grad_key)
        _heads_first(grad_value, keys).add_(block_grad_value)
    return grad_query, grad_key, grad_value


def _empty_outputs(query: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocates the results of `_cpu_forward`. It also tells the compiler their shapes."""
    output = query.new_empty(query.shape)
    logsumexp = query.new_empty(query.shape[:2], dtype=torch.float32)
    return output, logsumexp


def _zero_gradients(
    grad_output: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Allocates the results of `_cpu_backward`. It also tells the compiler their shapes."""
    return query.new_zeros(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    query, key, value, offsets, scale, window = inputs
    ctx.save_for_backward(query, key, value, offsets, *output)
    ctx.scale = scale
    ctx.window = window


def _backward(ctx: Any, grad_output: torch.Tensor, grad_logsumexp: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Returns the gradients of `_cpu_forward`'s inputs. Its offsets, scale and window get None."""
    gradients = _cpu_backward(grad_output, *ctx.saved_tensors, ctx.scale, ctx.window)
    return *gradients, None, None, None


_cpu_forward.register_fake(_empty_outputs)
_cpu_backward.register_fake(_zero_gradients)
_cpu_forward.register_autograd(_backward, setup_context=_save_for_backward)
