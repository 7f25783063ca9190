"""BLIP's text layers on packed tokens. The weights stay in stock `BlipTextModel`s.

Stock `transformers` computes an image's keys and values anew for each question, and lets the decoder attend to a
question's padding. Here all the tokens that read one image are one row of queries, and padding is never read.
"""

from typing import Any, NamedTuple

import torch

from dkd.sdk.batching.packed import Packing, attend
from dkd.sdk.nn.layers import run_layer


class Questions(NamedTuple):
    """What the decoder attends to."""

    states: torch.Tensor
    """tokens × width"""
    packing: Packing
    readers: Packing | None = None
    """The decoder's tokens, with a question for a sentence. None where each question has one."""


class Encoded(NamedTuple):
    states: torch.Tensor
    """tokens × width"""
    cls: torch.Tensor
    """questions × layers × width: the first token's states."""
    scores: torch.Tensor
    """questions × layers × heads × patches: its attention logits."""


def embed(stack: Any, words: torch.Tensor, tokens: Packing | None) -> torch.Tensor:
    """tokens × width, with their positions. With no packing, each token is the first of its sentence."""
    positions = tokens.positions if tokens else torch.zeros(len(words), dtype=torch.int64, device=words.device)
    embeddings = stack.embeddings
    return embeddings.dropout(embeddings.LayerNorm(words + embeddings.position_embeddings(positions)))


def transform(stack: Any, words: torch.Tensor, tokens: Packing) -> torch.Tensor:
    """Through a stack that has no cross-attention."""
    x = embed(stack, words, tokens)
    for layer in stack.encoder.layer:
        x = run_layer(_plain_layer, layer, x, tokens)
    return x


def encode(stack: Any, words: torch.Tensor, tokens: Packing, patches: torch.Tensor, by_image: Packing) -> Encoded:
    """The question encoder, from the words' embeddings. `patches` is images × patches × width."""
    x, cls, scores, firsts = embed(stack, words, tokens), [], [], tokens.firsts
    heads, length = stack.config.num_attention_heads, by_image.mask.shape[1]
    # Where each question's first token is among the logits, once their images, heads and queries are one dimension.
    places = by_image.places[firsts, None]
    rows = (places // length * heads + torch.arange(heads, device=x.device)) * length + places % length
    for layer in stack.encoder.layer:
        x, own_scores = run_layer(_encoder_layer, layer, x, tokens, patches, by_image, rows)
        cls.append(x.index_select(0, firsts))
        scores.append(own_scores)
    return Encoded(x, torch.stack(cls, dim=1), torch.stack(scores, dim=1))


def decode(stack: Any, ids: torch.Tensor, tokens: Packing | None, questions: Questions) -> torch.Tensor:
    """The answer decoder: tokens → tokens × width"""
    x = embed(stack, stack.embeddings.word_embeddings(ids), tokens)
    for layer in stack.encoder.layer:
        x = run_layer(_decoder_layer, layer, x, tokens, questions)
    return x


def _plain_layer(layer: Any, x: torch.Tensor, tokens: Packing) -> torch.Tensor:
    return layer.feed_forward_chunk(_self_attention(layer.attention, x, tokens))


def _encoder_layer(
    layer: Any, x: torch.Tensor, tokens: Packing, patches: torch.Tensor, by_image: Packing, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """With those `rows` of its attention logits."""
    x, cross = _self_attention(layer.attention, x, tokens), layer.crossattention.self
    query, heads = by_image.spread(cross.query(x) * cross.attention_head_size**-0.5), cross.num_attention_heads
    query, key, value = (_by_head(one, heads) for one in (query, cross.key(patches), cross.value(patches)))
    logits = query @ key.mT
    seen = (cross.dropout(logits.softmax(dim=3)) @ value).transpose(1, 2).flatten(2)
    x = layer.feed_forward_chunk(layer.crossattention.output(by_image.gather(seen), x))
    return x, logits.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _decoder_layer(layer: Any, x: torch.Tensor, tokens: Packing | None, questions: Questions) -> torch.Tensor:
    x, cross = _self_attention(layer.attention, x, tokens, is_causal=True), layer.crossattention.self
    key, value = (_spread(project(questions.states), questions.packing) for project in (cross.key, cross.value))
    seen = _attend(cross, _spread(cross.query(x), questions.readers), key, value, keys=questions.packing)
    return layer.feed_forward_chunk(layer.crossattention.output(_gather(seen, questions.readers), x))


def _self_attention(block: Any, x: torch.Tensor, tokens: Packing | None, *, is_causal: bool = False) -> torch.Tensor:
    """Padding follows the real tokens, so causal attention needs no other mask."""
    own = block.self
    query, key, value = (_spread(project(x), tokens) for project in (own.query, own.key, own.value))
    seen = _attend(own, query, key, value, keys=None if is_causal else tokens, is_causal=is_causal)
    return block.output(_gather(seen, tokens), x)


def _attend(attention: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **mask: Any) -> torch.Tensor:
    rate = attention.dropout.p if attention.training else 0
    return attend(query, key, value, attention.num_attention_heads, dropout_rate=rate, **mask)


def _by_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2).contiguous()


def _spread(x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    return packing.spread(x) if packing else x[:, None]


def _gather(grid: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    return packing.gather(grid) if packing else grid[:, 0]
