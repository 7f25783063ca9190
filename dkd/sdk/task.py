"""A task is a recipe and four specs, which the engine calls in this order.

    data      fetches the corpus, and reads its splits as records
    teacher   the cache's columns, each of which turns records into stored samples
    student   turns batches of samples into loss terms, and records into predictions
    metrics   scores predictions

All of it is single-device PyTorch. Ranks, ZeRO, checkpoints and tracking belong to the engine.
"""

from typing import ClassVar, Generic, TypeVar

from dkd.config.recipe import Recipe
from dkd.sdk.data import DataSpec
from dkd.sdk.metrics import MetricsSpec
from dkd.sdk.student import StudentSpec
from dkd.sdk.teacher import TeacherSpec

R = TypeVar("R", bound=Recipe)


class Task(Generic[R]):
    """Joins a recipe class and four specs. Register a subclass as a `dkd.tasks` entry point.

    A subclass's `__init__` sets the four specs. It must read no file, since a task is also made just to check a recipe.
    """

    recipe_type: ClassVar[type[Recipe]]
    data_spec: DataSpec
    teacher_spec: TeacherSpec
    student_spec: StudentSpec
    metrics_spec: MetricsSpec

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    def phases(self) -> list[R]:
        """Returns the recipes of the runs that this recipe stands for, in order. Most recipes are a single run.

        A later phase may start from an earlier one's run, and have columns that read its export. The first needs this
        recipe's cache, and the last has this recipe's `output`. Each must be its own only phase.
        """
        return [self.recipe]
