"""The simplest way to write a task."""

from typing import TypeVar

from dkd.sdk.method.data import MethodData
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.method.metrics import MethodMetrics
from dkd.sdk.method.recipe import Recipe
from dkd.sdk.method.student import MethodStudent
from dkd.sdk.method.teacher_spec import MethodTeacher
from dkd.sdk.task import Task

R = TypeVar("R", bound=Recipe)


class Method(Task[R], Hooks):
    """A task whose specs are made from its `Hooks`. Replace a spec where the hooks cannot say what you need.

    Each key of its recipe's `loss` section is the weight of a term.
    """

    recipe: R

    def __init__(self, recipe: R) -> None:
        super().__init__(recipe)
        data = MethodData(self)
        self.data_spec = data
        self.teacher_spec = MethodTeacher(self, data)
        self.student_spec = MethodStudent(self, data)
        self.metrics_spec = MethodMetrics(self)
