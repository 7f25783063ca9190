"""Causal attention within each of the sequences that are packed end to end in one row. No mask spans the row.

`transformers` lets a model's attention function be replaced. The one here takes over where a call says, in
`cu_seq_lens_q`, where the sequences start. Any other call, such as those of `generate`, gets the stock function.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

PACKED_IMPLEMENTATIONS = {"sdpa": "packed_sdpa", "eager": "packed_eager"}
"""For `set_attn_implementation`: the name of the packed attention that takes the place of each stock one."""

_QUERIES_IN_A_BLOCK = 1024
_LARGEST_FLASH_HEAD = 256
_HEAD_SIZE_MULTIPLE = 8
_CAUSAL_MASK_TYPE = 1
_MOST_PADDING = 8
_ONLY_IN_STOCK_ATTENTION = ("softcap", "s_aux", "position_bias")
"""Arguments that no variable-length kernel takes: a cap on the scores, attention sinks, and a bias."""
# torch 2.11 takes grouped heads unasked, and has no such argument.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def packed_arguments(offsets: torch.Tensor, max_length: int) -> dict[str, Any]:
    """Returns the keyword arguments that tell a model where the sequences of its one row start."""
    # `transformers` passes a mask of four dimensions on as it is. So this empty one keeps it from building its own.
    no_mask = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=offsets.device)
    return {"attention_mask": no_mask, "cu_seq_lens_q": offsets, "max_length_q": max_length}


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    cu_seq_lens_q: torch.Tensor | None = None,
    max_length_q: int = 0,
    windows_seen: set[int | None] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attends from rows × heads × tokens × head size to rows × tokens × heads × head size.

    A caller that gives `windows_seen` finds there the sliding window that each layer asked for.
    """
    if cu_seq_lens_q is None:
        return _stock_attention(module)(module, query, key, value, attention_mask, **options)

    window = options.get("sliding_window")
    if windows_seen is not None:
        windows_seen.add(window)
    kernel = _choose_kernel(query, value, len(cu_seq_lens_q) * max_length_q, options)
    if kernel is None:
        return _attend_with_stock_function(module, query, key, value, cu_seq_lens_q, options), None

    query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    output = kernel(query, key, value, cu_seq_lens_q, max_length_q, options.get("scaling"), window)
    return output[None], None


def _stock_attention(module: Any) -> Callable[..., Any]:
    """Returns the function that the model would use. Each family has an eager one of its own, beside its classes."""
    if module.config._attn_implementation == PACKED_IMPLEMENTATIONS["sdpa"]:
        return sdpa_attention_forward
    return vars(inspect.getmodule(type(module)))["eager_attention_forward"]


def _choose_kernel(
    query: torch.Tensor, value: torch.Tensor, padded_tokens: int, options: dict[str, Any]
) -> Callable[..., Any] | None:
    """Returns a kernel that takes all the sequences at once, if one fits.

    Each takes and gives tokens × heads × head size, and the keys and values may have fewer heads. `padded_tokens` is
    how many there would be if every sequence were as long as the longest.
    """
    head_size = query.shape[-1]
    if options.get("dropout") or value.shape[-1] != head_size:
        return None
    if any(options.get(name) is not None for name in _ONLY_IN_STOCK_ATTENTION):
        return None
    if query.is_cpu:
        return _cpu_attention
    if head_size % _HEAD_SIZE_MULTIPLE:
        return None

    is_before_ampere = query.is_cuda and torch.cuda.get_device_capability(query.device)[0] < 8
    if query.dtype != torch.float32 and head_size <= _LARGEST_FLASH_HEAD and not is_before_ampere:
        return _flash_attention
    # Autograd does not pass a window on to the other kernel's backward pass, whose workspace is for the padded tokens.
    has_large_workspace = query.requires_grad and padded_tokens > _MOST_PADDING * query.shape[2]
    return None if options.get("sliding_window") or has_large_workspace else _memory_efficient_attention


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
    earlier_keys = window - 1 if window else -1  # A model's window counts the token itself. -1 is no limit.
    options: dict[str, Any] = {"scale": scale, "window_size": (earlier_keys, 0), **_GROUPED_HEADS}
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
    """Attends on a GPU in fp32, with the kernel of torch's nested tensors. It needs a key for each query head."""
    if scale is not None:  # The compiler cannot trace this kernel's backward pass with a scale of its own.
        query = query * (scale * query.shape[2] ** 0.5)
    group_size = query.shape[1] // key.shape[1]
    output, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        key.repeat_interleave(group_size, dim=1)[None],
        value.repeat_interleave(group_size, dim=1)[None],
        bias=None,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=max_length,
        max_seqlen_k=max_length,
        dropout_p=0.0,
        custom_mask_type=_CAUSAL_MASK_TYPE,
        compute_log_sumexp=True,
    )
    return output[0]


