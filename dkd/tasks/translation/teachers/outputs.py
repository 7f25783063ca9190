"""The column of the text encoder's outputs for one side of the training pairs, which NST compares the student with."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.api import Assets, Column, Packing, Preprocessor, Sample, Source, SplitStats, by_length, pad_sequences
from dkd.tasks.translation.columns import outputs_name, pairs_name
from dkd.tasks.translation.data.batch import teacher_array_name, unaligned_key
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.losses import selectivity
from dkd.tasks.translation.models.vocabulary import Vocabulary, align
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders
from dkd.tasks.translation.teachers.pair_sizes import PairSizes
from dkd.tasks.translation.teachers.text_encoder import teacher_encoder, teacher_tokenizer

_NPY_HEADER_BYTES = 128


def nst_sides(recipe: TranslationRecipe) -> list[str]:
    """Returns the sides of a pair that NST is applied to, which are those that the student's encoder reads."""
    if not recipe.loss.nst:
        return []
    return ["source", "target"] if recipe.student.bidirectional else ["source"]


@dataclass
class OutputsColumn(Column):
    """Holds each sentence's token states, or the upper triangle of their selectivity matrix, as `cache.store` says."""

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

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates the column's size from the pairs' stored sizes. A sample has two files: its record and an array."""
        cache = self.recipe.cache
        sizes = PairSizes.load(assets[self.pairs_name])

        value_count = 0
        if cache.store == "embeddings":
            value_count = sizes.token_count(self.side) * sizes.encoder_width
        elif cache.store == "matrices":
            length_counts = sizes.length_counts[self.side]
            # The upper triangle of a matrix, with its diagonal, has length × (length + 1) / 2 values.
            value_count = sum(count * length * (length + 1) // 2 for length, count in length_counts.items())

        estimated_bytes = value_count * np.dtype(cache.dtype).itemsize + sizes.pair_count() * _NPY_HEADER_BYTES
        return {self.recipe.data.train: SplitStats(sizes.pair_count(), members=2, payload_bytes=estimated_bytes)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return TextTeacher(self.recipe, self.side, assets[self.pairs_name], device)


class TextTeacher(Preprocessor):
    """Runs the text encoder on one side of each pair.

    The teacher reads a sentence with its own tokenizer. Its outputs are kept for the tokens that line up with one of
    the student's, and the record lists the student's tokens that have no output.
    """

    def __init__(self, recipe: TranslationRecipe, side: str, assets: Path, device: torch.device) -> None:
        self.side = side
        self.device = device
        self.store = recipe.cache.store
        self.batch_tokens = recipe.teacher.batch_tokens

        self.student_tokenizer = Vocabulary.load(assets).tokenizer
        self.teacher_tokenizer = teacher_tokenizer(recipe, assets)
        self.unknown_id = encoders.unknown_id(self.teacher_tokenizer)
        self.encoder = teacher_encoder(recipe, assets, device)

        max_tokens = self.encoder.max_tokens()
        if math.isfinite(max_tokens):
            self.teacher_tokenizer.enable_truncation(int(max_tokens))

    def process(self, records: Sequence[PairRecord], counts: Counter[str]) -> list[Sample | None]:
        """Returns a sample for each pair: the student's unaligned positions, and the teacher's outputs for the rest.

        `counts` tallies the tokens that the teacher does not know, and the sentences that it reads only in part.
        """
        if self.store == "text":
            return [Sample({}) for _ in records]

        texts = [record[self.side].strip() for record in records]
        student_encodings = self.student_tokenizer.encode_batch(texts)
        teacher_encodings = self.teacher_tokenizer.encode_batch(texts)

        samples = []
        sentences = []
        aligned_positions = []
        for student_encoding, teacher_encoding in zip(student_encodings, teacher_encodings, strict=True):
            alignment = align(student_encoding, teacher_encoding)  # From the student's positions to the teacher's.
            unaligned = [position for position in range(len(student_encoding)) if position not in alignment]
            samples.append(Sample({unaligned_key(self.side): unaligned}))
            aligned_positions.append(list(alignment.values()))

            token_ids = teacher_encoding.ids
            sentences.append(token_ids)
            counts["tokens that the teacher does not know"] += token_ids.count(self.unknown_id)
            counts["sentences that are too long for the teacher to read whole"] += bool(teacher_encoding.overflowing)

        # The teacher now runs on batches of similar length, and each output is added to its sample.
        for indices in by_length([len(token_ids) for token_ids in sentences], self.batch_tokens):
            batch_sentences = [sentences[index] for index in indices]
            batch_positions = [aligned_positions[index] for index in indices]
            for index, array in zip(indices, self._encode(batch_sentences, batch_positions), strict=True):
                samples[index].arrays[teacher_array_name(self.side, self.store)] = array
        return list(samples)

    @torch.inference_mode()
    def _encode(self, sentences: list[list[int]], aligned_positions: list[list[int]]) -> Iterator[np.ndarray]:
        """Runs the encoder on one batch, and yields each sentence's array for its `aligned_positions`.

        The array is the states at those positions, [aligned_tokens, width]. Under `cache.store=matrices`, it is the
        flattened upper triangle of their selectivity matrix, which is symmetric.
        """
        input_ids, attention_mask = pad_sequences(sentences)
        positions, _ = pad_sequences(aligned_positions)
        lengths = [len(sentence_positions) for sentence_positions in aligned_positions]

        hidden_states = self.encoder(input_ids.to(self.device), attention_mask.to(self.device))
        rows = torch.arange(len(sentences), device=self.device)[:, None]
        hidden_states = hidden_states[rows, positions.to(self.device)].float()  # [sentences, aligned_tokens, width]

        if self.store == "matrices":
            packing = Packing.of(lengths).to(self.device)
            matrices = selectivity(packing.from_grid(hidden_states), packing)  # [sentences, tokens, tokens]
            for matrix, length in zip(matrices.cpu().numpy(), lengths, strict=True):
                yield matrix[np.triu_indices(length)]
        else:
            for states, length in zip(hidden_states.cpu().numpy(), lengths, strict=True):
                yield states[:length]
