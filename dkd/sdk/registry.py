"""Finds a recipe's task by its `dkd.tasks` entry point, and checks that the two fit together."""

from collections.abc import Sequence
from typing import Any

from dkd.config.files import Settings, find_recipe, installed_tasks, is_sweep, read_settings, validate
from dkd.config.recipe import Recipe
from dkd.config.upgrade import with_earlier_defaults
from dkd.errors import UserError
from dkd.sdk.task import Task


def load_task(name: str, overrides: Sequence[str] = ()) -> Task[Any]:
    """Returns the task of a recipe file or a shipped recipe, with the `KEY=VALUE` overrides applied."""
    settings = read_settings(find_recipe(name), overrides)
    if is_sweep(settings) and "task" not in settings:
        raise UserError(f"{name} is a sweep, and not a recipe. Run it with `dkd sweep`.")
    return make_task(settings, name)


def make_task(settings: Settings, name: str, other_keys: Sequence[str] = ()) -> Task[Any]:
    """Validates the settings that were read from the recipe `name`, and returns their task.

    The message for an unknown key suggests the nearest of the recipe's keys and of `other_keys`.
    """
    # Each setting is a value and the place where it was set, which a message names.
    task_name, origin = settings.get("task", (None, name))
    task_type = _load_task_type(task_name, origin)
    settings = with_earlier_defaults(task_type.recipe_type, settings)
    # `data` and `train` are built even if nothing sets them, so that a message names the very key that is missing.
    recipe = validate(task_type.recipe_type, settings, name, ("data", "train"), other_keys)
    return task_for(recipe)


def task_for(recipe: Recipe) -> Task[Any]:
    """Returns the task of a validated recipe, and refuses a recipe that no task could train."""
    task_type = _load_task_type(recipe.task, "the recipe")
    task = task_type(recipe)

    if not task.student_spec.weights():
        raise UserError("Every loss weight is 0, so there is nothing to learn. Turn one on.")

    splits = task.data_spec.splits
    if splits.train in splits.evaluated:
        raise UserError(f"The split {splits.train} is both trained on and scored. Give each its own file.")

    metric = task.metrics_spec.chosen
    known_metrics = task.metrics_spec.higher_is_better()
    if metric not in known_metrics:
        raise UserError(f"train.metric is {metric}. Choose a validation score: {', '.join(known_metrics)}.")
    return task


def teacher_task(task: Task[Any]) -> Task[Any] | None:
    """Returns the task that trains this task's teacher, or None if the teacher needs no training."""
    recipe = task.teacher_spec.training_recipe()
    return task_for(recipe) if recipe else None


def phase_tasks(task: Task[Any]) -> list[Task[Any]]:
    """Returns the task of each of the recipe's phases, which for most recipes is only `task` itself."""
    return [task if recipe is task.recipe else task_for(recipe) for recipe in task.phases()]


def _load_task_type(name: object, origin: str) -> type[Task[Any]]:
    """Imports the task class that is registered as `name`. `origin` says where the name was set, for the message."""
    tasks = installed_tasks()
    if not isinstance(name, str) or name not in tasks.names:
        raise UserError(f"{origin}: `task` is {name!r}. Set it to one of: {', '.join(sorted(tasks.names))}.")
    return tasks[name].load()
