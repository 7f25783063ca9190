"""Chooses the folder of a cache that a recipe leaves unnamed, by what the folders there hold.

Two corpora, or two teachers, may be in folders of the same name. The later one then gets a separate cache beside the
earlier one's, and neither disturbs the other. What the two caches have in common is hard-linked.
"""

import glob
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from dkd.cache import upgrade
from dkd.cache.fingerprint import describe_differences, fingerprint_inputs
from dkd.cache.format import BUILD, MANIFEST, Manifest, read_manifest, stored_inputs
from dkd.cache.joined import CacheColumns
from dkd.cache.layout import cache_folder, columns_of, with_cache_folder
from dkd.cache.neighbours import link_or_copy, neighbours
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic_write
from dkd.reporting.progress import log
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column

_SUFFIX_PATTERN = "[0-9a-f]" * 6
"""A glob for the six hexadecimal digits of a digest, which follow a cache's readable name."""


@dataclass
class _Fit:
    """Says how well a folder's cache suits a recipe, when nothing in it is stale."""

    column_count: int = 0
    """The number of the recipe's columns that the folder has."""
    unchecked_digests: dict[tuple[str, str], str | None] = field(default_factory=dict)
    """The stored digest of each source that is not on this machine, by the column's name and the source's key."""


def with_fitting_cache_folder(task: Task[Any]) -> Task[Any]:
    """Returns the task with another `cache.dir`, if its usual folder holds a cache of other contents."""
    return with_cache_folder(task, other_folder(task))


def other_folder(task: Task[Any]) -> Path | None:
    """Returns the folder that the task's cache should have in place of its usual one.

    It returns None if the recipe names its cache, or if the usual folder will do.
    """
    if task.recipe.cache.dir:
        return None
    usual_folder = cache_folder(task)
    siblings = _folders_with_prefix(usual_folder.parent, usual_folder.name)
    if not usual_folder.exists() and not siblings:
        return None

    candidates = [usual_folder, *siblings]
    fits = {}
    for folder in candidates:
        fit = _measure_fit(with_cache_folder(task, folder))
        if fit is not None:
            fits[folder] = fit
    if not fits:
        return _new_sibling(task, usual_folder, taken_folders=candidates)

    best_folder = max(fits, key=lambda folder: fits[folder].column_count)
    _refuse_ambiguous_choice(best_folder, fits)
    return None if best_folder == usual_folder else best_folder


def _measure_fit(task: Task[Any]) -> _Fit | None:
    """Returns how well the task's folder suits it, or None if a column there was made from something else."""
    folder = cache_folder(task)
    # These are the finished columns so far. A column's fingerprint includes the fingerprints of the columns it needs.
    manifests: dict[str, Manifest] = {}
    fit = _Fit()
    with suppress(UserError, OSError):  # The job itself reports a damaged cache, or a file that it cannot read.
        columns = columns_of(task)
        # A cache that an earlier release wrote as a single folder is judged by that folder alone.
        if isinstance(columns[0], upgrade.SingleFolder):
            columns = columns[:1]

        for column in columns:
            stored = stored_inputs(folder / column.name)
            if stored is None or any(name not in manifests for name in column.needs):
                continue
            wanted = fingerprint_inputs(column, task.recipe.cache, manifests, required=False)
            if describe_differences(stored, upgrade.as_stored(wanted, stored, column)):
                return None

            fit.column_count += 1
            for key, source in stored.sources.items():
                if key in wanted.sources and wanted.sources[key].is_absent:
                    fit.unchecked_digests[column.name, key] = source.digest
            if (folder / column.name / MANIFEST).exists():
                manifests[column.name] = read_manifest(folder / column.name)
    return fit


def _refuse_ambiguous_choice(best_folder: Path, fits: dict[Path, _Fit]) -> None:
    """Refuses to choose if another fitting cache differs from the best one in a source that cannot be checked."""
    best_digests = fits[best_folder].unchecked_digests
    for folder, fit in fits.items():
        for key, digest in fit.unchecked_digests.items():
            if key in best_digests and best_digests[key] != digest:
                _, source_key = key
                raise UserError(
                    f"The caches {best_folder} and {folder} differ in {source_key}, which is not on this machine, so "
                    "either could be the recipe's. Set cache.dir to the right one."
                )


