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
from dkd.io.storage import write_text
from dkd.reporting.progress import log
from dkd.sdk.faults import Fault
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column

_warn_once = cache(log.warning)


def refuse_faulty_columns(task: Task[Any], *, only_warn: bool) -> None:
    """Looks at the recipe's columns that are finished. A run that has begun on them is only warned."""
    if not task.recipe.cache.url and not _has_earlier_columns(task):
        return

    cached = current_columns(task)
    earlier = [
        column
        for column in columns_of(task)
        if column.name in cached.manifests and cached.manifests[column.name].ingredients.revision < REVISION
    ]
    for column in earlier:
        if fault := _fault_of(column, cached):
            place = (cached.remote or cached.folder) / column.name
            message = f"The cache {place} is from dkd 0.2 or earlier. {fault.description}"
            if fault.is_grave and not only_warn:
                raise UserError(f"{message} {_remedy(column)}")
            _warn_once(f"{message} {_remedy(column)}" if fault.is_grave else message)


def _has_earlier_columns(task: Task[Any]) -> bool:
    stored = (stored_inputs(cache_folder(task) / column.name) for column in columns_of(task))
    return any(inputs.revision < REVISION for inputs in stored if inputs)


def _remedy(column: Column) -> str:
    if column.is_cheap:
        return "Delete that one folder, and run `dkd cache RECIPE`."
    return "Set cache.dir to a new folder, and run `dkd cache RECIPE`."


def _fault_of(column: Column, cached: CacheColumns) -> Fault | None:
    """The search may read the whole corpus, so each machine remembers the columns in which it found nothing."""
    present = {key: source.digest for key, source in column.sources(required=False).items()}
    every_column = {name: manifest.checksums() for name, manifest in cached.manifests.items()}
    note = digests.own_folder() / "sound-columns" / digests.of_values([REVISION, column.name, present, every_column])
    if note.exists():
        return None

    staging = Staging(cached, stage=None)
    staging.bring()
    fault = column.find_fault(ColumnView(staging.columns, column.name, joined_with=list(column.needs)))
    if not fault:
        with suppress(OSError):
            write_text(note, "")
    return fault
