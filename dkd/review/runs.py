"""Finished runs, by name, and grouped by all but their seed."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dkd.config.recipe import ENDING, LAYOUT, Recipe
from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.progress import log
from dkd.runs.folder import IDENTITY, PREDICTIONS, SWEEP, RunFolder
from dkd.sdk.data import Record
from dkd.sdk.metrics import Statistics
from dkd.sdk.task import Task
from dkd.sweeps.record import Record as SweepRecord

_say_once = cache(log.info)


@dataclass
class Run:
    name: str
    folder: RunFolder
    task: Task[Any]

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def seed(self) -> int | None:
        return self.task.recipe.seed

    def method(self) -> str:
        """A digest of all that shaped it but the seed."""
        task, train, identity = self.task, self.task.recipe.train, self.folder.identity()
        method = task.recipe.method() | {"seed": None}
        if train.steps:  # A run of version 1 may have been resumed with fewer steps than it had taken.
            method["train.steps"] = max(train.steps, (self.folder.results() or {}).get("steps", 0))
        follows_length = train.schedule in ("linear", "cosine") or task.student_spec.final_share
        if follows_length or task.student_spec.weights_at(0) != task.student_spec.weights_at(1):
            method["earlier lengths"] = identity.earlier_lengths  # Its schedule was another one until then.
        results = self.folder.results() or {}
        method["left out"] = results.get("overlapping_examples_left_out", 0) + results.get("held_out_examples", 0)
        return digests.of_values([method, identity.cache_fingerprint])

    def references(self, split: str) -> list[Record]:
        if split not in (splits := self.task.data_spec.splits.evaluated):
            raise UserError(f"{self.folder.path} was not scored on {split}. Give --split one of: {', '.join(splits)}.")
        if (records := self.folder.references(split)) is None:
            _say_once(f"Runs that lack the references of {split} are scored against the corpus.")
            return list(self.task.data_spec.references(split))
        return records

    def predictions(self, name: str) -> Path:
        return self.path / PREDICTIONS / name

    def scored(self, split: str) -> tuple[list[Record], list[Any]]:
        records = self.references(split)
        return records, self.task.metrics_spec.read_predictions(self.predictions, split, records)

    def measures(self, split: str) -> dict[str, Statistics]:
        return self.task.metrics_spec.statistics(*self.scored(split))


def finished_runs(paths: Sequence[Path], overrides: Sequence[str] = ()) -> list[Run]:
    return of_one_task([run for path in paths for run in runs_in(path, overrides)])


def runs_in(path: Path, overrides: Sequence[str]) -> list[Run]:
    """A sweep stands for its finished trials, in the order of its settings."""
    path = absolute(path)
    if (path / SWEEP).exists():
        settings = SweepRecord.of(path).settings
        found = [(one.label, trial.folder(path).path) for one in settings for trial in one.finished]
    elif (path / IDENTITY).exists():
        found = [(path.name, path)] if RunFolder(path).results() else []
    else:
        raise UserError(f"{path} is neither a run nor a sweep. Give the `output` folder of one.")
    if not found:
        raise UserError(f"{path} has no finished run. Run its command again, which resumes where it stopped.")
    return [Run(name, RunFolder(one), RunFolder(one).changed_task(overrides, _is_reviewed)) for name, one in found]


def _is_reviewed(recipe: Recipe, key: str) -> bool:
    """A review reads stored predictions, so only the keys that say where things are can matter to it."""
    is_a_place = key in recipe.RESUMABLE - LAYOUT - ENDING - {"output"}
    return is_a_place or key.startswith("data.") or key in ("teacher.model", "student.model")


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  A link keeps its own name.


def of_one_task(runs: list[Run]) -> list[Run]:
    if other := next((run for run in runs if run.task.recipe.task != runs[0].task.recipe.task), None):
        raise UserError(f"{runs[0].path} and {other.path} are runs of different tasks. Give one task's.")
    return runs


def by_seed(runs: Sequence[Run], by_name: bool) -> dict[str, list[Run]]:
    """A run that repeats another's seed as well is no further evidence, and stands alone."""
    groups: list[tuple[str, list[Run]]] = []
    for run in runs:
        named = re.fullmatch(r"(.*seed)\d+", str(run.path)) if by_name else None
        key = named[1] if named else run.method()
        fitting = (g for known, g in groups if known == key and run.seed not in [one.seed for one in g])
        if (group := next(fitting, None)) is None:
            groups.append((key, group := []))
        group.append(run)
    return distinctly_named([group for _, group in groups])


def distinctly_named(groups: list[list[Run]]) -> dict[str, list[Run]]:
    """Each by what its runs' names share. Where that is not enough, by its first run's path."""
    names, named = [_shared_name([run.name for run in group]) for group in groups], dict[str, list[Run]]()
    root = Path(os.path.commonpath([group[0].path.parent for group in groups]))
    for number, (name, group) in enumerate(zip(names, groups, strict=True), 1):
        name = str(group[0].path.relative_to(root)) if names.count(name) > 1 else name
        named[f"{name} ({number})" if name in named else name] = group
    return named


def _shared_name(names: list[str]) -> str:
    shared = os.path.commonprefix(names)  # noqa: RUF071  They are names, not paths.
    if shared not in names:
        shared = shared.rstrip("0123456789=").removesuffix("seed").removesuffix("-s").rstrip("-_. ")
    return shared or names[0]
