"""Describes the teacher for the table that ends a run, in which it replies to the same prompts as the student."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from dkd.api import Assets, Fields, ModelInfo, Record, ScoredTeacher, Source, source_of_model
from dkd.tasks.lm.checks import vocabulary_size
from dkd.tasks.lm.generation import reply_limit, teacher_writer
from dkd.tasks.lm.loading import load_teacher, load_teacher_encoder
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, Prediction
from dkd.tasks.lm.replies import Reply
from dkd.tasks.lm.target_column import TARGET_STORE, TargetsColumn
from dkd.tasks.lm.tokens import Encoder
from dkd.tasks.lm.turns import last_turn


class ScoredLmTeacher(ScoredTeacher):
    """The teacher as a predictor. `targets` has the column of its targets for each split."""

    def __init__(self, recipe: LmRecipe, targets: Mapping[str, TargetsColumn]) -> None:
        self.recipe = recipe
        self.targets = targets
        self.name = recipe.teacher.model

    def settings(self) -> dict[str, Any]:
        recipe = self.recipe
        return {"teacher.precision": recipe.teacher.precision, "score.max_new_tokens": recipe.score.max_new_tokens}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"teacher.model": source_of_model(self.name, required=required)}

    def fields(self, split: str) -> Fields:
        """Returns the split's tokens. Its targets serve only for the replies that the teacher has written."""
        targets = self.targets[split]
        fields: dict[str, Any] = {targets.tokens.name: ()}
        if self.recipe.teacher.generate:
            fields[targets.name] = TARGET_STORE.array_names
        return fields

    def key(self, record: Record) -> object:
        """Returns a record's tokens and text, and what the recipe's limits of length mean for this record alone."""
        reply_start = record["spans"][-1][0]
        generation_limit = reply_limit(reply_start, self.recipe) if record.get(IS_GENERATED) else None
        may_be_cut = len(record["ids"]) >= self.recipe.data.max_tokens
        return [record["ids"], record["spans"], record["text"], generation_limit, may_be_cut]

    def stored_prediction(self, record: Record) -> Prediction | None:
        """Returns the reply that the teacher wrote for a row that had none, with its likelihood from the targets."""
        if not record.get(IS_GENERATED):
            return None
        turn = last_turn(record, self._encoder, self.recipe)
        assert turn is not None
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
        return LmPredictor(network, encoder, writer, self.recipe, info, is_teacher=True)

    @cached_property
    def _encoder(self) -> Encoder:
        return load_teacher_encoder(self.recipe)
