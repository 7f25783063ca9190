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
_MAX_BYTES = 500  # No tokenizer then makes more than the 512 pieces that these models read.


def shorten(text: str, max_words: int) -> str:
    return " ".join(text.split()[:max_words]).encode()[:_MAX_BYTES].decode(errors="ignore")


def pool_patches(values: torch.Tensor, side: int | None) -> torch.Tensor:
    """... × (1 + n²) → ... × (1 + side²): the first value as it is, and the means over a coarser grid."""
    if side is None:
        return values
    own = int(values.shape[-1] ** 0.5)
    means = adaptive_avg_pool2d(values[..., 1:].reshape(-1, own, own), side).reshape(*values.shape[:-1], -1)
    return torch.cat([values[..., :1], means], dim=-1)


class VqaModel:
    def __init__(self, folder: str | Path) -> None:
        self.folder = folder = Path(folder)
        self.description = json.loads((folder / "dkd.json").read_bytes())
        self.answers = json.loads((folder / "answers.json").read_bytes())
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.extractor = None
        if (folder / "extractor").is_dir():
            kind, model = _EXTRACTORS[transformers.AutoConfig.from_pretrained(folder / "extractor").model_type]
            self.extractor = kind(getattr(transformers, model).from_pretrained(folder / "extractor"))
        networks: dict[str, Any] = {"lxmert": _Lxmert, "visualbert": _VisualBert, "vl-bert": _VlBert, "blip": _Blip}
        self.network = networks[self.description["architecture"]](folder)

    def answer(self, photograph: str | Path, question: str) -> str:
        if self.extractor is None:
            raise ValueError("This student was trained on stored features. Give them to `logits`.")
        (regions,) = self.extractor([read_photograph(Path(photograph))])
        return self.answers[int(self.logits(regions.features, regions.boxes, question).argmax())]

    @torch.no_grad()
    def logits(self, features: np.ndarray, boxes: np.ndarray, question: str) -> torch.Tensor:
        """One for each of `answers`. A box is (x1, y1, x2, y2), as shares of the image's width and height."""
        text = shorten(unicodedata.normalize("NFC", question), self.description["max_words"])
        ids = torch.tensor([self.tokenizer(text).input_ids])
        return self.network(ids, *(torch.tensor(one, dtype=torch.float32)[None] for one in (features, boxes)))[0]


def _text_encoder(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder / "text_encoder")
    options = {} if config.model_type == "distilbert" else {"add_pooling_layer": False}
    return transformers.AutoModel.from_pretrained(folder / "text_encoder", **options).float()


def _weights(path: Path) -> dict[str, torch.Tensor]:
    """Like the models, in fp32, whichever type they were exported in."""
    return {name: weight.float() for name, weight in load_file(path).items()}


def _linear(x: torch.Tensor, weights: dict[str, torch.Tensor], prefix: str) -> torch.Tensor:
    return linear(x, weights[f"{prefix}weight"], weights[f"{prefix}bias"])


class _Lxmert:
    def __init__(self, folder: Path) -> None:
        self.text_encoder = _text_encoder(folder) if (folder / "text_encoder").is_dir() else None
        self.projection = _weights(folder / "projection.safetensors") if self.text_encoder else {}
        place = folder / "lxmert" if self.text_encoder else folder
        self.model = transformers.LxmertForQuestionAnswering.from_pretrained(place).float()

    def __call__(self, ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        if self.text_encoder is None:
            return self.model(ids, features, boxes).question_answering_score
        words = self.text_encoder(ids).last_hidden_state
        words = _linear(words, self.projection, "") if self.projection else words
        _, (by_layer, _), _ = self.model.lxmert.encoder(words, None, features, boxes)
        return self.model.answer_head(self.model.lxmert.pooler(by_layer[-1]))


class _VisualBert:
    def __init__(self, folder: Path) -> None:
        self.model = transformers.VisualBertForQuestionAnswering.from_pretrained(folder).float()

    def __call__(self, ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.model(ids, torch.ones_like(ids), visual_embeds=features).logits


class _VlBert:
    def __init__(self, folder: Path) -> None:
        from .vl_bert import VlBertForQuestionAnswering

        self.model = VlBertForQuestionAnswering.from_pretrained(folder, attn_implementation="eager").float()

    def __call__(self, ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.model(ids, torch.ones_like(ids), self.model.see(features, boxes))[0]


class _Blip:
    def __init__(self, folder: Path) -> None:
        self.text_encoder, self.weights = _text_encoder(folder), _weights(folder / "linear_layers.safetensors")
        self.bridge, self.encoder, self.decoder = (
            transformers.BlipTextModel.from_pretrained(folder / part, add_pooling_layer=False).float()
            for part in ("bridge", "question_encoder", "answer_decoder")
        )

    def __call__(self, ids: torch.Tensor, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        weights, config = self.weights, self.decoder.config
        states = self.text_encoder(ids, output_hidden_states=True).hidden_states
        both = [layer_norm(one, one.shape[2:]) for one in (states[2 * (len(states) - 1) // 3], states[-1])]
        bridged = self.bridge(inputs_embeds=_linear(torch.cat(both, dim=2), weights, "enter."))[0]
        words = _linear(bridged, weights, "leave.") * self.bridge.config.scale
        patches = pool_patches(features.mT, self.encoder.config.patch_grid).mT
        question = self.encoder(inputs_embeds=words, encoder_hidden_states=patches)[0]
        x = self.decoder(torch.zeros_like(ids[:, :1]), encoder_hidden_states=question)[0][:, 0]
        x = ACT2FN[config.hidden_act](_linear(x, weights, "head.transform.dense."))
        norm = (weights[f"head.transform.LayerNorm.{name}"] for name in ("weight", "bias"))
        x = layer_norm(x, x.shape[1:], next(norm), next(norm), config.layer_norm_eps)
        return _linear(x, weights, "head.inherited.") + _linear(x, weights, "head.correction.") * x.shape[1] ** -0.5
