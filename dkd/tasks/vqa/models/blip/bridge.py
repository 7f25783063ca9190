"""The bridge, which turns a multilingual text encoder's states into what BLIP takes for its word embeddings."""

from typing import Any, Self

import torch
from torch import nn
from transformers import BlipTextConfig, BlipTextModel

from dkd.api import Packing
from dkd.tasks.vqa.data.batch import PackedQuestions
from dkd.tasks.vqa.models.blip.layers import run_text_stack
from dkd.tasks.vqa.models.text import all_hidden_states, to_packed_tokens

_HEAD_SIZE = 64


class Bridge(nn.Module):
    """One transformer layer between two linear layers.

    Its `config` is that of the transformer layer, with three more settings: `input_size`, `output_size`, and the
    `scale` that multiplies the output.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.enter = nn.Linear(config.input_size, config.hidden_size)
        self.stack = BlipTextModel(config, add_pooling_layer=False)
        self.leave = nn.Linear(config.hidden_size, config.output_size)

    @classmethod
    def between(cls, text_encoder: Any, blip_embeddings: torch.Tensor, width: int) -> Self:
        """Builds a random bridge from a text encoder's states to BLIP's word embeddings.

        Args:
            text_encoder: The encoder whose states the bridge reads.
            blip_embeddings: BLIP's table of word embeddings, of shape [vocabulary, BLIP's width]. Its values are small,
                so the bridge learns them in units of their standard deviation, which is the `scale` of its output.
            width: The hidden size of the bridge's own transformer layer.
        """
        config = BlipTextConfig(
            num_hidden_layers=1,
            is_decoder=False,
            hidden_size=width,
            # A width that cannot be divided into heads of the usual size gets a single head.
            num_attention_heads=width // _HEAD_SIZE if width % _HEAD_SIZE == 0 else 1,
            intermediate_size=2 * width,
            scale=blip_embeddings.std().item(),
            # `bridge_inputs` puts the states of two of the encoder's layers side by side.
            input_size=2 * text_encoder.config.hidden_size,
            output_size=blip_embeddings.shape[1],
        )
        remove_vocabulary(config)  # The bridge is given vectors, and never looks a token up.
        return cls(config)

    def forward(self, inputs: torch.Tensor, packing: Packing) -> torch.Tensor:
        """Maps the `bridge_inputs` of packed questions to word embeddings, of shape [tokens, BLIP's width]."""
        hidden_states = self.enter(inputs)  # [tokens, bridge width]
        hidden_states = run_text_stack(self.stack, hidden_states, packing)
        return self.leave(hidden_states) * self.stack.config.scale


def bridge_inputs(text_encoder: Any, text: PackedQuestions) -> torch.Tensor:
    """Returns the normalized states of two of the encoder's layers side by side, of shape [tokens, 2 * encoder width].

    The layer two thirds of the way up knows the words, and the last layer knows their meaning.
    """
    hidden_states = all_hidden_states(text_encoder, text)
    num_layers = len(hidden_states) - 1  # The first of the states is the embeddings' output.

    halves = []
    for layer_index in (2 * num_layers // 3, num_layers):
        token_states = to_packed_tokens(hidden_states[layer_index], text)  # [tokens, encoder width]
        halves.append(nn.functional.layer_norm(token_states, token_states.shape[1:]))
    return torch.cat(halves, dim=1)


def remove_vocabulary(config: Any) -> None:
    """Shrinks a configuration's vocabulary to one token, for a stack that is given embeddings or that token alone."""
    config.update(
        {"vocab_size": 1, "bos_token_id": None, "eos_token_id": None, "sep_token_id": None, "pad_token_id": None}
    )
