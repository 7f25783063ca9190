"""A frozen text encoder's column of the cache, which holds its output for each training question of one language."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.api import SEEDED, Assets, Column, Model, Preprocessor, Sample, Source, SplitStats, digest
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.batch import pack_questions, states_field
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.text import encode_text, to_packed_tokens
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.records import stats_without_arrays

_QUESTIONS_PER_BATCH = 128


def text_states_column_name(recipe: VqaRecipe, language: str) -> str:
    """Returns a name with a digest of the text encoder and its depth, so one cache can hold several encoders."""
    encoder_name = Path(str(recipe.student.text_encoder)).name
    return f"states-{digest([encoder_name, recipe.student.text_layers])[:6]}.{language}"


@dataclass
class TextStatesColumn(Column):
    """Stores the last hidden states of the student's text encoder, so that training never runs it."""

    is_reusable = True
    remedy = "Delete that one folder, and run `dkd cache RECIPE`: the teacher's work is kept."

    recipe: VqaRecipe
    corpus: Corpus
    language: str

    def __post_init__(self) -> None:
        self.name = text_states_column_name(self.recipe, self.language)
        self.needs = {text_column(self.language): ()}
        self.encoder_name = str(self.recipe.student.text_encoder)

    def settings(self) -> dict[str, Any]:
        return {"student.text_layers": self.recipe.student.text_layers}

    def sources(self, *, required: bool) -> dict[str, Source]:
        if self.encoder_name == SEEDED:
            return {}
        return {"student.text_encoder": Model(self.encoder_name).source(required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates each split's size. It tokenizes the training questions, since each token stores a state."""
        tokenizer = self._load_tokenizer()
        texts = self.corpus.texts(self.language, TRAIN)
        training_images = self.corpus.splits[TRAIN]
        num_tokens = 0
        for question in chain.from_iterable(training_images.values()):
            text = texts.get(question.key)
            if text:
                num_tokens += len(tokenizer.encode(shorten(text, self.recipe.data.max_words)))

        width = backbones.text_encoder_config(self.encoder_name).hidden_size
        bytes_per_token = width * np.dtype(self.recipe.cache.dtype).itemsize
        stats = stats_without_arrays(self.corpus)
        # A training sample is two members of a shard: its record, and the array of states.
        stats[TRAIN] = SplitStats(len(training_images), members=2, payload_bytes=num_tokens * bytes_per_token)
        return stats

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        encoder = None
        if split == TRAIN:
            encoder = backbones.load_text_encoder(self.encoder_name, self.recipe.student.text_layers)
            encoder = encoder.eval().to(device)
        return _TextStatesPreprocessor(encoder, self._load_tokenizer(), self.language)

    def _load_tokenizer(self) -> Tokenizer:
        return backbones.load_text_tokenizer(self.encoder_name).backend_tokenizer


@dataclass(frozen=True)
class _TextStatesPreprocessor(Preprocessor):
    encoder: Any
    """The text encoder, or None for an evaluation split, which stores no states and is scored like an export."""
    tokenizer: Tokenizer
    language: str

    def process(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Sample | None]:
        if self.encoder is None:
            return [Sample({}) for _ in records]
        return [self._encode_questions(record[text_column(self.language)]) for record in records]

    @torch.no_grad()
    def _encode_questions(self, texts: list[str | None]) -> Sample:
        """Returns a sample with the states of one image's questions end to end, and the row at which each starts.

        A question that has no text in this language has no rows.
        """
        input_ids = [self.tokenizer.encode(text).ids if text else [] for text in texts]
        lengths = [len(question_ids) for question_ids in input_ids]
        input_ids = [question_ids for question_ids in input_ids if question_ids]

        states = [torch.zeros(0, self.encoder.config.hidden_size)]  # This gives the shape if there is no question.
        for start in range(0, len(input_ids), _QUESTIONS_PER_BATCH):
            text = pack_questions(input_ids[start : start + _QUESTIONS_PER_BATCH]).to(self.encoder.device)
            states.append(to_packed_tokens(encode_text(self.encoder, text), text).cpu())

        field = states_field(self.language)
        starts = np.cumsum([0, *lengths]).tolist()
        return Sample({f"{field}_starts": starts}, {field: torch.cat(states).numpy()})
