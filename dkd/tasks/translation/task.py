"""The translation task, which trains on sentence pairs with a translator, a text encoder or both as its teachers."""

from dkd.api import Task
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.metrics.spec import TranslationMetrics
from dkd.tasks.translation.models.spec import TranslationStudentSpec
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.spec import TranslationTeacher


class Translation(Task[TranslationRecipe]):
    """Puts together the four specs of a translation recipe. A student that retrieves images replaces three of them."""

    recipe_type = TranslationRecipe

    def __init__(self, recipe: TranslationRecipe) -> None:
        super().__init__(recipe)
        text_data = TranslationData(recipe)
        self.data_spec = text_data
        self.teacher_spec = TranslationTeacher(recipe, text_data)
        self.student_spec = TranslationStudentSpec(recipe, text_data)
        self.metrics_spec = TranslationMetrics(recipe, text_data.corpus)

        if recipe.student.retrieval:
            # Retrieval imports libraries that are slow to load, and that no other student needs.
            from dkd.tasks.translation.retrieval.task import RetrievalData, RetrievalStudentSpec, RetrievalTeacher

            retrieval_data = RetrievalData(recipe)
            retrieval_teacher = RetrievalTeacher(recipe, text_data, retrieval_data)
            self.data_spec = retrieval_data
            self.teacher_spec = retrieval_teacher
            self.student_spec = RetrievalStudentSpec(recipe, text_data, retrieval_teacher)
