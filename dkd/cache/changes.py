"""Says how a recipe's data differs from the data that a run or a sweep began with."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dkd.cache.fingerprint import StaleCache
from dkd.cache.format import UnbuiltCache
from dkd.cache.joined import check_cache, stored_columns
from dkd.cache.layout import columns_of, with_cache_folder, with_pinned_cache
from dkd.cache.versions import measure_fit, versions
from dkd.errors import UserError
from dkd.sdk.task import Task


def data_changes(task: Task[Any], earlier_folder: Path | None, fingerprint: str) -> list[str] | None:
    """Returns a clause for each file, model or setting that has changed since a cache with this fingerprint was made.

    It returns None if no cache is there to tell. `earlier_folder` is where that cache was, if it is known.
    """
    is_built = False
    with suppress(UnbuiltCache, StaleCache):
        if check_cache(task, is_quiet=True).fingerprint == fingerprint:
            return []
        is_built = True

    changes = None
    folder = find_cache(task, earlier_folder, fingerprint)
    if folder:
        changes = _changes_since(task, folder)
    if is_built and not changes:
        return ["its cache had other contents"]
    return changes


def find_cache(task: Task[Any], earlier_folder: Path | None, fingerprint: str) -> Path | None:
    """Returns the folder whose columns have this fingerprint: `earlier_folder`, or a version of the task's cache."""
    folders = [earlier_folder] if earlier_folder else []
    if not task.recipe.cache.url:
        folders += versions(task)

    for folder in folders:
        with suppress(UserError, OSError):  # It may be damaged, or another user's.
            cache = stored_columns(with_pinned_cache(task, folder))
            if cache and cache.fingerprint == fingerprint:
                return folder
    return None


def _changes_since(task: Task[Any], folder: Path) -> list[str]:
    task_on_folder = with_cache_folder(task, folder)
    changes = measure_fit(task_on_folder).changes()

    # A cache that is a single folder is not stale when a scored split changes. It gets one more column.
    earlier_names = {column.name for column in columns_of(with_pinned_cache(task, folder))}
    for column in columns_of(task_on_folder):
        if column.name not in earlier_names:
            changes.append(f"the content of {column.name} has changed")
    return changes
