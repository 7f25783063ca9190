"""Digests the files that a corpus's rows name, such as images. The teacher may read them, so they shape its cache."""

import mimetypes
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from dkd.io import digests

_DKD_FOLDER_MARKERS = {"run.json", "sweep.json", "manifest.json"}
_MEDIA_TYPES = ("image/", "audio/", "video/")
_OTHER_MEDIA_SUFFIXES = (".npy", ".npz", ".pt", ".safetensors", ".h5", ".dcm", ".webp")
_MAX_PATH_LENGTH = 4096


class FileFinder:
    """Finds the files that a row names.

    A row names a file by its path, or a file in the `folders` by the end of its path. An image, a sound, a video or an
    array may also be named without its extension.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self.files_by_name = _index_by_name(folders)

    def files_named_in(self, row: Any) -> Iterator[tuple[Path, str]]:
        """Yields each file, with the text that names it."""
        for text in _texts_in(row):
            mention = text.replace("\\", "/").strip()
            for path in _files_meant_by(mention, self.files_by_name):
                yield path, mention


def digest_of_named_files(rows: Iterable[Any], folders: Iterable[Path]) -> str | None:
    """Returns the digest of the contents of the files that the rows name, or None if they name none."""
    finder = FileFinder(folders)
    mentions: dict[Path, str] = {}
    for row in rows:
        for path, mention in finder.files_named_in(row):
            mentions.setdefault(path, mention)
    return _digest_contents(mentions)


def digest_of_files(paths: Iterable[Path]) -> str | None:
    """Returns the digest of the contents of files that a method lists itself, or None if none of them exists."""
    return _digest_contents({path: path.name for path in map(Path, paths) if path.is_file()})


def _digest_contents(names: dict[Path, str]) -> str | None:
    """Digests each file under the name that the corpus has for it, which stays the same when the corpus moves."""
    if not names:
        return None

    def compute() -> str:
        return digests.of_values((name, digests.of_file(path)) for path, name in names.items())

    # The result depends on the names too, so they are part of the key under which it is cached.
    kind = f"named files {digests.of_values(names.values())}"
    return digests.cached_digest(names, kind, compute)


def _files_meant_by(mention: str, files_by_name: dict[str, list[Path]]) -> list[Path]:
    """Returns the files that `mention`, a text from a row, may refer to.

    Those are the indexed files whose paths end with it. Failing that, it is the file at that very path, and failing
    that, every indexed file with the same file name.
    """
    namesakes = files_by_name.get(mention.rpartition("/")[2], [])
    matches = [path for path in namesakes if _ends_with(path, mention)]
    if matches:
        return matches

    may_be_path = "/" in mention and len(mention) < _MAX_PATH_LENGTH
    if may_be_path and os.path.isfile(mention):  # noqa: PTH113 - `Path.is_file` raises an error for a very long name.
        return [Path(mention).resolve()]
    return namesakes


def _ends_with(path: Path, mention: str) -> bool:
    """Returns whether a path ends with the mentioned one, with or without its extension."""
    parts = PurePosixPath(mention).parts
    return parts in (path.parts[-len(parts) :], path.with_suffix("").parts[-len(parts) :])


def _index_by_name(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """Lists the files in the folders under each name that a row may have for them."""
    files_by_name = defaultdict(list)
    for path in _walk_user_files(folders):
        files_by_name[path.name].append(path)

        media_type = mimetypes.guess_type(path)[0] or ""
        if media_type.startswith(_MEDIA_TYPES) or path.suffix.lower() in _OTHER_MEDIA_SUFFIXES:
            files_by_name[path.stem].append(path)
    return files_by_name


def _walk_user_files(folders: Iterable[Path]) -> Iterator[Path]:
    """Yields the files in a fixed order, without hidden ones and without any of dkd's runs and caches among them."""
    visited_folders: set[Path] = set()
    for folder in folders:
        for parent, subfolders, names in os.walk(folder, followlinks=True):
            real_parent = Path(parent).resolve()
            is_dkd_output = not _DKD_FOLDER_MARKERS.isdisjoint(names) or Path(parent, "build/started.json").exists()
            is_corpus_root = not visited_folders  # A corpus may have a manifest.json of its own.
            if real_parent in visited_folders or (is_dkd_output and not is_corpus_root):
                # Emptying this list keeps `os.walk` out of the subfolders.
                subfolders.clear()
                continue
            visited_folders.add(real_parent)

            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in sorted(names):
                path = Path(parent, name)
                if not name.startswith(".") and path.is_file():
                    yield path


def _texts_in(value: Any) -> Iterator[str]:
    """Yields every text and integer in a JSON value, as text."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str | int):
        yield str(value)
