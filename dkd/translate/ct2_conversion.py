"""Converts a `transformers` translator to CTranslate2."""

import json
from pathlib import Path
from typing import Any

import torch
from ctranslate2.converters import TransformersConverter
from ctranslate2.converters.transformers import BartLoader, register_loader

from dkd.errors import first_line
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic_write
from dkd.reporting.progress import log
from dkd.sdk.models import hub
from dkd.translate.line_translator import TranslatorExport

_CONVERSIONS = "ctranslate2-2"
"""The folder, in dkd's cache on this machine, that keeps converted teachers. Raise its number if conversion changes."""


@register_loader("MarianConfig")
class _MarianLoader(BartLoader):
    """Converts a Marian model so that its decoder starts from the embedding of its start token.

    CTranslate2's own loader starts it from zeros. That is right only until fine-tuning changes the padding's row.
    """

    architecture_name = "MarianMTModel"

    def get_model_spec(self, model: Any) -> Any:
        if not model.config.share_encoder_decoder_embeddings:
            raise ValueError("its encoder and decoder each have a vocabulary")
        # BART's loader reads these two settings, which a Marian's configuration may lack.
        model.config.normalize_before = False
        model.config.normalize_embedding = False
        return super().get_model_spec(model)

    def set_config(self, config: Any, model: Any, tokenizer: Any) -> None:
        config.eos_token = tokenizer.eos_token
        config.unk_token = tokenizer.unk_token
        config.decoder_start_token = tokenizer.convert_ids_to_tokens(model.config.decoder_start_token_id)


class _Converter(TransformersConverter):
    """Converts from fp32 without running any pickled code, and gives M2M-100 the positions that `transformers` does."""

    def __init__(self, source: Path, max_positions: int | None) -> None:
        super().__init__(str(source))
        self.max_positions = max_positions

    def load_model(self, *arguments: Any, **options: Any) -> Any:
        """Loads the model to convert. An M2M-100's table of positions is cut to `max_positions`, if that is set."""
        options |= {"dtype": torch.float32, "weights_only": True}
        model = super().load_model(*arguments, **options)
        if model.config.model_type != "m2m_100":
            return model

        # The stock converter starts positions at 2. transformers starts them after the padding id, which was 0 in
        # students of format 1 caches.
        for stack in (model.model.encoder, model.model.decoder):
            positions = stack.embed_positions
            positions.offset = model.config.pad_token_id + 1
            if self.max_positions is not None:
                positions.weights = positions.weights[: positions.offset + self.max_positions]
        return model


def convert(source: Path, target: Path, quantization: str, max_positions: int | None = None) -> None:
    """Converts the model in `source` into the folder `target`, with its first `max_positions` positions or with all.

    Raises `ValueError` for a model that CTranslate2 does not take.
    """
    _Converter(source, max_positions).convert(str(target), quantization=quantization)

    if TranslatorExport.exists_in(source) and len(TranslatorExport.of(source).targets) > 1:
        # A student that writes several languages has no single start token: each request names its language.
        config_file = target / "config.json"
        config = json.loads(config_file.read_bytes())
        config["decoder_start_token"] = None
        config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def convert_once(name: str, quantization: str) -> Path | None:
    """Returns the folder of a pretrained model's conversion, which is made once on each machine.

    Returns None, and logs why, for a model that CTranslate2 does not take.
    """
    digest = hub.source(name, required=True).digest
    folder = digests.user_cache_folder() / _CONVERSIONS / f"{digest}-{quantization}"

    with locked(folder.parent, wait=True):
        try:
            if not folder.exists():
                with atomic_write(folder) as scratch:
                    convert(hub.locate(name), scratch, quantization)
        except ValueError as error:
            log.info(f"CTranslate2 does not take {name} ({first_line(error)}), so transformers runs it.")
            return None
    return folder
