"""Runs the student's encoder and decoder on packed tokens. The weights stay in the stock M2M-100 modules."""

from typing import Any

import torch

from dkd.api import Packing, dropout, multi_head_attention, run_layer
from dkd.tasks.translation.data.batch import Tokens


def encode(encoder: Any, source: Tokens) -> torch.Tensor:
    """Returns the encoder's last hidden states, as [source_tokens, width]."""
    hidden_states = _embed(encoder, source)
    for layer in encoder.layers:
        hidden_states = run_layer(_encoder_layer, layer, hidden_states, source.packing)
    return encoder.layer_norm(hidden_states)


def decode(decoder: Any, inputs: Tokens, encoder_states: torch.Tensor, source_packing: Packing) -> torch.Tensor:
    """Returns the decoder's last hidden states, as [input_tokens, width]."""
    hidden_states = _embed(decoder, inputs)
    for layer in decoder.layers:
        hidden_states = run_layer(_decoder_layer, layer, hidden_states, inputs.packing, encoder_states, source_packing)
    return decoder.layer_norm(hidden_states)


def _embed(stack: Any, tokens: Tokens) -> torch.Tensor:
    """Returns the input of the encoder's or the decoder's first layer, as [tokens, width]."""
    token_embeddings = stack.embed_tokens(tokens.ids)
    position_ids = tokens.packing.position_ids + stack.padding_idx + 1  # M2M-100 counts from after the padding id.
    position_embeddings = stack.embed_positions.weights.index_select(0, position_ids)

    # The table of positions stays in fp32 in a 16-bit run.
    embeddings = (token_embeddings + position_embeddings).to(token_embeddings.dtype)
    return dropout(embeddings, _dropout_rate(stack))


def _encoder_layer(layer: Any, hidden_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    rate = _dropout_rate(layer)
    hidden_states = dropout(_self_attention(layer, hidden_states, packing), rate, add_to=hidden_states)
    return dropout(_feed_forward(layer, hidden_states), rate, add_to=hidden_states)


def _decoder_layer(
    layer: Any, hidden_states: torch.Tensor, packing: Packing, encoder_states: torch.Tensor, source_packing: Packing
) -> torch.Tensor:
    rate = _dropout_rate(layer)
    hidden_states = dropout(_self_attention(layer, hidden_states, packing), rate, add_to=hidden_states)

    normalized = layer.encoder_attn_layer_norm(hidden_states)
    update = _attention(layer.encoder_attn, normalized, packing, encoder_states, source_packing)
    hidden_states = dropout(update, rate, add_to=hidden_states)

    return dropout(_feed_forward(layer, hidden_states), rate, add_to=hidden_states)


def _self_attention(layer: Any, hidden_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    normalized = layer.self_attn_layer_norm(hidden_states)
    return _attention(layer.self_attn, normalized, packing, normalized, packing)


def _attention(
    block: Any, query_states: torch.Tensor, query_packing: Packing, key_states: torch.Tensor, key_packing: Packing
) -> torch.Tensor:
    """Runs a stock attention block. The projections work on packed tokens, and only attention on the padded grid."""
    query = query_packing.to_grid(block.q_proj(query_states))  # [sentences, length, width]
    key = key_packing.to_grid(block.k_proj(key_states))
    value = key_packing.to_grid(block.v_proj(key_states))

    # `keys` masks the keys' padding. That comes last, so a causal mask already hides it from every real token.
    keys = None if block.is_causal else key_packing
    output = multi_head_attention(query, key, value, block.num_heads, keys=keys, is_causal=block.is_causal)
    return block.out_proj(query_packing.from_grid(output))


def _feed_forward(layer: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    activations = layer.fc1(layer.final_layer_norm(hidden_states)).relu_()
    return layer.fc2(activations)


def _dropout_rate(module: Any) -> float:
    return module.dropout if module.training else 0
