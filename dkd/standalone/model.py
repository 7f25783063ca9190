"""Answers one question at a time, through stock `transformers` models."""

from __future__ import annotations

import json
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, linear
from transformers.activations import ACT2FN

from .extractors import Detector, Grid, Patches
from .pixels import read_photograph

_EXTRACTORS = {
    "resnet": (Grid, "ResNetModel"),
    "detr": (Detector, "DetrForObjectDetection"),
    "blip_vision_model": (Patches, "BlipVisionModel"),
}
"""The extractor's class and the name of the `transformers` class that it wraps, by model type."""
_MAX_BYTES = 500  # No tokenizer then makes more than the 512 tokens that these models read.


def shorten(text: str, max_words: int) -> str:
    """Returns the text with single spaces, cut to `max_words` and to a length in bytes that every model can read."""
    text = " ".join(text.split()[:max_words])
    # The cut may fall inside a character, whose remaining bytes are then dropped.
    return text.encode()[:_MAX_BYTES].decode(errors="ignore")


def pool_patches(values: torch.Tensor, side: int | None) -> torch.Tensor:
    """Pools [..., 1 + n²] to [..., 1 + side²], or does nothing if `side` is None.

    The first value is the class token's, and stays as it is. The others form a square grid of patches, which is
    averaged down to a coarser one.
    """
    if side is None:
        return values
    original_side = int(values.shape[-1] ** 0.5)
    grids = values[..., 1:].reshape(-1, original_side, original_side)
    means = adaptive_avg_pool2d(grids, side).reshape(*values.shape[:-1], -1)
    return torch.cat([values[..., :1], means], dim=-1)


