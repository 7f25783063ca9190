"""Follows a run or a sweep that was copied or moved. The paths in its own files still name the folder where it was."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dkd.io import digests
from dkd.io.text_yaml import read_yaml

_SQLITE = "sqlite:///"


class _SettingsFile(NamedTuple):
    """Describes a file of settings that dkd writes into a run or a sweep."""

    marker: str
    """The name of the file beside it that marks the folder as a run or a sweep."""
    output_subfolder: str = ""
    """Where its `output` is inside that folder."""


_SETTINGS_FILES = {
    "recipe.yaml": _SettingsFile("run.json"),
    "sweep.yaml": _SettingsFile("sweep.json"),
    "base.yaml": _SettingsFile("sweep.json"),
    "best.yaml": _SettingsFile("sweep.json", output_subfolder="best"),
}


def follow_move(file: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Returns a file's dotted settings as they would be if its run or sweep had been made where it is now.

    `values` are the settings as they were read from `file`. Those of any other kind of file come back unchanged.
    """
    settings_file = _SETTINGS_FILES.get(file.name)
    new_folder = file.resolve().parent
    output = values.get("output")
    if not settings_file or not (new_folder / settings_file.marker).is_file() or not isinstance(output, str):
        return values

    old_folder = Path(output).resolve()
    if settings_file.output_subfolder:
        old_folder = old_folder.parent
    if old_folder == new_folder:
        return values

    # If `output` is neither the folder that the marker recorded nor a run or sweep, the user has edited it.
    recorded_folder = _read_marker(new_folder / settings_file.marker).get("folder")
    if recorded_folder not in (None, str(old_folder)) and not (old_folder / settings_file.marker).exists():
        return values

    moved_values = {key: _follow_path(value, old_folder, new_folder) for key, value in values.items()}
    moved_values["output"] = str(new_folder / settings_file.output_subfolder)
    return moved_values


def _follow_path(value: Any, old_folder: Path, new_folder: Path) -> Any:
    """Returns where a setting's absolute path, or SQLite store, is after the move. Any other value is unchanged.

    A path inside the folder has moved with it. A path that is gone is looked for at the same place relative to the
    folder, as when a whole project has moved.
    """
    if not isinstance(value, str) or not value.removeprefix(_SQLITE).startswith("/"):
        return value

    is_store = value.startswith(_SQLITE)
    prefix = _SQLITE if is_store else ""
    old_path = Path(value.removeprefix(_SQLITE))
    new_path = Path(os.path.normpath(new_folder / os.path.relpath(old_path, old_folder)))
    # Unlike `Path.exists`, `os.access` does not raise for a path in another user's folder.
    has_moved = not os.access(old_path, os.F_OK) and os.access(new_path, os.F_OK)
    if old_path.is_relative_to(old_folder) or has_moved:
        return f"{prefix}{new_path}"

    if is_store and not os.access(old_path.parent, os.F_OK):  # The store moves to the working directory.
        return f"{_SQLITE}{old_path.name}"
    return value


def folder_id(marker: Path, settings: Path) -> str:
    """Returns the id in a run's or sweep's `marker` file. A copy gets another id, so that MLflow keeps the two apart.

    A folder is a copy if the folder where it was made still has the same id. The marker names that folder, or else the
    `output` in its file of `settings` does.
    """
    content = _read_marker(marker)
    stored_id = content["id"]
    original_folder = content.get("folder")
    if not original_folder and settings.exists():
        original_folder = read_yaml(settings).get("output")
    if not original_folder:
        return stored_id

    # A copy's id is a digest of the stored id and the copy's path, so it is the same on every call.
    with suppress(OSError):
        has_original = _read_marker(Path(original_folder, marker.name)).get("id") == stored_id
        if has_original and not marker.parent.samefile(original_folder):
            return digests.of_values([stored_id, str(marker.parent.resolve())])[: len(stored_id)]
    return stored_id


def _read_marker(path: Path) -> dict[str, Any]:
    """Returns the content of `run.json` or `sweep.json`, or an empty dictionary if the file is gone or damaged.

    This module reads "id", which identifies the run or sweep, and "folder", which is where it last ran, if known.
    """
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
