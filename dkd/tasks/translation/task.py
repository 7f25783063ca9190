"""Translation, with neuron selectivity transfer (NST) from a text encoder."""

from dkd.sdk.task import Task
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.metrics.spec import TranslationMetrics
from dkd.tasks.translation.models.spec import TranslationStudentSpec
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.spec import TranslationTeacher


class Translation(Task[TranslationRecipe]):
    recipe_type = TranslationRecipe

    def __init__(self, recipe: TranslationRecipe) -> None:
        super().__init__(recipe)
        self.data_spec = data = TranslationData(recipe)
        self.teacher_spec = TranslationTeacher(recipe, data)
        self.student_spec = TranslationStudentSpec(recipe, data)
        self.metrics_spec = TranslationMetrics(recipe, data.corpus)
        if recipe.student.retrieval:
            from dkd.tasks.translation.retrieval.task import RetrievalData, RetrievalStudentSpec, RetrievalTeacher

            self.data_spec = files = RetrievalData(recipe)
            self.teacher_spec = teacher = RetrievalTeacher(recipe, data, files)
            self.student_spec = RetrievalStudentSpec(recipe, data, teacher)
