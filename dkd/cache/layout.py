"""Says where a recipe's cache is, and which columns it has there."""

from pathlib import Path
from typing import Any

from dkd.cache import upgrade
from dkd.cache.remote import Remote
from dkd.config.recipe import Recipe
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column


def cache_folder(task: Task[Any]) -> Path:
    """Returns the folder of the recipe's cache. A cache keeps the name that an earlier release gave it."""
    usual_folder = task.teacher_spec.folder()
    if task.recipe.cache.dir or usual_folder.exists():
        return usual_folder
    return upgrade.find_earlier_folder(task, usual_folder) or usual_folder


def columns_of(task: Task[Any]) -> list[Column]:
    """Returns the recipe's columns as its cache stores them, each after the columns that it needs."""
    columns = task.teacher_spec.columns()
    url = task.recipe.cache.url
    location = Remote(url) if url else cache_folder(task)
    return upgrade.with_single_folder(task, columns, location)


def resolved_recipe(task: Task[Any]) -> Recipe:
    """Returns the recipe with the locations of its cache and its MLflow store written out."""
    recipe = task.recipe
    cache = recipe.cache.model_copy(update={"dir": recipe.cache.url or cache_folder(task)})
    return recipe.model_copy(update={"cache": cache, "tracking": recipe.tracking.resolved()})


def with_cache_folder(task: Task[Any], folder: Path) -> Task[Any]:
    """Returns a task like this one whose cache is in `folder`. That is the same task, if its cache is there already."""
    if folder == cache_folder(task):
        return task
    return _with_cache_keys(task, dir=folder)


def with_pinned_cache(task: Task[Any], folder: Path) -> Task[Any]:
    """Returns a task like this one that takes the cache in `folder` as it is, whatever has changed since."""
    return _with_cache_keys(task, dir=folder, pinned=True)


def _with_cache_keys(task: Task[Any], **values: object) -> Task[Any]:
    cache = task.recipe.cache.model_copy(update=values)
    return type(task)(task.recipe.model_copy(update={"cache": cache}))
