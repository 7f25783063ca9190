"""A frozen text encoder's column of the cache: its output for each training question of one language."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.config.recipe import SEEDED
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.tasks.vqa.data.batch import pack, states_field
from dkd.tasks.vqa.data.columns import shorten, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.network import encode
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe

_QUESTIONS_AT_A_TIME = 128


def column_name(recipe: VqaRecipe, language: str) -> str:
    encoder = [Path(str(recipe.student.text_encoder)).name, recipe.student.text_layers]
    return f"states-{digests.of_values(encoder)[:6]}.{language}"


@dataclass
class TextStatesColumn(Column):
    is_reusable = True
    remedy = "Delete that one folder, and run `dkd cache RECIPE`: the teacher's work is kept."

    recipe: VqaRecipe
    corpus: Corpus
    language: str

    def __post_init__(self) -> None:
        self.model, self.layers = str(self.recipe.student.text_encoder), self.recipe.student.text_layers
        self.name = column_name(self.recipe, self.language)
        self.needs = {text_column(self.language): ()}

    def settings(self) -> dict[str, Any]:
        return {"student.text_layers": self.layers}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {} if self.model == SEEDED else {"student.text_encoder": hub.source(self.model, required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        tokenizer, texts = self._tokenizer(), self.corpus.texts(self.language, TRAIN)
        asked = (texts.get(question.key) for image in self.corpus.splits[TRAIN].values() for question in image)
        tokens = sum(len(tokenizer.encode(shorten(text, self.recipe.data.max_words))) for text in asked if text)
        width = backbones.load_text_encoder(self.model, 1).config.hidden_size
        each = width * np.dtype(self.recipe.cache.dtype).itemsize
        stats = {split: SplitStats(len(images), 1, 0) for split, images in self.corpus.splits.items()}
        return stats | {TRAIN: SplitStats(stats[TRAIN].records, 2, tokens * each)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        encoder = backbones.load_text_encoder(self.model, self.layers).eval().to(device) if split == TRAIN else None
        return _Encoder(encoder, self._tokenizer(), self.language)

    def _tokenizer(self) -> Tokenizer:
        return backbones.load_tokenizer(self.model).backend_tokenizer


@dataclass(frozen=True)
class _Encoder(Preprocessor):
    encoder: Any
    """None for the evaluation splits, which are scored as the export would be."""
    tokenizer: Tokenizer
    language: str

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [self._sample(record[text_column(self.language)]) if self.encoder else Sample({}) for record in records]

    @torch.no_grad()
    def _sample(self, texts: list[str | None]) -> Sample:
        ids = [self.tokenizer.encode(text).ids if text else [] for text in texts]
        asked, states = [question for question in ids if question], [torch.zeros(0, self.encoder.config.hidden_size)]
        for start in range(0, len(asked), _QUESTIONS_AT_A_TIME):
            text = pack(asked[start : start + _QUESTIONS_AT_A_TIME]).to(self.encoder.device)
            states.append(encode(self.encoder, text).flatten(0, 1)[text.at].cpu())
        name, starts = states_field(self.language), np.cumsum([0, *map(len, ids)]).tolist()
        return Sample({f"{name}_starts": starts}, {name: torch.cat(states).numpy()})
