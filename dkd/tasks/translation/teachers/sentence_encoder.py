"""Runs the text encoder on sentences, and lines its tokens up with the student's."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.api import SEEDED, Packing, Progress, by_length, deferred_init, digest, pad_sequences
from dkd.tasks.translation.losses import selectivity
from dkd.tasks.translation.models.vocabulary import Vocabulary, align
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders
from dkd.tasks.translation.teachers.text_encoder import teacher_encoder, teacher_tokenizer


class AlignedSentence(NamedTuple):
    """Says how the teacher's tokens of one sentence line up with the student's."""

    teacher_ids: list[int]
    teacher_positions: list[int]
    """The teacher's position for each of the student's tokens that lines up with one."""
    unaligned_positions: list[int]
    """The student's positions that line up with none."""

    @property
    def is_whole(self) -> bool:
        """Whether each of the teacher's tokens lines up with one of the student's."""
        return self.teacher_positions == list(range(len(self.teacher_ids)))


class SentenceEncoder:
    """The text encoder with its tokenizer. Its weights are loaded only when it first encodes a sentence."""

    def __init__(self, recipe: TranslationRecipe, assets: Path, device: torch.device) -> None:
        """`assets` is the folder of the pairs' assets."""
        self.recipe = recipe
        self.assets = assets
        self.device = device

    def key(self, text: str, positions: list[int] | None = None) -> object:
        """Returns what the output for a sentence's `positions` is known by. None stands for all its tokens."""
        return [self._seeded_tokenizer_digest, text, positions]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]

    def align(self, texts: Sequence[str], counts: Counter[str]) -> list[AlignedSentence]:
        """Has the teacher and the student tokenize each text, and lines the tokens up.

        `counts` tallies the tokens that the teacher does not know, and the sentences that it reads only in part.
        """
        student_encodings = self._student_tokenizer.encode_batch(texts)
        teacher_encodings = self._tokenizer.encode_batch(texts)

        sentences = []
        for student_encoding, teacher_encoding in zip(student_encodings, teacher_encodings, strict=True):
            alignment = align(student_encoding, teacher_encoding)  # From the student's positions to the teacher's.
            unaligned = [position for position in range(len(student_encoding)) if position not in alignment]
            token_ids = teacher_encoding.ids
            sentences.append(AlignedSentence(token_ids, list(alignment.values()), unaligned))

            counts["tokens that the teacher does not know"] += token_ids.count(self._unknown_id)
            counts["sentences that are too long for the teacher to read whole"] += bool(teacher_encoding.overflowing)
        return sentences

    def encode(self, sentences: Sequence[list[int]], positions: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Runs the encoder on batches of similar length, and returns each sentence's array for its `positions`.

        The array is the states at those positions, [positions, width]. Under `cache.store=matrices`, it is the
        flattened upper triangle of their selectivity matrix, which is symmetric.
        """
        arrays: dict[int, np.ndarray] = {}
        for indices in by_length([len(token_ids) for token_ids in sentences], self.recipe.teacher.batch_tokens):
            batch_sentences = [sentences[index] for index in indices]
            batch_positions = [positions[index] for index in indices]
            arrays.update(zip(indices, self._encode_batch(batch_sentences, batch_positions), strict=True))
            Progress.moved()
        return [arrays[index] for index in range(len(sentences))]

    def _encode_batch(self, sentences: list[list[int]], positions: list[Sequence[int]]) -> Iterator[np.ndarray]:
        input_ids, attention_mask = pad_sequences(sentences)
        padded_positions, _ = pad_sequences(positions)
        lengths = [len(sentence_positions) for sentence_positions in positions]

        encoder = self._encoder
        with torch.inference_mode():
            hidden_states = encoder(input_ids.to(self.device), attention_mask.to(self.device))
        rows = torch.arange(len(sentences), device=self.device)[:, None]
        hidden_states = hidden_states[rows, padded_positions.to(self.device)].float()  # [sentences, positions, width]

        if self.recipe.cache.store == "matrices":
            packing = Packing.of(lengths).to(self.device)
            matrices = selectivity(packing.from_grid(hidden_states), packing)  # [sentences, positions, positions]
            for matrix, length in zip(matrices.cpu().numpy(), lengths, strict=True):
                yield matrix[np.triu_indices(length)]
        else:
            for states, length in zip(hidden_states.cpu().numpy(), lengths, strict=True):
                yield states[:length]

    @cached_property
    def _encoder(self) -> encoders.Encoder:
        return teacher_encoder(self.recipe, self.assets, self.device)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """The teacher's tokenizer, which cuts a sentence to the length that the encoder reads."""
        with deferred_init():  # Only the encoder's shape is needed, so no weight is read.
            max_tokens = teacher_encoder(self.recipe, self.assets).max_tokens()

        tokenizer = teacher_tokenizer(self.recipe, self.assets)
        if math.isfinite(max_tokens):
            tokenizer.enable_truncation(int(max_tokens))
        return tokenizer

    @cached_property
    def _student_tokenizer(self) -> Tokenizer:
        return Vocabulary.load(self.assets).tokenizer

    @cached_property
    def _unknown_id(self) -> int:
        return encoders.unknown_id(self._tokenizer)

    @cached_property
    def _seeded_tokenizer_digest(self) -> str | None:
        """The seeded teacher's tokenizer is learned from the corpus, and with another one it is another teacher."""
        if self.recipe.teacher.model != SEEDED:
            return None
        return digest([teacher_tokenizer(self.recipe, self.assets).get_vocab()])
