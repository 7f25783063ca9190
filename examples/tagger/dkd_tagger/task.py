"""Joins the recipe and the four specs."""

from dkd import api
from dkd_tagger.data import TaggerData
from dkd_tagger.metrics import TaggerMetrics
from dkd_tagger.recipe import Recipe
from dkd_tagger.student import TaggerStudent
from dkd_tagger.teacher import TaggerTeacher


class Tagger(api.Task[Recipe]):
    recipe_type = Recipe

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.data_spec = TaggerData(recipe)
        self.teacher_spec = TaggerTeacher(recipe, self.data_spec)
        self.student_spec = TaggerStudent(recipe)
        self.metrics_spec = TaggerMetrics(recipe)
