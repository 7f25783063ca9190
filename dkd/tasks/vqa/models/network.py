"""LXMERT, run on packed words, with an image encoded once for all its questions and with raw attention scores.

The weights stay in stock modules. Teacher, student and LXMERT baselines are this one network, with LXMERT's own
language encoder or with a text encoder in its place.
"""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from dkd.sdk.batching.packed import Packing, attend
from dkd.sdk.models.pretrained import loading
from dkd.sdk.models.saving import save_model
from dkd.sdk.nn.flops import flops_per_row
from dkd.sdk.nn.layers import run_layer
from dkd.tasks.vqa.data.batch import Text
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.recipe import VqaStudentConfig

TEXT_ENCODER, PROJECTION = "text_encoder", "projection.safetensors"
LXMERT = "lxmert"
"""Where an export keeps an LXMERT that has no language encoder, so that it cannot be taken for the whole student."""


class Outputs(NamedTuple):
    cls: torch.Tensor
    """questions × cross-modal layers × width"""
    scores: torch.Tensor
    """questions × cross-modal layers × heads × regions: the CLS query's, scaled, before softmax."""
    logits: torch.Tensor
    """questions × answers"""


class Network(nn.Module):
    def __init__(self, lxmert: Any, text_encoder: Any = None) -> None:
        """`lxmert` is a `LxmertForQuestionAnswering`."""
        super().__init__()
        self.lxmert, self.text_encoder = lxmert, text_encoder
        width = lxmert.config.hidden_size
        text_width = text_encoder.config.hidden_size if text_encoder else width
        self.projection = nn.Identity() if text_width == width else nn.Linear(text_width, width)

    @classmethod
    def load(cls, name: str, *, has_text_encoder: bool) -> Self:
        text_encoder = backbones.load_text_encoder(f"{name}/{TEXT_ENCODER}") if has_text_encoder else None
        network = cls(backbones.load_lxmert(f"{name}/{LXMERT}" if Path(name, LXMERT).is_dir() else name), text_encoder)
        if text_encoder:
            with loading(name, "a student"):
                network.projection.load_state_dict(load_file(f"{name}/{PROJECTION}"))
        return network

    def save(self, folder: Path, answers: list[str]) -> None:
        backbones.name_answers(self.lxmert.config, answers)
        save_model(self.lxmert, folder / LXMERT if self.text_encoder else folder)
        if self.text_encoder:
            save_model(self.text_encoder, folder / TEXT_ENCODER)
            save_file(self.projection.state_dict(), folder / PROJECTION)

    @property
    def answers(self) -> int:
        return self.lxmert.config.num_qa_labels

    @property
    def width(self) -> int:
        return self.lxmert.config.hidden_size

    @property
    def output(self) -> nn.Linear:
        return self.lxmert.answer_head.logit_fc[-1]

    @property
    def encoder(self) -> Any:
        return self.lxmert.lxmert.encoder

    def unused(self) -> list[nn.Module]:
        """The modules that never reach the answer."""
        last = self.encoder.x_layers[-1]
        replaced = [self.lxmert.lxmert.embeddings] if self.text_encoder else []
        return [last.visn_self_att, last.visn_inter, last.visn_output, *replaced]

    def frozen(self, settings: VqaStudentConfig) -> list[nn.Module]:
        if text := self.text_encoder:
            bottom, layers = text.embeddings, layers_of(text)
        else:
            bottom, layers = self.lxmert.lxmert.embeddings, self.encoder.layer
        return [
            *self.unused(),
            *backbones.untrained([bottom], layers, settings.text_layers_trained),
            *backbones.untrained([self.encoder.visn_fc], self.encoder.r_layers, settings.object_layers_trained),
        ]

    def see(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """images × regions × size → images × regions × width"""
        dtype = self.encoder.visn_fc.visn_fc.weight.dtype
        objects = self.encoder.visn_fc(features.to(dtype), boxes.to(dtype))
        for layer in self.encoder.r_layers:
            objects = run_layer(_encoder_layer, layer, objects, None)
        return objects

    def forward(
        self, objects: torch.Tensor, text: Text, images: torch.Tensor | None = None, states: torch.Tensor | None = None
    ) -> Outputs:
        """`objects` is from `see`, and `images` has each question's, unless they go one to one.

        `states` is what `encode` gives, if that is cached.
        """
        words, packing, cls, scores = self._read(text, states), text.packing, [], []
        for layer in self.encoder.x_layers:
            is_last = layer is self.encoder.x_layers[-1]
            words, objects, own_scores = run_layer(_cross_layer, layer, words, packing, objects, images, is_last)
            images = None  # From here on each question has its own objects.
            scores.append(own_scores)
            cls.append(words if is_last else words[packing.firsts])
        logits = self.lxmert.answer_head(self.lxmert.lxmert.pooler(words[:, None]))
        return Outputs(torch.stack(cls, dim=1), torch.stack(scores, dim=1), logits)

    def _read(self, text: Text, states: torch.Tensor | None = None) -> torch.Tensor:
        """tokens × width"""
        if self.text_encoder is None:
            ids = text.packing.spread(text.ids.flatten()[text.at])
            words = text.packing.gather(self.lxmert.lxmert.embeddings(ids, torch.zeros_like(ids)))
            for layer in self.encoder.layer:
                words = run_layer(_encoder_layer, layer, words, text.packing)
            return words
        states = encode(self.text_encoder, text) if states is None else states.to(self.lxmert.dtype)
        return self.projection(states.flatten(0, 1).index_select(0, text.at))

    def flops(self, images: int, regions: int, questions: int, words: int, *, reads_states: bool) -> int:
        """Of a training pass over so many of each; `regions` are an image's."""
        encoder, objects = self.encoder, images * regions
        readers = [encoder.layer] if reads_states or not self.text_encoder else [self.text_encoder]
        total = words * flops_per_row(*readers, self.projection, is_bottom=True)
        total += objects * flops_per_row(encoder.visn_fc, encoder.r_layers, is_bottom=True)
        for layer in encoder.x_layers:
            cross, is_last = layer.visual_attention, layer is encoder.x_layers[-1]
            own, queries = layer.lang_self_att, questions if is_last else words
            total += words * flops_per_row(cross.att.query, cross.output, own.self.key, own.self.value)
            total += queries * flops_per_row(own.self.query, own.output, layer.lang_inter, layer.lang_output)
            total += objects * flops_per_row(cross.att.key, cross.att.value)
            if not is_last:
                total += words * flops_per_row(cross.att.key, cross.att.value)
                total += objects * flops_per_row(cross.att.query)
                objects = questions * regions
                total += objects * flops_per_row(cross.output, layer.visn_self_att, layer.visn_inter, layer.visn_output)
        return total + questions * flops_per_row(self.lxmert.lxmert.pooler, self.lxmert.answer_head)


def encode(text_encoder: Any, text: Text) -> torch.Tensor:
    """rows × tokens × the encoder's width"""
    positions, mask = _positions_and_mask(text_encoder, text)
    return text_encoder(input_ids=text.ids, position_ids=positions, attention_mask=mask).last_hidden_state


def hidden_states(text_encoder: Any, text: Text) -> list[torch.Tensor]:
    """The same before each layer too. `output_hidden_states` installs hooks, which the compiler cannot trace."""
    positions, mask = _positions_and_mask(text_encoder, text)
    states = [text_encoder.embeddings(input_ids=text.ids, position_ids=positions)]
    for layer in layers_of(text_encoder):
        states.append(layer(states[-1], mask))
    return states


def layers_of(text_encoder: Any) -> nn.ModuleList:
    return (text_encoder.transformer if hasattr(text_encoder, "transformer") else text_encoder.encoder).layer


def _positions_and_mask(text_encoder: Any, text: Text) -> tuple[torch.Tensor, torch.Tensor]:
    own_question = text.owners[:, None, :, None] == text.owners[:, None, None, :]
    padding = getattr(text_encoder.embeddings, "padding_idx", -1)  # RoBERTa's positions start after it.
    return text.positions + padding + 1, _additive(own_question, text_encoder.dtype)


def _for_questions(by_image: torch.Tensor, images: torch.Tensor | None) -> torch.Tensor:
    return by_image if images is None else by_image.index_select(0, images)


def _encoder_layer(layer: Any, x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    return _feed_forward(layer.intermediate, layer.output, _self_attention(layer.attention, x, packing))


def _cross_layer(
    layer: Any, words: torch.Tensor, packing: Packing, objects: torch.Tensor, images: torch.Tensor | None, is_last: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The new words and objects, and the attention scores of CLS. In the last layer only CLS reaches the answer."""
    cross = layer.visual_attention
    query = packing.spread(cross.att.query(words))
    key, value = (_for_questions(project(objects), images) for project in (cross.att.key, cross.att.value))
    scores = _scores(cross.att, query[:, 0], key)
    seen = cross.output(packing.gather(_attend(cross.att, query, key, value)), words)
    if not is_last:
        query = _for_questions(cross.att.query(objects), images)
        key, value = (packing.spread(project(words)) for project in (cross.att.key, cross.att.value))
        objects = cross.output(_attend(cross.att, query, key, value, packing), _for_questions(objects, images))
        objects = _feed_forward(layer.visn_inter, layer.visn_output, _self_attention(layer.visn_self_att, objects))
    words = (_attention_of_cls if is_last else _self_attention)(layer.lang_self_att, seen, packing)
    return _feed_forward(layer.lang_inter, layer.lang_output, words), objects, scores


def _self_attention(block: Any, x: torch.Tensor, packing: Packing | None = None) -> torch.Tensor:
    """Among packed words, or among each image's regions."""
    query, key, value = block.self.query(x), block.self.key(x), block.self.value(x)
    if packing is None:
        return block.output(_attend(block.self, query, key, value), x)
    seen = _attend(block.self, packing.spread(query), packing.spread(key), packing.spread(value), packing)
    return block.output(packing.gather(seen), x)


def _attention_of_cls(block: Any, words: torch.Tensor, packing: Packing) -> torch.Tensor:
    """tokens × width → questions × width: the rows of `_self_attention` for each question's first token."""
    cls = words[packing.firsts]
    key, value = packing.spread(block.self.key(words)), packing.spread(block.self.value(words))
    return block.output(_attend(block.self, block.self.query(cls)[:, None], key, value, packing)[:, 0], cls)


def _attend(
    attention: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, keys: Packing | None = None
) -> torch.Tensor:
    rate = attention.dropout.p if attention.training else 0
    return attend(query, key, value, attention.num_attention_heads, keys=keys, dropout_rate=rate)


def _feed_forward(inner: Any, output: Any, x: torch.Tensor) -> torch.Tensor:
    return output(inner(x), x)


def _scores(attention: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """questions × width, and questions × regions × width → questions × heads × regions"""
    products = (query[:, None].float() * key).unflatten(2, (attention.num_attention_heads, -1))
    return products.sum(dim=3).mT / attention.attention_head_size**0.5


def _additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min / 2)
