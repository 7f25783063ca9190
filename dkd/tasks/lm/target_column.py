"""The column of the teacher's next-token distributions for a split's tokens.

A sequence's targets are known by its token ids and its spans, so they are reused wherever that sequence has moved to.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Fault,
    Preprocessor,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    TargetStore,
    UserError,
    digest,
    source_of_model,
)
from dkd.tasks.lm import released
from dkd.tasks.lm.loading import is_teacher, load_teacher
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import SequenceRecord, targets_key
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.token_column import TokensColumn
from dkd.tasks.lm.tokens import predicted_positions

Targets = dict[str, np.ndarray]
"""The arrays of `TARGET_STORE` for one sequence."""

TARGET_STORE = TargetStore("target_ids", "target_probs")
TEACHER_DIGEST_KEY = "teacher"
"""Under this key, a scored record has a digest of the teacher that its targets are from."""

_SCORED_TOP_K = 64
_SCORED_TAIL_SAMPLES = 64
_FILES_PER_SAMPLE = 3
"""A sample has its JSON record, and the two arrays of `TARGET_STORE`."""
_MAX_SHARD_BYTES = 4_000_000_000
_LOGITS_IN_CPU_CACHE = 1 << 19
"""A CPU encodes this many logits at a time. Such small temporary tensors also leave only small holes in the heap."""


@dataclass
class TargetsColumn(Column, ReusingPreprocessor[SequenceRecord, Targets]):
    """Caches the teacher's next-token distributions for one split.

    A scored split's targets are the same for every student, so that scores can be compared: they have many entries, at
    temperature 1, in fp32.
    """

    unit = "sequences"
    is_reusable = True

    recipe: LmRecipe
    tokens: TokensColumn

    def __post_init__(self) -> None:
        self.split = self.tokens.split
        self.needs = {self.tokens.name: ()}

        teacher = self.recipe.teacher
        self.top_k: int | None
        self.temperature: float
        if not self.tokens.is_training_split:
            self.top_k = _SCORED_TOP_K
            self.tail_samples = _SCORED_TAIL_SAMPLES
            self.temperature = 1
            self.is_cheap = True
            self.dtypes = {TARGET_STORE.probs_name: "float32"}
        elif teacher.top_k is None:
            # The whole distribution has no tail, and takes its temperature when it is read.
            self.top_k = None
            self.tail_samples = 0
            self.temperature = 1
        else:
            self.top_k = teacher.top_k
            self.tail_samples = teacher.tail_samples
            self.temperature = teacher.temperature

        settings_digest = digest([self.tokens.name, self.settings()])
        self.name = f"targets-{settings_digest[:6]}.{self.split}"
        self.title = f"The teacher's distributions for {self.split}"

    def settings(self) -> dict[str, Any]:
        return {
            "teacher.top_k": self.top_k,
            "teacher.tail_samples": self.tail_samples,
            "teacher.temperature": float(self.temperature),
            "teacher.precision": self.recipe.teacher.precision,
        }

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"teacher.model": source_of_model(self.recipe.teacher.model, required=required)}

    def teacher_identity(self, device: torch.device) -> object:
        return ["lm targets", self.sources(required=True)["teacher.model"].digest, self.settings()]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        if not stored.name.startswith("targets-"):
            return None
        has_same_settings = self.settings().items() <= stored.settings.items()
        if not has_same_settings or not is_teacher(stored.sources.get("teacher.model"), self.recipe):
            return None
        return released.StoredTargets(stored, self.recipe)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Estimates the targets' size, and refuses a top k that saves nothing or a shard too large for memory."""
        summary = Summary.of(assets[self.tokens.name])
        vocab_size = summary.words
        if self.tokens.is_training_split and (self.top_k or 0) + self.tail_samples >= vocab_size:
            raise UserError(f"The vocabulary has only {vocab_size:,} tokens. To keep them all, set teacher.top_k=null.")

        bytes_per_token = TARGET_STORE.bytes_per_token(vocab_size, self.top_k, self.tail_samples, self._probs_dtype)
        total_bytes = summary.predicted * bytes_per_token  # Only the tokens in the loss get targets.
        max_records = max(1, _MAX_SHARD_BYTES * summary.records // total_bytes)
        if max_records < min(summary.records, self.recipe.cache.shard_size):
            raise UserError(f"A shard of these targets would not fit in memory. Set cache.shard_size={max_records}.")
        return {self.split: SplitStats(summary.records, _FILES_PER_SAMPLE, total_bytes)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        self.vocab_size = Summary.of(assets[self.tokens.name]).words
        self.device = device
        return self

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return released.fault_of_targets(stored, self.recipe, self.split)

    def inputs(self, records: Sequence[SequenceRecord]) -> list[list[SequenceRecord]]:
        return [[record] for record in records]

    def key(self, teacher_input: SequenceRecord) -> object:
        return targets_key(teacher_input, self.vocab_size)

    @torch.inference_mode()
    def compute(self, inputs: Sequence[SequenceRecord], counts: Counter[str]) -> list[Targets]:
        """Runs the teacher on the sequences, and returns the targets for each one's labels."""
        teacher = load_teacher(self.recipe, self.device)
        # The results are allocated first. Small arrays between the blocks of logits would keep the heap from using
        # those blocks again, and it would grow with every token.
        arrays = [self._allocate(len(predicted_positions(record))) for record in inputs]
        tokens_done = [0] * len(inputs)
        blocks_done = [0] * len(inputs)

        for index, logits in teacher.logits(inputs, self.device, self.recipe.teacher.batch_tokens):
            # Each sequence is divided into blocks by itself, so the tail's draws do not depend on its batch.
            seed = zlib.crc32(np.array(inputs[index]["ids"], np.int64).tobytes(), blocks_done[index])
            self._encode_into(arrays[index], tokens_done[index], logits, np.random.default_rng(seed))
            tokens_done[index] += len(logits)
            blocks_done[index] += 1
        return arrays

    def samples(
        self, records: Sequence[SequenceRecord], outputs: Sequence[Sequence[Targets]], counts: Counter[str]
    ) -> list[Sample | None]:
        record = {} if self.tokens.is_training_split else {TEACHER_DIGEST_KEY: self._teacher_digest}
        return [Sample(record, dict(targets)) for (targets,) in outputs]

    def outputs(self, sample: Sample) -> list[Targets]:
        return [sample.arrays]

    def _allocate(self, rows: int) -> Targets:
        return TARGET_STORE.zeros(rows, self.vocab_size, self.top_k, self.tail_samples, dense_dtype=self._probs_dtype)

    def _encode_into(
        self, arrays: Targets, first_row: int, logits: torch.Tensor, generator: np.random.Generator
    ) -> None:
        """Writes the targets for a block of logits, [tokens, outputs], into a record's arrays, from `first_row` on."""
        logits = logits[:, : self.vocab_size]  # The output layer may be padded beyond the vocabulary.
        chunk_size = max(1, _LOGITS_IN_CPU_CACHE // self.vocab_size) if logits.is_cpu else len(logits)
        for chunk in logits.split(chunk_size):
            rows = slice(first_row, first_row + len(chunk))
            encoded = TARGET_STORE.encode(
                (chunk / self.temperature).log_softmax(dim=1), self.top_k, self.tail_samples, generator
            )
            for name, values in encoded.items():
                arrays[name][rows] = values
            first_row = rows.stop

    @property
    def _probs_dtype(self) -> str:
        return self.dtypes.get(TARGET_STORE.probs_name, self.recipe.cache.dtype)

    @cached_property
    def _teacher_digest(self) -> str:
        return str(source_of_model(self.recipe.teacher.model, required=True).digest)[:16]
