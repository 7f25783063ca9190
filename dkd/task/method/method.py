"""The simplest way to write a task."""

from typing import TypeVar

from dkd.task import Task
from dkd.task.method.data import MethodData
from dkd.task.method.hooks import Hooks
from dkd.task.method.metrics import MethodMetrics
from dkd.task.method.recipe import Recipe
from dkd.task.method.student import MethodStudent
from dkd.task.method.teacher import MethodTeacher

R = TypeVar("R", bound=Recipe)


class Method(Task[R], Hooks):
    """A task whose specs are made from its `Hooks`. Replace a spec where the hooks cannot say what you need.

    Each key of its recipe's `loss` section is the weight of a term.
    """

    recipe: R

    def __init__(self, recipe: R) -> None:
        super().__init__(recipe)
        self.data_spec = data = MethodData(self)
        self.teacher_spec = MethodTeacher(self, data)
        self.student_spec = MethodStudent(self)
        self.metrics_spec = MethodMetrics(self)
