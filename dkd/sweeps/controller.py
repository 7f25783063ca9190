"""Keeps a sweep's record up to date as its trials start, advance and end. Only the driver's process writes it."""

from collections import Counter
from pathlib import Path

from dkd.cache.joined import check_cache
from dkd.cache.layout import resolved_recipe
from dkd.config.files import to_yaml
from dkd.errors import UserError
from dkd.io.storage import write_text_atomically
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import IDENTITY_FILE, RECIPE, SWEEP
from dkd.runs.metrics_file import ValidationCurve
from dkd.sdk.registry import load_task
from dkd.sweeps.caches import SweepCaches
from dkd.sweeps.record import Setting, Status, SweepRecord, Trial
from dkd.sweeps.search import Search
from dkd.sweeps.stop import SweepStop
from dkd.sweeps.sweep import Sweep
from dkd.tracking.tracker import Tracker

_PHASED_RECIPE = "phases.yaml"
_MAX_STARTS = 3
"""A trial that keeps being lost is started at most this often in one run of the command."""


class SweepController:
    """Decides which trial starts next, and records what Ray Tune reports about each. It knows nothing of Ray."""

    def __init__(self, sweep: Sweep, record: SweepRecord, stop: SweepStop) -> None:
        self.sweep = sweep
        self.record = record
        self.stop = stop
        self.folder: Path = sweep.plan.output
        self.search = Search(sweep, record)
        self.caches = SweepCaches(sweep)
        self.running_trials: dict[str, Trial] = {}
        self._start_counts: Counter[str] = Counter()

        # These do nothing. The driver replaces them once trials are about to run.
        self.tracker = Tracker()
        self.progress = Progress.expected()

    def recover(self, *, retry_failed: bool) -> None:
        """Queues again the trials that an earlier run left unfinished and, with `retry_failed`, those that failed."""
        for _, trial in self.record.trials():
            is_retried = retry_failed and trial.status == "failed"
            if trial.has_ended and not is_retried:
                continue
            trial.status = "waiting"
            trial.reason = ""
            # A trial may have finished just as the driver was killed.
            if trial.folder(self.folder).results():
                trial.status = "finished"
                trial.scores = self.validation_curve(trial).read()

    def has_work(self) -> bool:
        """Returns whether any trial is still to be run. This may add the next setting to the record."""
        return self.search.next_trial(excluded_names=set()) is not None

    def start_next_trial(self) -> Trial | None:
        """Prepares the next trial's run folder and returns the trial, or returns None if none can start now."""
        while not self.stop.is_requested:
            # A trial is started again each time that Ray loses it. After too many starts, it waits for a later run.
            lost_names = {name for name, count in self._start_counts.items() if count >= _MAX_STARTS}
            next_trial = self.search.next_trial(self.running_trials.keys() | lost_names)
            if next_trial is None:
                break
            setting, trial = next_trial
            self.running_trials[trial.name] = trial
            self._start_counts[trial.name] += 1

            # The record is saved before the folder is made. Otherwise, after a kill, another setting could be drawn
            # under this trial's name, and would find its folder.
            self.save()
            try:
                self._prepare_run_folder(setting, trial)
            except UserError as error:
                self.end_trial(trial.name, "failed", str(error))
                continue

            verb = "resumes" if trial.has_started else "starts"
            log.info(f"Trial {trial.name} {verb}: {setting.label}")
            return trial
        return None

    def _prepare_run_folder(self, setting: Setting, trial: Trial) -> None:
        """Writes a trial's recipe, and makes its folder a run.

        Only the driver writes to MLflow, so the trial's own tracking is off. The folder has to be a run before the
        trial starts, so that the driver can copy from it. But if the recipe has several phases, only the last is that
        run, and its cache does not exist yet.
        """
        run = trial.folder(self.folder)
        overrides = {"seed": trial.seed, "output": str(run.path), "tracking.uri": "none"}
        task = self.caches.task(setting.values, overrides)
        if len(task.phases()) > 1:
            write_text_atomically(run.path / _PHASED_RECIPE, to_yaml(resolved_recipe(task)))
        elif (run.path / IDENTITY_FILE).exists() and (run.path / RECIPE).exists():
            write_text_atomically(run.path / RECIPE, to_yaml(resolved_recipe(task)))
        else:
            # This is the trial's first start, so its run begins at step 0.
            run.begin(task, check_cache(task).fingerprint, 0)

    def recipe_path(self, trial: Trial) -> Path:
        """Returns the recipe that `dkd train` is given for a trial whose folder has been prepared."""
        folder = trial.folder(self.folder).path
        return folder / (_PHASED_RECIPE if (folder / _PHASED_RECIPE).exists() else RECIPE)

    def record_placement(self, name: str, node: str, gpus: str) -> None:
        """Records where Ray has put a trial."""
        trial = self.running_trials[name]
        trial.node = node
        trial.gpus = gpus
        self.save()

    def record_progress(self, name: str, score: float | None) -> None:
        """Records that a trial is training, and its `score` if it has just been validated."""
        trial = self.running_trials[name]
        if score is not None:
            trial.status = "running"
            trial.scores = [*trial.scores, score]
            self.save()
            log.info(f"Trial {name} has {self.sweep.metric} {score:.2f} after validation {len(trial.scores)}.")
        elif trial.status != "running":
            trial.status = "running"
            self.save()
        self.tracker.notify()

    def end_trial(self, name: str, status: Status, reason: str = "") -> None:
        """Records that a trial no longer runs. One that was interrupted gets the status "waiting".

        `reason` is the error of a trial that failed, or the clause that says why one is waiting again.
        """
        trial = self.running_trials.pop(name)
        if status == "finished":
            trial.scores = self.validation_curve(trial).read()
        trial.status = status
        trial.reason = reason if status == "failed" else ""
        self.save()
        self.tracker.notify()

        score = f"{self.sweep.metric} {trial.best_score:.2f}" if trial.scores else ""
        if status == "finished":
            log.info(f"Trial {name} finished, with {score}.")
        elif status == "stopped":
            log.info(f"Trial {name} was stopped by ASHA after validation {len(trial.scores)}, with {score}.")
        elif status == "failed":
            log.info(f"Trial {name} failed. {reason}")
        else:
            log.info(f"Trial {name} is unfinished: {reason}.")

        if trial.has_ended:
            self.progress.advance()

    def validation_curve(self, trial: Trial) -> ValidationCurve:
        """Returns a reader of the sweep's metric in a trial's `metrics.jsonl`."""
        task = load_task(str(self.recipe_path(trial)))
        # The curve follows the checkpoint that would be exported: the best by this metric or, with None, the last.
        checkpoint_metric = task.metrics_spec.chosen if task.recipe.train.export == "best" else None
        run_path = trial.folder(self.folder).path
        return ValidationCurve(run_path, self.sweep.metric, checkpoint_metric, task.metrics_spec.sign())

    def save(self) -> None:
        self.record.folder = str(self.folder)
        self.record.write(self.folder / SWEEP)
