"""Copies what `dkd compare` needs of a finished run, without its weights, its corpus's text or this machine's paths.

python benchmarks/keep.py RUN COPY
"""

import shutil
from pathlib import Path
from typing import Any

import typer

from dkd.config.files import to_yaml
from dkd.config.recipe import Recipe, Tracking
from dkd.runs.folder import IDENTITY_FILE, PREDICTIONS, RECIPE, RESULTS, RunFolder

_PATH_KEYS = {"data": ["root", "made"], "teacher": ["output"], "cache": ["dir", "stage"]}
"""The keys, by section, that may name a folder of this machine. Not every task has all of them."""


def keep(run: Path, copy: Path) -> None:
    """Copy a run's results, predictions and recipe."""
    folder = RunFolder(run)
    if not folder.results():
        raise SystemExit(f"{run} is not a finished run.")

    shutil.copytree(run / PREDICTIONS, copy / PREDICTIONS)
    shutil.copy(run / RESULTS, copy)
    folder.identity().model_copy(update={"folder": None}).write(copy / IDENTITY_FILE)
    recipe = folder.recipe()
    (copy / RECIPE).write_text(to_yaml(recipe, **_portable_sections(recipe, copy.name)))


def _portable_sections(recipe: Recipe, run_name: str) -> dict[str, Any]:
    """Returns the parts of the recipe that name this machine's paths, with those paths unset or made relative."""
    values = recipe.model_dump(mode="json")
    sections: dict[str, Any] = {"output": f"runs/{run_name}", "tracking": Tracking().model_dump(mode="json")}
    for section, keys in _PATH_KEYS.items():
        sections[section] = values[section] | {key: None for key in keys if key in values[section]}

    student = getattr(recipe, "student", None)
    start = getattr(student, "start", None)
    if isinstance(start, Path):  # The student began as another run's export.
        sections["student"] = values["student"] | {"start": f"runs/{start.name}"}
    return sections


if __name__ == "__main__":
    typer.run(keep)
