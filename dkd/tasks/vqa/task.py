"""Visual question answering in several languages, from an English teacher."""

from dkd.sdk.task import Task
from dkd.tasks.vqa.data.spec import VqaData
from dkd.tasks.vqa.metrics.spec import VqaMetrics
from dkd.tasks.vqa.models.spec import VqaStudentSpec
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers.spec import VqaTeacher


class Vqa(Task[VqaRecipe]):
    recipe_type = VqaRecipe

    def __init__(self, recipe: VqaRecipe) -> None:
        super().__init__(recipe)
        self.data_spec = data = VqaData(recipe, lambda: self.teacher_spec.folder())
        self.teacher_spec = teacher = VqaTeacher(recipe, data)
        self.student_spec = VqaStudentSpec(recipe, teacher)
        self.metrics_spec = VqaMetrics(recipe, teacher)
