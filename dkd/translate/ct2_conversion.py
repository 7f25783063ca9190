"""Converts a `transformers` translator to CTranslate2."""

import json
from pathlib import Path
from typing import Any

import torch
from ctranslate2.converters import TransformersConverter
from ctranslate2.converters.transformers import BartLoader, register_loader

from dkd.sdk.models.exports import DESCRIPTION
from dkd.translate.line_translator import Description


@register_loader("MarianConfig")
class _MarianLoader(BartLoader):
    """The stock one starts the decoder from zeros in place of the padding's row, which fine-tuning changes."""

    architecture_name = "MarianMTModel"

    def get_model_spec(self, model: Any) -> Any:
        if not model.config.share_encoder_decoder_embeddings:
            raise ValueError("its encoder and decoder each have a vocabulary")
        model.config.normalize_before = False
        model.config.normalize_embedding = False
        return super().get_model_spec(model)

    def set_config(self, config: Any, model: Any, tokenizer: Any) -> None:
        config.eos_token = tokenizer.eos_token
        config.unk_token = tokenizer.unk_token
        config.decoder_start_token = tokenizer.convert_ids_to_tokens(model.config.decoder_start_token_id)


class _Converter(TransformersConverter):
    def __init__(self, source: Path, positions: int | None) -> None:
        super().__init__(str(source))
        self.positions = positions

    def load_model(self, *arguments: Any, **options: Any) -> Any:
        model = super().load_model(*arguments, **options | {"dtype": torch.float32, "weights_only": True})
        if model.config.model_type == "m2m_100":
            # The stock converter starts positions at 2. transformers starts them after the padding id, which was 0 in
            # students of format 1 caches.
            for stack in (model.model.encoder, model.model.decoder):
                table = stack.embed_positions
                table.offset = model.config.pad_token_id + 1
                table.weights = table.weights[: self.positions and table.offset + self.positions]
        return model


def convert(source: Path, target: Path, quantization: str, positions: int | None = None) -> None:
    """It keeps so many `positions`, or all. It raises `ValueError` for a model that CTranslate2 does not take."""
    _Converter(source, positions).convert(str(target), quantization=quantization)
    if (source / DESCRIPTION).exists() and len(Description.of(source).targets) > 1:  # Each request names its language.
        config = json.loads((target / "config.json").read_bytes()) | {"decoder_start_token": None}
        (target / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
