"""A frozen text encoder's part of the cache: its output for each training question of one language."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd import digests, hub
from dkd.recipe import SEEDED
from dkd.task import Annotator, Assets, Part, Record, Sample, Source, Survey
from dkd.tasks.vqa import models
from dkd.tasks.vqa.batch import pack, states_field
from dkd.tasks.vqa.corpus import Corpus
from dkd.tasks.vqa.network import encode
from dkd.tasks.vqa.parts import shorten, text_part
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe

_QUESTIONS_AT_A_TIME = 128


def part_name(recipe: VqaRecipe, language: str) -> str:
    encoder = [Path(str(recipe.student.text_encoder)).name, recipe.student.text_layers]
    return f"states-{digests.of_values(encoder)[:6]}.{language}"


@dataclass
class TextStatesPart(Part):
    runs_teacher = True
    remedy = "Delete that one folder, and run `dkd cache RECIPE`: the teacher's work is kept."

    recipe: VqaRecipe
    corpus: Corpus
    language: str

    def __post_init__(self) -> None:
        self.model, self.layers = str(self.recipe.student.text_encoder), self.recipe.student.text_layers
        self.name = part_name(self.recipe, self.language)
        self.needs = {text_part(self.language): ()}

    def settings(self) -> dict[str, Any]:
        return {"student.text_layers": self.layers}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {} if self.model == SEEDED else {"student.text_encoder": hub.source(self.model, required=required)}

    def survey(self, assets: Assets) -> dict[str, Survey]:
        tokenizer, texts = self._tokenizer(), self.corpus.texts(self.language, TRAIN)
        asked = (texts.get(question.key) for image in self.corpus.splits[TRAIN].values() for question in image)
        tokens = sum(len(tokenizer.encode(shorten(text, self.recipe.data.max_words))) for text in asked if text)
        each = models.load_text_encoder(self.model, 1).config.hidden_size * np.dtype(self.recipe.cache.dtype).itemsize
        surveys = {split: Survey(len(images), 1, 0) for split, images in self.corpus.splits.items()}
        return surveys | {TRAIN: Survey(surveys[TRAIN].records, 2, tokens * each)}

    def annotator(self, split: str, assets: Assets, device: torch.device) -> Annotator:
        encoder = models.load_text_encoder(self.model, self.layers).eval().to(device) if split == TRAIN else None
        return _Encoder(encoder, self._tokenizer(), self.language)

    def _tokenizer(self) -> Tokenizer:
        return models.load_tokenizer(self.model).backend_tokenizer


@dataclass(frozen=True)
class _Encoder(Annotator):
    encoder: Any
    """None for the evaluation splits, which are scored as the export would be."""
    tokenizer: Tokenizer
    language: str

    def annotate(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [self._sample(record[text_part(self.language)]) if self.encoder else Sample({}) for record in records]

    @torch.no_grad()
    def _sample(self, texts: list[str | None]) -> Sample:
        ids = [self.tokenizer.encode(text).ids if text else [] for text in texts]
        asked, states = [question for question in ids if question], [torch.zeros(0, self.encoder.config.hidden_size)]
        for start in range(0, len(asked), _QUESTIONS_AT_A_TIME):
            text = pack(asked[start : start + _QUESTIONS_AT_A_TIME]).to(self.encoder.device)
            states.append(encode(self.encoder, text).flatten(0, 1)[text.at].cpu())
        name, starts = states_field(self.language), np.cumsum([0, *map(len, ids)]).tolist()
        return Sample({f"{name}_starts": starts}, {name: torch.cat(states).numpy()})
