"""Keeps a column that an earlier release wrote wrongly from being trained on in silence."""

from contextlib import suppress
from functools import cache
from typing import Any

from dkd.cache.format import REVISION, stored_inputs
from dkd.cache.joined import CacheColumns, current_columns
from dkd.cache.layout import cache_folder, columns_of
from dkd.cache.staging import Staging
from dkd.cache.stored import ColumnView
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import write_text_atomically
from dkd.reporting.progress import log
from dkd.sdk.stored_column import Fault
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column

_warn_once = cache(log.warning)


def refuse_faulty_columns(task: Task[Any], *, only_warn: bool) -> None:
    """Searches the recipe's finished columns of an earlier revision for faults, and refuses a grave one.

    Set `only_warn` for a run that has already begun on the columns, and must be able to resume.
    """
    # This shortcut looks only in a local folder, so a cache at a URL always gets the full check.
    if not task.recipe.cache.url and not _has_earlier_columns(task):
        return

    current = current_columns(task)
    for column in columns_of(task):
        manifest = current.manifests.get(column.name)
        if not manifest or manifest.ingredients.revision >= REVISION:
            continue
        fault = find_fault(column, current)
        if not fault:
            continue

        location = (current.remote or current.folder) / column.name
        message = f"The cache {location} is from dkd 0.2 or earlier. {fault.description}"
        if fault.is_grave:
            message += f" {_remedy(column)}"
        if fault.is_grave and not only_warn:
            raise UserError(message)
        _warn_once(message)


def _has_earlier_columns(task: Task[Any]) -> bool:
    """Returns whether any column is of an earlier revision. It digests no source, and so is quick."""
    for column in columns_of(task):
        stored = stored_inputs(cache_folder(task) / column.name)
        if stored and stored.revision < REVISION:
            return True
    return False


def _remedy(column: Column) -> str:
    if column.is_cheap:
        return "Delete that one folder, and run `dkd cache RECIPE`."
    return "Set cache.dir to a new folder, and run `dkd cache RECIPE`."


def find_fault(column: Column, current: CacheColumns) -> Fault | None:
    """Returns a fault that an earlier release left in the column, or None.

    The search may read the whole corpus. So a column with no fault gets a marker file, and is not searched again.
    """
    source_digests = {key: source.digest for key, source in column.sources(required=False).items()}
    checksums = {name: manifest.checksums() for name, manifest in current.manifests.items()}
    search_digest = digests.of_values([REVISION, column.name, source_digests, checksums])
    marker = digests.user_cache_folder() / "sound-columns" / search_digest
    if marker.exists():
        return None

    staging = Staging(current, stage=None)
    staging.copy_to_node()
    fault = column.find_fault(ColumnView(staging.columns, column.name, joined_with=list(column.needs)))
    if not fault:
        with suppress(OSError):
            write_text_atomically(marker, "")
    return fault
