"""The column of a translator's next-token distributions for the training pairs, over the student's vocabulary."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import (
    DTYPES,
    Assets,
    Column,
    Fault,
    Preprocessor,
    Progress,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    by_length,
    format_count,
    pad_sequences,
)
from dkd.tasks.translation import columns
from dkd.tasks.translation.data.batch import KD_STORE
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.pair_sizes import PairSizes
from dkd.tasks.translation.teachers.shared_pieces import NOT_SHARED, SharedPieces, translator_of
from dkd.translate.sentences import regroup, split_sentences

_MAX_LOGITS_PER_BATCH = 1 << 26

_TOKEN_COUNT = "tokens with a distribution"
"""The key, in `counts`, of the number of target tokens for which the teacher gave a distribution."""
_MILLIONTHS_OUTSIDE = "millionths outside"
"""The key, in `counts`, of the teacher's probability on pieces that the student lacks, summed over those tokens.

Counts are whole numbers, so the sum is kept in millionths.
"""
_MILLIONTHS_PER_PERCENT = 10_000


@dataclass
class DistributionsColumn(Column):
    """Holds sparse targets for `loss.kd`: one row for each token that the student predicts in a pair's target."""

    recipe: TranslationRecipe

    def __post_init__(self) -> None:
        self.name = columns.distributions_name(self.recipe)
        self.pairs_name = columns.pairs_name(self.recipe)
        self.needs = {self.pairs_name: ()}
        self.dtypes = {"kd_ids": "int32", "kd_entropy": "float32"}

    def settings(self) -> dict[str, Any]:
        return columns.distributions_settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns no sources. This column's fingerprint includes the pairs', which covers the translator and corpus."""
        return {}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates the column's size from the pairs' stored sizes, without reading a pair."""
        teacher = self.recipe.teacher
        folder = assets[self.pairs_name]
        sizes = PairSizes.load(folder)

        predicted_tokens = sizes.token_count("target") - sizes.pair_count()  # No <s> is predicted.
        vocab_size = len(Vocabulary.load(folder))
        token_bytes = KD_STORE.bytes_per_token(vocab_size, teacher.top_k, teacher.tail_samples, self.recipe.cache.dtype)
        files_per_sample = 1 + len(KD_STORE.array_names)  # One is the JSON record.
        stats = SplitStats(sizes.pair_count(), members=files_per_sample, payload_bytes=predicted_tokens * token_bytes)
        return {self.recipe.data.train: stats}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        pieces = SharedPieces(translator_of(self.recipe), Vocabulary.load(assets[self.pairs_name]))
        return ForcedTeacher(self.recipe, pieces, device)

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
        total_millionths = counts.get(_MILLIONTHS_OUTSIDE, 0)
        token_count = max(1, counts.get(_TOKEN_COUNT, 0))
        mean_percent = total_millionths / token_count / _MILLIONTHS_PER_PERCENT

        summary = {label: count for label, count in counts.items() if label != _MILLIONTHS_OUTSIDE}
        summary["percent of the teacher's probability outside the student's vocabulary"] = mean_percent
        return summary


class _Sentence(NamedTuple):
    """One sentence of a pair, in the teacher's ids."""

    source_ids: list[int]
    target_ids: list[int]
    """These have no special tokens."""
    is_last: bool
    """Whether this is the pair's last sentence. The student's target has an end token only after the last."""
    seed: int
    """The seed for sampling the tail. It follows from the pair's text, so that the draws do not depend on the ranks."""


