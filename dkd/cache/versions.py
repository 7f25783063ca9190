"""Chooses the version of a cache that suits a recipe, by what each version holds.

A finished column never changes. So when a corpus, a model or a setting does, the recipe gets another version of its
cache, and going back to the earlier data finds the earlier version. The versions of a cache that dkd named are
`caches/NAME-DIGEST` and its siblings. Those of a folder that the user named are `DIR` and `DIR/version-DIGEST`.
"""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from dkd.cache import upgrade
from dkd.cache.fingerprint import describe_differences, fingerprint_inputs
from dkd.cache.format import MANIFEST, VERSION_PATTERN, VERSION_PREFIX, Manifest, read_manifest, stored_inputs
from dkd.cache.layout import cache_folder, columns_of, with_cache_folder
from dkd.cache.neighbours import first_version
from dkd.errors import UserError
from dkd.io import digests
from dkd.sdk.task import Task

_DIGEST_LENGTH = 6
_DIGEST_PATTERN = "[0-9a-f]" * _DIGEST_LENGTH


@dataclass(frozen=True)
class Placement:
    """Says which folder a recipe's cache has."""

    folder: Path
    staleness: str = ""
    """If the folder is a new version, the sentence that says why the latest one will not do."""

    def refuse_read_only(self) -> None:
        """Refuses a new version that this user cannot write."""
        parent = self.folder.parent
        if self.staleness and not os.access(parent, os.W_OK):
            raise UserError(
                f"{self.staleness} Its new version cannot be written, since {parent} is read-only. Set cache.dir to a "
                "folder that you can write. If that is beside this cache, the teacher's outputs are reused."
            )


@dataclass
class Fit:
    """Says how well the cache in one folder suits a recipe."""

    column_count: int = 0
    """The number of the recipe's columns that the folder has, and that are current."""
    differences: dict[str, list[str]] = field(default_factory=dict)
    """A clause for each way in which a column is stale, by the column's name."""
    unchecked_digests: dict[tuple[str, str], str | None] = field(default_factory=dict)
    """The stored digest of each source that is not on this machine, by the column's name and the source's key."""

    def changes(self) -> list[str]:
        """Returns the clauses of all the stale columns, each once."""
        return list(dict.fromkeys(clause for clauses in self.differences.values() for clause in clauses))


def with_fitting_cache_folder(task: Task[Any]) -> Task[Any]:
    """Returns the task with `cache.dir` set to the version that suits it, if that is not its usual folder."""
    return with_cache_folder(task, choose_version(task).folder)


def choose_version(task: Task[Any], run_cache: Path | None = None) -> Placement:
    """Returns the version that has the most of the task's columns and nothing stale, or else a new one.

    `run_cache` is the folder that the task's run was trained from, if it has begun. It wins against an equal version.
    """
    own_folder = cache_folder(task)
    if task.recipe.cache.url or task.recipe.cache.pinned:
        return Placement(own_folder)

    folders = versions(task)
    if run_cache in folders:
        folders.sort(key=lambda folder: folder != run_cache)
    fits = {folder: measure_fit(with_cache_folder(task, folder)) for folder in folders}

    # A version with none of the task's columns may be one that another job has just begun, for other data.
    usable_fits = {}
    for folder, fit in fits.items():
        if not fit.differences and (fit.column_count or folder == own_folder):
            usable_fits[folder] = fit
    if not usable_fits:
        stale_fits = {folder: fit for folder, fit in fits.items() if fit.differences}
        return Placement(_new_version(task, stale_fits), _describe_staleness(stale_fits))

    best_folder = max(usable_fits, key=lambda folder: usable_fits[folder].column_count)
    is_named_exactly = best_folder == task.recipe.cache.dir and not any(best_folder.glob(VERSION_PATTERN))
    if best_folder != run_cache and not is_named_exactly:
        _refuse_ambiguous_choice(best_folder, usable_fits)
    return Placement(best_folder)


def versions(task: Task[Any]) -> list[Path]:
    """Returns the folder that the task's recipe gives its cache, and then the cache's other versions."""
    first_folder = _first_folder(task)
    if _is_named_by_dkd(task):
        later_folders = first_folder.parent.glob(f"{glob.escape(first_folder.name)}-*")
    else:
        later_folders = first_folder.glob(VERSION_PATTERN)

    other_folders = [folder for folder in (first_folder, *sorted(later_folders)) if folder.is_dir()]
    return list(dict.fromkeys([cache_folder(task), *other_folders]))


