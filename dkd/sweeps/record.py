"""`sweep.json`: every setting that was drawn and what became of its trials. A sweep resumes from this alone."""

from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from dkd.config import moved
from dkd.io.storage import Document
from dkd.runs.folder import SWEEP, RunFolder
from dkd.sweeps.space import ARM
from dkd.sweeps.sweep import SWEEP_FILE

TRIALS, BEST = "trials", "best.yaml"
Status = Literal["waiting", "running", "finished", "stopped", "failed"]


class Trial(BaseModel):
    name: str
    """Of its run folder."""
    seed: int
    status: Status = "waiting"
    scores: list[float] = []
    """After each validation, the metric of the best checkpoint so far."""
    reason: str = ""
    """Why it failed."""
    node: str = ""
    gpus: str = ""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("waiting", "running")

    def folder(self, sweep: Path) -> RunFolder:
        return RunFolder(sweep / TRIALS / self.name)


class Setting(BaseModel):
    number: int
    """From 1, which is the recipe's own."""
    values: dict[str, Any]
    trials: list[Trial] = []

    @property
    def label(self) -> str:
        named = (str(value) if key == ARM else f"{key}={shown(value)}" for key, value in self.values.items())
        return " ".join(named) or "the recipe"

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "finished"]

    @property
    def score(self) -> float | None:
        """The mean of its finished seeds. With none, what it had reached."""
        reached = [trial.scores[-1] for trial in self.finished or self.trials if trial.scores]
        return fmean(reached) if reached else None


class Record(Document):
    id: str
    folder: str | None = None
    """Where the sweep last ran, which tells a copy from its original."""
    metric: str
    sign: int = 1
    """-1 where a lower score is better."""
    method: dict[str, Any]
    cache_fingerprint: str = ""
    settings: list[Setting] = Field(default=[])
    is_finished: bool = False

    @classmethod
    def of(cls, sweep: Path) -> Self:
        record = cls.read(sweep / SWEEP)
        record.id = moved.own_id(sweep / SWEEP, sweep / SWEEP_FILE)
        return record

    def trials(self) -> list[tuple[Setting, Trial]]:
        return [(setting, trial) for setting in self.settings for trial in setting.trials]


def shown(value: Any) -> str:
    """As an override would have it."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