class VqaModel:
    """Loads an exported VQA student from its folder, and answers questions with it.

    Of the folder's `dkd.json`, it reads "architecture", and "max_words", the length that a question is cut to.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder = Path(folder)
        self.description = json.loads((folder / "dkd.json").read_bytes())
        self.answers = json.loads((folder / "answers.json").read_bytes())
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.extractor = None
        if (folder / "extractor").is_dir():
            model_type = transformers.AutoConfig.from_pretrained(folder / "extractor").model_type
            extractor_class, model_class_name = _EXTRACTORS[model_type]
            model_class = getattr(transformers, model_class_name)
            self.extractor = extractor_class(model_class.from_pretrained(folder / "extractor"))

        networks: dict[str, Any] = {"lxmert": _Lxmert, "visualbert": _VisualBert, "vl-bert": _VlBert, "blip": _Blip}
        self.network = networks[self.description["architecture"]](folder)

    def answer(self, photograph: str | Path, question: str) -> str:
        """Returns the best answer to a question about the photograph at this path."""
        if self.extractor is None:
            raise ValueError("This student was trained on stored features. Give them to `logits`.")
        (regions,) = self.extractor([read_photograph(Path(photograph))])
        return self.answers[int(self.logits(regions.features, regions.boxes, question).argmax())]

    @torch.no_grad()
    def logits(self, features: np.ndarray, boxes: np.ndarray, question: str) -> torch.Tensor:
        """Returns a logit for each of `answers`, for one question about one image.

        `features` is [regions, feature size], and `boxes` is [regions, 4]. A box is (x1, y1, x2, y2), as shares of the
        image's size.
        """
        text = shorten(unicodedata.normalize("NFC", question), self.description["max_words"])
        input_ids = torch.tensor([self.tokenizer(text).input_ids])
        feature_batch = torch.tensor(features, dtype=torch.float32)[None]
        box_batch = torch.tensor(boxes, dtype=torch.float32)[None]
        return self.network(input_ids, feature_batch, box_batch)[0]


def _text_encoder(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder / "text_encoder")
    # The export has no pooler. DistilBERT never has one, and does not take the option.
    options = {} if config.model_type == "distilbert" else {"add_pooling_layer": False}
    return transformers.AutoModel.from_pretrained(folder / "text_encoder", **options).float()


def _weights(path: Path) -> dict[str, torch.Tensor]:
    """Loads a file of weights in fp32, like the models, whichever type they were exported in."""
    return {name: weight.float() for name, weight in load_file(path).items()}


def _linear(states: torch.Tensor, weights: dict[str, torch.Tensor], prefix: str) -> torch.Tensor:
    """Applies the linear layer whose weight and bias have names that begin with `prefix`."""
    return linear(states, weights[f"{prefix}weight"], weights[f"{prefix}bias"])


class _Lxmert:
    def __init__(self, folder: Path) -> None:
        self.text_encoder = _text_encoder(folder) if (folder / "text_encoder").is_dir() else None
        self.projection = _weights(folder / "projection.safetensors") if self.text_encoder else {}
        lxmert_folder = folder / "lxmert" if self.text_encoder else folder
        self.model = transformers.LxmertForQuestionAnswering.from_pretrained(lxmert_folder).float()

    def __call__(self, input_ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        if self.text_encoder is None:
            return self.model(input_ids, features, boxes).question_answering_score
        word_states = self.text_encoder(input_ids).last_hidden_state
        if self.projection:
            word_states = _linear(word_states, self.projection, "")
        # The text encoder stands in for LXMERT's embeddings. LXMERT's encoder takes None for the text's mask, and
        # returns the visual outputs, the text's (states, attentions), and the cross-attentions.
        _, (word_states_by_layer, _), _ = self.model.lxmert.encoder(word_states, None, features, boxes)
        return self.model.answer_head(self.model.lxmert.pooler(word_states_by_layer[-1]))


class _VisualBert:
    def __init__(self, folder: Path) -> None:
        self.model = transformers.VisualBertForQuestionAnswering.from_pretrained(folder).float()

    def __call__(self, input_ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, torch.ones_like(input_ids), visual_embeds=features).logits


class _VlBert:
    def __init__(self, folder: Path) -> None:
        from .vl_bert import VlBertForQuestionAnswering

        self.model = VlBertForQuestionAnswering.from_pretrained(folder, attn_implementation="eager").float()

    def __call__(self, input_ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        # A single question has no padding, so its mask is all ones. The logits are the first output.
        return self.model(input_ids, torch.ones_like(input_ids), self.model.encode_images(features, boxes))[0]


class _Blip:
    def __init__(self, folder: Path) -> None:
        self.text_encoder = _text_encoder(folder)
        self.weights = _weights(folder / "linear_layers.safetensors")
        self.bridge = _blip_stack(folder / "bridge")
        self.encoder = _blip_stack(folder / "question_encoder")
        self.decoder = _blip_stack(folder / "answer_decoder")

    def __call__(self, input_ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        # `features` is [1, 1 + patches, width]. It is transposed, since pooling works on the last dimension.
        patches = pool_patches(features.mT, self.encoder.config.patch_grid).mT
        question_states = self.encoder(inputs_embeds=self._word_embeddings(input_ids), encoder_hidden_states=patches)[0]
        # The decoder takes a single step, from its start token, and that one state scores all the answers.
        start_ids = torch.zeros_like(input_ids[:, :1])
        decoder_states = self.decoder(start_ids, encoder_hidden_states=question_states)[0]
        return self._head(decoder_states[:, 0])

    def _word_embeddings(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Runs the text encoder, and gives the bridge two of its layers: the last, and the one two thirds up."""
        hidden_states = self.text_encoder(input_ids, output_hidden_states=True).hidden_states
        num_layers = len(hidden_states) - 1  # The first entry is the embeddings' output.
        chosen_states = (hidden_states[2 * num_layers // 3], hidden_states[-1])
        # The two layers stand side by side: [1, tokens, 2 × width].
        inputs = torch.cat([layer_norm(states, states.shape[2:]) for states in chosen_states], dim=2)

        bridge_states = self.bridge(inputs_embeds=_linear(inputs, self.weights, "enter."))[0]
        return _linear(bridge_states, self.weights, "leave.") * self.bridge.config.scale

    def _head(self, states: torch.Tensor) -> torch.Tensor:
        """Scores the answers with the rows that were inherited from BLIP, plus their trained correction."""
        config = self.decoder.config
        states = ACT2FN[config.hidden_act](_linear(states, self.weights, "head.transform.dense."))
        norm_weight = self.weights["head.transform.LayerNorm.weight"]
        norm_bias = self.weights["head.transform.LayerNorm.bias"]
        states = layer_norm(states, states.shape[1:], norm_weight, norm_bias, config.layer_norm_eps)

        correction = _linear(states, self.weights, "head.correction.") * states.shape[1] ** -0.5
        return _linear(states, self.weights, "head.inherited.") + correction


def _blip_stack(folder: Path) -> Any:
    return transformers.BlipTextModel.from_pretrained(folder, add_pooling_layer=False).float()
