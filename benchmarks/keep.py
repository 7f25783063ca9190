"""Copies what `dkd compare` needs of a finished run, without its weights, its corpus's text or this machine's paths.

python benchmarks/keep.py RUN COPY
"""

import shutil
from pathlib import Path

import typer

from dkd.config.files import to_yaml
from dkd.config.recipe import Tracking
from dkd.runs.folder import IDENTITY, PREDICTIONS, RECIPE, RESULTS, RunFolder


def keep(run: Path, copy: Path) -> None:
    folder = RunFolder(run)
    if not folder.results():
        raise SystemExit(f"{run} is not a finished run.")
    shutil.copytree(run / PREDICTIONS, copy / PREDICTIONS)
    shutil.copy(run / RESULTS, copy)
    folder.identity().model_copy(update={"folder": None}).write(copy / IDENTITY)
    recipe = folder.recipe()
    values = recipe.model_dump(mode="json")
    anywhere = {
        "output": f"runs/{copy.name}",
        "data": values["data"] | dict.fromkeys({"root", "made"} & values["data"].keys()),
        "teacher": values["teacher"] | dict.fromkeys({"output"} & values["teacher"].keys()),
        "cache": values["cache"] | {"dir": None, "stage": None},
        "tracking": Tracking().model_dump(mode="json"),
    }
    if isinstance(start := getattr(getattr(recipe, "student", None), "start", None), Path):
        anywhere["student"] = values["student"] | {"start": f"runs/{start.name}"}
    (copy / RECIPE).write_text(to_yaml(recipe, **anywhere))


if __name__ == "__main__":
    typer.run(keep)
