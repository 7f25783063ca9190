"""Reads the images that a table brings with it: as bytes in its cells, or as files that its cells point to.

Such an image is named after the digest of its bytes. So equal bytes are one image, whatever their rows call them.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dkd.errors import UserError, first_line
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic_write
from dkd.io.tables import read_table
from dkd.reporting.progress import Progress, format_count, log

_NAME_PREFIX = "sha256-"
_NAME_DIGITS = 32


def is_image_cell(cell: Any) -> bool:
    """Returns whether a cell is an image as `datasets` stores one, with `bytes` and `path`, or is plain bytes."""
    if isinstance(cell, dict):
        return bool(cell) and cell.keys() <= {"bytes", "path"}
    return isinstance(cell, bytes)


def is_content_name(name: str) -> bool:
    """Returns whether an image's name was made from its bytes."""
    return name.startswith(_NAME_PREFIX) and len(name) == len(_NAME_PREFIX) + _NAME_DIGITS


def _content_name(sha256: str) -> str:
    return _NAME_PREFIX + sha256[:_NAME_DIGITS]


def _name_of_bytes(content: bytes) -> str:
    return _content_name(hashlib.sha256(content).hexdigest())


def _names_of_files(paths: Sequence[Path]) -> list[str]:
    """Returns the name that each file's bytes give it. Many files are read again only if one of them changes."""

    def compute() -> str:
        return json.dumps([_content_name(digests.of_file(path)) for path in paths])

    return json.loads(digests.cached_digest(paths, "the names of images, by their content", compute))


def _unpacked_folder() -> Path:
    return digests.user_cache_folder() / "images"


def _unpacked_path(name: str) -> Path:
    """Returns where an embedded image is kept as a file. Subfolders keep any one folder small."""
    return _unpacked_folder() / name[-2:] / name


@dataclass
class TableImages:
    """The images in one column of a table. It holds their names, and never more than a few rows' bytes."""

    table: Path
    column: str

    @cached_property
    def names(self) -> list[str | None]:
        """The name of each row's image, or None for a row that has none."""
        return [cell.get("name") or self._name_by_file.get(cell.get("file", "")) for cell in self._cells]

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The file of each distinct image, by name. An embedded image has its file only after `unpack`."""
        paths = {cell["name"]: _unpacked_path(cell["name"]) for cell in self._cells if "name" in cell}
        return paths | {name: self.table.parent / file for file, name in self._name_by_file.items()}

    def unpack(self, names: Iterable[str]) -> None:
        """Writes those of these images that are embedded into the user's cache, unless they are there and whole.

        Every version of a corpus, and every corpus that has the same image, shares those files.
        """
        unpacked_paths = {name: self.paths[name] for name in sorted(names) if self.paths[name] == _unpacked_path(name)}
        if not _missing_or_damaged(unpacked_paths):
            return
        try:
            with locked(_unpacked_folder(), wait=True):
                # Another process may have unpacked them while this one waited.
                self._write(_missing_or_damaged(unpacked_paths))
        except OSError as error:
            raise UserError(
                f"The images of {self.table} cannot be unpacked into {_unpacked_folder()} ({first_line(error)}). "
                "Set XDG_CACHE_HOME to a folder that can hold them."
            ) from None

    def _read_column(self) -> Iterator[tuple[bytes | str | None, str]]:
        """Streams each row's image, as its bytes or else as its file's path, with the row's location."""
        for row, location in read_table(self.table, "question"):
            cell = row.get(self.column)
            if isinstance(cell, dict) and is_image_cell(cell):
                cell = cell.get("bytes") or cell.get("path")
            if not isinstance(cell, bytes | str | None):
                raise UserError(f"{location}: {self.column} is not one image. Give its bytes, or its file's path.")
            yield cell or None, location

    @cached_property
    def _cells(self) -> list[dict[str, str]]:
        """For each row, the `name` of its embedded image, or its image's `file`, or nothing."""

        def compute() -> str:
            cells: list[dict[str, str]] = []
            for image, _ in self._read_column():
                if isinstance(image, bytes):
                    cells.append({"name": _name_of_bytes(image)})
                else:
                    cells.append({"file": image.strip().replace("\\", "/")} if image else {})
                Progress.moved()
            return json.dumps(cells)

        return json.loads(digests.cached_digest([self.table], f"the images in the column {self.column}", compute))

    @cached_property
    def _name_by_file(self) -> dict[str, str]:
        """The name of each image that is a file, by its path from the table's folder."""
        files = sorted({cell["file"] for cell in self._cells if "file" in cell})
        missing_files = {file for file in files if not (self.table.parent / file).is_file()}
        if missing_files:
            for cell, (_, location) in zip(self._cells, self._read_column(), strict=True):
                if cell.get("file") in missing_files:
                    raise UserError(
                        f"{location}: {self.table.parent / cell['file']} does not exist (missing images: "
                        f"{len(missing_files):,} of {len(files):,}). A path in {self.column} starts from the table's "
                        "folder. Add what is missing, or remove those rows."
                    )
        return dict(zip(files, _names_of_files([self.table.parent / file for file in files]), strict=True))

    def _write(self, names: set[str]) -> None:
        """Writes these embedded images as files, and refuses one that cannot be decoded."""
        if not names:
            return
        from dkd.standalone.pixels import UNREADABLE, read_photograph  # Reading only questions needs no Pillow.

        log.info(f"Unpacking {format_count(len(names), 'images')} of {self.table} into {_unpacked_folder()}.")
        remaining_names = set(names)
        with Progress("unpack", "images", len(names)) as progress:
            for name, (image, location) in zip(self.names, self._read_column(), strict=False):
                if name not in remaining_names or not isinstance(image, bytes):
                    continue
                if _name_of_bytes(image) != name:
                    break
                with atomic_write(_unpacked_path(name)) as scratch:
                    scratch.write_bytes(image)
                    try:
                        read_photograph(scratch)
                    except UNREADABLE as error:
                        cause = first_line(error).replace(f" {str(scratch)!r}", "")
                        raise UserError(
                            f"{location}: {self.column} is not a photograph that can be read ({cause}). Mend or "
                            "remove that row."
                        ) from None
                remaining_names.remove(name)
                progress.advance()
        if remaining_names:
            raise UserError(f"{self.table} changed while it was being read. Run the command again.")


def _missing_or_damaged(path_by_name: dict[str, Path]) -> set[str]:
    """Returns the names whose files do not hold the bytes that they are named after."""
    existing_paths = [path for path in path_by_name.values() if path.is_file()]
    actual_names = _names_of_files(existing_paths)
    whole_names = {name for path, name in zip(existing_paths, actual_names, strict=True) if name == path.name}
    return path_by_name.keys() - whole_names
