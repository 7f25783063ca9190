"""The column of the text encoder's outputs for one side of the training pairs, which NST compares the student with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import (
    SEEDED,
    Assets,
    Column,
    EarlierOutputs,
    Model,
    Preprocessor,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    open_column,
)
from dkd.tasks.translation.columns import outputs_name, pairs_name
from dkd.tasks.translation.data.batch import teacher_array_name, teacher_positions_key, unaligned_key
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import released
from dkd.tasks.translation.teachers.pair_sizes import PairSizes
from dkd.tasks.translation.teachers.sentence_encoder import SentenceEncoder
from dkd.tasks.translation.teachers.text_encoder import seeded_settings

_NPY_HEADER_BYTES = 128
_PAIRS_TO_MEASURE = 1000


def nst_sides(recipe: TranslationRecipe) -> list[str]:
    """Returns the sides of a pair that NST is applied to, which are those that the student's encoder reads."""
    if not recipe.loss.nst:
        return []
    return ["source", "target"] if recipe.student.bidirectional else ["source"]


@dataclass
class OutputsColumn(Column):
    """Holds each sentence's token states, or the upper triangle of their selectivity matrix, as `cache.store` says."""

    unit = "sentences"
    is_reusable = True

    recipe: TranslationRecipe
    side: str

    def __post_init__(self) -> None:
        self.name = outputs_name(self.recipe, self.side)
        self.title = f"The teacher's states for the {self.side} side"
        self.pairs_name = pairs_name(self.recipe)
        self.needs = {self.pairs_name: ()}

    def settings(self) -> dict[str, Any]:
        return {"cache.store": self.recipe.cache.store, "teacher.precision": self.recipe.teacher.precision}

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns no sources. This column's fingerprint includes the pairs', which covers the teacher and corpus."""
        return {}

    def format_version(self) -> int:
        """Returns 2. Version 1 held the outputs of only those tokens that lined up with one of the student's."""
        return 2

    def teacher_identity(self, device: torch.device) -> object:
        """Returns what shapes a sentence's output. The side is no part of it, nor is the student."""
        name = str(self.recipe.teacher.model)
        teacher = seeded_settings(self.recipe) if name == SEEDED else Model(name).source(required=True).digest
        return ["a text encoder's outputs", teacher, self.settings()]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        return released.AlignedOutputs.of(stored, self.recipe, device)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates the column's size from the pairs' stored sizes. A sample has two files: its record and an array."""
        cache = self.recipe.cache
        sizes = PairSizes.load(assets[self.pairs_name])

        value_count = 0.0
        if cache.store == "embeddings":
            token_ratio = self._teacher_tokens_per_student_token(assets[self.pairs_name])
            value_count = token_ratio * sizes.token_count(self.side) * sizes.encoder_width
        elif cache.store == "matrices":
            length_counts = sizes.length_counts[self.side]
            # The upper triangle of a matrix, with its diagonal, has length × (length + 1) / 2 values.
            value_count = sum(count * length * (length + 1) // 2 for length, count in length_counts.items())

        estimated_bytes = round(value_count) * np.dtype(cache.dtype).itemsize + sizes.pair_count() * _NPY_HEADER_BYTES
        return {self.recipe.data.train: SplitStats(sizes.pair_count(), members=2, payload_bytes=estimated_bytes)}

    def _teacher_tokens_per_student_token(self, pairs_assets: Path) -> float:
        """Compares the two tokenizers on the first pairs. The pairs' sizes count the student's tokens."""
        pairs = open_column(pairs_assets.parent)
        if not pairs.is_finished:  # A cache of format 1 is being repaired, and has the student's tokens.
            return 1
        records = list(islice(pairs.records(self.recipe.data.train), _PAIRS_TO_MEASURE))
        encoder = SentenceEncoder(self.recipe, pairs_assets, torch.device("cpu"))
        teacher_ids = encoder.tokenize([record[self.side].strip() for record in records])
        return sum(map(len, teacher_ids)) / sum(len(record[f"{self.side}_ids"]) for record in records)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        encoder = SentenceEncoder(self.recipe, assets[self.pairs_name], device)
        if released.is_released_folder(assets[self.name]):
            return released.AlignedTextTeacher(encoder, self.side)
        return TextTeacher(encoder, self.side, self.recipe.cache.store)


class _Sentence(NamedTuple):
    text: str
    positions: list[int] | None = None
    """The teacher's tokens that the output is to cover, if not all."""


class TextTeacher(ReusingPreprocessor[_Sentence, np.ndarray]):
    """Runs the text encoder on one side of each pair. It reads a sentence with its own tokenizer.

    Embeddings cover all the teacher's tokens, so they serve any student, and the record says which line up with this
    student's. A matrix is normalized over its tokens, so that of fewer tokens cannot be cut out of it. It covers just
    the tokens that line up, and is computed again for a student whose tokens line up otherwise.
    """

    def __init__(self, encoder: SentenceEncoder, side: str, store: str) -> None:
        self.encoder = encoder
        self.side = side
        self.stores_matrices = store == "matrices"
        self.array_name = teacher_array_name(side, store)

    def inputs(self, records: Sequence[PairRecord]) -> list[list[_Sentence]]:
        texts = self._texts(records)
        if not self.stores_matrices:
            return [[_Sentence(text)] for text in texts]
        return [
            [_Sentence(text, None if aligned.is_whole else aligned.teacher_positions)]
            for text, aligned in zip(texts, self.encoder.align(texts, Counter()), strict=True)
        ]

    def key(self, teacher_input: _Sentence) -> object:
        return self.encoder.key(teacher_input.text, teacher_input.positions)

    def compute(self, inputs: Sequence[_Sentence], counts: Counter[str]) -> list[np.ndarray]:
        token_ids = self.encoder.tokenize([sentence.text for sentence in inputs])
        positions = [
            range(len(sentence_ids)) if sentence.positions is None else sentence.positions
            for sentence, sentence_ids in zip(inputs, token_ids, strict=True)
        ]
        return self.encoder.encode(token_ids, positions)

    def samples(
        self, records: Sequence[PairRecord], outputs: Sequence[Sequence[np.ndarray]], counts: Counter[str]
    ) -> list[Sample | None]:
        sentences = self.encoder.align(self._texts(records), counts)

        samples: list[Sample | None] = []
        for sentence, (array,) in zip(sentences, outputs, strict=True):
            record = {unaligned_key(self.side): sentence.unaligned_positions}
            if not sentence.is_whole and not self.stores_matrices:
                record[teacher_positions_key(self.side)] = sentence.teacher_positions
            samples.append(Sample(record, {self.array_name: array}))
        return samples

    def outputs(self, sample: Sample) -> list[np.ndarray]:
        """Returns the sample's one array, which may be named after the other side."""
        return list(sample.arrays.values())

    def _texts(self, records: Sequence[PairRecord]) -> list[str]:
        return [record[self.side].strip() for record in records]
