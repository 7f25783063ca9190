"""The column of the teacher's next-token distributions for a split's tokens.

A sequence's targets are known by the tokens that the teacher reads and by its spans, so they are reused wherever that
sequence has moved to. Those of a reply that the teacher wrote were taken while it did, and are only copied here.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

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
    UserError,
    digest,
    source_of_model,
)
from dkd.tasks.lm import released
from dkd.tasks.lm.loading import is_teacher, load_teacher
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import REPLY_ROW, SequenceRecord, targets_key
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.taken_targets import TAKEN_ARRAYS, ReplyReader, TargetSpool, targets_in_reply
from dkd.tasks.lm.target_format import FILES_PER_SAMPLE, TARGET_STORE, TargetEncoder, TargetFormat, Targets
from dkd.tasks.lm.tokens import predicted_positions
from dkd.tasks.lm.views import read_opening, teacher_view

TEACHER_DIGEST_KEY = "teacher"
"""Under this key, a scored record has a digest of the teacher that its targets are from."""

_MAX_SHARD_BYTES = 4_000_000_000


class SequencesColumn(Protocol):
    """A column of `SequenceRecord`s, whose assets have a `Summary` and any opening."""

    name: str
    split: str
    is_training_split: bool


class _Input(NamedTuple):
    sequence: SequenceRecord
    """The sequence as the teacher reads it."""
    spool_path: Path | None
    """The file in which `teacher.generate` may have left the targets of the sequence's shard."""
    position: int
    """The sequence's index in its shard."""


@dataclass
class TargetsColumn(Column, ReusingPreprocessor[_Input, Targets]):
    """Caches the teacher's next-token distributions for one split.

    A scored split's targets are the same for every student, so that scores can be compared: they have many entries, at
    temperature 1, in fp32.
    """

    unit = "sequences"
    is_reusable = True

    recipe: LmRecipe
    tokens: SequencesColumn
    replies_name: str | None = None
    """The name of the column of the teacher's replies for the split, if the recipe has one."""

    def __post_init__(self) -> None:
        self.split = self.tokens.split
        self.needs = {self.tokens.name: ()}
        self.format = TargetFormat.of(self.recipe, is_training=self.tokens.is_training_split)
        if not self.tokens.is_training_split:
            self.is_cheap = True
            self.dtypes = {TARGET_STORE.probs_name: "float32"}

        settings_digest = digest([self.tokens.name, self.settings()])
        self.name = f"targets-{settings_digest[:6]}.{self.split}"
        self.title = f"The teacher's distributions for {self.split}"

    def settings(self) -> dict[str, Any]:
        return self.format.settings() | {"teacher.precision": self.recipe.teacher.precision}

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
        self._spool = self._spool_beside(assets)
        summary = Summary.of(assets[self.tokens.name])
        vocab_size = summary.words
        top_k = self.format.top_k
        tail_samples = self.format.tail_samples
        if self.tokens.is_training_split and (top_k or 0) + tail_samples >= vocab_size:
            raise UserError(f"The vocabulary has only {vocab_size:,} tokens. To keep them all, set teacher.top_k=null.")

        bytes_per_token = TARGET_STORE.bytes_per_token(vocab_size, top_k, tail_samples, self._probs_dtype)
        total_bytes = summary.predicted * bytes_per_token  # Only the tokens in the loss get targets.
        max_records = max(1, _MAX_SHARD_BYTES * summary.records // total_bytes)
        if max_records < min(summary.records, self.recipe.cache.shard_size):
            raise UserError(f"A shard of these targets would not fit in memory. Set cache.shard_size={max_records}.")
        return {self.split: SplitStats(summary.records, FILES_PER_SAMPLE, total_bytes)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        self.vocab_size = Summary.of(assets[self.tokens.name]).words
        self.device = device
        self._opening = read_opening(assets[self.tokens.name])
        self._spool = self._spool_beside(assets)
        self._replies = ReplyReader(assets[self.replies_name].parent, TAKEN_ARRAYS) if self.replies_name else None
        return self

    def _spool_beside(self, assets: Assets) -> TargetSpool:
        cache_folder = assets[self.tokens.name].parent.parent
        return TargetSpool(cache_folder, self.name)

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Deletes the spool, since every shard is written by the time that this is called."""
        self._spool.discard()
        return counts

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return released.fault_of_targets(stored, self.recipe, self.split)

    def inputs(self, records: Sequence[SequenceRecord]) -> list[list[_Input]]:
        spool_path = self._spool.path_of(records) if self.recipe.teacher.generate else None
        sequences = [teacher_view(record, self._opening) for record in records]
        return [[_Input(sequence, spool_path, position)] for position, sequence in enumerate(sequences)]

    def key(self, teacher_input: _Input) -> object:
        return targets_key(teacher_input.sequence, self.vocab_size)

    def compute(self, inputs: Sequence[_Input], counts: Counter[str]) -> list[Targets]:
        """Returns the targets for each sequence's labels. The teacher reads only those whose targets were not taken."""
        taken = self._taken_targets(inputs)
        missing = [item.sequence for item, targets in zip(inputs, taken, strict=True) if targets is None]
        computed = iter(self._run_teacher(missing) if missing else ())
        return [next(computed) if targets is None else targets for targets in taken]

    def _taken_targets(self, inputs: Sequence[_Input]) -> list[Targets | None]:
        """Returns the targets that were taken while the teacher wrote each of a shard's sequences, or else None."""
        spool_path = inputs[0].spool_path
        spooled = TargetSpool.read(spool_path) if spool_path else {}

        taken = []
        for sequence, _, position in inputs:
            if self._replies and REPLY_ROW in sequence:
                taken.append(targets_in_reply(self._replies.read(sequence[REPLY_ROW]), sequence, self.format))
            else:
                taken.append(spooled.get(position))
        return taken

    @torch.inference_mode()
    def _run_teacher(self, sequences: Sequence[SequenceRecord]) -> list[Targets]:
        teacher = load_teacher(self.recipe, self.device)
        # The results are allocated first. Small arrays between the blocks of logits would keep the heap from using
        # those blocks again, and it would grow with every token.
        encoders = []
        for sequence in sequences:
            labels = len(predicted_positions(sequence))
            encoders.append(TargetEncoder(self.format, self.vocab_size, sequence["ids"], labels, self._probs_dtype))

        for index, logits in teacher.logits(sequences, self.device, self.recipe.teacher.batch_tokens):
            encoders[index].add(logits)
        return [encoder.targets for encoder in encoders]

    def samples(
        self, records: Sequence[SequenceRecord], outputs: Sequence[Sequence[Targets]], counts: Counter[str]
    ) -> list[Sample | None]:
        record = {} if self.tokens.is_training_split else {TEACHER_DIGEST_KEY: self._teacher_digest}
        return [Sample(record, dict(targets)) for (targets,) in outputs]

    def outputs(self, sample: Sample) -> list[Targets]:
        return [sample.arrays]

    @property
    def _probs_dtype(self) -> str:
        return self.dtypes.get(TARGET_STORE.probs_name, self.recipe.cache.dtype)

    @cached_property
    def _teacher_digest(self) -> str:
        return str(source_of_model(self.recipe.teacher.model, required=True).digest)[:16]
