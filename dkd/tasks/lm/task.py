"""Puts the four specs of `task: lm` together."""

from functools import cached_property
from typing import NamedTuple

from dkd.api import Task, UserError
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.metrics import LmMetrics
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.rounds import phases_of
from dkd.tasks.lm.student import LmStudentSpec
from dkd.tasks.lm.teacher import LmTeacher
from dkd.tasks.lm.text_route import has_own_tokens
from dkd.tasks.lm.text_specs import TextStudentSpec, TextTeacherSpec


class _Specs(NamedTuple):
    teacher: LmTeacher | TextTeacherSpec
    student: LmStudentSpec
    metrics: LmMetrics


class Lm(Task[LmRecipe]):
    """Distils a causal language model into another: from its distributions if they share tokens, or else from its text.

    Only the two tokenizers may tell which, and they may be downloaded after the task is made. So the specs are chosen
    when they are used.
    """

    recipe_type = LmRecipe

    def __init__(self, recipe: LmRecipe) -> None:
        super().__init__(recipe)
        self.data_spec: LmData = LmData(recipe)
        self._has_own_tokens: bool | None = None

    def phases(self) -> list[LmRecipe]:
        return phases_of(self.recipe)

    @property
    def teacher_spec(self) -> LmTeacher | TextTeacherSpec:  # type: ignore[override]
        return self._specs().teacher

    @property
    def student_spec(self) -> LmStudentSpec:  # type: ignore[override]
        return self._specs().student

    @property
    def metrics_spec(self) -> LmMetrics:  # type: ignore[override]
        return self._specs().metrics

    def _specs(self) -> _Specs:
        if self._has_own_tokens is None:
            self._has_own_tokens = has_own_tokens(self.recipe)
        if self._has_own_tokens is None:
            self._has_own_tokens = self._cache_has_own_tokens()
        return self._text_specs if self._has_own_tokens else self._shared_token_specs

    def _cache_has_own_tokens(self) -> bool | None:
        """Goes by the columns that the cache has, for a machine that lacks a model. None means that it has neither."""
        if self.recipe.cache.url or _has_training_tokens(self._shared_token_specs.teacher):
            return False
        try:
            return _has_training_tokens(self._text_specs.teacher) or None
        except UserError:  # The recipe's loss needs the teacher's tokens.
            return None

    @cached_property
    def _shared_token_specs(self) -> _Specs:
        teacher = LmTeacher(self.recipe, self.data_spec)
        student = LmStudentSpec(self.recipe, self.data_spec, teacher)
        has_targets = not self.recipe.student.prune.vocabulary  # A scored split then has other labels.
        return _Specs(teacher, student, LmMetrics(self.recipe, self.data_spec, has_targets))

    @cached_property
    def _text_specs(self) -> _Specs:
        teacher = TextTeacherSpec(self.recipe, self.data_spec)
        student = TextStudentSpec(teacher.student_recipe, self.data_spec, teacher)
        return _Specs(teacher, student, LmMetrics(teacher.student_recipe, self.data_spec, has_targets=False))


def _has_training_tokens(teacher: LmTeacher | TextTeacherSpec) -> bool:
    return (teacher.folder() / teacher.tokens[teacher.train_split].name).is_dir()
