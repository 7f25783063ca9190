"""Runs and sweeps that were copied or moved. The paths in their own files still name the place where they were."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkd.io import digests
from dkd.io.text_yaml import read_yaml

_SQLITE = "sqlite:///"
_OWN_FILES = {
    "recipe.yaml": ("run.json", ""),
    "sweep.yaml": ("sweep.json", ""),
    "base.yaml": ("sweep.json", ""),
    "best.yaml": ("sweep.json", "best"),
}
"""For each file of settings that dkd writes: the file that marks its folder, and its `output` inside that folder."""


def follow(file: Path, values: dict[str, Any]) -> dict[str, Any]:
    """The dotted settings of a file, as they would be if its run or sweep had been made where it is now."""
    marker, inside = _OWN_FILES.get(file.name, ("", ""))
    here, output = file.resolve().parent, values.get("output")
    if not (marker and (here / marker).is_file() and isinstance(output, str)):
        return values
    there = Path(output).resolve().parent if inside else Path(output).resolve()
    was_edited = _read_marker(here / marker).get("folder") not in (None, str(there)) and not (there / marker).exists()
    if there == here or was_edited:
        return values
    return {key: _moved(value, there, here) for key, value in values.items()} | {"output": str(here / inside)}


def _moved(value: Any, there: Path, here: Path) -> Any:
    """A path that is gone is looked for at the same place beside the folder, as when a whole project has moved."""
    if not (isinstance(value, str) and value.removeprefix(_SQLITE).startswith("/")):
        return value
    path, prefix = Path(value.removeprefix(_SQLITE)), _SQLITE if value.startswith(_SQLITE) else ""
    beside = Path(os.path.normpath(here / os.path.relpath(path, there)))
    is_gone = not os.access(path, os.F_OK)
    if path.is_relative_to(there) or (is_gone and os.access(beside, os.F_OK)):
        return f"{prefix}{beside}"
    return f"{_SQLITE}{path.name}" if prefix and not os.access(path.parent, os.F_OK) else value


def own_id(marker: Path, settings: Path) -> str:
    """The id in a run's or sweep's `marker` file. A copy has another one, so that MLflow keeps the two apart."""
    stored = _read_marker(marker)
    there = stored.get("folder") or (read_yaml(settings).get("output") if settings.exists() else None)
    with suppress(OSError):
        if there and _read_marker(Path(there, marker.name)).get("id") == stored["id"]:
            return stored["id"] if marker.parent.samefile(there) else _id_of_copy(stored["id"], marker.parent)
    return stored["id"]


def _id_of_copy(original: str, folder: Path) -> str:
    return digests.of_values([original, str(folder.resolve())])[: len(original)]


def _read_marker(path: Path) -> dict[str, Any]:
    """Empty where it is gone or damaged."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
