"""Defines the cache: for each split, a column of tokens and a column of the teacher's next-token distributions."""

from pathlib import Path

from dkd.api import Assets, Column, Model, TeacherSpec
from dkd.tasks.lm.checks import check_models
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.scored_teacher import ScoredLmTeacher
from dkd.tasks.lm.target_column import TargetsColumn
from dkd.tasks.lm.token_column import TokensColumn


def cache_name(data: LmData, teacher_name: str) -> tuple[str, object]:
    """Returns what `TeacherSpec.cache_name` does. The settings are constant, as a column's name digests its own."""
    return f"{data.folder.name or 'lm'}-{Path(teacher_name).name}", "lm"


class LmTeacher(TeacherSpec):
    """Lists the cache's columns. The training split has no targets unless `loss.kl` is on."""

    recipe: LmRecipe

    def __init__(self, recipe: LmRecipe, data: LmData) -> None:
        self.recipe = recipe
        self.data = data
        self.train_split = data.splits.train
        self.tokens = {split: TokensColumn(recipe, data, split) for split in (self.train_split, *data.splits.evaluated)}
        self.targets = {split: TargetsColumn(recipe, tokens) for split, tokens in self.tokens.items()}
        if not recipe.loss.kl:
            del self.targets[self.train_split]
        for targets in self.targets.values():
            targets.tokens.targets_name = targets.name

    def columns(self) -> list[Column]:
        return [*self.tokens.values(), *self.targets.values()]

    def cache_name(self) -> tuple[str, object]:
        return cache_name(self.data, self.recipe.teacher.model)

    def models(self) -> list[Model]:
        return [Model(self.recipe.teacher.model)]

    def scored_teacher(self) -> ScoredLmTeacher | None:
        if not self.recipe.has_teacher:
            return None
        return ScoredLmTeacher(self.recipe, self.data.context, self.targets)

    def check(self, assets: Assets | None) -> None:
        check_models(self.recipe)
