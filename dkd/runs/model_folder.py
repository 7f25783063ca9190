"""A run's `model/`: which step is in it, and which files are the user's. A new export never deletes a user's file."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from dkd.io import digests
from dkd.io.storage import JsonDocument, apply_default_permissions, atomic_write, write_text_atomically
from dkd.reporting.progress import log
from dkd.runs.card import CARD
from dkd.sdk.models.exports import MODEL
from dkd.sdk.student import StudentModel

EXPORTED = "export.json"
REPLACED = "replaced"
_WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class ExportRecord(JsonDocument):
    """The content of `export.json`, which is beside `model/` and says what dkd put in it."""

    step: int
    score: float | None
    """The step's validation score, if that is how the step was chosen."""
    precision: str = "fp32"
    files: dict[str, str] = {}  # noqa: RUF012
    """The SHA-256 of each file that dkd wrote. Any other file is the user's."""


@dataclass(frozen=True)
class ModelFolder:
    """Manages the export in one run's folder."""

    run: Path

    @property
    def path(self) -> Path:
        return self.run / MODEL

    def exported(self) -> ExportRecord | None:
        """Returns the record of the current export, or None if the export or its record is missing."""
        if not self.path.is_dir() or not (self.run / EXPORTED).exists():
            return None
        return ExportRecord.read(self.run / EXPORTED)

    def record(self, exported: ExportRecord) -> None:
        """Writes `export.json`."""
        exported.write(self.run / EXPORTED)

    def is_damaged(self) -> bool:
        """Returns whether an exported file is gone, or the weights are cut short. An edited file is no damage."""
        exported = self.exported()
        if not exported:
            return False
        # A missing model card is no damage, since the model loads without it.
        return not all(_is_readable(self.path / name) for name in exported.files if name != CARD)

    def replace(self, student: StudentModel, step: int, score: float | None, precision: str) -> None:
        """Exports the student in place of the current export.

        The user's files stay. If a new file would overwrite or clash with one, the user's moves to `replaced/`.

        `step`, its validation `score` and the weights' `precision` are only recorded, in `export.json`.
        """
        user_files = self._user_files()
        with atomic_write(self.path) as scratch:
            student.export(scratch)
            apply_default_permissions(scratch)
            new_names = [name for name in _file_names(scratch) if (scratch / name).is_file()]
            checksums = {name: digests.of_file(scratch / name) for name in new_names}

            for name in user_files:
                is_in_the_way = (scratch / name).exists() or _is_superseded(name, new_names)
                if not is_in_the_way:
                    _copy(self.path / name, scratch / name)
                # A user's file that equals the new export's file needs no backup.
                elif not self._has_checksum(name, checksums.get(name)):
                    self._back_up(name)
        self.record(ExportRecord(step=step, score=score, precision=precision, files=checksums))

    def write_card(self, text: str) -> None:
        """Writes the model card. A card that the user has edited is first copied to `replaced/`."""
        exported = ExportRecord.read(self.run / EXPORTED)
        card = self.path / CARD
        is_edited = card.exists() and not self._has_checksum(CARD, exported.files.get(CARD))
        if is_edited and card.read_bytes() != text.encode():
            self._back_up(CARD)

        write_text_atomically(card, text)
        exported.files[CARD] = digests.of_file(card)
        self.record(exported)

    def _user_files(self) -> list[str]:
        """Returns the names of the files that the user has added or edited."""
        exported = self.exported()
        checksums = exported.files if exported else {}
        return [name for name in _file_names(self.path) if not self._has_checksum(name, checksums.get(name))]

    def _has_checksum(self, name: str, sha256: str | None) -> bool:
        """Returns whether the export's file `name` exists and has this checksum. No file matches None."""
        path = self.path / name
        return bool(sha256) and path.is_file() and digests.of_file(path) == sha256

    def _back_up(self, name: str) -> None:
        """Copies a file of the export to `replaced/N/`, with the first N that does not yet have such a file."""
        candidates = (self.run / REPLACED / str(index) / name for index in count(1))
        backup = next(path for path in candidates if not path.exists())
        _copy(self.path / name, backup)
        log.info(
            f"The new export replaces {self.path / name}, which may have changes of yours. It is kept as {backup}."
        )


def _is_superseded(name: str, new_names: Iterable[str]) -> bool:
    """Returns whether a file holds weights in a folder where the new export also has weights.

    transformers might load the old weights in place of the new.
    """
    path = PurePosixPath(name)
    if not _WEIGHTS_FILE.fullmatch(path.name):
        return False
    new_paths = map(PurePosixPath, new_names)
    return any(new_path.parent == path.parent and _WEIGHTS_FILE.fullmatch(new_path.name) for new_path in new_paths)


def _is_readable(path: Path) -> bool:
    """Returns whether the file exists and, if it holds weights, is not cut short."""
    if not path.is_file():
        return False
    if path.suffix != ".safetensors":
        return True
    try:
        with safe_open(path, "np"):  # Opening checks the file's length against its header.
            return True
    except SafetensorError:
        return False


def _file_names(folder: Path) -> list[str]:
    """Returns the relative paths of a folder's files and links, at any depth."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)
