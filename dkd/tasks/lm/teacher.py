"""The cache: for each split, a column of tokens and one of the teacher's next-token distributions."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd import api
from dkd.tasks.lm import released
from dkd.tasks.lm.checks import check_models
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.loading import load_teacher
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.token_column import TokensColumn
from dkd.tasks.lm.tokens import predicted

IDS, PROBS = "target_ids", "target_probs"
"""`PROBS` is tokens × (the top k, the rest of the mass, the entropy), or the whole vocabulary's log-probabilities."""
TEACHER = "teacher"
"""In a scored record, a digest of the teacher that its targets are from."""
SCORED_TOP_K = SCORED_SAMPLES = 64
_LARGEST_SHARD = 4_000_000_000
_LOGITS_IN_A_CPUS_CACHE = 1 << 19
"""So few at a time also keep the temporary tensors small, and with them the holes that they leave in the heap."""


class LmTeacher(api.TeacherSpec):
    recipe: LmRecipe

    def __init__(self, recipe: LmRecipe, data: LmData) -> None:
        self.recipe, self.train = recipe, data.splits.train
        self.tokens = {split: TokensColumn(recipe, data, split) for split in (self.train, *data.splits.evaluated)}
        self.targets = {split: TargetsColumn(recipe, tokens) for split, tokens in self.tokens.items()}
        if not recipe.loss.kl:
            del self.targets[self.train]

    def columns(self) -> list[api.Column]:
        return [*self.tokens.values(), *self.targets.values()]

    def cache_name(self) -> tuple[str, object]:
        root, teacher = self.recipe.data.root, Path(self.recipe.teacher.model).name
        return f"{root.name if root else 'lm'}-{teacher}", "lm"

    def models(self) -> list[api.Model]:
        return [api.Model(self.recipe.teacher.model)]

    def check(self, assets: api.Assets | None) -> None:
        check_models(self.recipe)


