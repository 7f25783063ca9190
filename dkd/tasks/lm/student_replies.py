"""The column of a round's sequences: the training prompts, with the replies that the student so far writes to them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    Export,
    Preprocessor,
    Sample,
    Source,
    SplitStats,
    TrimmedVocabulary,
    digest,
    load_config,
    load_once,
    open_column,
    source_of_model,
)
from dkd.tasks.lm.decoding.drafts import Request
from dkd.tasks.lm.decoding.sampling import Sampling
from dkd.tasks.lm.generation import ReplyWriter, context_length
from dkd.tasks.lm.loading import load_for_inference
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.pruning.columns import VocabularyColumn
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import REPLY_ROW, SequenceRecord
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.token_column import BYTES_PER_TOKEN, TokensColumn
from dkd.tasks.lm.tokens import predicted_positions
from dkd.tasks.lm.turns import MAX_TOKENS_BEFORE_TEXT
from dkd.tasks.lm.views import copy_opening, read_opening, teacher_view

_IS_CHOSEN = "chosen-rows.npy"
_LENGTH_FACTOR = 2
_SPARE_TOKENS = 16
"""A reply may have `_LENGTH_FACTOR` times the tokens of the one that it replaces, and so many more."""
_DRAW_RANGE = 1 << 32


@dataclass
class StudentRepliesColumn(Column, Preprocessor):
    """Stores each training sequence with the student's own last reply, in the teacher's tokens.

    A reply that does not end is kept, since that is a mistake for the teacher to correct. A sequence that is outside
    the round's share stays as it is, so that the rows line up and its targets are reused. No batch has it.
    """

    unit = "sequences"
    is_training_split = True
    routine_counts = ("replies of the student",)

    recipe: LmRecipe
    tokens: TokensColumn
    vocabulary: VocabularyColumn | None

    def __post_init__(self) -> None:
        self.split = self.tokens.split
        self.needs = {self.tokens.name: ()}
        self.name = f"round-{digest([self.tokens.name, self.settings()])[:6]}.{self.split}"
        self.title = f"The student's replies for round {self.recipe.rounds.number}"
        assert self.recipe.train.start_from
        self.writer_name = str(Export.folder_in(self.recipe.train.start_from))

    def settings(self) -> dict[str, Any]:
        keys = ("seed", "rounds.number", "rounds.share", "rounds.temperature")
        return {key: value for key, value in self.recipe.flat().items() if key in keys}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"the student so far": source_of_model(self.writer_name, required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        tokens_folder = assets[self.tokens.name]
        is_chosen = []
        token_count = 0
        for record in open_column(tokens_folder.parent).records(self.split):
            is_chosen.append(self._is_chosen(record))
            token_count += len(record["ids"])

        np.save(assets[self.name] / _IS_CHOSEN, np.array(is_chosen))
        Summary.of(tokens_folder).write(assets[self.name])
        copy_opening(tokens_folder, assets[self.name])
        return {self.split: SplitStats(len(is_chosen), members=1, payload_bytes=BYTES_PER_TOKEN * token_count)}

    def chosen_rows(self, assets: Assets) -> np.ndarray:
        """Returns whether each row is in the round's share."""
        return np.load(assets[self.name] / _IS_CHOSEN)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        self._device = device
        self._opening = read_opening(assets[self.tokens.name])
        self._teacher_positions = context_length(load_config(self.recipe.teacher.model)) or math.inf
        self._summary = Summary.of(assets[(self.vocabulary or self.tokens).name])
        self._trimmed = TrimmedVocabulary.read(assets[self.vocabulary.name]) if self.vocabulary else None
        return self

    def process(self, records: Sequence[SequenceRecord], counts: Counter[str]) -> list[Sample | None]:
        sequences = [{key: value for key, value in record.items() if key != REPLY_ROW} for record in records]
        chosen = [sequence for sequence in sequences if self._is_chosen(sequence)]
        requests = [self._request(sequence) for sequence in chosen]
        replies = self._writer().generate(requests, Sampling(self.recipe.rounds.temperature))

        for sequence, request, reply in zip(chosen, requests, replies, strict=True):
            reply_ids = self._trimmed.kept_ids[reply.token_ids].tolist() if self._trimmed else reply.token_ids
            sequence["ids"] = sequence["ids"][: len(request.prompt_ids)] + reply_ids
            *earlier_spans, (start, _) = sequence["spans"]
            sequence["spans"] = [*earlier_spans, [start, len(sequence["ids"])]]
            counts["replies of the student"] += 1
            counts["replies of the student that did not end"] += reply.is_cut
        return [
            Sample(sequence, lengths=(len(sequence["ids"]), len(predicted_positions(sequence))))
            for sequence in sequences
        ]

    def _draw(self, sequence: SequenceRecord, purpose: str) -> int:
        """Returns a random number that depends on the sequence, the seed and the round, and not on its row or rank."""
        seeds = [purpose, self.recipe.seed, self.recipe.rounds.number, sequence["ids"]]
        return int(digest(seeds), 16) % _DRAW_RANGE

    def _is_chosen(self, sequence: SequenceRecord) -> bool:
        return self._draw(sequence, "share") < self.recipe.rounds.share * _DRAW_RANGE

    def _request(self, sequence: SequenceRecord) -> Request:
        """Asks for a sequence's last reply. Plain text has no prompt, so the student goes on from its middle."""
        start, stop = sequence["spans"][-1]
        if start <= MAX_TOKENS_BEFORE_TEXT:
            start = (start + stop) // 2

        teacher_surplus = len(teacher_view(sequence, self._opening)["ids"]) - len(sequence["ids"])
        max_length = min(self.recipe.data.max_tokens, self._teacher_positions - teacher_surplus)
        limit = min(_LENGTH_FACTOR * (stop - start) + _SPARE_TOKENS, max_length - start)

        prompt_ids = sequence["ids"][:start]
        if self._trimmed:
            prompt_ids = self._trimmed.new_ids[prompt_ids].tolist()
        return Request(prompt_ids, int(limit), self._draw(sequence, "reply"))

    def _writer(self) -> ReplyWriter:
        """Loads the student in the cache job's one place for a model, which it leaves when the teacher is loaded."""
        name = self.writer_name
        device = self._device
        network = load_once((name, device), lambda: CausalModel.frozen(load_for_inference(name, device), name, device))
        stop_token_ids = list(self._summary.stop_token_ids)
        batch_tokens = self.recipe.teacher.batch_tokens
        return ReplyWriter(network.model, name, stop_token_ids, self._summary.words, batch_tokens, device)
