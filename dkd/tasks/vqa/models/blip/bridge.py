"""The bridge, which turns a multilingual encoder's states into what BLIP takes for its word embeddings."""

from typing import Any

import torch
from torch import nn
from transformers import BlipTextConfig, BlipTextModel

from dkd.sdk.batching.packed import Packing
from dkd.tasks.vqa.data.batch import Text
from dkd.tasks.vqa.models.blip import layers
from dkd.tasks.vqa.models.network import hidden_states

_HEAD_WIDTH = 64


def bridge_inputs(text_encoder: Any, text: Text) -> torch.Tensor:
    """tokens × twice the encoder's width. The layer at two thirds knows the words, and the last one their meaning."""
    states = hidden_states(text_encoder, text)
    both = (states[place].flatten(0, 1).index_select(0, text.at) for place in (2 * (len(states) - 1) // 3, -1))
    return torch.cat([nn.functional.layer_norm(one, one.shape[1:]) for one in both], dim=1)


class Bridge(nn.Module):
    def __init__(self, config: Any) -> None:
        """`config` is that of its one transformer layer, with the widths on both sides and a `scale`."""
        super().__init__()
        self.enter = nn.Linear(config.input_size, config.hidden_size)
        self.stack = BlipTextModel(config, add_pooling_layer=False)
        self.leave = nn.Linear(config.hidden_size, config.output_size)

    @classmethod
    def between(cls, text_encoder: Any, words: torch.Tensor, width: int) -> "Bridge":
        """`words` is BLIP's embedding. Its values are small, so the bridge learns them in units of their deviation."""
        heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
        shape = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": 2 * width}
        sides = {"input_size": 2 * text_encoder.config.hidden_size, "output_size": words.shape[1]}
        config = BlipTextConfig(num_hidden_layers=1, is_decoder=False, scale=words.std().item(), **shape, **sides)
        return cls(without_words(config))

    def forward(self, inputs: torch.Tensor, tokens: Packing) -> torch.Tensor:
        return self.leave(layers.transform(self.stack, self.enter(inputs), tokens)) * self.stack.config.scale


def without_words(config: Any) -> Any:
    """For a stack that is given embeddings, or one token alone."""
    config.update({"vocab_size": 1} | dict.fromkeys(["bos_token_id", "eos_token_id", "sep_token_id", "pad_token_id"]))
    return config
