"""Runs stock LXMERT layers on packed tokens, and keeps the raw attention scores that distillation compares.

`word_states` are the questions' tokens end to end, of shape [tokens, width], and `packing` says where each question
is. `region_states` are of shape [images, regions, width] up to the first cross-modal layer. That layer makes them
depend on the question, so after it they are of shape [questions, regions, width].
"""

from typing import Any

import torch

from dkd.api import Packing
from dkd.tasks.vqa.models.attention import attend, dense_self_attention, packed_self_attention


def language_layer(layer: Any, word_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Runs one layer of the language encoder."""
    word_states = packed_self_attention(layer.attention, word_states, packing)
    return layer.output(layer.intermediate(word_states), word_states)


def object_layer(layer: Any, region_states: torch.Tensor) -> torch.Tensor:
    """Runs one layer of the object encoder."""
    region_states = dense_self_attention(layer.attention, region_states)
    return layer.output(layer.intermediate(region_states), region_states)


def cross_modal_layer(
    layer: Any,
    word_states: torch.Tensor,
    packing: Packing,
    region_states: torch.Tensor,
    question_images: torch.Tensor | None,
    is_last: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Runs one cross-modal layer, and returns the new word states, the new region states and CLS's attention scores.

    `question_images` has the index of each question's image, or is None if each question has its own region states.

    Of the last layer's outputs, only the CLS token reaches the answer. So that layer leaves the regions as they are,
    and its word states are the CLS states alone, of shape [questions, width].
    """
    block = layer.visual_attention  # Both directions share these weights.
    new_word_states, attention_scores = _attend_to_regions(block, word_states, packing, region_states, question_images)

    if is_last:
        new_word_states = _cls_self_attention(layer.lang_self_att, new_word_states, packing)
    else:
        region_states = _attend_to_words(block, region_states, question_images, word_states, packing)
        region_states = dense_self_attention(layer.visn_self_att, region_states)
        region_states = layer.visn_output(layer.visn_inter(region_states), region_states)
        new_word_states = packed_self_attention(layer.lang_self_att, new_word_states, packing)

    new_word_states = layer.lang_output(layer.lang_inter(new_word_states), new_word_states)
    return new_word_states, region_states, attention_scores


def _attend_to_regions(
    block: Any,
    word_states: torch.Tensor,
    packing: Packing,
    region_states: torch.Tensor,
    question_images: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Lets the words attend to the regions. Returns their new states, and CLS's scores: [questions, heads, regions]."""
    attention = block.att
    query = packing.to_grid(attention.query(word_states))  # [questions, length, width]
    key = _by_question(attention.key(region_states), question_images)  # [questions, regions, width]
    value = _by_question(attention.value(region_states), question_images)

    attention_scores = _cls_attention_scores(attention, query[:, 0], key)
    context = packing.from_grid(attend(attention, query, key, value))  # [tokens, width]
    return block.output(context, word_states), attention_scores


def _attend_to_words(
    block: Any,
    region_states: torch.Tensor,
    question_images: torch.Tensor | None,
    word_states: torch.Tensor,
    packing: Packing,
) -> torch.Tensor:
    """Lets the regions attend to the words, and returns their new states, of shape [questions, regions, width]."""
    attention = block.att
    query = _by_question(attention.query(region_states), question_images)  # [questions, regions, width]
    key = packing.to_grid(attention.key(word_states))  # [questions, length, width]
    value = packing.to_grid(attention.value(word_states))

    context = attend(attention, query, key, value, packing)
    return block.output(context, _by_question(region_states, question_images))


def _cls_self_attention(block: Any, word_states: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Computes only the rows of self-attention that are the questions' CLS tokens, of shape [questions, width]."""
    cls_states = word_states[packing.first_token_indices]
    key = packing.to_grid(block.self.key(word_states))  # [questions, length, width]
    value = packing.to_grid(block.self.value(word_states))
    query = block.self.query(cls_states)[:, None]  # [questions, 1, width]

    context = attend(block.self, query, key, value, packing)
    return block.output(context[:, 0], cls_states)


def _cls_attention_scores(attention: Any, cls_query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Returns each head's q·k / √d in fp32, from q of [questions, width] and k of [questions, regions, width]."""
    products = cls_query[:, None].float() * key  # [questions, regions, width]
    products = products.unflatten(2, (attention.num_attention_heads, -1))  # [questions, regions, heads, head size]
    return products.sum(dim=3).mT / attention.attention_head_size**0.5  # [questions, heads, regions]


def _by_question(image_rows: torch.Tensor, question_images: torch.Tensor | None) -> torch.Tensor:
    """Gives each question a copy of its image's row. Projecting first and copying after does the work once an image."""
    return image_rows if question_images is None else image_rows.index_select(0, question_images)
