"""Chooses the folder of a cache that a recipe leaves unnamed, by what the folders there hold.

Two corpora, or two teachers, may be in folders of the same name. The second then gets a cache beside the first's, and
neither disturbs the other. What the two caches have in common is linked.
"""

import glob
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dkd.cache import reuse
from dkd.cache.fingerprint import Stale, as_stored, fingerprint_inputs, refuse_stale
from dkd.cache.format import BUILD, MANIFEST, Manifest, read_manifest, stored_inputs
from dkd.cache.joined import CacheColumns
from dkd.cache.layout import SingleFolder, cache_folder, columns_of
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic
from dkd.reporting.progress import log
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column


@dataclass
class _Fit:
    """How well a folder's cache suits a recipe."""

    columns: int = 0
    """How many of the recipe's columns it has."""
    unchecked: dict[tuple[str, str], str | None] = field(default_factory=dict)
    """By column and source, the stored digest of each source that is not on this machine."""


def placed(task: Task[Any]) -> Task[Any]:
    """Returns the task with another `cache.dir`, if its usual folder holds a cache of other contents."""
    return with_cache_folder(task, other_folder(task))


def with_cache_folder(task: Task[Any], folder: Path | None) -> Task[Any]:
    return task if folder is None else _with_cache_dir(task, folder)


def other_folder(task: Task[Any]) -> Path | None:
    """Returns None where the recipe names its cache, or where the usual folder will do."""
    if task.recipe.cache.dir:
        return None
    usual = cache_folder(task)
    siblings = sorted(path for path in usual.parent.glob(f"{glob.escape(usual.name)}-*") if path.is_dir())
    if not usual.exists() and not siblings:
        return None

    fits = {folder: _fit(_with_cache_dir(task, folder)) for folder in (usual, *siblings)}
    fitting = {folder: fit for folder, fit in fits.items() if fit is not None}
    if not fitting:
        numbered = (usual.with_name(f"{usual.name}-{_content_digest(task, number)}") for number in range(len(fits) + 1))
        return next(folder for folder in numbered if folder not in fits)

    best = max(fitting, key=lambda folder: fitting[folder].columns)
    for folder, fit in fitting.items():
        for (column, source), digest in fit.unchecked.items():
            if fitting[best].unchecked.get((column, source), digest) != digest:
                raise UserError(
                    f"The caches {best} and {folder} differ in {source}, which is not on this machine, so either "
                    "could be the recipe's. Set cache.dir to the right one."
                )
    return None if best == usual else best


def is_named_by_dkd(task: Task[Any]) -> bool:
    """Whether the cache is in its usual folder, or in one beside that. A run's recipe has that place written out."""
    folder = task.recipe.cache.dir
    if not isinstance(folder, Path):
        return folder is None
    name = task.teacher_spec.cache_name()[0]
    return folder.parent.name == "caches" and folder.match(f"{glob.escape(name)}-{'[0-9a-f]' * 6}*")


def folders_of_its_name(task: Task[Any]) -> list[Path]:
    """Returns the caches beside the task's own that have the same readable name."""
    pattern = f"{glob.escape(task.teacher_spec.cache_name()[0])}-*"
    return sorted(path for path in cache_folder(task).parent.glob(pattern) if path.is_dir())


def link_shared_folders(task: Task[Any]) -> None:
    """Gives a new cache what the others of its name have in the task's `shared_folders`."""
    folder = cache_folder(task)
    for name in task.teacher_spec.shared_folders:
        if not (folder / name).exists():
            for entry in [entry for other in folders_of_its_name(task) for entry in other.glob(f"{name}/[!.]*")]:
                if entry.is_dir() and not (folder / name / entry.name).exists():
                    with suppress(OSError):  # It may be another user's.
                        _link_folder(entry, folder / name / entry.name)


def link_from_a_neighbour(column: Column, built: CacheColumns, cache: Cache) -> None:
    """Links a finished column that has just the wanted content, if a cache in the same folder has one."""
    target = built.folder / column.name
    if not column.name or target.exists():
        return
    wanted = None
    for other in reuse.neighbours(built, [*column.needs, column.name]):
        manifest = other.manifests[column.name]
        if (other.folder / column.name / BUILD).exists() or not _has_same_inputs(column, built, other):
            continue
        wanted = wanted or fingerprint_inputs(column, cache, built.manifests, required=True)
        if as_stored(wanted, manifest.ingredients, column).fingerprint == manifest.fingerprint:
            with locked(built.folder, wait=True), suppress(OSError):
                if not target.exists():
                    _link_folder(other.folder / column.name, target)
                    log.info(f"{other.folder / column.name} has the same content as {target}, which now links to it.")
            return


def _has_same_inputs(column: Column, built: CacheColumns, other: CacheColumns) -> bool:
    """A teacher may write otherwise on another processor, so an equal fingerprint is not enough."""
    return all(
        name in built.manifests and built.manifests[name].checksums() == other.manifests[name].checksums()
        for name in column.needs
    )


def _link_folder(source: Path, target: Path) -> None:
    with atomic(target) as scratch:
        shutil.copytree(source, scratch, copy_function=reuse.link_or_copy, ignore=shutil.ignore_patterns(".*"))


def _fit(task: Task[Any]) -> _Fit | None:
    """Returns None if a column in the task's folder was made from something else."""
    folder = cache_folder(task)
    manifests: dict[str, Manifest] = {}
    fit = _Fit()
    with suppress(UserError, OSError):  # The job itself reports a damaged cache, or a file that it cannot read.
        columns = columns_of(task)
        has_single_folder = isinstance(columns[0], SingleFolder)
        for column in columns[:1] if has_single_folder else columns:
            stored = stored_inputs(folder / column.name)
            if stored is None or not manifests.keys() >= set(column.needs):
                continue
            wanted = fingerprint_inputs(column, task.recipe.cache, manifests, required=False)
            try:
                refuse_stale(folder, stored, as_stored(wanted, stored, column), "")
            except Stale:
                return None
            fit.columns += 1
            for key, source in stored.sources.items():
                if key in wanted.sources and wanted.sources[key].digest is None:
                    fit.unchecked[column.name, key] = source.digest
            if (folder / column.name / MANIFEST).exists():
                manifests[column.name] = read_manifest(folder / column.name)
    return fit


def _content_digest(task: Task[Any], attempt: int) -> str:
    """Of the files and models that need no earlier column's work."""
    contents: list[object] = [attempt]
    for column in task.teacher_spec.columns():
        with suppress(UserError):
            contents.append({key: source.digest for key, source in column.sources(required=False).items()})
    return digests.of_values(contents)[:6]


def _with_cache_dir(task: Task[Any], folder: Path | None) -> Task[Any]:
    cache = task.recipe.cache.model_copy(update={"dir": folder})
    return type(task)(task.recipe.model_copy(update={"cache": cache}))
