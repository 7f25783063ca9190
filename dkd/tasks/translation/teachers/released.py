"""Reads and repairs the teachers' columns of format version 1, which dkd 0.2 and earlier wrote.

Those hold only what one student's vocabulary had a use for:

- The text encoder's outputs are those of the tokens that lined up with one of the student's.
- The distributions are in the student's ids, and renormalized over its pieces.

So such a column is finished or repaired in that form, and gives a new cache only the outputs that lost nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from dkd.api import (
    SEEDED,
    EarlierOutputs,
    Model,
    Preprocessor,
    Record,
    Sample,
    SparseTargets,
    StoredColumn,
    digests_across_releases,
    open_column,
)
from dkd.tasks.translation import columns
from dkd.tasks.translation.data import teacher_targets
from dkd.tasks.translation.data.batch import RELEASED_KD_STORE, SIDES, teacher_array_name, unaligned_key
from dkd.tasks.translation.data.teacher_targets import NOT_SHARED
from dkd.tasks.translation.models.vocabulary import STUDENT_ONLY, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.forced_translator import Arrays, ForcedTranslator
from dkd.tasks.translation.teachers.sentence_encoder import SentenceEncoder
from dkd.tasks.translation.teachers.shared_pieces import MILLIONTHS_OUTSIDE, TOKEN_COUNT, SharedPieces, translator_of
from dkd.tasks.translation.teachers.text_encoder import seeded_settings
from dkd.translate.sentences import split_sentences
from dkd.translate.seq2seq import Seq2Seq

_VERSION = 1


def is_released_folder(assets: Path) -> bool:
    """Returns whether the column with this folder of assets, which may be unfinished, is of version 1."""
    return open_column(assets.parent).format_version == _VERSION


def has_settings(stored: StoredColumn, settings: dict[str, Any]) -> bool:
    """Returns whether a stored column has each of these settings, with the same value."""
    return all(key in stored.settings and stored.settings[key] == value for key, value in settings.items())


def was_made_with(stored: StoredColumn, source_key: str, model_name: str) -> bool:
    """Returns whether one of a stored column's sources is this model, whichever release digested it."""
    source = stored.sources.get(source_key)
    model_digests = digests_across_releases(lambda: Model(model_name).source(required=True).digest)
    return source is not None and source.digest in model_digests


def _pairs_of(stored: StoredColumn) -> StoredColumn:
    """Returns the column of pairs that a teacher's column was made from. A cache of format 1 is both in one."""
    return next(iter(stored.needed.values()), stored)


# Translations


@dataclass(frozen=True)
class StoredTranslations(EarlierOutputs):
    """Reads a column of translations that has no keys."""

    stored: StoredColumn
    model: Seq2Seq
    is_misconverted: Callable[[], bool]
    """Says whether a wrong conversion of the model wrote the column. It may run the model."""

    def keys(self, split: str) -> Iterator[list[object]]:
        has_faults = self.stored.predates_fault_checks
        if has_faults and self.is_misconverted():
            return
        for record in self.stored.records(split):
            line = record["text"]
            yield [None if has_faults and self._may_lack_text(line) else line]

    def outputs(self, sample: Sample) -> list[Record]:
        """Returns the line's translation. The column does not say why the teacher gave none."""
        output: Record = {"translation": sample.record["translation"]}
        if len(split_sentences(sample.record["text"], self.model.source)) > 1:
            output["counts"] = {"lines of several sentences": 1}
        return [output]

    def _may_lack_text(self, line: str) -> bool:
        """Returns whether dkd 0.2 may have stored a translation of only a part of the line."""
        return len(split_sentences(line, self.model.source)) > 1 or self.model.spells_special_token(line)


# The text encoder's outputs


@dataclass(frozen=True)
class AlignedTextTeacher(Preprocessor):
    """Writes the text encoder's outputs for one side of each pair, as version 1 had them."""

    encoder: SentenceEncoder
    side: str

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        store = self.encoder.recipe.cache.store
        if store == "text":  # Only a cache of format 1 has such a column.
            return [Sample({}) for _ in records]

        sentences = self.encoder.align([record[self.side].strip() for record in records], counts)
        token_ids = [sentence.teacher_ids for sentence in sentences]
        arrays = self.encoder.encode(token_ids, [sentence.teacher_positions for sentence in sentences])

        samples: list[Sample | None] = []
        for sentence, array in zip(sentences, arrays, strict=True):
            record = {unaligned_key(self.side): sentence.unaligned_positions}
            samples.append(Sample(record, {teacher_array_name(self.side, store): array}))
        return samples


