"""Estimates the memory that a training pass takes beside the student's weights, before there is a cache."""

from collections import Counter
from typing import Any

import torch

from dkd import api
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.tokens import Encoder, RefusedChat

_FP32 = 4
_EXAMPLES_TO_READ = 200


def activation_bytes(
    recipe: LmRecipe, data: LmData, shares: int, dtype: torch.dtype, device: torch.device
) -> int | None:
    """Returns them for the largest of the `shares` of a batch, or None for a model that is no plain stack of layers."""
    config = api.load_config(recipe.student_start).get_text_config()
    if not (hasattr(config, "hidden_size") and hasattr(config, "num_hidden_layers")):
        return None
    tokens = _largest_share(recipe, data, shares)
    width = config.hidden_size

    in_a_layer = bytes_a_token(config, dtype.itemsize)
    layers = len(recipe.student.layers) or config.num_hidden_layers
    if recipe.train.activation_checkpointing:
        kept = layers * width * dtype.itemsize + in_a_layer
    else:
        kept = layers * in_a_layer
    backward_pass = in_a_layer // 2

    is_trained = not recipe.student.lora.rank
    output_layer = api.output_layer_bytes(tokens, config.vocab_size, width, dtype, device, is_trained=is_trained)
    return tokens * (kept + backward_pass) + output_layer


def bytes_a_token(config: Any, element_size: int) -> int:
    """Returns what the first layer keeps of a token for the backward pass. Other families are counted as Llama's."""
    if config.is_heterogeneous:
        config = config.per_layer_config[0]
    width = config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or width // heads
    queries = heads * head_size
    keys = (getattr(config, "num_key_value_heads", None) or heads) * head_size

    feed_forward = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    experts_a_token = getattr(config, "num_experts_per_tok", None) or 1
    neurons = experts_a_token * int(torch.tensor(feed_forward or 4 * width).max())  # Some give one for each layer.

    norms = 2 * width * (_FP32 + 2 * element_size)  # Each keeps its input in fp32, normalized, and scaled.
    attention = 2 * (queries + keys) * element_size
    return norms + attention + 4 * neurons * element_size


def _largest_share(recipe: LmRecipe, data: LmData, shares: int) -> int:
    """Returns its tokens, going by the corpus's first examples. Those are taken whole, so a share may run over."""
    encoder = Encoder(api.load_tokenizer(recipe.teacher.model), recipe.data)
    share = recipe.train.batch_tokens // shares
    total = 0
    longest = 0
    for count, record in enumerate(data.read(data.splits.train), start=1):
        try:
            if recipe.teacher.generate:
                lengths = [min(len(encoder.prompt(record)) + recipe.teacher.generate, recipe.data.max_tokens)]
            else:
                lengths = [len(sequence["ids"]) for sequence in encoder.sequences(record, Counter())]
        except RefusedChat:  # The cache job says so, if it has to read this row.
            lengths = []
        total += sum(lengths)
        longest = max([longest, *lengths])
        if count >= _EXAMPLES_TO_READ and (total >= recipe.train.batch_tokens or not total):
            break
    return max(longest, min(share, total // shares) + longest // 2)
