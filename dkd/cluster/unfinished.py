"""Which stages of a recipe are still to be done. A stale cache is refused here, and not after a wait in a queue."""

from typing import Any

from dkd.cache.format import Unbuilt
from dkd.cache.joined import check_cache
from dkd.stages import Stage, computing_stages
from dkd.task import Part, Task
from dkd.training.run_folder import RunFolder


def unfinished_stages(task: Task[Any]) -> list[Stage]:
    """Where no cache shows that a finished run's data is still the recipe's, the jobs find out."""
    run = RunFolder(task.recipe.output)
    if run.refuse_other_data(task) and run.is_finished(task.recipe):
        return []
    return [*unbuilt_stages(task), Stage.TRAIN]


def unbuilt_stages(task: Task[Any]) -> list[Stage]:
    """Of those before training."""
    if task.recipe.cache.url:
        check_cache(task)
    if task.recipe.cache.url or _are_built(task, task.parts()):
        return []
    stages, teacher = computing_stages(task)[:-1], task.teacher_training()
    if Stage.DATA in stages and _are_built(task, [part for part in task.parts() if not part.runs_teacher]):
        stages.remove(Stage.DATA)
    if teacher and RunFolder(teacher.recipe.output).is_finished(teacher.recipe):
        stages.remove(Stage.TEACHER)
    return stages


def _are_built(task: Task[Any], parts: list[Part]) -> bool:
    try:
        check_cache(task, parts)
    except Unbuilt:
        return False
    return True
