"""Lists and globs the files under a folder, or the files that a repository will put there."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from dkd.io.paths import expand_user

_NUMBER = re.compile(r"([0-9]+)")


def natural_key(path: Path) -> tuple[list[list[str | int]], str]:
    """Returns a key that sorts `part-2` before `part-10`, in the same way on every machine."""
    parts = []
    for part in path.parts:
        # The split alternates between text and digits, so two keys always compare like with like.
        pieces = _NUMBER.split(part)
        parts.append([int(piece) if index % 2 else piece for index, piece in enumerate(pieces)])
    return parts, str(path)


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


class Listing:
    """The files under a folder on this machine. Lists are in natural order, and have no hidden names."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def is_file(self, path: Path) -> bool:
        # A link whose target is gone counts, so that reading it fails and it is not passed over.
        return os.path.lexists(path) and not path.is_dir()

    def is_folder(self, path: Path) -> bool:
        return path.is_dir()

    def readable(self, path: Path) -> Path:
        """Returns a file from which the content of a listed file can be read."""
        return path

    def _entries(self, folder: Path) -> Iterable[tuple[str, bool]]:
        """Returns the name of each thing in a folder, and whether it is a folder itself."""
        try:
            with os.scandir(folder) as entries:
                return [(entry.name, entry.is_dir()) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _children(self, folder: Path, *, folders: bool) -> list[Path]:
        names = [name for name, is_folder in self._entries(folder) if is_folder == folders]
        return sorted((folder / name for name in names if not name.startswith((".", "__"))), key=natural_key)

    def files(self, folder: Path) -> list[Path]:
        return self._children(folder, folders=False)

    def folders(self, folder: Path) -> list[Path]:
        return self._children(folder, folders=True)

    def walk(self, folder: Path) -> Iterator[Path]:
        """Yields a folder and every folder under it. It follows links, but enters no folder twice."""
        visited = set()
        pending = [folder]
        while pending:
            current = pending.pop()
            if current.resolve() not in visited:
                visited.add(current.resolve())
                yield current
                pending += reversed(self.folders(current))

    def glob(self, pattern: str) -> list[Path]:
        """Returns the files and folders that match a pattern, which starts at `root` unless it is absolute.

        `*`, `?` and `[0-9]` match within a name, and `**` matches any number of folders.
        """
        literal_path = self.root / expand_user(pattern)
        if self.is_file(literal_path) or self.is_folder(literal_path):
            return [literal_path]

        parts = expand_user(pattern).parts
        matches = [self.root]
        for index, part in enumerate(parts):
            is_last = index == len(parts) - 1
            matches = [match for folder in matches for match in self._matches(folder, part, is_last)]
        return sorted(set(matches), key=natural_key)

    def _matches(self, folder: Path, part: str, is_last: bool) -> list[Path]:
        """Returns what one part of a pattern matches in a folder. Only the last part can match a file."""
        if part == "**":
            folders = list(self.walk(folder))
            return [file for subfolder in folders for file in self.files(subfolder)] if is_last else folders

        if not is_glob(part):
            path = folder / part
            return [path] if self.is_folder(path) or (is_last and self.is_file(path)) else []

        candidates = self.folders(folder)
        if is_last:
            candidates += self.files(folder)
        return [path for path in candidates if fnmatchcase(path.name, part)]


class KnownListing(Listing):
    """The files of a repository, by their known names, whether or not they have been downloaded into `root`."""

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        super().__init__(root)
        self._folders: dict[Path, dict[str, bool]] = {}
        for name in names:
            folder = root
            *folder_names, file_name = name.split("/")
            for folder_name in folder_names:
                self._folders.setdefault(folder, {})[folder_name] = True
                folder /= folder_name
            self._folders.setdefault(folder, {})[file_name] = False

    def is_file(self, path: Path) -> bool:
        return self._folders.get(path.parent, {}).get(path.name) is False

    def is_folder(self, path: Path) -> bool:
        return path in self._folders

    def _entries(self, folder: Path) -> Iterable[tuple[str, bool]]:
        return self._folders.get(folder, {}).items()
