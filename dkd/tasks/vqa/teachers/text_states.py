"""A frozen text encoder's column of the cache, which holds its output for each training question of one language."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.api import (
    SEEDED,
    Assets,
    Column,
    EarlierOutputs,
    Model,
    Preprocessor,
    Progress,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    digest,
)
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.batch import pack_questions, states_field
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.text import encode_text, to_packed_tokens
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.records import stats_without_arrays
from dkd.tasks.vqa.teachers.released import ReleasedTextStates, has_same_models

_QUESTIONS_PER_BATCH = 128


def text_states_column_name(recipe: VqaRecipe, language: str) -> str:
    """Returns a name with a digest of the text encoder and its depth, so one cache can hold several encoders."""
    encoder_name = Path(str(recipe.student.text_encoder)).name
    return f"states-{digest([encoder_name, recipe.student.text_layers])[:6]}.{language}"


@dataclass
class TextStatesColumn(Column):
    """Stores the last hidden states of the student's text encoder, so that training never runs it."""

    unit = "images"
    routine_counts = ("questions",)
    is_reusable = True

    recipe: VqaRecipe
    corpus: Corpus
    language: str

    def __post_init__(self) -> None:
        self.name = text_states_column_name(self.recipe, self.language)
        self.title = f"Encoded questions in {self.language}"
        self.needs = {text_column(self.language): ()}
        self.encoder_name = str(self.recipe.student.text_encoder)

    def settings(self) -> dict[str, Any]:
        return {"student.text_layers": self.recipe.student.text_layers}

    def sources(self, *, required: bool) -> dict[str, Source]:
        if self.encoder_name == SEEDED:
            return {}
        return {"student.text_encoder": Model(self.encoder_name).source(required=required)}

    def teacher_identity(self, device: torch.device) -> object:
        """Returns the encoder and its depth. The language has no part, since equal texts have equal states."""
        source_digests = [source.digest for source in self.sources(required=True).values()]
        return ["a question's text states", self.settings(), source_digests]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        if stored.name.startswith("states-") and has_same_models(stored, self):
            return ReleasedTextStates(stored, _states_in)
        return None

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates each split's size. It tokenizes the training questions, since each token stores a state."""
        tokenizer = self.load_tokenizer()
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
        return _TextStatesPreprocessor(self, device, is_training=split == TRAIN)

    def load_tokenizer(self) -> Tokenizer:
        return backbones.load_text_tokenizer(self.encoder_name).backend_tokenizer


@dataclass
class _TextStatesPreprocessor(ReusingPreprocessor[str, np.ndarray]):
    """Stores the states of each image's questions end to end, and the row at which each starts."""

    column: TextStatesColumn
    device: torch.device
    is_training: bool
    """An evaluation split stores no states, and is scored like an export."""

    def inputs(self, records: Sequence[ImageRecord]) -> list[list[str]]:
        if not self.is_training:
            return [[] for _ in records]
        return [[text for text in record[text_column(self.column.language)] if text] for record in records]

    @cached_property
    def _encoder(self) -> Any:
        encoder = backbones.load_text_encoder(self.column.encoder_name, self.column.recipe.student.text_layers)
        return encoder.eval().to(self.device)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self.column.load_tokenizer()

    @cached_property
    def _width(self) -> int:
        return backbones.text_encoder_config(self.column.encoder_name).hidden_size

    @torch.no_grad()
    def compute(self, inputs: Sequence[str], counts: Counter[str]) -> list[np.ndarray]:
        states = []
        for start in range(0, len(inputs), _QUESTIONS_PER_BATCH):
            input_ids = [self._tokenizer.encode(text).ids for text in inputs[start : start + _QUESTIONS_PER_BATCH]]
            text = pack_questions(input_ids).to(self._encoder.device)
            token_states = to_packed_tokens(encode_text(self._encoder, text), text).cpu()  # [tokens, width]
            states += [rows.numpy() for rows in token_states.split([len(question) for question in input_ids])]
            Progress.moved()
        return states

    def samples(
        self, records: Sequence[ImageRecord], outputs: Sequence[Sequence[np.ndarray]], counts: Counter[str]
    ) -> list[Sample | None]:
        if not self.is_training:
            return [Sample({}) for _ in records]
        return [self._build_sample(record, states) for record, states in zip(records, outputs, strict=True)]

    def _build_sample(self, record: ImageRecord, states: Sequence[np.ndarray]) -> Sample:
        """Builds one image's sample. A question that has no text in this language has no rows."""
        language = self.column.language
        remaining_states = iter(states)
        lengths = [len(next(remaining_states)) if text else 0 for text in record[text_column(language)]]
        starts = np.cumsum([0, *lengths]).tolist()

        no_states = np.zeros((0, self._width), np.float32)  # This gives the shape if there is no question.
        field = states_field(language)
        return Sample({f"{field}_starts": starts}, {field: np.concatenate([no_states, *states])})

    def outputs(self, sample: Sample) -> list[np.ndarray]:
        return _states_in(sample)


def _states_in(sample: Sample) -> list[np.ndarray]:
    """Returns the states of each question that has any, from a training sample in any language."""
    ((field, states),) = sample.arrays.items()
    return [states[start:stop] for start, stop in pairwise(sample.record[f"{field}_starts"]) if start < stop]