class ForcedTeacher(Preprocessor):
    """Has the translator read each target as its own translation (teacher forcing), and stores what it predicts.

    Each distribution is renormalized over the pieces that the student has too. A pair whose target the student and
    the translator tokenize differently gets rows of zeros, which add nothing to the loss.
    """

    def __init__(self, recipe: TranslationRecipe, pieces: SharedPieces, device: torch.device) -> None:
        """Loads the translator, and lists the pieces that it shares with the student, in the ids of each."""
        self.settings = recipe.teacher
        self.pieces = pieces
        self.translator = pieces.translator
        self.device = device
        self.model = self.translator.load(device, DTYPES[recipe.teacher.precision])

        # The tokenizer may have more pieces than the model has outputs.
        output_size = self.model.get_output_embeddings().weight.shape[0]
        shared_teacher_ids = np.flatnonzero(pieces.student_ids[:output_size] != NOT_SHARED)
        self.shared_teacher_ids = torch.from_numpy(shared_teacher_ids).to(device)
        self.shared_student_ids = pieces.student_ids[shared_teacher_ids]

    @torch.inference_mode()
    def process(self, records: Sequence[PairRecord], counts: Counter[str]) -> list[Sample | None]:
        """Returns each pair's sparse targets, with its sentences' rows joined. A pair that is skipped gets zeros.

        `counts` tallies the skipped pairs, the predicted tokens, and the probability of pieces that the student lacks.
        """
        sentences_by_record = [self._split_pair(record, counts) for record in records]
        sentence_targets = self._targets_of_sentences(list(chain.from_iterable(sentences_by_record)), counts)

        samples: list[Sample | None] = []
        for record, targets in zip(records, regroup(sentence_targets, sentences_by_record), strict=True):
            if targets:
                arrays = {name: np.concatenate([part[name] for part in targets]) for name in KD_STORE.array_names}
            else:
                arrays = self._zero_targets(record)
            samples.append(Sample({}, arrays))
        return samples

    def _split_pair(self, record: PairRecord, counts: Counter[str]) -> list[_Sentence]:
        """Returns a pair's sentences, for the teacher to read one at a time. A pair that it must skip has none.

        A skipped pair is tallied in `counts`, under the reason.
        """
        translator = self.translator
        sources = split_sentences(record["source"], translator.source)
        # The target of a single source sentence stays whole, even if it has several sentences itself.
        targets = [record["target"].strip()]
        if len(sources) > 1:
            targets = split_sentences(record["target"], translator.target)
        if len(sources) != len(targets):
            counts["pairs with no distributions, since their sides have different numbers of sentences"] += 1
            return []

        source_ids = translator.source_ids(sources)
        target_ids = translator.target_ids(targets)
        # The teacher's rows line up with the student's labels only if both cut the target into the same tokens.
        student_target_ids = self.pieces.to_student_sentence(list(chain.from_iterable(target_ids)))
        is_too_long = any(len(token_ids) > translator.max_tokens for token_ids in source_ids + target_ids)
        if student_target_ids != record["target_ids"] or is_too_long:
            counts["pairs with no distributions, since the translator's tokens differ"] += 1
            return []

        seed = zlib.crc32(f"{record['source']}\n{record['target']}".encode())
        return [
            _Sentence(source_ids[index], target_ids[index], is_last=index == len(sources) - 1, seed=seed + index)
            for index in range(len(sources))
        ]

    def _targets_of_sentences(self, sentences: list[_Sentence], counts: Counter[str]) -> list[dict[str, np.ndarray]]:
        """Runs the teacher on the sentences, in batches of similar length, and returns each one's arrays in order."""
        lengths = [max(len(sentence.source_ids), len(sentence.target_ids)) for sentence in sentences]
        teacher_vocab_size = len(self.pieces.student_ids)
        # Each token has a logit for every piece, so a large vocabulary needs smaller batches.
        batch_tokens = min(self.settings.batch_tokens, _MAX_LOGITS_PER_BATCH // teacher_vocab_size)

        targets = {}
        for indices in by_length(lengths, batch_tokens):
            batch_logits = self._logits([sentences[index] for index in indices])
            for index, logits in zip(indices, batch_logits, strict=True):
                sentence = sentences[index]
                # The student's target has one end token, so only a pair's last sentence keeps the row for its end.
                predicted_tokens = len(sentence.target_ids) + (1 if sentence.is_last else 0)
                targets[index] = self._encode_targets(logits[:predicted_tokens].float(), sentence.seed, counts)
            Progress.moved()
        return [targets[index] for index in range(len(sentences))]

    def _logits(self, sentences: list[_Sentence]) -> torch.Tensor:
        """Returns the logits for each target token and for the end: [sentences, tokens + 1, teacher_vocab_size]."""
        decoder_prompt_ids = self.translator.decoder_prompt_ids
        input_ids, attention_mask = pad_sequences([sentence.source_ids for sentence in sentences])
        decoder_input_ids, _ = pad_sequences([decoder_prompt_ids + sentence.target_ids for sentence in sentences])

        output = self.model(
            input_ids.to(self.device),
            attention_mask.long().to(self.device),
            decoder_input_ids=decoder_input_ids.to(self.device),
            use_cache=False,
        )
        # The logits at the prompt's last position predict the target's first token.
        return output.logits[:, len(decoder_prompt_ids) - 1 :]

    def _encode_targets(self, logits: torch.Tensor, seed: int, counts: Counter[str]) -> dict[str, np.ndarray]:
        """Turns one sentence's logits, [tokens, teacher_vocab_size], into sparse targets in the student's ids.

        `seed` fixes the draws from the tail. `counts` gains the number of tokens, and the probability that the teacher
        gives to pieces that the student lacks, summed over those tokens in millionths.
        """
        shared_logits = logits.index_select(1, self.shared_teacher_ids)  # [tokens, shared_pieces]

        mass_outside = 1 - (shared_logits.logsumexp(dim=1) - logits.logsumexp(dim=1)).exp()
        counts[_TOKEN_COUNT] += len(logits)
        counts[_MILLIONTHS_OUTSIDE] += round(1e6 * mass_outside.sum().item())

        log_probs = shared_logits.log_softmax(dim=1)
        arrays = KD_STORE.encode(log_probs, self.settings.top_k, self.settings.tail_samples, seed)
        # The encoded ids are columns of `shared_logits`, and are turned into the student's ids here.
        arrays[KD_STORE.ids_name] = self.shared_student_ids[arrays[KD_STORE.ids_name]]
        return arrays

    def _zero_targets(self, record: PairRecord) -> dict[str, np.ndarray]:
        """Returns the arrays of a pair that has no distributions. They add nothing to the loss."""
        predicted_tokens = len(record["target_ids"]) - 1  # No <s> is predicted.
        shared_piece_count = len(self.shared_student_ids)
        return KD_STORE.zeros(predicted_tokens, shared_piece_count, self.settings.top_k, self.settings.tail_samples)
