"""Keeps the record as trials start, advance and end. Only the driver writes it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dkd.cache.joined import check_cache
from dkd.cache.layout import resolved_recipe
from dkd.config.files import to_yaml
from dkd.errors import UserError
from dkd.io.storage import write_text
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import IDENTITY, RECIPE, SWEEP
from dkd.runs.metrics_file import ValidationCurve
from dkd.sweeps.caches import Caches
from dkd.sweeps.record import Record, Setting, Status, Trial
from dkd.sweeps.search import Search
from dkd.sweeps.stop import SweepStop
from dkd.sweeps.sweep import Sweep
from dkd.tracking.tracker import Tracker

_STARTS = 3
"""Of a trial that keeps being lost, in one run of the command."""


@dataclass
class SweepController:
    sweep: Sweep
    record: Record
    stop: SweepStop
    tracker: Tracker = field(default_factory=Tracker)
    progress: Progress = field(default_factory=Progress.expected)

    def __post_init__(self) -> None:
        self.folder: Path = self.sweep.plan.output
        self.search, self.caches = Search(self.sweep, self.record), Caches(self.sweep)
        self.running: dict[str, tuple[Setting, Trial]] = {}
        self.starts: Counter[str] = Counter()

    def recover(self, *, retry_failed: bool) -> None:
        """A trial may have finished just as the driver was killed."""
        for _, trial in self.record.trials():
            if not trial.has_ended or (retry_failed and trial.status == "failed"):
                trial.status, trial.reason = "waiting", ""
                if trial.folder(self.folder).results():
                    trial.status, trial.scores = "finished", self._scores(trial)

    def has_work(self) -> bool:
        return self.search.next_trial(set()) is not None

    def start_next(self) -> Trial | None:
        taken = {*self.running, *(name for name, count in self.starts.items() if count >= _STARTS)}
        if self.stop.signal or not (found := self.search.next_trial(taken)):
            return None
        setting, trial = self.running[found[1].name] = found
        self.starts[trial.name] += 1
        self.save()  # Before its folder, which a setting that was drawn anew must not find.
        try:
            self._prepare(setting, trial)
        except UserError as error:
            self.end(trial.name, "failed", str(error))
            return self.start_next()
        log.info(f"Trial {trial.name} {'resumes' if trial.node else 'starts'}: {setting.label}")
        return trial

    def _prepare(self, setting: Setting, trial: Trial) -> None:
        """The driver alone writes to the store, and the folder is a run from now on, so that it can."""
        run = trial.folder(self.folder)
        task = self.caches.task(setting.values, seed=trial.seed, output=str(run.path), **{"tracking.uri": "none"})
        if (run.path / IDENTITY).exists() and (run.path / RECIPE).exists():
            write_text(run.path / RECIPE, to_yaml(resolved_recipe(task)))
        else:
            run.begin(task, check_cache(task).fingerprint, 0)

    def placed(self, name: str, node: str, gpus: str) -> None:
        trial = self.running[name][1]
        trial.node, trial.gpus = node, gpus
        self.save()

    def advanced(self, name: str, score: float | None) -> None:
        trial = self.running[name][1]
        if score is not None or trial.status != "running":
            trial.status, trial.scores = "running", trial.scores + ([] if score is None else [score])
            self.save()
        if score is not None:
            log.info(f"Trial {name} has {self.sweep.metric} {score:.2f} after validation {len(trial.scores)}.")
        self.tracker.notify()

    def end(self, name: str, status: Status, reason: str = "") -> None:
        _, trial = self.running.pop(name)
        if status == "finished":
            trial.scores = self._scores(trial)
        trial.status, trial.reason = status, reason if status == "failed" else ""
        self.save()
        self.tracker.notify()
        score = f"{self.sweep.metric} {trial.scores[-1]:.2f}" if trial.scores else ""
        outcomes = {"finished": f"finished, with {score}.", "failed": f"failed. {reason}"}
        outcomes["stopped"] = f"was stopped by ASHA after validation {len(trial.scores)}, with {score}."
        log.info(f"Trial {name} {outcomes.get(status, f'is unfinished: {reason}.')}")
        if trial.has_ended:
            self.progress.advance()

    def _scores(self, trial: Trial) -> list[float]:
        return self.curve(trial).read()

    def curve(self, trial: Trial) -> ValidationCurve:
        task = trial.folder(self.folder).task()
        chosen_by = task.metrics_spec.chosen if task.recipe.train.export == "best" else None
        return ValidationCurve(task.recipe.output, self.sweep.metric, chosen_by, task.metrics_spec.sign())

    def save(self) -> None:
        self.record.folder = str(self.folder)
        self.record.write(self.folder / SWEEP)
