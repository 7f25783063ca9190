"""The column of the text encoder's outputs for one side of the training pairs, which NST compares the student with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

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

    is_reusable = True

    recipe: TranslationRecipe
    side: str

    def __post_init__(self) -> None:
        self.name = outputs_name(self.recipe, self.side)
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
        return ["a text encoder's outputs for all its tokens", teacher, self.settings()]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        return released.AlignedOutputs.of(stored, self.recipe, device)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates the column's size from the pairs' stored sizes. A sample has two files: its record and an array."""
        cache = self.recipe.cache
        sizes = PairSizes.load(assets[self.pairs_name])

        token_ratio = self._teacher_tokens_per_student_token(assets[self.pairs_name])

        value_count = 0.0
        if cache.store == "embeddings":
            value_count = token_ratio * sizes.token_count(self.side) * sizes.encoder_width
        elif cache.store == "matrices":
            length_counts = sizes.length_counts[self.side]
            # The upper triangle of a matrix, with its diagonal, has length × (length + 1) / 2 values.
            value_count = sum(count * length * (length + 1) // 2 for length, count in length_counts.items())
            value_count *= token_ratio**2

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


class TextTeacher(ReusingPreprocessor[str, np.ndarray]):
    """Runs the text encoder on one side of each pair.

    The teacher reads a sentence with its own tokenizer, and the array covers all its tokens, so it serves any student.
    The record says which of them line up with this student's.
    """

    def __init__(self, encoder: SentenceEncoder, side: str, store: str) -> None:
        self.encoder = encoder
        self.side = side
        self.store = store
        self.array_name = teacher_array_name(side, store)

    def inputs(self, records: Sequence[PairRecord]) -> list[list[str]]:
        return [[record[self.side].strip()] for record in records]

    def key(self, teacher_input: str) -> object:
        return self.encoder.key(teacher_input)

    def compute(self, inputs: Sequence[str], counts: Counter[str]) -> list[np.ndarray]:
        sentences = self.encoder.tokenize(inputs)
        return self.encoder.encode(sentences, positions=[range(len(token_ids)) for token_ids in sentences])

    def samples(
        self, records: Sequence[PairRecord], outputs: Sequence[Sequence[np.ndarray]], counts: Counter[str]
    ) -> list[Sample | None]:
        sentences = self.encoder.align([text for (text,) in self.inputs(records)], counts)

        samples: list[Sample | None] = []
        for sentence, (array,) in zip(sentences, outputs, strict=True):
            record = {unaligned_key(self.side): sentence.unaligned_positions}
            if sentence.teacher_positions != list(range(len(sentence.teacher_ids))):
                record[teacher_positions_key(self.side)] = sentence.teacher_positions
                counts["sentences whose matrix is approximate for this student's tokens"] += self.store == "matrices"
            samples.append(Sample(record, {self.array_name: array}))
        return samples

    def outputs(self, sample: Sample) -> list[np.ndarray]:
        """Returns the sample's one array, which may be named after the other side."""
        return list(sample.arrays.values())
