"""Initializes and labels the last layer of a network's head, which has one output for each answer of the list."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dkd.api import init_embedding


def init_answer_layer(layer: nn.Linear) -> None:
    """Starts the layer so that the answers' probabilities sum to about 1.

    From a probability of one half each, the first steps would learn only to say no to everything.
    """
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.constant_(layer.bias, -math.log(layer.out_features))


def init_from_word_embeddings(
    layer: nn.Linear, width: int, word_embeddings: torch.Tensor, answer_token_ids: Sequence[list[int]]
) -> None:
    """Starts each answer's row from the mean embedding of its tokens, so that similar answers have similar rows.

    The pretrained `word_embeddings` are first projected to the network's `width`, on the same axes as a random
    LXMERT's embedding. The layer's input may be a multiple of that width, and a row is then repeated to fill it.
    """
    projected = torch.zeros(len(word_embeddings), width)  # [vocabulary, width]
    init_embedding(projected, word_embeddings)

    # An answer with no tokens gets a mean of zeros.
    means = [projected[token_ids].sum(dim=0) / max(1, len(token_ids)) for token_ids in answer_token_ids]
    rows = torch.stack(means)  # [answers, width]
    rows = nn.functional.normalize(rows - rows.mean(dim=0))
    layer.weight.data.copy_(rows.repeat(1, layer.in_features // width))


def set_answer_labels(config: Any, answers: list[str]) -> None:
    """Records the answer list in a stock configuration, where `transformers` looks for a classifier's labels."""
    config.id2label = dict(enumerate(answers))
    config.label2id = {answer: index for index, answer in enumerate(answers)}
