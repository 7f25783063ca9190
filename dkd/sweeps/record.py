"""The record of a sweep, `sweep.json`: every setting that was drawn, and what became of its trials.

A sweep resumes from its record alone.
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from dkd.config import moved
from dkd.io.storage import JsonDocument
from dkd.runs.folder import SWEEP, RunFolder
from dkd.sweeps.space import ARM, Point
from dkd.sweeps.sweep import SWEEP_FILE
from dkd.sweeps.upgrade import upgrade_record

TRIALS = "trials"
"""The subfolder of a sweep that holds a run folder for each trial."""
BEST = "best.yaml"
"""The file in which a finished sweep writes its best setting as a recipe."""

Status = Literal["waiting", "running", "finished", "stopped", "failed"]
"""The state of a trial. "stopped" is ASHA's verdict; a trial that was interrupted is "waiting" again."""


class Trial(BaseModel):
    """One training run of a sweep: a setting with one seed."""

    name: str
    """The name of the trial's run folder."""
    seed: int
    status: Status = "waiting"
    scores: list[float] = []
    """The sweep's metric for the best checkpoint so far, after each validation."""
    reason: str = ""
    """The reason why the trial failed, if it did."""
    node: str = ""
    """The node on which the trial last ran. It is empty until the trial first starts."""
    gpus: str = ""
    """The ids of the GPUs that Ray gave the trial there, separated by commas."""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("waiting", "running")

    @property
    def has_started(self) -> bool:
        """Whether Ray has ever placed the trial on a node."""
        return self.node != ""

    @property
    def best_score(self) -> float:
        """The score of the trial's best checkpoint, which is the last of `scores`. The trial must have a score."""
        return self.scores[-1]

    def folder(self, sweep_folder: Path) -> RunFolder:
        return RunFolder(sweep_folder / TRIALS / self.name)


class Setting(BaseModel):
    """A point of the space that the search has chosen, with a trial for each of its seeds."""

    number: int
    """The setting's position in the search, from 1. Setting 1 is the unchanged recipe."""
    values: dict[str, Any]
    """The value of each key of the space, and the name of the arm if there is one."""
    trials: list[Trial] = []

    @property
    def label(self) -> str:
        return format_point(self.values)

    @property
    def finished_trials(self) -> list[Trial]:
        """The trials that trained to their end."""
        return [trial for trial in self.trials if trial.status == "finished"]

    @property
    def score(self) -> float | None:
        """The mean score of the finished trials or, if none finished, of what the others had reached."""
        trials = self.finished_trials or self.trials
        best_scores = [trial.best_score for trial in trials if trial.scores]
        return fmean(best_scores) if best_scores else None


class SweepRecord(JsonDocument):
    """The content of `sweep.json`."""

    id: str
    """The id by which MLflow knows the sweep."""
    folder: str | None
    """The folder in which the sweep last ran, which tells a copy from its original."""
    metric: str
    """The validation score that ranks the settings."""
    sign: int
    """1 if a higher score is better, and -1 if a lower one is."""
    method: dict[str, Any]
    """The settings that must stay the same when the sweep resumes, from `Sweep.fixed_settings`."""
    cache_fingerprint: str = ""
    """The fingerprint of the unchanged recipe's cache. It is empty until that cache is built."""
    settings: list[Setting] = Field(default=[])
    is_finished: bool = False

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, content: Any) -> Any:
        return upgrade_record(content) if isinstance(content, dict) else content

    @classmethod
    def of(cls, sweep_folder: Path) -> Self:
        """Reads the record of the sweep in a folder. A copy of a sweep gets an id of its own."""
        record = cls.read(sweep_folder / SWEEP)
        record.id = moved.folder_id(sweep_folder / SWEEP, sweep_folder / SWEEP_FILE)
        return record

    def trials(self) -> list[tuple[Setting, Trial]]:
        """Returns every trial with its setting, in the order of the settings."""
        return [(setting, trial) for setting in self.settings for trial in setting.trials]

    def count_ended_trials(self) -> int:
        return sum(trial.has_ended for _, trial in self.trials())


def format_point(point: Point) -> str:
    """Returns a short label for a point: the name of its arm, and its values as overrides."""
    parts = []
    for key, value in point.items():
        if key == ARM:
            parts.append(str(value))
        else:
            parts.append(f"{key}={format_value(value)}")
    return " ".join(parts) or "the recipe"


def format_value(value: Any) -> str:
    """Returns a value as it would be typed in an override."""
    if isinstance(value, list):
        items = ",".join(format_value(item) for item in value)
        return f"[{items}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value)