def related_caches(task: Task[Any]) -> list[Path]:
    """Returns the task's `versions`, and then any other caches that dkd has given the same readable name."""
    folders = versions(task)
    if _is_named_by_dkd(task):
        name, _ = task.teacher_spec.cache_name()
        folders += sorted(path for path in folders[0].parent.glob(f"{glob.escape(name)}-*") if path.is_dir())
    return list(dict.fromkeys(folders))


def _is_named_by_dkd(task: Task[Any]) -> bool:
    """Returns whether the cache is in its usual folder, or in one beside that.

    A run's recipe has that folder written out, so a `cache.dir` that is set is judged by its name.
    """
    folder = task.recipe.cache.dir
    if not isinstance(folder, Path):
        return folder is None
    name, _ = task.teacher_spec.cache_name()
    return folder.parent.name == "caches" and folder.match(f"{glob.escape(name)}-{_DIGEST_PATTERN}*")


def _first_folder(task: Task[Any]) -> Path:
    """Returns the folder of the cache's first version, whichever version the recipe names."""
    folder = cache_folder(task)
    if not _is_named_by_dkd(task):
        return first_version(folder)
    name, _ = task.teacher_spec.cache_name()
    return folder.with_name(folder.name[: len(f"{name}-") + _DIGEST_LENGTH])


def measure_fit(task: Task[Any]) -> Fit:
    """Compares the task's columns with those in its cache's folder. A column that needs a stale one is passed over."""
    folder = cache_folder(task)
    # These are the finished columns so far. A column's fingerprint includes the fingerprints of the columns it needs.
    current: dict[str, Manifest] = {}
    fit = Fit()
    with suppress(UserError, OSError):  # The job itself reports a damaged cache, or a file that it cannot read.
        for column in columns_of(task):
            stored = stored_inputs(folder / column.name)
            # A column that an earlier release stored in the cache's root folder has the name "".
            has_needed_columns = "" in current or all(name in current for name in column.needs)
            if stored is None or not has_needed_columns:
                continue

            wanted = fingerprint_inputs(column, task.recipe.cache, current, required=False)
            differences = describe_differences(stored, upgrade.as_stored(wanted, stored, column))
            if differences:
                fit.differences[column.name] = differences
                continue

            fit.column_count += 1
            for key, source in stored.sources.items():
                if key in wanted.sources and wanted.sources[key].is_absent:
                    fit.unchecked_digests[column.name, key] = source.digest
            if (folder / column.name / MANIFEST).exists():
                current[column.name] = read_manifest(folder / column.name)
    return fit


def _describe_staleness(stale_fits: dict[Path, Fit]) -> str:
    """Returns the sentence that says what has changed since the latest of these versions was written."""
    times = {}
    for folder, fit in stale_fits.items():
        with suppress(OSError):
            times[folder] = max((folder / name).stat().st_mtime_ns for name in fit.differences)
    latest_folder = max(stale_fits, key=lambda folder: times.get(folder, 0))
    return f"The cache {latest_folder} is stale: {'; '.join(stale_fits[latest_folder].changes())}."


def _refuse_ambiguous_choice(best_folder: Path, fits: dict[Path, Fit]) -> None:
    """Refuses to choose if another fitting cache differs from the best one in a source that cannot be checked."""
    best_digests = fits[best_folder].unchecked_digests
    for folder, fit in fits.items():
        for key, digest in fit.unchecked_digests.items():
            if key in best_digests and best_digests[key] != digest:
                _, source_key = key
                raise UserError(
                    f"The caches {best_folder} and {folder} differ in {source_key}, which is not on this machine, so "
                    "either could be the recipe's. Set cache.dir to the right one, and cache.pinned=true."
                )


def _new_version(task: Task[Any], stale_fits: dict[Path, Fit]) -> Path:
    """Returns a folder whose name ends in a digest of the task's settings, files and models.

    Jobs that begin with the same edit thus choose the same folder, and share the work.
    """
    first_folder = _first_folder(task)
    prefix = f"{first_folder}-" if _is_named_by_dkd(task) else str(first_folder / VERSION_PREFIX)

    # Some sources are read from the cache, so they are taken from a folder that holds nothing.
    empty_task = with_cache_folder(task, Path(f"{prefix}new"))
    cache = task.recipe.cache
    contents: list[object] = [cache.dtype, cache.shard_size]
    for column in empty_task.teacher_spec.columns():
        contents.append(column.settings())
        with suppress(UserError):  # A column's sources may need an earlier column's work.
            contents.append({key: source.digest for key, source in column.sources(required=False).items()})

    # The attempt's number is digested too, so that there is always another name to try if one is taken.
    suffixes = (digests.of_values([attempt, *contents])[:_DIGEST_LENGTH] for attempt in count())
    folders = (Path(prefix + suffix) for suffix in suffixes)
    return next(folder for folder in folders if folder not in stale_fits)
