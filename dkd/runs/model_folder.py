"""A run's `model/`: which step is in it, and which of its files are the user's. A new export deletes none of those."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from dkd.io import digests
from dkd.io.storage import Document, atomic, give_usual_mode, write_text
from dkd.reporting.progress import log
from dkd.runs.card import CARD
from dkd.sdk.models.exports import MODEL
from dkd.sdk.student import StudentModel

EXPORTED, REPLACED = "export.json", "replaced"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Exported(Document):
    step: int
    score: float | None
    """On validation, where that chose the step."""
    precision: str = "fp32"
    files: dict[str, str] = {}  # noqa: RUF012
    """The SHA-256 of each file that dkd wrote. Any other file is the user's."""


@dataclass(frozen=True)
class ModelFolder:
    run: Path

    @property
    def path(self) -> Path:
        return self.run / MODEL

    def exported(self) -> Exported | None:
        return Exported.read(self.run / EXPORTED) if self.path.is_dir() and (self.run / EXPORTED).exists() else None

    def is_damaged(self) -> bool:
        """Says whether a file that dkd exported is gone, or its weights are cut short. The user may edit the others."""
        exported = self.exported()
        paths = [self.path / name for name in exported.files if name != CARD] if exported else []
        return not all(_is_readable(path) for path in paths)

    def record(self, exported: Exported) -> None:
        exported.write(self.run / EXPORTED)

    def replace(self, student: StudentModel, step: int, score: float | None, precision: str) -> None:
        """The user's files stay. One that has the name of a new file is moved to `replaced/`."""
        users = self._users_files()
        with atomic(self.path) as scratch:
            student.export(scratch)
            give_usual_mode(scratch)
            files = {name: digests.of_file(scratch / name) for name in _names(scratch) if (scratch / name).is_file()}
            for name in users:
                if not ((scratch / name).exists() or _is_superseded(name, files)):
                    _copy(self.path / name, scratch / name)
                elif not self._has(name, files.get(name)):
                    self._keep_a_copy(name)
        self.record(Exported(step=step, score=score, precision=precision, files=files))

    def write_card(self, text: str) -> None:
        exported, card = Exported.read(self.run / EXPORTED), self.path / CARD
        if card.exists() and not self._has(CARD, exported.files.get(CARD)) and card.read_bytes() != text.encode():
            self._keep_a_copy(CARD)
        write_text(card, text)
        exported.files[CARD] = digests.of_file(card)
        self.record(exported)

    def _users_files(self) -> list[str]:
        own = exported.files if (exported := self.exported()) else {}
        return [name for name in _names(self.path) if not self._has(name, own.get(name))]

    def _has(self, name: str, sha256: str | None) -> bool:
        return bool(sha256) and (self.path / name).is_file() and digests.of_file(self.path / name) == sha256

    def _keep_a_copy(self, name: str) -> None:
        places = (self.run / REPLACED / str(number) / name for number in count(1))
        _copy(self.path / name, place := next(place for place in places if not place.exists()))
        log.info(f"The new export replaces {self.path / name}, which may have changes of yours. It is kept as {place}.")


def _is_superseded(name: str, new_names: Iterable[str]) -> bool:
    """Says whether a file holds weights in a folder where the new export has its own. transformers might load those."""
    path = PurePosixPath(name)
    neighbours = [new.name for new in map(PurePosixPath, new_names) if new.parent == path.parent]
    return bool(_WEIGHTS.fullmatch(path.name)) and any(map(_WEIGHTS.fullmatch, neighbours))


def _is_readable(path: Path) -> bool:
    if path.suffix != ".safetensors" or not path.is_file():
        return path.is_file()
    try:
        with safe_open(path, "np"):  # It checks the file's length against its header.
            return True
    except SafetensorError:
        return False


def _names(folder: Path) -> list[str]:
    """Of its files and links, at any depth."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)
