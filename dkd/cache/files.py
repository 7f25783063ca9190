"""Tells the files that dkd wrote in a cache's folder from any others, and measures them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dkd.cache import notes
from dkd.cache.fingerprint import needed_columns
from dkd.cache.format import ASSETS, BUILD, MANIFEST, STARTED, VERSION_PATTERN, FingerprintInputs, Manifest, Started
from dkd.cache.inspection import column_names
from dkd.cache.upgrade import is_single_folder
from dkd.errors import UserError
from dkd.io.locks import LOCK
from dkd.sdk.teacher import RecordsColumn

_SHARD_OR_INDEX = re.compile(r".+(-\d{6}\.tar|\.(index|prefixes|keys)\.npy)|left-out\.journal")
_SCRATCH = re.compile(r"\..+\.(partial|replaced|discarded)")


class Size(NamedTuple):
    """The bytes of some files. A file that has several hard links among them counts once."""

    total: int
    unshared: int
    """The bytes of the files that have no hard link elsewhere, which deleting them all would free."""


def _started_inputs(column: Path) -> FingerprintInputs | None:
    """Returns what the column in this folder is made from, or None if the folder has no column that dkd can read."""
    try:
        if (column / MANIFEST).exists():
            return Manifest.read(column / MANIFEST).ingredients
        return Started.read(column / STARTED).ingredients
    except (UserError, OSError):
        return None


def own_columns(folder: Path) -> list[str]:
    """Returns the names of the columns that make a folder a recipe's cache. Any other folder has none.

    A column's own folder and a cache that is a single folder both have a manifest, so only their settings tell them
    apart. That keeps a column from being taken for a cache, and a folder of such caches too.
    """
    columns = {}
    for name in column_names(folder):
        inputs = _started_inputs(folder / name)
        is_root_folder = name == ""
        if inputs and is_single_folder(inputs) == is_root_folder:
            columns[name] = inputs
    return list(columns) if notes.is_noted_as_cache(folder) or _looks_like_a_cache(columns) else []


def _looks_like_a_cache(columns: dict[str, FingerprintInputs]) -> bool:
    """Tells a cache that has no note, such as a released one, from a user's folder of extracted features."""
    records_prefix = RecordsColumn.name_for("")
    return any(
        not name or name.startswith(records_prefix) or needed_columns(inputs) for name, inputs in columns.items()
    )


def caches_in(folder: Path) -> list[Path]:
    """Returns the caches in a folder: the folder itself or else its subfolders, each followed by its later versions."""
    roots = [folder]
    if not own_columns(folder) and not any(folder.glob(VERSION_PATTERN)):
        roots = sorted(folder.glob("[!.]*/"))

    candidates = []
    for root in roots:
        candidates += [root, *sorted(root.glob(VERSION_PATTERN))]
    return [candidate for candidate in candidates if own_columns(candidate)]


def written_files(cache: Path) -> list[Path]:
    """Returns the files of a cache's columns, shared folders and notes. Its later versions are not included."""
    paths = []
    for name in own_columns(cache):
        if not (cache / name).is_symlink():
            paths += _column_files(cache / name)

    for path in cache.iterdir():
        is_hidden_work = path.name.startswith(notes.NOTE_PREFIX) or is_lock_or_scratch(path)
        if is_hidden_work or notes.is_shared_folder(path) or _is_abandoned(path):
            paths += files_under(path)
    return list(dict.fromkeys(paths))


def _is_abandoned(path: Path) -> bool:
    """Returns whether this is the folder of a column whose job ended before its first write, and left only a lock."""
    if path.is_symlink() or not path.is_dir() or path.match(VERSION_PATTERN) or not os.access(path, os.R_OK):
        return False
    return all(is_lock_or_scratch(entry) for entry in path.iterdir())


def _column_files(column: Path) -> list[Path]:
    """Returns the files that a finished column's manifest lists, or all that an unfinished column may have."""
    is_finished = (column / MANIFEST).exists()
    listed_names = {MANIFEST, *Manifest.read(column / MANIFEST).checksums()} if is_finished else set()

    paths: list[Path] = []
    for entry in column.iterdir():
        is_in_work = entry.name == BUILD or is_lock_or_scratch(entry)
        if not is_finished and (entry.name == ASSETS or _SHARD_OR_INDEX.fullmatch(entry.name)):
            is_in_work = True
        if is_in_work or entry.name in listed_names:
            paths += files_under(entry)
        elif entry.name == ASSETS:
            paths += [path for path in files_under(entry) if path.relative_to(column).as_posix() in listed_names]
    return paths


def is_lock_or_scratch(path: Path) -> bool:
    return path.name.startswith(LOCK) or bool(_SCRATCH.fullmatch(path.name))


def files_under(path: Path) -> Iterator[Path]:
    """Yields a file itself, or the files in a folder at any depth. A symbolic link is a file, and is not followed."""
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            yield from files_under(child)


def measure(paths: Iterable[Path]) -> Size:
    link_counts: Counter[tuple[int, int]] = Counter()
    statuses = {}
    for path in paths:
        try:
            status = path.lstat()
        except FileNotFoundError:  # A job has renamed it meanwhile.
            continue
        inode = (status.st_dev, status.st_ino)
        link_counts[inode] += 1
        statuses[inode] = status

    return Size(
        total=sum(status.st_size for status in statuses.values()),
        unshared=sum(status.st_size for inode, status in statuses.items() if status.st_nlink <= link_counts[inode]),
    )
