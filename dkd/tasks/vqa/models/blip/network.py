"""The student that inherits BLIP: a multilingual encoder, a bridge, and BLIP's own layers. It has `Network`'s methods.

BLIP writes its answer token by token. The student takes only the decoder's first step, and scores the whole answer
list from that: each answer's row of the head starts as BLIP's own for the answer's first token.
"""

import copy
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import BlipTextConfig, BlipTextModel
from transformers.models.blip.modeling_blip_text import BlipTextPredictionHeadTransform

from dkd.errors import UserError
from dkd.images.blip import load_blip
from dkd.sdk.models.pretrained import load_weights, loading
from dkd.sdk.models.saving import save_model
from dkd.sdk.nn.flops import flops_per_row
from dkd.standalone.extractors import patch_boxes
from dkd.standalone.model import pool_patches
from dkd.tasks.vqa.data.batch import Text
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip import layers
from dkd.tasks.vqa.models.blip.bridge import Bridge, bridge_inputs, without_words
from dkd.tasks.vqa.models.network import TEXT_ENCODER, Outputs, layers_of
from dkd.tasks.vqa.recipe import BlipStudentConfig, VqaStudentConfig

_BRIDGE, _ENCODER, _DECODER, _LINEAR = "bridge", "question_encoder", "answer_decoder", "linear_layers.safetensors"
_LATER_TOKENS = -1.0
"""The log-probability that an answer of several tokens starts with, for those after its first."""


class Head(nn.Module):
    """BLIP's rows stay frozen, and a correction trains. It is scaled down, or Adam would soon undo what they know."""

    def __init__(self, config: Any, answers: int) -> None:
        super().__init__()
        self.transform = BlipTextPredictionHeadTransform(config)
        self.inherited, self.correction = (nn.Linear(config.hidden_size, answers) for _ in range(2))
        for parameter in self.correction.parameters():
            nn.init.zeros_(parameter)

    @torch.no_grad()
    def inherit(self, predictions: Any, answers: list[list[int]]) -> None:
        firsts = [ids[0] if ids else 0 for ids in answers]
        self.transform.load_state_dict(predictions.transform.state_dict())
        self.inherited.weight.copy_(predictions.decoder.weight[firsts])
        later = torch.tensor([_LATER_TOKENS if len(ids) > 1 else 0 for ids in answers])
        self.inherited.bias.copy_(predictions.decoder.bias[firsts] + later)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        states = self.transform(states)
        return self.inherited(states).float() + self.correction(states).float() * states.shape[1] ** -0.5


