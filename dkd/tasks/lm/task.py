"""Puts the four specs of `task: lm` together."""

from dkd.api import Task
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.metrics import LmMetrics
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.student import LmStudentSpec
from dkd.tasks.lm.teacher import LmTeacher


class Lm(Task[LmRecipe]):
    """Distils a causal language model into a smaller model with the same vocabulary."""

    recipe_type = LmRecipe

    def __init__(self, recipe: LmRecipe) -> None:
        super().__init__(recipe)
        data = LmData(recipe)
        teacher = LmTeacher(recipe, data)
        self.data_spec = data
        self.teacher_spec = teacher
        self.student_spec = LmStudentSpec(recipe, data, teacher)
        self.metrics_spec = LmMetrics(recipe, data)
