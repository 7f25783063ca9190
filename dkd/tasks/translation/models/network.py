"""The student's encoder and decoder, run on packed tokens. The weights stay in the stock M2M-100 modules."""

from functools import partial
from typing import Any

import torch

from dkd.sdk.batching.packed import Packing, attend
from dkd.sdk.nn.dropout import dropout
from dkd.sdk.nn.layers import run_layer
from dkd.tasks.translation.data.batch import Tokens


def encode(encoder: Any, source: Tokens) -> torch.Tensor:
    """tokens × width"""
    x = _embed(encoder, source)
    for layer in encoder.layers:
        x = run_layer(_encoder_layer, layer, x, source.packing)
    return encoder.layer_norm(x)


def decode(decoder: Any, inputs: Tokens, states: torch.Tensor, source: Packing) -> torch.Tensor:
    """tokens × width, given the encoder's `states`"""
    x = _embed(decoder, inputs)
    for layer in decoder.layers:
        x = run_layer(_decoder_layer, layer, x, inputs.packing, states, source)
    return decoder.layer_norm(x)


def _embed(stack: Any, tokens: Tokens) -> torch.Tensor:
    """The table of positions stays in fp32 in a 16-bit run."""
    words = stack.embed_tokens(tokens.ids)
    positions = stack.embed_positions.weights.index_select(0, tokens.packing.positions + stack.padding_idx + 1)
    return dropout((words + positions).to(words.dtype), stack.dropout if stack.training else 0)


def _encoder_layer(layer: Any, x: torch.Tensor, packing: Packing) -> torch.Tensor:
    drop = partial(dropout, rate=layer.dropout if layer.training else 0)
    normed = layer.self_attn_layer_norm(x)
    x = drop(_attention(layer.self_attn, normed, packing, normed, packing), add_to=x)
    return drop(_feed_forward(layer, x), add_to=x)


def _decoder_layer(
    layer: Any, x: torch.Tensor, packing: Packing, states: torch.Tensor, source: Packing
) -> torch.Tensor:
    drop = partial(dropout, rate=layer.dropout if layer.training else 0)
    normed = layer.self_attn_layer_norm(x)
    x = drop(_attention(layer.self_attn, normed, packing, normed, packing), add_to=x)
    x = drop(_attention(layer.encoder_attn, layer.encoder_attn_layer_norm(x), packing, states, source), add_to=x)
    return drop(_feed_forward(layer, x), add_to=x)


def _attention(block: Any, x: torch.Tensor, queries: Packing, context: torch.Tensor, keys: Packing) -> torch.Tensor:
    query = queries.spread(block.q_proj(x))
    key, value = keys.spread(block.k_proj(context)), keys.spread(block.v_proj(context))
    # Padding comes last, so a causal mask already hides it from every real token.
    seen = attend(query, key, value, block.num_heads, keys=None if block.is_causal else keys, is_causal=block.is_causal)
    return block.out_proj(queries.gather(seen))


def _feed_forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu_())