class BlipStudent(nn.Module):
    def __init__(self, text_encoder: Any, bridge: Bridge, encoder: Any, decoder: Any, answers: int) -> None:
        """The `encoder`'s configuration also has the `patch_grid`, and the teacher's layers that it keeps."""
        super().__init__()
        self.text_encoder, self.bridge, self.encoder, self.decoder = text_encoder, bridge, encoder, decoder
        self.head = Head(decoder.config, answers)

    @classmethod
    def start(cls, name: str, settings: VqaStudentConfig, answers: list[str]) -> Self:
        """With a random bridge."""
        blip, shape = load_blip(name), settings.blip
        text_encoder = backbones.load_text_encoder(str(settings.text_encoder), settings.text_layers)
        bridge = Bridge.between(text_encoder, blip.text_encoder.get_input_embeddings().weight.data, shape.bridge_width)
        first = blip.config.text_config.bos_token_id
        encoder = _inherited(blip.text_encoder, shape.layers, first)
        encoder.config.patch_grid = shape.patch_grid
        decoder = _inherited(blip.text_decoder.bert, shape.decoder_layers, first)
        student = cls(text_encoder, bridge, encoder, decoder, len(answers))
        pieces = backbones.load_tokenizer(name)(answers, add_special_tokens=False)["input_ids"]
        student.head.inherit(blip.text_decoder.cls.predictions, pieces)
        return student

    @classmethod
    def load(cls, name: str) -> Self:
        folder, text_encoder = Path(name), backbones.load_text_encoder(f"{name}/{TEXT_ENCODER}")
        with loading(name, "a student"):
            stack, encoder, decoder = (_load_stack(folder / part) for part in (_BRIDGE, _ENCODER, _DECODER))
            linear, bridge = load_file(folder / _LINEAR), Bridge(stack.config)
            bridge.stack = stack
            student = cls(text_encoder, bridge, encoder, decoder, len(linear["head.inherited.bias"]))
            student._linear_layers().load_state_dict(linear)
        return student

    def save(self, folder: Path, answers: list[str]) -> None:
        stacks = {TEXT_ENCODER: self.text_encoder, _BRIDGE: self.bridge.stack}
        for part, stack in (stacks | {_ENCODER: self.encoder, _DECODER: self.decoder}).items():
            save_model(stack, folder / part)
        save_file(self._linear_layers().state_dict(), folder / _LINEAR)

    def _linear_layers(self) -> nn.ModuleDict:
        return nn.ModuleDict({"enter": self.bridge.enter, "leave": self.bridge.leave, "head": self.head})

    @property
    def answers(self) -> int:
        return self.head.inherited.out_features

    def frozen(self, settings: VqaStudentConfig) -> list[nn.Module]:
        text, shape = self.text_encoder, settings.blip
        return [
            *(self.bridge.stack.embeddings.word_embeddings, self.head.transform, self.head.inherited),
            *backbones.untrained([text.embeddings], layers_of(text), settings.text_layers_trained),
            *backbones.untrained([self.encoder.embeddings], self.encoder.encoder.layer, shape.layers_trained),
            *backbones.untrained([self.decoder.embeddings], self.decoder.encoder.layer, shape.decoder_layers_trained),
        ]

    def see(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """images × patches × width, with fewer patches if they are pooled"""
        return pool_patches(features.to(self.encoder.dtype).mT, self.encoder.config.patch_grid).mT

    def boxes(self, stored: np.ndarray) -> np.ndarray:
        """Of the patches that it attends to."""
        return patch_boxes(self.encoder.config.patch_grid or math.isqrt(len(stored)))

    def forward(
        self, patches: torch.Tensor, text: Text, images: torch.Tensor | None = None, states: None = None
    ) -> Outputs:
        """`text.by_image` says which questions are about each image."""
        assert text.by_image is not None
        words = self.bridge(bridge_inputs(self.text_encoder, text), text.packing)
        encoded = layers.encode(self.encoder, words, text.packing, patches, text.by_image)
        start = torch.zeros_like(text.packing.firsts)
        decoded = layers.decode(self.decoder, start, None, layers.Questions(encoded.states, text.packing))
        return Outputs(encoded.cls, encoded.scores, self.head(decoded))

    def comparable(self, targets: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The teacher's outputs at the layers that the student keeps. A mean of logits is the mean patch's logit."""
        config, found = self.encoder.config, dict(targets)
        for term in {"cls", "object"} & targets.keys():
            if len(config.kept_layers) < targets[term].shape[1]:
                found[term] = torch.stack([targets[term][:, layer] for layer in config.kept_layers], dim=1)
        if "object" in found and config.patch_grid:
            found["object"] = pool_patches(found["object"].float(), config.patch_grid)
        return found

    def flops(self, images: int, regions: int, questions: int, words: int, *, reads_states: bool) -> int:
        side = self.encoder.config.patch_grid
        total = words * (flops_per_row(self.text_encoder, is_bottom=True) + flops_per_row(self.bridge))
        patches = images * (1 + side**2 if side else regions)
        for stack, queries, keys in ((self.encoder, words, patches), (self.decoder, questions, words)):
            readers = [layer.crossattention.self for layer in stack.encoder.layer]
            projections = [projection for one in readers for projection in (one.key, one.value)]
            total += queries * (flops_per_row(stack) - flops_per_row(*projections))
            total += keys * flops_per_row(*projections, is_bottom=stack is self.encoder)
        return total + questions * flops_per_row(self.head)


def refuse_larger(name: str, config: Any, shape: BlipStudentConfig) -> None:
    depth, side = (
        config.text_config.num_hidden_layers,
        config.vision_config.image_size // config.vision_config.patch_size,
    )
    for key, most in {"layers": depth, "decoder_layers": depth, "patch_grid": side}.items():
        if (getattr(shape, key) or 0) > most:
            raise UserError(f"student.blip.{key} is {getattr(shape, key)}, and {name} has {most}. Lower it.")


def _inherited(stack: Any, count: int | None, first_token: int) -> Any:
    """With so many evenly spaced layers, the last among them, and with the embedding of one token."""
    every = stack.encoder.layer
    kept = [len(every) * (place + 1) // (count or len(every)) - 1 for place in range(count or len(every))]
    stack.config = without_words(copy.deepcopy(stack.config))
    stack.config.update({"num_hidden_layers": len(kept), "kept_layers": kept})
    stack.encoder.layer = nn.ModuleList(every[layer] for layer in kept)
    row = stack.embeddings.word_embeddings.weight.data[first_token, None]
    stack.embeddings.word_embeddings = nn.Embedding.from_pretrained(row.clone())
    return stack


def _load_stack(folder: Path) -> Any:
    return load_weights(BlipTextModel, folder, BlipTextConfig.from_pretrained(folder), add_pooling_layer=False)