@dataclass(frozen=True)
class AlignedOutputs(EarlierOutputs):
    """Reads the text encoder's matrices, and its embeddings of the sentences in which the student kept every token."""

    stored: StoredColumn
    encoder: SentenceEncoder
    """The teacher, with the assets of the stored pairs."""

    @classmethod
    def of(cls, stored: StoredColumn, recipe: TranslationRecipe, device: torch.device) -> Self | None:
        """Returns a reader of the column, if it is of version 1 and has outputs of the recipe's text encoder."""
        settings = {"cache.store": recipe.cache.store, "teacher.precision": recipe.teacher.precision}
        if stored.format_version != _VERSION or not has_settings(stored, settings):
            return None

        pairs = _pairs_of(stored)
        if recipe.teacher.model == SEEDED:
            is_same_teacher = has_settings(pairs, seeded_settings(recipe))
        else:
            is_same_teacher = was_made_with(pairs, "teacher.model", str(recipe.teacher.model))
        return cls(stored, SentenceEncoder(recipe, pairs.assets, device)) if is_same_teacher else None

    def keys(self, split: str) -> Iterator[list[object]]:
        """Yields a key for each side that the column has. A cache of format 1 has both."""
        sides = [side for side in SIDES if self._array_name(side) in self.stored.splits[split]]
        if not sides:
            return
        for record in self.stored.records(split):
            yield [self._key(record, side) for side in sides]

    def outputs(self, sample: Sample) -> list[np.ndarray]:
        return [sample.arrays[name] for name in map(self._array_name, SIDES) if name in sample.arrays]

    def _array_name(self, side: str) -> str:
        return teacher_array_name(side, self.encoder.recipe.cache.store)

    def _key(self, record: Record, side: str) -> object:
        text = record[side].strip()
        (teacher_ids,) = self.encoder.tokenize([text])
        student_ids = record[f"{side}_ids"]

        if unaligned_key(side) in record and self.encoder.recipe.cache.store == "matrices":
            (aligned,) = self.encoder.align([text], Counter())
            return self.encoder.key(text, None if aligned.is_whole else aligned.teacher_positions)

        if unaligned_key(side) in record:
            is_whole = len(student_ids) - len(record[unaligned_key(side)]) == len(teacher_ids)
        else:  # In format 1, the teacher read the student's tokens under its own ids.
            read_ids = self._vocabulary.teacher_ids[student_ids]
            is_whole = read_ids[read_ids != STUDENT_ONLY].tolist() == teacher_ids
        return self.encoder.key(text) if is_whole else None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.encoder.assets)


# The translator's distributions


class RenormalizingTeacher(Preprocessor):
    """Writes each pair's distributions as version 1 had them. A pair that is skipped gets rows of zeros."""

    def __init__(self, translator: ForcedTranslator) -> None:
        self.translator = translator
        self.settings = translator.settings
        self.student_ids = translator.pieces.student_ids_of_outputs()
        self.shared_teacher_ids = np.flatnonzero(self.student_ids != NOT_SHARED)

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        sentences_by_pair = self.translator.split([(record["source"], record["target"]) for record in records])
        for record, sentences in zip(records, sentences_by_pair, strict=True):
            reason = self.translator.reason_to_skip(sentences, record["target_ids"])
            if reason:
                counts[reason] += 1
                sentences.clear()

        pair_arrays = self.translator.predict(sentences_by_pair, partial(self._encode, counts=counts))
        return [Sample({}, arrays or self._zeros(record)) for record, arrays in zip(records, pair_arrays, strict=True)]

    def _encode(self, logits: torch.Tensor, seed: int, counts: Counter[str]) -> Arrays:
        shared_logits = logits[:, self.shared_teacher_ids]  # [tokens, shared_pieces]

        mass_outside = 1 - (shared_logits.logsumexp(dim=1) - logits.logsumexp(dim=1)).exp()
        counts[TOKEN_COUNT] += len(logits)
        counts[MILLIONTHS_OUTSIDE] += round(1e6 * mass_outside.sum().item())

        log_probs = shared_logits.log_softmax(dim=1)
        arrays = RELEASED_KD_STORE.encode(log_probs, self.settings.top_k, self.settings.tail_samples, seed)
        # The encoded ids are columns of `shared_logits`, and are turned into the student's ids here.
        ids_name = RELEASED_KD_STORE.ids_name
        arrays[ids_name] = self.student_ids[self.shared_teacher_ids[arrays[ids_name]]]
        return arrays

    def _zeros(self, record: Record) -> Arrays:
        label_count = len(record["target_ids"]) - 1  # No <s> is predicted.
        settings = self.settings
        return RELEASED_KD_STORE.zeros(label_count, len(self.shared_teacher_ids), settings.top_k, settings.tail_samples)