class _Block(NamedTuple):
    """Some queries of one sequence, and the keys that they attend to."""

    queries: slice
    keys: slice
    mask: torch.Tensor | None
    """What is added to the scores, as 1 × 1 × queries × keys. None stands for plain causal attention."""


def _blocks(offsets: torch.Tensor, window: int | None, like: torch.Tensor, *, is_fused: bool) -> Iterator[_Block]:
    """Yields each sequence whole where a fused kernel needs no mask for it, and otherwise in blocks of queries."""
    for start, end in pairwise(offsets.tolist()):
        reach = min(window or end - start, end - start)
        if is_fused and 0 < reach == end - start:
            yield _Block(slice(start, end), slice(start, end), None)
            continue

        for first_query in range(start, end, _QUERIES_IN_A_BLOCK):
            stop = min(first_query + _QUERIES_IN_A_BLOCK, end)
            first_key = max(start, first_query - reach + 1)
            query_positions = torch.arange(first_query, stop, device=like.device)[:, None]
            key_positions = torch.arange(first_key, stop, device=like.device)
            is_hidden = (key_positions > query_positions) | (key_positions <= query_positions - reach)
            mask = like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, torch.finfo(like.dtype).min)
            yield _Block(slice(first_query, stop), slice(first_key, stop), mask[None, None])


@torch.compiler.disable
def _attend_with_stock_function(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    """Attends one sequence at a time. It serves any model, but it reads the offsets on the host and is not compiled."""
    attend = _stock_attention(module)
    is_fused = attend is sdpa_attention_forward
    group_size = query.shape[1] // key.shape[1]

    outputs = []
    for queries, keys, mask in _blocks(offsets, options.get("sliding_window"), query, is_fused=is_fused):
        block_key = key[:, :, keys]
        block_value = value[:, :, keys]
        if mask is None and not query.is_cpu and query.dtype == torch.float32:
            # Given grouped heads in fp32, a GPU would take the kernel that holds all the scores.
            block_key = block_key.repeat_interleave(group_size, dim=1)
            block_value = block_value.repeat_interleave(group_size, dim=1)
        output, _ = attend(module, query[:, :, queries], block_key, block_value, mask, **options)
        outputs.append(output)
    return torch.cat(outputs, dim=1)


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
    """Returns a view of some tokens, from tokens × heads × … to 1 × heads × tokens × …"""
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
    output, logsumexp = _empty_outputs(query)
    for queries, keys, mask in _blocks(offsets, window, query, is_fused=True):
        block_output, block_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            _heads_first(query, queries),
            _heads_first(key, keys),
            _heads_first(value, keys),
            is_causal=mask is None,
            attn_mask=mask,
            scale=scale,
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
    grad_query, grad_key, grad_value = _zero_gradients(grad_output, query, key, value)
    for queries, keys, mask in _blocks(offsets, window, query, is_fused=True):
        block_gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            _heads_first(grad_output, queries),
            _heads_first(query, queries),
            _heads_first(key, keys),
            _heads_first(value, keys),
            _heads_first(output, queries),
            _heads_first(logsumexp, queries),
            dropout_p=0.0,
            is_causal=mask is None,
            attn_mask=mask,
            scale=scale,
        )
        _heads_first(grad_query, queries).add_(block_gradients[0])
        _heads_first(grad_key, keys).add_(block_gradients[1])
        _heads_first(grad_value, keys).add_(block_gradients[2])
    return grad_query, grad_key, grad_value


def _empty_outputs(query: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _zero_gradients(
    grad_output: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return query.new_zeros(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, grad_output: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    gradients = _cpu_backward(grad_output, *ctx.saved_tensors, ctx.scale, ctx.window)
    return *gradients, None, None, None


_cpu_forward.register_fake(_empty_outputs)
_cpu_backward.register_fake(_zero_gradients)
_cpu_forward.register_autograd(_differentiate, setup_context=_save_for_backward)

for _stock_name, _packed_name in PACKED_IMPLEMENTATIONS.items():
    AttentionInterface.register(_packed_name, _attention)
    AttentionMaskInterface.register(_packed_name, AttentionMaskInterface()[_stock_name])
