"""The column of a translator's next-token distributions for the training pairs, over the student's vocabulary."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.io.digests import Source
from dkd.reporting.progress import Progress, counted
from dkd.sdk.batching.shapes import by_length, pad
from dkd.sdk.data import Record
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.targets.sparse import SparseTargets, sparsify
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.tasks.translation import columns
from dkd.tasks.translation.data.batch import DISTRIBUTIONS
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.pairs import SIZES
from dkd.tasks.translation.teachers.shared_pieces import SharedPieces, translator_of
from dkd.translate.sentences import split_sentences

_MOST_LOGITS = 1 << 26
_TOKENS, _MILLIONTHS_OUTSIDE = "tokens with a distribution", "millionths outside"


@dataclass
class DistributionsColumn(Column):
    """The translator and the corpus are in the fingerprint of the pairs, which is part of this one."""

    recipe: TranslationRecipe

    def __post_init__(self) -> None:
        self.name, self.pairs = columns.distributions_name(self.recipe), columns.pairs_name(self.recipe)
        self.needs, self.dtypes = {self.pairs: ()}, {"kd_ids": "int32", "kd_entropy": "float32"}

    def settings(self) -> dict[str, Any]:
        return columns.distributions_settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        teacher, folder = self.recipe.teacher, assets[self.pairs]
        lengths = json.loads((folder / SIZES).read_bytes())["lengths"]["target"]
        entries = len(Vocabulary.load(folder)) if teacher.top_k is None else teacher.top_k + teacher.tail_samples
        each = 4 + entries * (4 + np.dtype(self.recipe.cache.dtype).itemsize)
        tokens = sum((int(length) - 1) * times for length, times in lengths.items())
        return {self.recipe.data.train: SplitStats(sum(lengths.values()), 4, tokens * each)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        pieces = SharedPieces(translator_of(self.recipe), Vocabulary.load(assets[self.pairs]))
        return ForcedTeacher(self.recipe, pieces, device)

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        data = self.recipe.data
        if several := sum(len(split_sentences(pair["source"], data.source)) > 1 for pair in stored.records(data.train)):
            return Fault(
                f"The teacher read {counted(several, 'pairs')} of several sentences whole, so it may teach a student "
                "to stop after the first. In a new cache.dir it reads each sentence.",
                is_grave=False,
            )
        return None

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        outside = counts.get(_MILLIONTHS_OUTSIDE, 0) / max(1, counts.get(_TOKENS, 0)) / 1e4
        kept = {what: number for what, number in counts.items() if what != _MILLIONTHS_OUTSIDE}
        return kept | {"percent of the teacher's probability outside the student's vocabulary": outside}


class _Part(NamedTuple):
    """One sentence of a pair, in the teacher's ids."""

    source: list[int]
    target: list[int]
    seed: int
    """Of the draws. It follows from the pair's text, so that they do not depend on the ranks."""


class ForcedTeacher(Preprocessor):
    """The teacher reads each target as its own translation. A pair whose tokens it does not share gets zeros."""

    def __init__(self, recipe: TranslationRecipe, pieces: SharedPieces, device: torch.device) -> None:
        self.settings, self.pieces, self.translator = recipe.teacher, pieces, pieces.translator
        self.device = device
        self.model = self.translator.load(device, DTYPES[recipe.teacher.precision])
        shared = np.flatnonzero(pieces.student_ids[: self.model.get_output_embeddings().weight.shape[0]] >= 0)
        self.shared = torch.from_numpy(shared).to(device)
        self.student_ids = torch.from_numpy(pieces.student_ids[shared]).to(device)

    @torch.inference_mode()
    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        parts_by_record = [self._parts(record, counts) for record in records]
        parts = [(number, part) for number, own_parts in enumerate(parts_by_record) for part in own_parts]
        lengths = [max(len(part.source), len(part.target)) for _, part in parts]
        budget = min(self.settings.batch_tokens, _MOST_LOGITS // len(self.pieces.student_ids))

        arrays_by_part = {}
        for indices in by_length(lengths, budget):
            batch = [parts[index] for index in indices]
            logits = self._logits([part.source for _, part in batch], [part.target for _, part in batch])
            for index, (number, part), own_logits in zip(indices, batch, logits, strict=True):
                # The end token follows only the line's last sentence.
                positions = len(part.target) + (part is parts_by_record[number][-1])
                arrays_by_part[index] = self._targets(own_logits[:positions].float(), part.seed, counts)
            Progress.moved()

        samples: list[Sample | None] = []
        in_order = (arrays_by_part[index] for index in range(len(parts)))
        for record, own_parts in zip(records, parts_by_record, strict=True):
            own = list(islice(in_order, len(own_parts))) or [self._zeros(record)]
            samples.append(Sample({}, {name: np.concatenate([part[name] for part in own]) for name in DISTRIBUTIONS}))
        return samples

    def _parts(self, record: Record, counts: Counter[str]) -> list[_Part]:
        """Returns the pair's sentences, for the teacher to read one at a time. Some pairs have none that it can."""
        translator = self.translator
        sources = split_sentences(record["source"], translator.source)
        targets = (
            split_sentences(record["target"], translator.target) if len(sources) > 1 else [record["target"].strip()]
        )
        if len(sources) != len(targets):
            counts["pairs with no distributions, since their sides have different numbers of sentences"] += 1
            return []

        source_ids = translator.source_ids(sources)
        target_ids = translator.target_ids(targets)
        has_same_tokens = self.pieces.as_students(list(chain.from_iterable(target_ids))) == record["target_ids"]
        if not has_same_tokens or max(map(len, [*source_ids, *target_ids])) > translator.max_tokens:
            counts["pairs with no distributions, since the translator's tokens differ"] += 1
            return []

        seed = zlib.crc32(f"{record['source']}\n{record['target']}".encode())
        return [_Part(*ids, seed + index) for index, ids in enumerate(zip(source_ids, target_ids, strict=True))]

    def _logits(self, sources: list[list[int]], targets: list[list[int]]) -> torch.Tensor:
        """pairs × tokens × the teacher's vocabulary: for each target token, and then for the end"""
        first, device = self.translator.first_tokens, self.device
        (ids, mask), (inputs, _) = pad(sources), pad([[*first, *target] for target in targets])
        output = self.model(
            ids.to(device), mask.long().to(device), decoder_input_ids=inputs.to(device), use_cache=False
        )
        return output.logits[:, len(first) - 1 :]

    def _targets(self, logits: torch.Tensor, seed: int, counts: Counter[str]) -> dict[str, np.ndarray]:
        inside = logits.index_select(1, self.shared)
        outside = 1 - (inside.logsumexp(dim=1) - logits.logsumexp(dim=1)).exp()
        counts.update({_TOKENS: len(logits), _MILLIONTHS_OUTSIDE: round(1e6 * outside.sum().item())})
        sparse = self._sparsify(inside.log_softmax(dim=1), seed)
        arrays = sparse._replace(ids=self.student_ids[sparse.ids])
        return {name: tensor.cpu().numpy() for name, tensor in zip(DISTRIBUTIONS, arrays, strict=True)}

    def _sparsify(self, log_probs: torch.Tensor, seed: int) -> SparseTargets:
        return sparsify(log_probs, self.settings.top_k, self.settings.tail_samples, seed)

    def _zeros(self, record: Record) -> dict[str, np.ndarray]:
        like = self._sparsify(torch.zeros(len(record["target_ids"]) - 1, len(self.shared)), 0)
        return {name: np.zeros_like(tensor.numpy()) for name, tensor in zip(DISTRIBUTIONS, like, strict=True)}