def _new_sibling(task: Task[Any], usual_folder: Path, taken_folders: list[Path]) -> Path:
    """Returns a free name beside the usual folder, which ends in a digest of the task's files and models."""
    source_digests = []
    for column in task.teacher_spec.columns():
        with suppress(UserError):  # A column's sources may need an earlier column's work.
            sources = column.sources(required=False)
            source_digests.append({key: source.digest for key, source in sources.items()})

    # The attempt's number is digested too, so that there is always another name to try if one is taken.
    suffixes = (digests.of_values([attempt, *source_digests])[:6] for attempt in count())
    folders = (usual_folder.with_name(f"{usual_folder.name}-{suffix}") for suffix in suffixes)
    return next(folder for folder in folders if folder not in taken_folders)


def is_named_by_dkd(task: Task[Any]) -> bool:
    """Returns whether the cache is in its usual folder, or in one beside that.

    A run's recipe has that folder written out, so a `cache.dir` that is set is judged by its name.
    """
    folder = task.recipe.cache.dir
    if not isinstance(folder, Path):
        return folder is None
    name, _ = task.teacher_spec.cache_name()
    # dkd names a cache `caches/NAME-DIGEST`. A folder beside the usual one has a second digest after that.
    return folder.parent.name == "caches" and folder.match(f"{glob.escape(name)}-{_SUFFIX_PATTERN}*")


def caches_with_same_name(task: Task[Any]) -> list[Path]:
    """Returns each cache that has the same parent folder and the same readable name as the task's cache."""
    name, _ = task.teacher_spec.cache_name()
    return _folders_with_prefix(cache_folder(task).parent, name)


def _folders_with_prefix(parent: Path, prefix: str) -> list[Path]:
    return sorted(path for path in parent.glob(f"{glob.escape(prefix)}-*") if path.is_dir())


def link_shared_folders(task: Task[Any]) -> None:
    """Fills each of the task's `shared_folders` that its cache lacks, with links from caches of the same name."""
    for name in task.teacher_spec.shared_folders:
        shared_folder = cache_folder(task) / name
        if shared_folder.exists():
            continue

        other_subfolders: list[Path] = []
        for other_cache in caches_with_same_name(task):
            other_subfolders += other_cache.glob(f"{name}/[!.]*")
        for subfolder in other_subfolders:
            if subfolder.is_dir() and not (shared_folder / subfolder.name).exists():
                with suppress(OSError):  # It may be another user's.
                    _link_folder(subfolder, shared_folder / subfolder.name)


def link_from_a_neighbour(column: Column, built: CacheColumns, cache: Cache) -> None:
    """Links a finished column that has just the wanted content, if a cache beside this one has it.

    `built` is the cache that gets the link, with the columns that are finished so far. `cache` is the recipe's section.
    """
    target = built.folder / column.name
    # A column without a name is stored in the cache's root folder, so it has no folder of its own to link.
    if not column.name or target.exists():
        return

    wanted = None  # Digesting the sources is slow, so it waits until there is a candidate.
    for neighbour in neighbours(built, [*column.needs, column.name]):
        source = neighbour.folder / column.name
        # A column that has a `build/` folder is still being written or repaired.
        if (source / BUILD).exists() or not _has_same_needed_columns(column, built, neighbour):
            continue
        wanted = wanted or fingerprint_inputs(column, cache, built.manifests, required=True)
        manifest = neighbour.manifests[column.name]
        if upgrade.as_stored(wanted, manifest.ingredients, column).fingerprint != manifest.fingerprint:
            continue

        with locked(built.folder, wait=True), suppress(OSError):
            if not target.exists():
                _link_folder(source, target)
                log.info(f"{source} has the same content as {target}, which now links to it.")
        return


def _has_same_needed_columns(column: Column, built: CacheColumns, neighbour: CacheColumns) -> bool:
    """Returns whether the columns that `column` needs are the same in both caches, byte for byte.

    An equal fingerprint is not enough, since a teacher may give other outputs on another processor.
    """
    return all(
        name in built.manifests and built.manifests[name].checksums() == neighbour.manifests[name].checksums()
        for name in column.needs
    )


def _link_folder(source: Path, target: Path) -> None:
    with atomic_write(target) as scratch:
        shutil.copytree(source, scratch, copy_function=link_or_copy, ignore=shutil.ignore_patterns(".*"))
