"""Defines the cache: for each split, a column of tokens and a column of the teacher's next-token distributions."""

from pathlib import Path

from dkd.api import Assets, Column, Model, TeacherSpec
from dkd.tasks.lm.answered_column import AnsweredTokensColumn
from dkd.tasks.lm.checks import check_models
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.local_teacher import LocalTeacher
from dkd.tasks.lm.pruning.pruner import Pruner
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.scored_teacher import ScoredLmTeacher
from dkd.tasks.lm.student_replies import StudentRepliesColumn
from dkd.tasks.lm.target_column import TargetsColumn
from dkd.tasks.lm.text_replies import RepliesColumn
from dkd.tasks.lm.token_column import TokensColumn


def cache_name(data: LmData, teacher_name: str) -> tuple[str, object]:
    """Returns what `TeacherSpec.cache_name` does. The settings are constant, as a column's name digests its own."""
    return f"{data.folder.name or 'lm'}-{Path(teacher_name).name}", "lm"


class LmTeacher(TeacherSpec):
    """Lists the cache's columns. The training split has no targets unless `loss.kl` is on.

    With `teacher.replies.max_tokens`, each split also has a column of the teacher's replies, before its tokens. In a
    round, the training split's targets are for the student's replies.
    """

    recipe: LmRecipe

    def __init__(self, recipe: LmRecipe, data: LmData) -> None:
        self.recipe = recipe
        self.data = data
        self.train_split = data.splits.train
        self.tokens: dict[str, TokensColumn] = {}
        self.targets: dict[str, TargetsColumn] = {}
        for split in dict.fromkeys((self.train_split, *data.splits.evaluated)):
            self._add_columns(split)
        self.pruner = Pruner(recipe, self.tokens, self.targets)

        self.round_columns: list[Column] = []
        self.student_replies = None
        if recipe.rounds.number:
            self.student_replies = StudentRepliesColumn(recipe, self.tokens[self.train_split], self.pruner.vocabulary)
            self.round_columns = [self.student_replies, TargetsColumn(recipe, self.student_replies)]

    def _add_columns(self, split: str) -> None:
        recipe = self.recipe
        is_training = split == self.train_split
        replies_name = None
        if recipe.teacher.replies.max_tokens:
            teacher = LocalTeacher(recipe, self.data.context, is_training=is_training, takes_targets=True)
            replies = RepliesColumn(recipe, self.data, split, teacher)
            self.tokens[split] = AnsweredTokensColumn(recipe, self.data, split, replies)
            replies_name = replies.name
        else:
            self.tokens[split] = TokensColumn(recipe, self.data, split)

        if not is_training or (recipe.loss.kl and not recipe.rounds.number):
            self.targets[split] = TargetsColumn(recipe, self.tokens[split], replies_name)
            self.tokens[split].targets_name = self.targets[split].name

    def columns(self) -> list[Column]:
        columns: list[Column] = []
        for tokens in self.tokens.values():
            columns += tokens.with_earlier_columns()
        return [*columns, *self.targets.values(), *self.pruner.columns(), *self.round_columns]

    def cache_name(self) -> tuple[str, object]:
        return cache_name(self.data, self.recipe.teacher.model)

    def models(self) -> list[Model]:
        return [Model(self.recipe.teacher.model), *self.pruner.models()]

    def scored_teacher(self) -> ScoredLmTeacher | None:
        if not self.recipe.has_teacher:
            return None
        return ScoredLmTeacher(self.recipe, self.data.context, self.targets)

    def check(self, assets: Assets | None) -> None:
        check_models(self.recipe)
        self.pruner.check()
