"""Tokenizes questions, and runs a stock text encoder on rows that each hold several questions side by side."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dkd.tasks.vqa.data.batch import PackedQuestions

TEXT_ENCODER = "text_encoder"
"""The folder in an export that holds the student's text encoder."""


class TokenizedQuestions(NamedTuple):
    """One batch of questions about some of the images."""

    input_ids: list[list[int]]
    image_indices: np.ndarray
    """The indices of the images that this batch's questions are about, in rising order."""
    question_images: np.ndarray
    """Each question's image, as an index into `image_indices`."""


def tokenize_in_batches(
    tokenizer: Any, questions_by_image: list[list[str]], batch_size: int, counts: Counter[str]
) -> Iterator[TokenizedQuestions]:
    """Yields all the images' questions in order, `batch_size` at a time, and adds their unknown tokens to `counts`."""
    input_ids = []
    images = []
    for image_index, questions in enumerate(questions_by_image):
        for question in questions:
            input_ids.append(tokenizer.backend_tokenizer.encode(question).ids)
            images.append(image_index)
    counts["unknown tokens"] += sum(question_ids.count(tokenizer.unk_token_id) for question_ids in input_ids)

    for start in range(0, len(input_ids), batch_size):
        batch = slice(start, start + batch_size)
        image_indices, question_images = np.unique(images[batch], return_inverse=True)
        yield TokenizedQuestions(input_ids[batch], image_indices, question_images)


def count_unknown_tokens(tokenizer: Any, question: str) -> int:
    return tokenizer.backend_tokenizer.encode(question).ids.count(tokenizer.unk_token_id)


def padded_input_ids(text: PackedQuestions) -> torch.Tensor:
    """Returns the token ids with one question in each row, of shape [questions, length], padded with zeros."""
    return text.packing.to_grid(text.input_ids.flatten()[text.token_indices])


def to_packed_tokens(hidden_states: torch.Tensor, text: PackedQuestions) -> torch.Tensor:
    """Turns a text encoder's states of [rows, row length, width] into the tokens end to end: [tokens, width]."""
    return hidden_states.flatten(0, 1).index_select(0, text.token_indices)


def encode_text(text_encoder: Any, text: PackedQuestions) -> torch.Tensor:
    """Returns the text encoder's last hidden states, of shape [rows, row length, encoder width]."""
    outputs = text_encoder(
        input_ids=text.input_ids,
        position_ids=_position_ids(text_encoder, text),
        attention_mask=_attention_mask(text, text_encoder.dtype),
    )
    return outputs.last_hidden_state


def all_hidden_states(text_encoder: Any, text: PackedQuestions) -> list[torch.Tensor]:
    """Returns the states after the embeddings and after each layer, each of shape [rows, row length, encoder width].

    The stock `output_hidden_states` is not used, because it installs hooks, which the compiler cannot trace.
    """
    position_ids = _position_ids(text_encoder, text)
    attention_mask = _attention_mask(text, text_encoder.dtype)

    hidden_states = [text_encoder.embeddings(input_ids=text.input_ids, position_ids=position_ids)]
    for layer in text_encoder_layers(text_encoder):
        hidden_states.append(layer(hidden_states[-1], attention_mask))
    return hidden_states


def text_encoder_layers(text_encoder: Any) -> nn.ModuleList:
    """Returns the transformer layers of a BERT, a RoBERTa or a DistilBERT."""
    if hasattr(text_encoder, "transformer"):
        return text_encoder.transformer.layer
    return text_encoder.encoder.layer


def _position_ids(text_encoder: Any, text: PackedQuestions) -> torch.Tensor:
    """Returns each token's position in its question. RoBERTa's positions start after its padding index, not at 0."""
    # Other encoders' embeddings have no `padding_idx`, and the default of -1 makes them start at 0.
    first_position = getattr(text_encoder.embeddings, "padding_idx", -1) + 1
    return text.position_ids + first_position


def _attention_mask(text: PackedQuestions, dtype: torch.dtype) -> torch.Tensor:
    """Returns an additive mask of [rows, 1, row length, row length], with which a token sees only its own question."""
    is_same_question = text.question_indices[:, None, :, None] == text.question_indices[:, None, None, :]
    mask = torch.zeros_like(is_same_question, dtype=dtype)
    # Half of the lowest value leaves room to add a score without overflowing.
    return mask.masked_fill(~is_same_question, torch.finfo(dtype).min / 2)
