"""Lets a causal `transformers` model read sequences that are packed end to end in one row. No mask spans the row.

`transformers` lets a model's attention function be replaced. The function here takes over when a call says, in
`cu_seq_lens_q`, where the sequences start. Any other call, such as those of `generate`, gets the stock function.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from dkd.sdk.nn.varlen_attention import attention_blocks, choose_kernel

PACKED_ATTENTION_NAMES = {"sdpa": "packed_sdpa", "eager": "packed_eager"}
"""Maps a stock attention implementation to the packed one that `set_attn_implementation` can replace it with."""

_STOCK_ONLY_OPTIONS = ("softcap", "s_aux", "position_bias")
"""No variable-length kernel takes these arguments: a cap on the scores, attention sinks, and a bias."""


def packed_attention_arguments(offsets: torch.Tensor, max_length: int) -> dict[str, Any]:
    """Returns the keyword arguments that tell a model where the sequences of its row start. See `Packer.offsets`."""
    # `transformers` passes a mask of four dimensions on as it is. So this empty mask keeps it from building one.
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
    attend: Callable[..., torch.Tensor] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attends to inputs of [rows, heads, tokens, head_size], and returns [rows, tokens, heads, head_size].

    `cu_seq_lens_q` has the offsets of the row's sequences, and is None if the call is not packed. The second result is
    the attention weights that `transformers` expects, and is None for a packed call.

    A caller that passes a set as `windows_seen` gets each layer's sliding window added to that set. A caller that
    passes `attend(query, key, value, options)` computes the attention itself, such as from a cache of earlier tokens.
    """
    if attend is not None:
        return attend(query, key, value, options), None
    if cu_seq_lens_q is None:
        return _stock_attention(module)(module, query, key, value, attention_mask, **options)

    window = options.get("sliding_window")
    if windows_seen is not None:
        windows_seen.add(window)

    kernel = None
    if not _needs_stock_attention(query, value, options):
        kernel = choose_kernel(query, padded_tokens=len(cu_seq_lens_q) * max_length_q, window=window)
    if kernel is None:
        return _attend_with_stock_function(module, query, key, value, cu_seq_lens_q, options), None

    query = _tokens_first(query)
    key = _tokens_first(key)
    value = _tokens_first(value)
    output = kernel(query, key, value, cu_seq_lens_q, max_length_q, options.get("scaling"), window)
    return output[None], None


def _tokens_first(states: torch.Tensor) -> torch.Tensor:
    """Turns [1, heads, tokens, head_size] into [tokens, heads, head_size]."""
    return states[0].transpose(0, 1).contiguous()


def _needs_stock_attention(query: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> bool:
    """Returns whether the layer asks for something that no variable-length kernel does."""
    if options.get("dropout") or value.shape[-1] != query.shape[-1]:
        return True
    return any(options.get(name) is not None for name in _STOCK_ONLY_OPTIONS)


def _stock_attention(module: Any) -> Callable[..., Any]:
    """Returns the function that the model would use. Each family defines its eager function beside its classes."""
    if module.config._attn_implementation == PACKED_ATTENTION_NAMES["sdpa"]:
        return sdpa_attention_forward
    return vars(inspect.getmodule(type(module)))["eager_attention_forward"]


@torch.compiler.disable
def _attend_with_stock_function(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    """Attends one sequence at a time. It serves any model, but it reads the offsets on the host and is not compiled.

    The inputs are [1, heads, tokens, head_size], and the result is [1, tokens, heads, head_size].
    """
    attend = _stock_attention(module)
    is_fused = attend is sdpa_attention_forward
    group_size = query.shape[1] // key.shape[1]  # This many query heads share each key head.

    outputs = []
    for queries, keys, mask in attention_blocks(offsets, options.get("sliding_window"), query, is_fused=is_fused):
        block_key = key[:, :, keys]
        block_value = value[:, :, keys]
        if mask is None and not query.is_cpu and query.dtype == torch.float32:
            # Given grouped heads in fp32, a GPU would take the kernel that holds all the scores.
            block_key = block_key.repeat_interleave(group_size, dim=1)
            block_value = block_value.repeat_interleave(group_size, dim=1)
        output, _ = attend(module, query[:, :, queries], block_key, block_value, mask, **options)
        outputs.append(output)
    return torch.cat(outputs, dim=1)


for _stock_name, _packed_name in PACKED_ATTENTION_NAMES.items():
    AttentionInterface.register(_packed_name, _attention)
    AttentionMaskInterface.register(_packed_name, AttentionMaskInterface()[_stock_name])
