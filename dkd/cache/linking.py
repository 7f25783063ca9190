"""Places in a cache what the caches near it already have, as hard links: whole columns, and a task's shared folders."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkd.cache import upgrade
from dkd.cache.faults import find_fault
from dkd.cache.fingerprint import fingerprint_inputs
from dkd.cache.format import BUILD, MANIFEST, REVISION, read_manifest
from dkd.cache.inspection import column_names
from dkd.cache.job_log import title_of
from dkd.cache.joined import CacheColumns
from dkd.cache.layout import cache_folder, with_cache_folder
from dkd.cache.neighbours import link_or_copy, neighbours
from dkd.cache.versions import measure_fit, related_caches, versions
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.storage import atomic_write, scratch_path
from dkd.reporting.progress import log
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column


def link_shared_folders(task: Task[Any]) -> None:
    """Fills each of the task's `shared_folders` that its cache lacks, with links from the related caches."""
    folder = cache_folder(task)
    for name in task.teacher_spec.shared_folders:
        if (folder / name).exists():
            continue

        subfolders: list[Path] = []
        for other_cache in related_caches(task):
            subfolders += other_cache.glob(f"{name}/[!.]*/")
        for subfolder in subfolders:
            target = folder / name / subfolder.name
            with suppress(OSError), locked(folder, wait=True):  # The subfolder may be another user's.
                if not target.exists():
                    _link_folder(subfolder, target)


def link_single_folder(task: Task[Any]) -> None:
    """Gives a new version the columns that an earlier release stored in a cache's root folder, if they are current."""
    folder = cache_folder(task)
    if column_names(folder):
        return

    for source in versions(task):
        if not (source / MANIFEST).exists() or (source / BUILD).exists():
            continue
        fit = measure_fit(with_cache_folder(task, source))
        if "" in fit.differences or not fit.column_count:
            continue

        with locked(folder, wait=True):
            if column_names(folder):  # Another job has come first.
                return
            # The manifest comes last, since it makes the folder a column. The job repairs a file that is missing.
            for name in [*read_manifest(source).checksums(), MANIFEST]:
                if (source / name).exists():
                    with atomic_write(folder / name) as scratch:
                        link_or_copy(source / name, scratch)
        return


def link_from_a_neighbour(column: Column, built: CacheColumns, cache: Cache) -> None:
    """Links a finished column that has just the wanted content, if a cache near this one has it.

    `built` is the cache that gets the link, with the columns that are finished so far. `cache` is the recipe's section.
    """
    target = built.folder / column.name
    # A column without a name is stored in the cache's root folder, so it has no folder of its own to link.
    if not column.name or target.exists():
        return

    wanted = None  # Digesting the sources is slow, so it waits until there is a candidate.
    needed_names = [built.holder_of(name) for name in column.needs]
    for neighbour in neighbours(built, [*needed_names, column.name]):
        source = neighbour.folder / column.name
        # A column that has a `build/` folder is still being written or repaired.
        if (source / BUILD).exists() or not _have_same_bytes(needed_names, built, neighbour):
            continue
        wanted = wanted or fingerprint_inputs(column, cache, built.manifests, required=True)
        manifest = neighbour.manifests[column.name]
        if upgrade.as_stored(wanted, manifest.ingredients, column).fingerprint != manifest.fingerprint:
            continue
        if manifest.ingredients.revision < REVISION and not _is_sound(column, neighbour):
            continue

        with locked(built.folder, wait=True), suppress(OSError):
            if not target.exists():
                _link_folder(source, target)
                log.debug(f"{source} has the same content as {target}, which now links to it.")
                if column.is_reusable:
                    log.info(f"{title_of(column)}: all reused from {neighbour.folder}")
        return


def _have_same_bytes(names: list[str], built: CacheColumns, neighbour: CacheColumns) -> bool:
    """Returns whether these columns are the same in both caches, byte for byte.

    An equal fingerprint is not enough, since a teacher may give other outputs on another processor.
    """
    return all(built.manifests[name].checksums() == neighbour.manifests[name].checksums() for name in names)


def _is_sound(column: Column, neighbour: CacheColumns) -> bool:
    """Returns whether an earlier release's column is free of the faults that have been mended since."""
    with suppress(UserError, OSError):  # It may be damaged.
        return find_fault(column, neighbour) is None
    return False


def _link_folder(source: Path, target: Path) -> None:
    """Makes `target` a folder of links to the files in `source`, unless another job has begun to write there."""
    scratch = scratch_path(target)
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        shutil.copytree(source, scratch, copy_function=link_or_copy, ignore=shutil.ignore_patterns(".*"))
        scratch.rename(target)  # This fails if the target has any file, such as a job's lock.
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
