"""Builds a student again as its run began, for its row in the table that ends the run.

The seed decides any new weights. So this needs nothing from the job that began the run, which may have been killed.
"""

from typing import Any

from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.runs.folder import RunFolder
from dkd.sdk.nn.precision import Precision
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets
from dkd.sharding.state import build_student
from dkd.training.earlier_student import EarlierStudent
from dkd.training.final_scores import InitialStudent
from dkd.weights.on_demand import WeightLoader


def initial_student(task: Task[Any], assets: Assets, precision: Precision, ranks: Ranks) -> InitialStudent | None:
    """Returns the run's student before training, or None if that had random weights or is not to be scored."""
    start_from = task.recipe.train.start_from
    name = str(start_from) if start_from else task.student_spec.pretrained_name()
    if not name or not task.recipe.train.score_before:
        return None

    def build() -> tuple[StudentModel, WeightLoader]:
        earlier_student = _reopen_earlier_student(task, ranks) if start_from else None
        with ranks.together():
            student, load_weight = build_student(task, assets)
            if earlier_student:
                load_weight = earlier_student.start(student, load_weight, task, assets, is_quiet=True)
        return student, load_weight

    return InitialStudent(name, build, precision)


def _reopen_earlier_student(task: Task[Any], ranks: Ranks) -> EarlierStudent:
    """Opens the very checkpoint that the run started from. Its own run may have gone on since, or been deleted."""
    start = ranks.on_main(lambda: RunFolder(task.recipe.output).identity().start)
    earlier_student = EarlierStudent.reopen(task, start, ranks) if start else None
    if not earlier_student:
        raise UserError("The checkpoint that train.start_from gave it is no longer there.")
    return earlier_student
