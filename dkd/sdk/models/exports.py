"""Finds exported students, and reads the description that each one has beside its weights."""

import sys
from pathlib import Path
from typing import Self

from dkd.errors import UserError
from dkd.io.paths import expand_user
from dkd.io.storage import JsonDocument

DESCRIPTION = "dkd.json"
"""The file in an export that holds its `Export`."""
MODEL = "model"
"""The folder in a run that holds its export."""


class Export(JsonDocument):
    """The description of an exported student. A task subclasses it to add what it needs for loading the student."""

    task: str
    """The task that trained the student. A subclass gives its task's name as the default."""

    @staticmethod
    def folder_in(run: Path) -> Path:
        """Returns the folder in which a run keeps its export, whether or not the run has finished."""
        return run / MODEL

    @staticmethod
    def find(path: Path) -> Path:
        """Returns the export's folder that `path` stands for. People give a run's folder as often as its export."""
        return path / MODEL if (path / MODEL).is_dir() else path

    @staticmethod
    def exists_in(folder: Path) -> bool:
        """Returns whether dkd exported the model in `folder`, for any task."""
        return (folder / DESCRIPTION).is_file()

    @staticmethod
    def task_of(folder: Path) -> str:
        """Returns the name of the task that exported the model in `folder`, and refuses any other folder."""
        if not Export.exists_in(folder):
            raise UserError(f"{folder} is not an exported student. Give a finished run's `model` folder.")

        path = folder / DESCRIPTION
        # Where the file names no task, reading it as an `Export` reports that it is damaged.
        return _AnyExport.read(path).task or Export.read(path).task

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Reads the description of the export in `folder`, and refuses an export of another task."""
        # The task is read by itself first, since another task's description may not fit this class.
        stored_task = cls.task_of(folder)
        expected_task = cls.model_fields["task"].default
        if stored_task != expected_task:
            raise UserError(f"{folder} is a {stored_task} model. Give a {expected_task} one.")
        return cls.read(folder / DESCRIPTION)

    def save(self, folder: Path) -> None:
        """Writes this description into the export in `folder`."""
        self.write(folder / DESCRIPTION)


class _AnyExport(Export):
    """Reads only the task's name. It takes any format version, because each task counts its own versions."""

    NEWEST_VERSION = sys.maxsize

    task: str = ""


def resolve_model(name: str) -> str:
    """Returns a hub name as it is, and a folder as an absolute path. A run's folder stands for its export."""
    folder = expand_user(name).resolve()
    return str(Export.find(folder)) if folder.is_dir() else name
