"""Describes the teacher for the table that ends a run, in which it replies to the same prompts as the student."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from dkd.api import Assets, Fields, ModelInfo, Record, ScoredTeacher, Source, source_of_model
from dkd.tasks.lm.checks import vocabulary_size
from dkd.tasks.lm.context import TeacherContext
from dkd.tasks.lm.generation import reply_limit, teacher_writer
from dkd.tasks.lm.loading import load_teacher, load_teacher_encoder
from dkd.tasks.lm.predictor import LabelSums, LmPredictor, without_targets
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, TEACHER_PROMPT, Prediction, SequenceRecord
from dkd.tasks.lm.replies import Reply
from dkd.tasks.lm.target_column import TargetsColumn
from dkd.tasks.lm.target_format import SCORED_TOP_K, TARGET_STORE
from dkd.tasks.lm.tokens import Encoder, predicted_positions
from dkd.tasks.lm.turns import ScoredTurn, last_turn
from dkd.tasks.lm.views import read_opening, teacher_view


class ScoredLmTeacher(ScoredTeacher):
    """The teacher as a predictor. `targets` has the column of its targets for each split."""

    def __init__(self, recipe: LmRecipe, context: TeacherContext, targets: Mapping[str, TargetsColumn]) -> None:
        self.recipe = recipe
        self.context = context
        self.targets = targets
        self.name = recipe.teacher.model

    def settings(self) -> dict[str, Any]:
        recipe = self.recipe
        settings = {"teacher.precision": recipe.teacher.precision, "score.max_new_tokens": recipe.score.max_new_tokens}
        return settings | self.context.settings()

    def sources(self, *, required: bool) -> dict[str, Source]:
        sources = {"teacher.model": source_of_model(self.name, required=required)}
        return sources | self.context.sources(required=required)

    def fields(self, split: str) -> Fields:
        """Returns the split's tokens, and its targets, which have the likelihood of most labels."""
        targets = self.targets[split]
        return {targets.tokens.name: (), targets.name: TARGET_STORE.array_names}

    def key(self, record: Record) -> object:
        """Returns a record's tokens and text, and what the recipe's limits of length mean for this record alone."""
        reply_start = record["spans"][-1][0]
        generation_limit = reply_limit(reply_start, self.recipe) if record.get(IS_GENERATED) else None
        may_be_cut = len(record["ids"]) >= self.recipe.data.max_tokens
        key = [record["ids"], record["spans"], record["text"], generation_limit, may_be_cut]
        return [*key, record[TEACHER_PROMPT]] if TEACHER_PROMPT in record else key

    def stored_prediction(self, record: Record) -> Prediction | None:
        """Returns the reply that the teacher wrote for a row that had none, with its likelihood from the targets."""
        if not record.get(IS_GENERATED):
            return None
        turn = last_turn(record, self._encoder, self.recipe)
        assert turn is not None
        if turn.reference is None:  # The record has only the start of the reply.
            return None
        reply_ids = Reply.of(record).reply_ids

        # Each token of a greedy reply is the teacher's likeliest, which sparse targets have first.
        targets = TARGET_STORE.read([record]).targets
        is_sparse = targets.ids.shape[1] > 0
        top_probs = targets.probs[:, 0] if is_sparse else targets.probs.amax(dim=1)
        sums = {"tokens": len(reply_ids), "nll": -top_probs.log().sum().item()}
        return sums | turn.prediction(reply_ids[: turn.limit], self._encoder)

    def load(self, assets: Assets, device: torch.device) -> LmPredictor:
        network = load_teacher(self.recipe, device)
        encoder = self._encoder
        vocab_size = vocabulary_size(self.recipe, encoder.tokenizer)
        writer = teacher_writer(network.model, encoder.stop_token_ids, vocab_size, self.recipe, device)
        info = ModelInfo.of(network.model, self.name)
        opening = read_opening(assets[self.targets[self.recipe.data.validation].tokens.name])
        return _TeacherPredictor(network, encoder, writer, self.recipe, info, opening=opening)

    @cached_property
    def _encoder(self) -> Encoder:
        return load_teacher_encoder(self.recipe)


@dataclass(frozen=True)
class _TeacherPredictor(LmPredictor):
    """Predicts the student's records with the teacher's own prompts in them, so it is also timed with those."""

    opening: list[int] = field(default_factory=list)

    def _label_sums(self, sequences_by_record: Sequence[list[SequenceRecord]]) -> list[LabelSums]:
        """Takes a record's sums from its cached targets where it can. The teacher reads only the other records."""
        stored_sums = [_sums_from_targets(group) for group in sequences_by_record]
        views = []
        for group, sums in zip(sequences_by_record, stored_sums, strict=True):
            if sums is None:
                views.append([teacher_view(without_targets(sequence), self.opening) for sequence in group])

        computed_sums = iter(super()._label_sums(views))
        return [sums or next(computed_sums) for sums in stored_sums]

    def _turns(self, sequences_by_record: Sequence[list[SequenceRecord]]) -> dict[int, ScoredTurn]:
        """Returns the student's turns, with their references and their limits, but with the teacher's prompts."""
        turns = {}
        for index, turn in super()._turns(sequences_by_record).items():
            view = teacher_view(sequences_by_record[index][-1], self.opening)
            turns[index] = turn._replace(prompt_ids=view["ids"][: view["spans"][-1][0]])
        return turns


def _sums_from_targets(sequences: list[SequenceRecord]) -> LabelSums | None:
    """Returns the sums of a cached record, or None unless its targets have the exact probability of every label."""
    if len(sequences) != 1 or TARGET_STORE.ids_name not in sequences[0]:
        return None
    (sequence,) = sequences
    labels = torch.tensor(sequence["ids"])[predicted_positions(sequence), None]  # [labels, 1]
    targets = TARGET_STORE.read([sequence]).targets

    if targets.ids.shape[1] == 0:  # The whole vocabulary is kept.
        label_probs = targets.probs.gather(1, labels)
    else:  # The entries after the top k only stand for the tail.
        is_label = targets.ids[:, :SCORED_TOP_K] == labels
        label_probs = (targets.probs[:, :SCORED_TOP_K] * is_label).sum(dim=1)
    if not label_probs.all():
        return None
    return {"tokens": len(labels), "nll": -label_probs.log().sum().item()}
