"""Visual question answering in several languages, learned from an English teacher."""

from dkd.api import Task
from dkd.tasks.vqa.data.spec import VqaData
from dkd.tasks.vqa.metrics.spec import VqaMetrics
from dkd.tasks.vqa.models.spec import VqaStudentSpec
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers.spec import VqaTeacher


class Vqa(Task[VqaRecipe]):
    """Builds the four specs of a recipe that has `task: vqa`."""

    recipe_type = VqaRecipe

    def __init__(self, recipe: VqaRecipe) -> None:
        super().__init__(recipe)
        # Generated questions are kept in the cache's folder, which the teacher's spec names after the data.
        data = VqaData(recipe, cache_folder=lambda: self.teacher_spec.folder())
        teacher = VqaTeacher(recipe, data)

        self.data_spec = data
        self.teacher_spec = teacher
        self.student_spec = VqaStudentSpec(recipe, teacher)
        self.metrics_spec = VqaMetrics(recipe, teacher)