@dataclass(frozen=True)
class RenormalizedDistributions(EarlierOutputs):
    """Reads the distributions of a student that had all the translator's pieces, so that none was cut from them."""

    stored: StoredColumn
    recipe: TranslationRecipe
    student_ids: np.ndarray
    """That student's id for each of the translator's outputs."""

    @classmethod
    def of(cls, stored: StoredColumn, recipe: TranslationRecipe) -> Self | None:
        """Returns a reader of the column, if it is of version 1 and has whole distributions of the translator."""
        if stored.format_version != _VERSION or not has_settings(stored, columns.distributions_settings(recipe)):
            return None

        pairs = _pairs_of(stored)
        translator = translator_of(recipe)
        has_direction = has_settings(pairs, {"data.source": translator.source, "data.target": translator.target})
        if not (has_direction and was_made_with(pairs, "teacher.translator", translator.name)):
            return None

        pieces = SharedPieces(translator, Vocabulary.load(pairs.assets))
        return cls(stored, recipe, pieces.student_ids_of_outputs()) if pieces.has_every_piece() else None

    def keys(self, split: str) -> Iterator[list[object]]:
        for record in self.stored.records(split, [RELEASED_KD_STORE.probs_name]):
            probs = record[RELEASED_KD_STORE.probs_name]
            was_skipped = not probs.any()
            is_wanted_layout = self._is_dense == (probs.shape[1] == len(self._shared_teacher_ids))
            sentence_count = len(split_sentences(record["source"], self.recipe.data.source))
            was_read_whole = self.stored.predates_fault_checks and sentence_count > 1

            is_usable = is_wanted_layout and not was_skipped and not was_read_whole
            yield [(record["source"], record["target"]) if is_usable else None]

    def outputs(self, sample: Sample) -> list[Arrays]:
        ids, probs, entropy = (sample.arrays[name] for name in RELEASED_KD_STORE.array_names)
        settings = self.recipe.teacher
        if self._is_dense:
            arrays = teacher_targets.zeros(len(probs), len(self.student_ids), settings.top_k, settings.tail_samples)
            arrays[teacher_targets.PROBS][:, self._shared_teacher_ids] = probs
            return [arrays]

        targets = SparseTargets(
            torch.tensor(self._teacher_ids[ids]), torch.tensor(probs, dtype=torch.float32), torch.tensor(entropy)
        )
        # The drawn tokens' own probabilities were not stored, so they share the tail's entropy equally.
        return [teacher_targets.from_sparse(targets, surprisals=torch.ones(len(probs), settings.tail_samples))]

    @property
    def _is_dense(self) -> bool:
        settings = self.recipe.teacher
        return teacher_targets.is_dense(len(self.student_ids), settings.top_k, settings.tail_samples)

    @cached_property
    def _shared_teacher_ids(self) -> np.ndarray:
        return np.flatnonzero(self.student_ids != NOT_SHARED)

    @cached_property
    def _teacher_ids(self) -> np.ndarray:
        """The translator's id for each of that student's ids."""
        teacher_ids = np.zeros(self.student_ids.max() + 1, np.int64)
        teacher_ids[self.student_ids[self._shared_teacher_ids]] = self._shared_teacher_ids
        return teacher_ids
