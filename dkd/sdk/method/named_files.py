"""The files that a corpus's rows name, such as images. The teacher may read them, so they shape its cache."""

import mimetypes
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from dkd.io import digests

_OF_DKD = {"run.json", "sweep.json", "manifest.json"}
_ARRAYS = (".npy", ".npz", ".pt", ".safetensors", ".h5", ".dcm", ".webp")
_LONGEST_PATH = 4096


def digest_of_named_files(rows: Iterable[Any], folders: Iterable[Path]) -> str | None:
    """Of their contents, or None if there are none.

    A row names a file by a path, or one in the `folders` by the end of its path. An image, a sound, a video or an array
    may also be named without its extension.
    """
    by_name, found = _index(folders), dict[Path, str]()
    for text in (text.replace("\\", "/").strip() for row in rows for text in _texts(row)):
        name = text.rpartition("/")[2]
        paths = [path for path in by_name.get(name, ()) if _ends_with(path, text)]
        if not paths and "/" in text and len(text) < _LONGEST_PATH and os.path.isfile(text):  # noqa: PTH113
            paths = [Path(text).resolve()]
        for path in paths or by_name.get(name, []):
            found.setdefault(path, text)
    return _digest(found)


def digest_of_files(paths: Iterable[Path]) -> str | None:
    """The same for files that a method lists itself."""
    return _digest({path: path.name for path in map(Path, paths) if path.is_file()})


def _digest(found: dict[Path, str]) -> str | None:
    contents = ((text, digests.of_file(path)) for path, text in found.items())
    kind = f"named files {digests.of_values(found.values())}"
    return digests.remembered_for(found, kind, lambda: digests.of_values(contents)) if found else None


def _ends_with(path: Path, text: str) -> bool:
    parts = PurePosixPath(text).parts
    return parts in (path.parts[-len(parts) :], path.with_suffix("").parts[-len(parts) :])


def _index(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """Without hidden files, and without dkd's own runs and caches, which may be in the same folder."""
    by_name, seen = defaultdict(list), set[Path]()
    for parent, children, names in (found for folder in folders for found in os.walk(folder, followlinks=True)):
        is_of_dkd = bool(_OF_DKD & set(names) or Path(parent, "build/started.json").exists())
        if (real := Path(parent).resolve()) in seen or (is_of_dkd and seen):
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file():
                by_name[path.name].append(path)
                if _is_media(path):
                    by_name[path.stem].append(path)
    return by_name


def _is_media(path: Path) -> bool:
    kind = mimetypes.guess_type(path)[0] or ""
    return kind.startswith(("image/", "audio/", "video/")) or path.suffix.lower() in _ARRAYS


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, str | int):
        yield str(value)
