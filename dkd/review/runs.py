"""Loads finished runs for review, groups those that differ only in their seeds, and names the groups."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

from dkd.config.recipe import ENDING_KEYS, LAYOUT_KEYS, Recipe
from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.progress import log
from dkd.runs.folder import IDENTITY_FILE, PREDICTIONS, SWEEP, RunFolder
from dkd.runs.verdict import Role, Verdict
from dkd.sdk.data import Record
from dkd.sdk.metrics import Statistics
from dkd.sdk.task import Task
from dkd.sweeps.record import SweepRecord

_log_once = cache(log.info)


@dataclass(eq=False)
class Run:
    """A finished run, whose stored predictions can be scored again. Runs compare and hash by identity."""

    kind: ClassVar[Literal["run", "model", "teacher", "predictions"]] = "run"
    """Subclasses stand for the other systems that `dkd compare` takes."""

    name: str
    folder: RunFolder
    task: Task[Any]

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def seed(self) -> int | None:
        return self.task.recipe.seed

    def folders_of_its_data(self) -> list[RunFolder]:
        """Returns the folders of runs and evaluations that may have a teacher's predictions for this system's data."""
        return [self.folder]

    def costs(self) -> dict[str, Any] | None:
        """Returns the model's size and speed, as the table that ended its run has them."""
        return self._costs_of("student")

    def _costs_of(self, role: Role) -> dict[str, Any] | None:
        verdict = Verdict.of(self.folder.results())
        row = verdict.row(role) if verdict else None
        if not verdict or not row:
            return None
        timed_on = f"{verdict.split}, {verdict.device}" if row.examples_per_second else None
        costs = row.model_dump(include={"parameters", "bytes", "examples_per_second", "runtime"})
        return costs | {"timed_on": timed_on}

    def settings_id(self) -> str:
        """Returns a digest of everything but the seed that shaped the run."""
        train = self.task.recipe.train
        student_spec = self.task.student_spec
        identity = self.folder.identity()
        results = self.folder.results() or {}

        settings = self.task.recipe.learning_settings() | {"seed": None}
        if train.steps:
            # A run of release 1 may have been resumed with fewer steps than it had already taken.
            settings["train.steps"] = max(train.steps, results.get("steps", 0))

        # If a schedule depends on the run's length, a run that was extended had another schedule until then.
        has_decaying_lr = train.schedule in ("linear", "cosine")
        if has_decaying_lr or student_spec.final_share or student_spec.weights_at(0) != student_spec.weights_at(1):
            settings["earlier lengths"] = identity.earlier_lengths

        settings["left out"] = results.get("overlapping_examples_left_out", 0) + results.get("held_out_examples", 0)
        return digests.of_values([settings, identity.cache_fingerprint])

    def default_splits(self) -> Sequence[str]:
        """Returns the test sets, or the validation set if there is none."""
        return default_splits(self.task)

    def references(self, split: str) -> list[Record]:
        """Returns the records that a split was scored against: the run's own copy, or else the corpus's records."""
        refuse_unscored_split(self.folder.path, split, self.task.data_spec.splits.evaluated)
        records = self.folder.references(split)
        if records is None:
            _log_once(f"Runs that lack the references of {split} are scored against the corpus.")
            return list(self.task.data_spec.references(split))
        return records

    def find_predictions(self, file_name: str) -> Path:
        """Returns the path of the predictions that the task calls `file_name`."""
        return self.path / PREDICTIONS / file_name

    def records_and_predictions(self, split: str) -> tuple[list[Record], list[Any]]:
        records = self.references(split)
        predictions = self.task.metrics_spec.read_predictions(self.find_predictions, split, records)
        return records, predictions

    def statistics(self, split: str) -> dict[str, Statistics]:
        """Returns the run's scores on a split, by metric, in the form that a bootstrap can resample."""
        records, predictions = self.records_and_predictions(split)
        return self.task.metrics_spec.statistics(records, predictions)


def default_splits(task: Task[Any]) -> Sequence[str]:
    splits = task.data_spec.splits
    return splits.tests or [splits.validation]


