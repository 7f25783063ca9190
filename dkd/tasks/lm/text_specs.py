"""Defines the cache and the student where the student has its own tokens, and so learns from the teacher's text."""

from dataclasses import dataclass, replace

from dkd.api import Assets, CardInfo, Column, Fields, Model, ParameterCount, TeacherSpec, UserError
from dkd.tasks.lm.answered_column import AnsweredTokensColumn
from dkd.tasks.lm.checks import check_models
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.local_teacher import LocalTeacher
from dkd.tasks.lm.pruning.pruner import Pruner
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.served.targets import ServedTargetsColumn
from dkd.tasks.lm.served.teacher import ServedTeacher
from dkd.tasks.lm.student import LmStudentSpec
from dkd.tasks.lm.student_model import LmStudent
from dkd.tasks.lm.teacher import cache_name
from dkd.tasks.lm.text_replies import RepliesColumn
from dkd.tasks.lm.text_route import announce_no_kl, student_recipe
from dkd.tasks.lm.text_scored import ScoredTextTeacher
from dkd.tasks.lm.text_teacher import TextTeacher
from dkd.tasks.lm.token_column import TokensColumn


class TextTeacherSpec(TeacherSpec):
    """Lists the cache's columns: for each split the teacher's replies, and the student's tokens.

    A recipe with no teacher has only the tokens.
    """

    recipe: LmRecipe

    def __init__(self, recipe: LmRecipe, data: LmData) -> None:
        if recipe.rounds.count or recipe.rounds.number:
            raise UserError("The student has another tokenizer, so the teacher cannot score it. Set rounds.count=0.")
        self.recipe = recipe
        self.data = data
        self.student_replies = None
        self.round_columns: list[Column] = []
        self.student_recipe = student_recipe(recipe)
        self.tokenizer_name = self.student_recipe.teacher.model
        self.train_split = data.splits.train
        self.replies: dict[str, RepliesColumn] = {}
        self.tokens: dict[str, TokensColumn] = {}

        for split in (self.train_split, *data.splits.evaluated):
            if not recipe.has_teacher:
                self.tokens[split] = TokensColumn(self.student_recipe, data, split, is_read_by_teacher=False)
                continue
            replies = RepliesColumn(recipe, data, split, self._teacher_for(split))
            self.replies[split] = replies
            self.tokens[split] = AnsweredTokensColumn(
                self.student_recipe, data, split, replies, is_read_by_teacher=False
            )
        self.pruner = Pruner(self.student_recipe, self.tokens, targets={})

    def _teacher_for(self, split: str) -> TextTeacher:
        is_training = split == self.train_split
        if self.recipe.teacher.url:
            return ServedTeacher(self.recipe, is_training=is_training)
        return LocalTeacher(self.recipe, self.data.context, is_training=is_training)

    def columns(self) -> list[Column]:
        columns: list[Column] = []
        for split, tokens in self.tokens.items():
            columns += tokens.with_earlier_columns()
            if split == self.train_split and self.recipe.has_served_targets:
                columns.append(ServedTargetsColumn(self.recipe, tokens, self.replies[split].name))
        return [*columns, *self.pruner.columns()]

    def cache_name(self) -> tuple[str, object]:
        return cache_name(self.data, self.recipe.teacher.model if self.replies else self.tokenizer_name)

    def models(self) -> list[Model]:
        models = [Model(self.tokenizer_name), *self.pruner.models()]
        if self.replies:
            models += self.replies[self.train_split].teacher.models()
        return models

    def scored_teacher(self) -> ScoredTextTeacher | None:
        if not self.replies:
            return None
        return ScoredTextTeacher(self.replies[self.data.splits.validation].teacher, self.data, self.tokens)

    def check(self, assets: Assets | None) -> None:
        check_models(self.student_recipe)
        self.pruner.check()


@dataclass
class TextStudentSpec(LmStudentSpec):
    """A student with its own tokens. Its `recipe` is what `student_recipe` makes of the run's."""

    teacher: TextTeacherSpec  # type: ignore[assignment]

    def build(self, assets: Assets) -> LmStudent:
        announce_no_kl(self.teacher.recipe)
        return super().build(assets)

    def parameter_count(self) -> ParameterCount:
        announce_no_kl(self.teacher.recipe)  # `dkd doctor` asks for the count, and so does a job before its long work.
        return super().parameter_count()

    def _untrimmed_fields(self, split: str) -> Fields:
        return {self.teacher.tokens[split].name: ()}

    def card_info(self) -> CardInfo:
        info = super().card_info()
        teacher_name = self.teacher.recipe.teacher.model if self.teacher.replies else None
        teacher_role = "teacher" if self.recipe.loss.kl else "teacher, by its text alone"
        models = {
            teacher_role: teacher_name,
            "tokenizer": self.teacher.tokenizer_name,
            "first weights": self.pretrained_name(),
        }
        return replace(info, models=models)
