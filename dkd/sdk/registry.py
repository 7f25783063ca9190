"""Finds a recipe's task by its `dkd.tasks` entry point, and checks the two against each other."""

from collections.abc import Sequence
from typing import Any

from dkd.config.files import Settings, find, installed_tasks, is_sweep, read_settings, validate
from dkd.config.recipe import Recipe
from dkd.errors import UserError
from dkd.sdk.task import Task


def load_task(name: str, overrides: Sequence[str] = ()) -> Task[Any]:
    settings = read_settings(find(name), overrides)
    if is_sweep(settings) and "task" not in settings:
        raise UserError(f"{name} is a sweep, and not a recipe. Run it with `dkd sweep`.")
    return make_task(settings, name)


def make_task(settings: Settings, name: str, other_keys: Sequence[str] = ()) -> Task[Any]:
    """A mistyped key may also have meant one of the `other_keys`."""
    task_type = _task_type(*settings.get("task", (None, name)))
    return task_for(validate(task_type.recipe_type, settings, name, ("data", "train"), other_keys))


def task_for(recipe: Recipe) -> Task[Any]:
    task = _task_type(recipe.task, "the recipe")(recipe)
    splits, metrics = task.data_spec.splits, task.metrics_spec
    if not task.student_spec.weights():
        raise UserError("Every loss weight is 0, so there is nothing to learn. Turn one on.")
    if splits.train in splits.evaluated:
        raise UserError(f"The split {splits.train} is both trained on and scored. Give each its own file.")
    if metrics.chosen not in (known := metrics.higher_is_better()):
        raise UserError(f"train.metric is {metrics.chosen}. Choose a validation score: {', '.join(known)}.")
    return task


def teacher_task(task: Task[Any]) -> Task[Any] | None:
    """The task that trains this one's teacher, if any does."""
    recipe = task.teacher_spec.training_recipe()
    return task_for(recipe) if recipe else None


def _task_type(name: object, origin: str) -> type[Task[Any]]:
    tasks = installed_tasks()
    if not isinstance(name, str) or name not in tasks.names:
        raise UserError(f"{origin}: `task` is {name!r}. Set it to one of: {', '.join(sorted(tasks.names))}.")
    return tasks[name].load()
