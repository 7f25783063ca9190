"""Lists caches with the runs that use them, and removes caches. This is the work of `dkd inspect` and `dkd remove`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from dkd.cache import files, notes
from dkd.cache.fingerprint import needed_columns
from dkd.cache.format import ASSETS, BUILD, MANIFEST, STARTED, VERSION_PATTERN, read_manifest
from dkd.cache.neighbours import first_version
from dkd.errors import UserError
from dkd.io.locks import is_locked
from dkd.runs.folder import IDENTITY_FILE, RESULTS, RunFolder

_TEACHER_RUN_PATTERN = "*.run"
_RUNS_FOLDER = "runs"

# Listing


def describe_caches(caches: Sequence[Path]) -> list[dict[str, Any]]:
    """Returns what `dkd inspect --json` says of each cache, the oldest first."""
    runs_by_cache = _find_runs(caches)
    descriptions = []
    for cache in caches:
        columns = [cache / name for name in files.own_columns(cache)]
        markers = [column / name for column in columns for name in (MANIFEST, STARTED) if (column / name).exists()]
        written_at = max(marker.stat().st_mtime for marker in markers)
        size = files.measure(_written_files(cache))

        state = "finished" if all((column / MANIFEST).exists() for column in columns) else "unfinished"
        runs = [{"run": str(run.path), "finished": _has_ended(run)} for run in runs_by_cache[cache]]
        descriptions.append(
            {
                "cache": str(cache),
                "state": "being built" if _is_being_built(cache) else state,
                "written": datetime.fromtimestamp(written_at).astimezone().isoformat(),
                "bytes": size.total,
                "unshared_bytes": size.unshared,
                **_describe_corpus(columns),
                "runs": runs,
            }
        )
    return sorted(descriptions, key=lambda description: description["written"])


def _describe_corpus(columns: list[Path]) -> dict[str, Any]:
    """Returns the number of samples and the sources' names of the largest finished column that reads a corpus."""
    description: dict[str, Any] = {"samples": 0, "corpus": []}
    for column in columns:
        if not (column / MANIFEST).exists():
            continue
        manifest = read_manifest(column)
        samples = max((split.samples for split in manifest.splits.values()), default=0)
        if samples > description["samples"] and not needed_columns(manifest.ingredients):
            # Models are among the sources too, under keys such as "teacher.model" and "the translator".
            keys = [key for key in manifest.ingredients.sources if not key.startswith(("teacher.", "the "))]
            description = {"samples": samples, "corpus": keys}
    return description


def _find_runs(caches: Sequence[Path]) -> dict[Path, list[RunFolder]]:
    """Returns the runs whose recipe names each cache.

    They are the runs that have noted themselves in it. An earlier release's runs have not, and so are looked for in
    `runs/`: in the working directory, beside the cache, and beside the folder of caches.
    """
    folders_to_search = {Path(_RUNS_FOLDER).resolve()}
    run_paths = set()
    for cache in caches:
        run_paths.update(notes.noted_runs(cache))
        parent = first_version(cache.resolve()).parent
        folders_to_search.update([parent / _RUNS_FOLDER, parent.parent / _RUNS_FOLDER])
    for folder in folders_to_search:
        run_paths.update(_runs_under(folder))

    runs_by_folder: dict[Path | None, list[RunFolder]] = {}
    for path in sorted(run_paths):
        with suppress(OSError):  # It may be another user's.
            folder_of_cache = RunFolder(path).cache_folder()
            is_teachers_run = path.parent == folder_of_cache and path.match(_TEACHER_RUN_PATTERN)
            if not is_teachers_run:
                runs_by_folder.setdefault(folder_of_cache, []).append(RunFolder(path))
    return {cache: runs_by_folder.get(cache.resolve(), []) for cache in caches}


def _runs_under(folder: Path) -> list[Path]:
    runs = []
    for parent, subfolder_names, file_names in os.walk(folder):
        if IDENTITY_FILE in file_names:
            runs.append(Path(parent).resolve())
            subfolder_names.clear()  # This keeps the walk out of the run's own folders.
    return runs


def _has_ended(run: RunFolder) -> bool:
    return (run.path / RESULTS).exists()


def _teacher_runs(cache: Path) -> list[RunFolder]:
    """Returns the runs inside a cache that fine-tuned its teachers."""
    runs = [RunFolder(path) for path in sorted(cache.glob(_TEACHER_RUN_PATTERN)) if not path.is_symlink()]
    return [run for run in runs if run.has_begun()]


def _written_files(cache: Path) -> list[Path]:
    paths = files.written_files(cache)
    for run in _teacher_runs(cache):
        paths += run.written_files()
    return paths


def _is_being_built(cache: Path) -> bool:
    # A job of an earlier release, or one on a file system without `flock`, shows only by the lock that it holds.
    subfolders = [path for path in cache.glob("*/") if not path.match(VERSION_PATTERN)]
    return notes.is_being_built(cache) or any(is_locked(folder) for folder in (cache, *subfolders))


# Removing


def remove_caches(caches: Sequence[Path], *, force: bool) -> dict[str, Any]:
    """Deletes what dkd wrote in each cache, and returns what `dkd remove --json` prints.

    Every cache is checked before anything is deleted. With `force`, one that an unfinished run uses is removed too.
    """
    caches = list(dict.fromkeys(cache.resolve() for cache in caches))
    for cache in caches:
        _refuse_unless_removable(cache)
    for cache, runs in _find_runs(caches).items():
        unfinished_runs = [str(run.path) for run in runs if not _has_ended(run)]
        if unfinished_runs and not force:
            raise UserError(
                f"{cache} is the cache of unfinished work: {', '.join(unfinished_runs)}. Without it, that cannot go "
                "on. To remove it all the same, add --force."
            )

    paths_by_cache = {cache: _written_files(cache) for cache in caches}
    size = files.measure(path for paths in paths_by_cache.values() for path in paths)
    kept_paths = []
    # A later version comes before the cache that it is in, whose folder can then go too.
    for cache in sorted(caches, reverse=True):
        _delete(paths_by_cache[cache], cache)
        kept_paths += [path for path in sorted(cache.glob("*")) if not path.match(VERSION_PATTERN)]
    return {
        "removed": [str(cache) for cache in caches],
        "freed_bytes": size.unshared,
        "kept": [str(path) for path in kept_paths],
    }


def _refuse_unless_removable(cache: Path) -> None:
    if not files.own_columns(cache):
        raise UserError(f"{cache} is not a cache. `dkd inspect FOLDER` lists the caches in a folder.")
    if _is_being_built(cache):
        raise UserError(f"A job is building {cache}. Wait for it, or stop it.")


def _delete(paths: Iterable[Path], cache: Path) -> None:
    """Deletes files of a cache, and each of its folders that this leaves empty."""
    # What marks a folder as dkd's goes last, so that a removal that is cut off can be run again.
    marker_names = (MANIFEST, Path(STARTED).name, IDENTITY_FILE)
    paths = sorted(paths, key=lambda path: path.name in marker_names or path.name.startswith(notes.NOTE_PREFIX))

    folders: set[Path] = set()
    for path in paths:
        path.unlink(missing_ok=True)
        folders.update(folder for folder in path.parents if folder.is_relative_to(cache))
    # These two may have been empty from the start.
    for column in list(folders):
        folders.update([column / ASSETS, column / BUILD])

    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # It still holds a file of the user's, or a later version.
            folder.rmdir()
