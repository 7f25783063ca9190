"""What every exported model has beside its weights."""

import sys
from pathlib import Path
from typing import Self

from dkd.errors import UserError
from dkd.io.paths import expanded
from dkd.io.storage import Document

DESCRIPTION, MODEL = "dkd.json", "model"


def find_export(path: Path) -> Path:
    """People give a run's folder as often as the export in it."""
    return path / MODEL if (path / MODEL).is_dir() else path


def place_of(name: str) -> str:
    """Of a model by hub name or folder. A run's folder stands for its export."""
    folder = expanded(name).resolve()
    return str(find_export(folder)) if folder.is_dir() else name


class Export(Document):
    task: str
    """A subclass gives its own as the default."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} is not an exported student. Give a finished run's `model` folder.")
        found = _OfAnyVersion.read(folder / DESCRIPTION).task or Export.read(folder / DESCRIPTION).task
        wanted = cls.model_fields["task"].default
        if found != wanted:
            raise UserError(f"{folder} is a {found} model. Give a {wanted} one.")
        return cls.read(folder / DESCRIPTION)


class _OfAnyVersion(Export):
    """Each task counts its own versions."""

    NEWEST_VERSION = sys.maxsize

    task: str = ""
