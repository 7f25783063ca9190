"""Copies a sweep's folder into MLflow, as a parent run with a child run for each trial."""

from collections import Counter
from pathlib import Path

from dkd.config.recipe import flatten
from dkd.runs.folder import ANALYSIS, RECIPE, RESULTS
from dkd.sweeps.ranking import rank_settings
from dkd.sweeps.record import BEST, Setting, Status, SweepRecord, Trial
from dkd.sweeps.sweep import BASE_FILE, SWEEP_FILE
from dkd.tracking.store import Store
from dkd.tracking.sync import FAILED, FINISHED, KILLED, RUNNING, MlflowSync, RunSync

_MLFLOW_STATUS_OF_ENDED_TRIAL = {"finished": FINISHED, "stopped": KILLED, "failed": FAILED}


class SweepSync(MlflowSync):
    """Brings MLflow up to date with a sweep. It reads only the sweep's folder, so it also works after the fact."""

    def __init__(self, store: Store, folder: Path) -> None:
        super().__init__(store)
        self.folder = folder
        self._running_syncs: dict[str, RunSync] = {}
        """The syncs of the trials that MLflow shows as running, by the trial's name."""
        self._final_statuses: dict[str, Status] = {}
        """The status with which each trial that has ended was last sent."""

    def is_current(self, status: str) -> bool:
        """Returns whether MLflow already has the sweep with this status, and with the same outcomes of its trials."""
        record = SweepRecord.of(self.folder)
        mlflow_run = self.store.find(record.id)
        if not mlflow_run:
            return False
        return mlflow_run.info.status == status and mlflow_run.data.tags.get("trials") == _count_outcomes(record)

    def connect(self) -> None:
        """Creates or reopens the parent run."""
        record = SweepRecord.of(self.folder)
        self.id = self.store.begin(record.id, self.folder.name, flatten(record.method), {})
        self._running_syncs = {}
        self.send_files(self.folder, [self.folder / SWEEP_FILE, self.folder / BASE_FILE])

    def catch_up(self, status: str) -> None:
        """Sends what is new in each trial. Unless `status` is RUNNING, it then ends the parent run."""
        if not self.is_connected:
            self.connect()

        record = SweepRecord.of(self.folder)
        is_sweep_running = status == RUNNING
        for setting, trial in record.trials():
            is_end_sent = self._final_statuses.get(trial.name) == trial.status
            # A trial that ASHA stops takes a last step or two. So when the sweep ends, every trial is checked again.
            if is_sweep_running and is_end_sent:
                continue
            self._catch_up_trial(record, setting, trial, is_sweep_running=is_sweep_running)

        if not is_sweep_running:
            self._end_parent_run(record, status)

    def _end_parent_run(self, record: SweepRecord, status: str) -> None:
        """Sends the best setting, the sweep's files and the count of its trials' outcomes, and sets the last status."""
        if record.is_finished:
            best_setting = rank_settings(record)[0]
            if best_setting.finished_trials:
                # A sweep has no steps of its own, so its number of trials serves as the score's step.
                self.send_scores({f"best_{record.metric}": best_setting.score}, step=len(record.trials()))
                self.store.client.set_tag(self.id, "best", best_setting.label)
                best_run = best_setting.finished_trials[0].folder(self.folder)
                self.send_verdict(best_run.results(), step=len(record.trials()))

        self.send_files(self.folder, [self.folder / BEST, self.folder / RESULTS, *self.folder.glob(f"{ANALYSIS}/*")])
        self.store.client.set_tag(self.id, "trials", _count_outcomes(record))
        self.store.client.set_terminated(self.id, status)

    def _catch_up_trial(self, record: SweepRecord, setting: Setting, trial: Trial, *, is_sweep_running: bool) -> None:
        """Brings a trial's child run up to date, and ends that run unless the trial is still training.

        A trial gets no child run while it waits in the queue, or before its folder has a recipe. One that was
        interrupted is shown as killed, with the outcome "unfinished".
        """
        run = trial.folder(self.folder)
        is_queued = is_sweep_running and trial.status == "waiting" and trial.name not in self._running_syncs
        if is_queued or not (run.path / RECIPE).exists():
            return

        outcome: str
        if trial.has_ended:
            mlflow_status = _MLFLOW_STATUS_OF_ENDED_TRIAL[trial.status]
            outcome = trial.status
        elif trial.status == "running" and is_sweep_running:
            mlflow_status = RUNNING
            outcome = trial.status
        else:
            mlflow_status = KILLED
            outcome = "unfinished"
        is_training = mlflow_status == RUNNING

        # A sync remembers what it has sent, so it is kept for as long as its trial trains.
        sync = self._running_syncs.pop(trial.name, None)
        if sync is None:
            tags = {"mlflow.parentRunId": self.id, "node": trial.node}
            sync = RunSync(self.store, run, f"{trial.name} {setting.label}", tags)
        if is_training:
            self._running_syncs[trial.name] = sync

        sync.closing_tags = {"outcome": outcome}
        if trial.reason:
            sync.closing_tags["reason"] = trial.reason
        sync.closing_scores = {f"best_{record.metric}": trial.best_score} if trial.scores else {}

        # Connecting reopens a child run. So a run that an earlier command has sent whole, and ended, is left alone.
        is_already_sent = not sync.is_connected and sync.is_current(mlflow_status)
        if is_training or not is_already_sent:
            sync.catch_up(mlflow_status)

        if trial.has_ended:
            self._final_statuses[trial.name] = trial.status
        else:
            self._final_statuses.pop(trial.name, None)


def _count_outcomes(record: SweepRecord) -> str:
    """Returns the parent run's `trials` tag, such as "3 finished, 1 stopped"."""
    counts = Counter(trial.status if trial.has_ended else "unfinished" for _, trial in record.trials())
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in sorted(counts))
