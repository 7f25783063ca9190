"""Estimates the memory that a training pass takes beside the student's weights, before there is a cache."""

from collections import Counter
from typing import Any

import torch

from dkd.api import load_config, output_layer_bytes
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.requests import reply_count
from dkd.tasks.lm.student_template import load_student_encoder
from dkd.tasks.lm.tokens import Encoder, RefusedChat

_FP32_BYTES = 4
_MIN_EXAMPLES_TO_READ = 200


def activation_bytes(
    recipe: LmRecipe, data: LmData, shares: int, dtype: torch.dtype, device: torch.device
) -> int | None:
    """Estimates the bytes of a pass over the largest micro-batch, when a batch is divided into so many `shares`.

    Returns None for a model that is not a plain stack of layers.
    """
    config = load_config(recipe.student_start).get_text_config()
    if not (hasattr(config, "hidden_size") and hasattr(config, "num_hidden_layers")):
        return None
    token_count = _largest_micro_batch_tokens(recipe, data, shares)
    width = config.hidden_size
    layer_count = len(recipe.student.layers) or config.num_hidden_layers

    # These three are in bytes per token.
    layer_bytes = layer_bytes_per_token(config, dtype.itemsize)
    if recipe.train.activation_checkpointing:
        # Each layer keeps only its input, and one layer at a time runs again and saves everything.
        saved_bytes = layer_count * width * dtype.itemsize + layer_bytes
    else:
        saved_bytes = layer_count * layer_bytes
    backward_bytes = layer_bytes // 2  # An allowance for the gradients inside the one layer that is running.

    is_output_layer_trained = not recipe.student.lora.rank
    output_bytes = output_layer_bytes(
        token_count, config.vocab_size, width, dtype, device, is_trainable=is_output_layer_trained
    )
    return token_count * (saved_bytes + backward_bytes) + output_bytes


def layer_bytes_per_token(config: Any, element_size: int) -> int:
    """Returns the bytes that the first layer saves of a token for the backward pass. Any family is counted as Llama."""
    if config.is_heterogeneous:
        config = config.per_layer_config[0]
    width = config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or width // heads

    feed_forward = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    widest_feed_forward = int(torch.tensor(feed_forward or 4 * width).max())  # Some models list a size for each layer.
    experts_per_token = getattr(config, "num_experts_per_tok", None) or 1

    # Each of the two norms saves its input in fp32, then normalized, and then scaled.
    norm_bytes = 2 * width * (_FP32_BYTES + 2 * element_size)
    # The queries and the output have `heads` heads, and the keys and the values have `key_heads`.
    attention_bytes = 2 * (heads + key_heads) * head_size * element_size
    # A gated feed-forward block saves four vectors: its two projections, the activation, and the product.
    feed_forward_bytes = 4 * experts_per_token * widest_feed_forward * element_size
    return norm_bytes + attention_bytes + feed_forward_bytes


def _largest_micro_batch_tokens(recipe: LmRecipe, data: LmData, shares: int) -> int:
    """Estimates the tokens of the largest micro-batch, from the corpus's first examples.

    A global batch is divided into so many `shares`, one for each micro-batch of each rank.
    """
    encoder = load_student_encoder(recipe)
    batch_tokens = recipe.train.batch_tokens
    total_tokens = 0
    max_length = 0
    for examples_read, record in enumerate(data.reader.preview(), start=1):
        lengths = _sequence_lengths(record, encoder, data.recipe)
        total_tokens += sum(lengths)
        max_length = max([max_length, *lengths])
        # Reading stops once the examples fill a batch, or if none of them has given any tokens.
        if examples_read >= _MIN_EXAMPLES_TO_READ and (total_tokens >= batch_tokens or not total_tokens):
            break

    # A sequence is never split between micro-batches, so a micro-batch may have more than its even share.
    even_share = min(batch_tokens, total_tokens) // shares
    return max(max_length, even_share + max_length // 2)


def _sequence_lengths(record: RowRecord, encoder: Encoder, recipe: LmRecipe) -> list[int]:
    """Returns the lengths of a row's sequences. A reply that the teacher will generate counts at its longest."""
    try:
        count = 1 if recipe.teacher.generate else reply_count(record, recipe, is_training=True)
        if count:
            return [min(len(encoder.prompt(record)) + recipe.teacher.reply_tokens, recipe.data.max_tokens)] * count
        return [len(sequence["ids"]) for sequence in encoder.sequences(record, Counter())]
    except RefusedChat:
        return []  # The cache job reports it, if it has to read this row.