def refuse_unscored_split(folder: Path, split: str, scored_splits: Sequence[str]) -> None:
    if split not in scored_splits:
        raise UserError(f"{folder} was not scored on {split}. Give --split one of: {', '.join(scored_splits)}.")


def load_runs(path: Path, overrides: Sequence[str]) -> list[Run]:
    """Returns the finished run in a folder or, for a sweep, its finished trials in the order of their settings."""
    path = absolute_path(path)
    named_folders = []
    if (path / SWEEP).exists():
        for setting in SweepRecord.of(path).settings:
            named_folders += [(setting.label, trial.folder(path)) for trial in setting.finished_trials]
    elif not (path / IDENTITY_FILE).exists():
        raise UserError(f"{path} is neither a run nor a sweep. Give the `output` folder of one.")
    elif RunFolder(path).results():
        named_folders.append((path.name, RunFolder(path)))

    if not named_folders:
        raise UserError(f"{path} has no finished run. Run its command again, which resumes where it stopped.")
    return [
        Run(name, folder, folder.task_with_overrides(overrides, _matters_to_review)) for name, folder in named_folders
    ]


def _matters_to_review(recipe: Recipe, key: str) -> bool:
    """Returns whether a review uses a key. It reads stored predictions, so only keys that locate files count."""
    location_keys = recipe.RESUMABLE - LAYOUT_KEYS - ENDING_KEYS - {"output"}
    return key in location_keys or key.startswith("data.") or key in ("teacher.model", "student.model")


def absolute_path(path: Path) -> Path:
    """Makes a path absolute without resolving links, so that a run which is given by a link keeps the link's name."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def check_same_task(runs: Sequence[Run]) -> None:
    for run in runs[1:]:
        if run.task.recipe.task != runs[0].task.recipe.task:
            raise UserError(f"{runs[0].path} and {run.path} are runs of different tasks. Give one task's.")


def group_seeds(runs: Sequence[Run], by_name: bool) -> dict[str, list[Run]]:
    """Groups the runs that differ only in their seeds, and returns the groups by name.

    A run that also repeats another's seed is no further evidence, and so starts a group of its own. With `by_name`,
    the folders NAME-seed1, NAME-seed2 and so on are grouped whatever their recipes are.
    """
    groups: list[list[Run]] = []
    groups_by_key: dict[str, list[list[Run]]] = {}
    for run in runs:
        # A group's key is the path without the seed's number, or else a digest of all but the seed.
        seed_folder = re.fullmatch(r"(.*seed)\d+", str(run.path)) if by_name else None
        key = seed_folder[1] if seed_folder else run.settings_id()

        candidates = groups_by_key.setdefault(key, [])  # The run joins the first of these that lacks its seed.
        for group in candidates:
            if all(member.seed != run.seed for member in group):
                group.append(run)
                break
        else:
            new_group = [run]
            candidates.append(new_group)
            groups.append(new_group)
    return name_groups(groups)


def name_groups(groups: list[list[Run]]) -> dict[str, list[Run]]:
    """Gives each group a distinct name: what its runs' names share or, if that is ambiguous, its first run's path."""
    short_names = [_common_name([run.name for run in group]) for group in groups]
    root = Path(os.path.commonpath([group[0].path.parent for group in groups]))

    groups_by_name: dict[str, list[Run]] = {}
    for position, (name, group) in enumerate(zip(short_names, groups, strict=True), start=1):
        if short_names.count(name) > 1:
            name = str(group[0].path.relative_to(root))
        if name in groups_by_name:  # The same run was given twice.
            name = f"{name} ({position})"
        groups_by_name[name] = group
    return groups_by_name


def _common_name(names: list[str]) -> str:
    """Returns the start that names share, without the stub of a seed: `base` for `base-seed1` and `base-seed2`."""
    prefix = os.path.commonprefix(names)  # noqa: RUF071  They are names, not paths.
    # Unless the prefix is a whole name, it may end inside a seed's label, such as `-seed1`, `-s` or `seed=`.
    if prefix not in names:
        prefix = prefix.rstrip("0123456789=")
        prefix = prefix.removesuffix("seed").removesuffix("-s")
        prefix = prefix.rstrip("-_. ")
    return prefix or names[0]
