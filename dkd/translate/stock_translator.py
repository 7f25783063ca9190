"""Runs a pretrained translation model as stock `transformers` does, so that it can be scored and timed."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from dkd.sdk.models.loading import load_generation_config
from dkd.sdk.scored_models import ModelInfo
from dkd.translate.search import TransformersSearch
from dkd.translate.seq2seq import Seq2Seq

_UNSET_MAX_LENGTH = 20
"""Older versions of `transformers` wrote this default into a model's files. It is too short to be meant."""


@dataclass(frozen=True)
class StockTranslator:
    """A `Predictor` for a T5, a Marian, an M2M-100, an NLLB or an mBART."""

    model: Seq2Seq
    search: TransformersSearch

    @classmethod
    def load(
        cls, model: Seq2Seq, device: torch.device, dtype: torch.dtype, beam: int, length_penalty: float | None = None
    ) -> Self:
        """Loads the model. Without a `length_penalty`, it has that of its own settings."""
        max_length = load_generation_config(model.name).max_length
        if max_length and max_length > _UNSET_MAX_LENGTH:
            model = replace(model, max_length=max_length)

        search = model.transformers_search(device, beam, dtype)
        # Stock transformers does not use TF32, and neither does the student that this model is compared with.
        return cls(model, replace(search, length_penalty=length_penalty, uses_tf32=False))

    @property
    def info(self) -> ModelInfo:
        info = ModelInfo.of(self.search.model, self.model.name)
        return replace(info, runtime=f"{info.runtime}, beam {self.search.beam}")

    def predict(self, records: Sequence[dict[str, Any]], counts: Counter[str]) -> list[str]:
        """Translates each record's source. A faulty translation is tallied in `counts`, and is scored as it is."""
        translations = self.model.translate(self.search, [record["source"] for record in records], counts)
        return [unicodedata.normalize("NFC", translation.text) for translation in translations]
