"""The column of a translator's next-token distributions for the training pairs, in the translator's own ids."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Fault,
    Model,
    Preprocessor,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    format_count,
)
from dkd.tasks.translation import columns
from dkd.tasks.translation.data import teacher_targets
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.data.teacher_targets import STUDENT_IDS_FILE
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import released
from dkd.tasks.translation.teachers.forced_translator import Arrays, ForcedTranslator, TextPair
from dkd.tasks.translation.teachers.pair_sizes import PairSizes
from dkd.tasks.translation.teachers.shared_pieces import MILLIONTHS_OUTSIDE, TOKEN_COUNT, SharedPieces, translator_of
from dkd.translate.sentences import split_sentences

_MILLIONTHS_PER_PERCENT = 10_000


@dataclass
class DistributionsColumn(Column):
    """Holds sparse targets for `loss.kd`: one row for each token that the student predicts in a pair's target."""

    title = "The teacher's distributions"
    unit = "pairs"
    routine_counts = (TOKEN_COUNT,)
    is_reusable = True

    recipe: TranslationRecipe

    def __post_init__(self) -> None:
        self.name = columns.distributions_name(self.recipe)
        self.pairs_name = columns.pairs_name(self.recipe)
        self.needs = {self.pairs_name: ()}
        self.dtypes = {"kd_ids": "int32", "kd_entropy": "float32"}  # These are arrays of version 1.

    def settings(self) -> dict[str, Any]:
        return columns.distributions_settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns no sources. This column's fingerprint includes the pairs', which covers the translator and corpus."""
        return {}

    def format_version(self) -> int:
        """Returns 2. Version 1 held the distributions in the student's ids, renormalized over its pieces."""
        return 2

    def teacher_identity(self, device: torch.device) -> object:
        translator = translator_of(self.recipe)
        model_digest = Model(translator.name).source(required=True).digest
        direction = [translator.source, translator.target]
        return ["distributions in a translator's own ids", model_digest, direction, self.settings()]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        return released.RenormalizedDistributions.of(stored, self.recipe)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Saves the student's id for each of the translator's, and estimates the column's size from the pairs'."""
        student_ids = self._shared_pieces(assets).student_ids_of_outputs()
        np.save(assets[self.name] / STUDENT_IDS_FILE, student_ids)

        teacher = self.recipe.teacher
        token_bytes = 0
        for array in teacher_targets.zeros(1, len(student_ids), teacher.top_k, teacher.tail_samples).values():
            stored_type = self.recipe.cache.dtype if array.dtype.kind == "f" else array.dtype
            token_bytes += array.astype(stored_type).nbytes

        sizes = PairSizes.load(assets[self.pairs_name])
        predicted_tokens = sizes.token_count("target") - sizes.pair_count()  # No <s> is predicted.
        files_per_sample = 1 + len(teacher_targets.ARRAY_NAMES)  # One is the JSON record.
        stats = SplitStats(sizes.pair_count(), members=files_per_sample, payload_bytes=predicted_tokens * token_bytes)
        return {self.recipe.data.train: stats}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        translator = ForcedTranslator(self.recipe, self._shared_pieces(assets), device)
        if released.is_released_folder(assets[self.name]):
            return released.RenormalizingTeacher(translator)
        return ForcedTeacher(translator, np.load(assets[self.name] / STUDENT_IDS_FILE), self.recipe.cache.dtype)

    def _shared_pieces(self, assets: Assets) -> SharedPieces:
        return SharedPieces(translator_of(self.recipe), Vocabulary.load(assets[self.pairs_name]))

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """Looks for pairs of several sentences, which earlier releases gave the teacher whole."""
        data = self.recipe.data
        unsplit_count = sum(
            len(split_sentences(pair["source"], data.source)) > 1 for pair in stored.records(data.train)
        )
        if not unsplit_count:
            return None
        return Fault(
            f"The teacher read {format_count(unsplit_count, 'pairs')} of several sentences whole, so it may "
            "teach a student to stop after the first. In a new cache.dir it reads each sentence.",
            is_grave=False,
        )

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Replaces the summed probability of pieces that the student lacks by its mean per token, in percent."""
        total_millionths = counts.get(MILLIONTHS_OUTSIDE, 0)
        token_count = max(1, counts.get(TOKEN_COUNT, 0))
        mean_percent = total_millionths / token_count / _MILLIONTHS_PER_PERCENT

        summary = {label: count for label, count in counts.items() if label != MILLIONTHS_OUTSIDE}
        summary["percent of the teacher's probability outside the student's vocabulary"] = mean_percent
        return summary


class ForcedTeacher(ReusingPreprocessor[TextPair, Arrays]):
    """Stores what the translator predicts for each pair's target, as `teacher_targets` describes.

    The teacher reads even a pair whose target this student tokenizes in another way, since the next student may not.
    The record then marks the pair as skipped, and it adds nothing to the loss.
    """

    def __init__(self, translator: ForcedTranslator, student_ids: np.ndarray, dtype: str) -> None:
        """`student_ids` has the student's id for each of the translator's outputs, and `dtype` is the cache's."""
        self.translator = translator
        self.top_k = translator.settings.top_k
        self.tail_samples = translator.settings.tail_samples
        self.student_ids = student_ids
        self.dtype = dtype

    def inputs(self, records: Sequence[PairRecord]) -> list[list[TextPair]]:
        return [[(record["source"], record["target"])] for record in records]

    def compute(self, inputs: Sequence[TextPair], counts: Counter[str]) -> list[Arrays]:
        """Returns each pair's arrays. Those of a pair that the teacher cannot read have no rows."""
        translator = self.translator
        readable = [sentences if translator.can_read(sentences) else [] for sentences in translator.split(inputs)]
        no_rows = teacher_targets.zeros(0, len(self.student_ids), self.top_k, self.tail_samples)
        return [arrays or no_rows for arrays in translator.predict(readable, self._encode)]

    def _encode(self, logits: torch.Tensor, seed: int) -> Arrays:
        arrays = teacher_targets.encode(logits.log_softmax(dim=1), self.top_k, self.tail_samples, seed)
        # The probabilities are rounded here, so that a new output is counted just as a reused one is.
        arrays[teacher_targets.PROBS] = arrays[teacher_targets.PROBS].astype(self.dtype)
        return arrays

    def samples(
        self, records: Sequence[PairRecord], outputs: Sequence[Sequence[Arrays]], counts: Counter[str]
    ) -> list[Sample | None]:
        """Tallies the skipped pairs, the predicted tokens, and the probability of pieces that the student lacks."""
        sentences_by_pair = self.translator.split([pair for (pair,) in self.inputs(records)])

        samples: list[Sample | None] = []
        for record, sentences, (arrays,) in zip(records, sentences_by_pair, outputs, strict=True):
            reason = self.translator.reason_to_skip(sentences, record["target_ids"])
            if reason:
                counts[reason] += 1
                samples.append(Sample({teacher_targets.IS_SKIPPED: True}, arrays))
                continue

            mass_inside, mass_outside = teacher_targets.shared_mass(arrays, self.student_ids)
            counts[TOKEN_COUNT] += len(mass_inside)
            counts[MILLIONTHS_OUTSIDE] += round(1e6 * float(mass_outside.sum()))
            counts["tokens whose stored pieces the student all lacks"] += int((mass_inside == 0).sum())
            samples.append(Sample({}, arrays))
        return samples

    def outputs(self, sample: Sample) -> list[Arrays]:
        return [{name: sample.arrays[name] for name in teacher_targets.ARRAY_NAMES}]
