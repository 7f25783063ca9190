"""Runs BLIP's text layers on packed tokens. The weights stay in stock `BlipTextModel`s, each called a `stack` here.

Stock `transformers` computes an image's keys and values anew for each question, and lets the decoder attend to a
question's padding. Here all the tokens that read one image are one row of queries, and padding is never read.

`hidden_states` are the tokens of all the sequences end to end, of shape [tokens, width], and `packing` says where
each sequence is.
"""

from typing import Any, NamedTuple

import torch

from dkd.api import Packing, run_layer
from dkd.tasks.vqa.models.attention import attend, dense_self_attention, packed_self_attention


class EncodedQuestions(NamedTuple):
    """The output of the question encoder."""

    hidden_states: torch.Tensor
    """The last layer's states, which the decoder attends to, of shape [tokens, width]."""
    packing: Packing
    """Where each question is among those tokens."""
    cls_states: torch.Tensor
    """Each question's first token after each layer, of shape [questions, layers, width]."""
    attention_scores: torch.Tensor
    """The first token's attention logits for the patches, of shape [questions, layers, heads, patches]."""


def run_text_stack(stack: Any, inputs_embeds: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Runs a stack that has no cross-attention, from embeddings of shape [tokens, width] to states of that shape."""
    hidden_states = _add_positions(stack, inputs_embeds, packing.position_ids)
    for layer in stack.encoder.layer:
        hidden_states = run_layer(_text_layer, layer, hidden_states, packing)
    return hidden_states


def encode_questions(
    stack: Any, inputs_embeds: torch.Tensor, packing: Packing, patches: torch.Tensor, image_packing: Packing
) -> EncodedQuestions:
    """Runs the question encoder, in which each question attends to the patches of its image.

    Args:
        stack: BLIP's question encoder.
        inputs_embeds: The word embeddings of the questions, of shape [tokens, width].
        packing: Groups the tokens by question.
        patches: The image encoder's output, of shape [images, patches, width].
        image_packing: Groups the same tokens by image.
    """
    hidden_states = _add_positions(stack, inputs_embeds, packing.position_ids)
    cls_indices = packing.first_token_indices  # [questions]
    cls_rows = _rows_of_attention_logits(cls_indices, image_packing, stack.config.num_attention_heads)

    cls_states = []
    attention_scores = []
    for layer in stack.encoder.layer:
        hidden_states, layer_scores = run_layer(
            _encoder_layer, layer, hidden_states, packing, patches, image_packing, cls_rows
        )
        cls_states.append(hidden_states.index_select(0, cls_indices))
        attention_scores.append(layer_scores)
    return EncodedQuestions(
        hidden_states, packing, torch.stack(cls_states, dim=1), torch.stack(attention_scores, dim=1)
    )


def decode_first_step(stack: Any, input_ids: torch.Tensor, questions: EncodedQuestions) -> torch.Tensor:
    """Runs the answer decoder on one start token for each question, and returns states of shape [questions, width]."""
    inputs_embeds = stack.embeddings.word_embeddings(input_ids)
    hidden_states = _add_positions(stack, inputs_embeds, position_ids=torch.zeros_like(input_ids))
    for layer in stack.encoder.layer:
        hidden_states = run_layer(_first_step_layer, layer, hidden_states, questions.hidden_states, questions.packing)
    return hidden_states


def decode_answers(
    stack: Any,
    input_ids: torch.Tensor,
    packing: Packing,
    question_states: torch.Tensor,
    states_packing: Packing,
    question_packing: Packing,
) -> torch.Tensor:
    """Runs the answer decoder on whole answers, of which a question may have any number. Returns [tokens, width].

    Args:
        stack: BLIP's answer decoder.
        input_ids: The answers' tokens end to end, in the order of their questions.
        packing: Groups the tokens by answer.
        question_states: The question encoder's last states, which the answers attend to, of shape [tokens, width].
        states_packing: Groups those states by question.
        question_packing: Groups the answers' tokens by question.
    """
    hidden_states = _add_positions(stack, stack.embeddings.word_embeddings(input_ids), packing.position_ids)
    for layer in stack.encoder.layer:
        hidden_states = run_layer(
            _decoder_layer, layer, hidden_states, packing, question_states, states_packing, question_packing
        )
    return hidden_states


def _add_positions(stack: Any, inputs_embeds: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
    """Finishes the stack's embedding of packed tokens: adds their positions, normalizes, and applies dropout."""
    embeddings = stack.embeddings
    hidden_states = inputs_embeds + embeddings.position_embeddings(position_ids)
    return embeddings.dropout(embeddings.LayerNorm(hidden_states))


def _rows_of_attention_logits(token_indices: torch.Tensor, image_packing: Packing, num_heads: int) -> torch.Tensor:
    """Returns the rows that these tokens have in the cross-attention logits, for each head: [tokens, heads].

    The logits are of shape [images, heads, queries, patches], and a row is an index into the first three, flattened.
    """
    queries_per_image = image_packing.attention_mask.shape[1]
    grid_indices = image_packing.grid_indices[token_indices, None]  # These index the flattened [images, queries].
    image_indices = grid_indices // queries_per_image
    query_indices = grid_indices % queries_per_image
    head_indices = torch.arange(num_heads, device=token_indices.device)
    return (image_indices * num_heads + head_indices) * queries_per_image + query_indices


def _text_layer(layer: Any, hidden_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    hidden_states = packed_self_attention(layer.attention, hidden_states, packing)
    return layer.feed_forward_chunk(hidden_states)


def _encoder_layer(
    layer: Any,
    hidden_states: torch.Tensor,
    packing: Packing,
    patches: torch.Tensor,
    image_packing: Packing,
    cls_rows: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the new hidden states, and the CLS tokens' attention logits, of shape [questions, heads, patches].

    `packing` groups the tokens by question, and `image_packing` by image. `cls_rows`, of shape [questions, heads], says
    where the CLS tokens are in the logits, once those are flattened to [rows, patches].
    """
    hidden_states = packed_self_attention(layer.attention, hidden_states, packing)

    # The attention is written out, because a fused kernel would not return its logits.
    attention = layer.crossattention.self
    num_heads = attention.num_attention_heads
    query = image_packing.to_grid(attention.query(hidden_states) * attention.attention_head_size**-0.5)
    query = _split_heads(query, num_heads)  # [images, heads, queries, head size]
    key = _split_heads(attention.key(patches), num_heads)  # [images, heads, patches, head size]
    value = _split_heads(attention.value(patches), num_heads)

    logits = query @ key.mT  # [images, heads, queries, patches]
    context = attention.dropout(logits.softmax(dim=3)) @ value
    context = image_packing.from_grid(context.transpose(1, 2).flatten(2))  # [tokens, width]
    hidden_states = layer.crossattention.output(context, hidden_states)
    hidden_states = layer.feed_forward_chunk(hidden_states)

    cls_logits = logits.flatten(0, 2).index_select(0, cls_rows.flatten())
    return hidden_states, cls_logits.unflatten(0, cls_rows.shape)


def _first_step_layer(
    layer: Any, hidden_states: torch.Tensor, question_states: torch.Tensor, packing: Packing
) -> torch.Tensor:
    """Runs a decoder layer on one token for each question. `packing` says how `question_states` is packed."""
    hidden_states = dense_self_attention(layer.attention, hidden_states[:, None])  # [questions, 1, width]

    attention = layer.crossattention.self
    context = _attend_to_questions(attention, attention.query(hidden_states), question_states, packing)
    hidden_states = layer.crossattention.output(context, hidden_states)
    return layer.feed_forward_chunk(hidden_states[:, 0])


def _decoder_layer(
    layer: Any,
    hidden_states: torch.Tensor,
    packing: Packing,
    question_states: torch.Tensor,
    states_packing: Packing,
    question_packing: Packing,
) -> torch.Tensor:
    """Runs a decoder layer on the answers' tokens, which attend to their earlier tokens and to their question.

    `decode_answers` describes the arguments.
    """
    hidden_states = packed_self_attention(layer.attention, hidden_states, packing, is_causal=True)

    attention = layer.crossattention.self
    query = question_packing.to_grid(attention.query(hidden_states))  # [questions, queries, width]
    context = _attend_to_questions(attention, query, question_states, states_packing)
    hidden_states = layer.crossattention.output(question_packing.from_grid(context), hidden_states)
    return layer.feed_forward_chunk(hidden_states)


def _attend_to_questions(
    attention: Any, query: torch.Tensor, question_states: torch.Tensor, packing: Packing
) -> torch.Tensor:
    """Lets queries of shape [questions, queries, width] attend to the real tokens of their question."""
    key = packing.to_grid(attention.key(question_states))  # [questions, length, width]
    value = packing.to_grid(attention.value(question_states))
    return attend(attention, query, key, value, packing)


def _split_heads(states: torch.Tensor, num_heads: int) -> torch.Tensor:
    """Reshapes [images, length, width] to [images, heads, length, head size]."""
    return states.unflatten(2, (num_heads, -1)).transpose(1, 2).contiguous()