@dataclass
class TargetsColumn(api.Column, api.Preprocessor):
    """Those of a scored split are the same for every student: many entries, at temperature 1, in fp32."""

    recipe: LmRecipe
    tokens: TokensColumn

    def __post_init__(self) -> None:
        teacher, self.split, self.needs = self.recipe.teacher, self.tokens.split, {self.tokens.name: ()}
        self.top_k, self.samples, self.temperature = teacher.top_k, teacher.tail_samples, teacher.temperature
        if self.top_k is None:
            self.samples, self.temperature = 0, 1
        if not self.tokens.is_trained:
            self.top_k, self.samples, self.temperature = SCORED_TOP_K, SCORED_SAMPLES, 1
            self.is_cheap, self.dtypes = True, {PROBS: "float32"}
        self.name = f"targets-{api.digest([self.tokens.name, self.settings()])[:6]}.{self.split}"

    def settings(self) -> dict[str, Any]:
        values = self.top_k, self.samples, float(self.temperature), self.recipe.teacher.precision
        keys = ("top_k", "tail_samples", "temperature", "precision")
        return {f"teacher.{key}": value for key, value in zip(keys, values, strict=True)}

    def sources(self, *, required: bool) -> dict[str, api.Source]:
        return {"teacher.model": api.source_of_model(self.recipe.teacher.model, required=required)}

    def scan(self, assets: api.Assets) -> dict[str, api.SplitStats]:
        records, tokens, words, _ = Summary.of(assets[self.tokens.name])
        size = np.dtype(self.dtypes.get(PROBS, self.recipe.cache.dtype)).itemsize
        each = size * words if self.top_k is None else size * (self.top_k + 2) + 4 * (self.top_k + self.samples)
        if self.tokens.is_trained and (self.top_k or 0) + self.samples >= words:
            raise api.UserError(f"The vocabulary has only {words:,} tokens. To keep them all, set teacher.top_k=null.")
        if (most := max(1, _LARGEST_SHARD * records // (tokens * each))) < min(records, self.recipe.cache.shard_size):
            raise api.UserError(f"A shard of these targets would not fit in memory. Set cache.shard_size={most}.")
        return {self.split: api.SplitStats(records, 3, tokens * each)}

    def preprocessor(self, split: str, assets: api.Assets, device: torch.device) -> api.Preprocessor:
        self.words, self.device = Summary.of(assets[self.tokens.name]).words, device
        return self

    def find_fault(self, stored: api.StoredColumn) -> api.Fault | None:
        return released.fault_of_targets(stored, self.recipe, self.split)

    @torch.inference_mode()
    def process(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Sample | None]:
        """The draws are seeded by the example's tokens, so that they do not depend on the ranks."""
        teacher = load_teacher(self.recipe, self.device)
        # All that is kept is allocated first. Small arrays between the blocks of logits would keep the heap from
        # using those blocks again, and it would grow with every token.
        arrays = [self._empty_arrays(len(predicted(record))) for record in records]
        tokens_done = [0] * len(records)
        blocks_done = [0] * len(records)

        for index, logits in teacher.logits(records, self.device, self.recipe.teacher.batch_tokens):
            seed = zlib.crc32(np.array(records[index]["ids"], np.int64).tobytes(), blocks_done[index])
            random = np.random.default_rng(seed)
            blocks_done[index] += 1

            tokens_at_a_time = max(1, _LOGITS_IN_A_CPUS_CACHE // self.words) if logits.is_cpu else len(logits)
            for some_logits in logits[:, : self.words].split(tokens_at_a_time):
                ids, values = self._targets((some_logits / self.temperature).log_softmax(dim=1), random)
                rows = slice(tokens_done[index], tokens_done[index] + len(some_logits))
                arrays[index][IDS][rows] = ids.cpu().numpy()
                arrays[index][PROBS][rows] = values.cpu().numpy()
                tokens_done[index] = rows.stop

        record = {} if self.tokens.is_trained else {TEACHER: self._teacher_digest}
        return [api.Sample(record, record_arrays) for record_arrays in arrays]

    @cached_property
    def _teacher_digest(self) -> str:
        return str(api.source_of_model(self.recipe.teacher.model, required=True).digest)[:16]

    def _sparse_top_k(self) -> int | None:
        """Returns None where the whole vocabulary is kept."""
        return None if self.top_k is None or self.top_k + self.samples >= self.words else self.top_k

    def _empty_arrays(self, tokens: int) -> dict[str, np.ndarray]:
        top_k = self._sparse_top_k()
        if top_k is None:
            dtype = self.dtypes.get(PROBS, self.recipe.cache.dtype)
            return {PROBS: np.empty((tokens, self.words), dtype), IDS: np.empty((tokens, 0), np.uint16)}
        id_type = np.uint16 if self.words <= 1 << 16 else np.int32
        return {
            PROBS: np.empty((tokens, top_k + 2), np.float32),
            IDS: np.empty((tokens, top_k + self.samples), id_type),
        }

    def _targets(self, log_probs: torch.Tensor, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the rows of `IDS` and of `PROBS` for a block of tokens."""
        top_k = self._sparse_top_k()
        if top_k is None:
            return torch.empty(len(log_probs), 0), log_probs.clamp(min=-1e4)
        ids, probs, entropy = api.sparsify(log_probs, top_k, self.samples, random)
        tail_mass = probs[:, top_k:].sum(1) if self.samples else (1 - probs.sum(1)).clamp(min=0)
        return ids, torch.cat([probs[:, :top_k], tail_mass[:, None], entropy[:, None]], dim=1)


def targets_of(
    arrays: Sequence[Mapping[str, np.ndarray]], tail: str = "sampled", temperature: float = 1
) -> tuple[api.SparseTargets, torch.Tensor | None]:
    """From some samples' arrays. With the mass outside the ids, where that is one bucket."""
    ids = torch.from_numpy(np.concatenate([one[IDS] for one in arrays]).astype(np.int64))
    values = torch.from_numpy(np.concatenate([one[PROBS] for one in arrays])).float()
    if not ids.shape[1]:
        log_probs = (values / temperature).log_softmax(dim=1)
        return api.SparseTargets(ids, probs := log_probs.exp(), -(probs * log_probs).sum(dim=1)), None
    head, rest, entropy = values[:, :-2], values[:, -2], values[:, -1]
    if tail == "sampled":
        samples = ids.shape[1] - head.shape[1]
        drawn = (rest[:, None] / samples).expand(-1, samples)
        return api.SparseTargets(ids, torch.cat([head, drawn], dim=1), entropy), None
    ids, entropy_of = ids[:, : head.shape[1]], torch.special.entr
    if tail == "bucket":
        return api.SparseTargets(ids, head, entropy_of(head).sum(dim=1) + entropy_of(rest)), rest
    head = head / head.sum(dim=1, keepdim=True)
    return api.SparseTargets(ids, head, entropy_of(head).sum(dim=1)), None
