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
        """Sends what is new in each trial. Unless `status` is RUNNING, it then closes the parent run."""
        if not self.id:
            self.connect()
        record = SweepRecord.of(self.folder)
        is_sweep_running = status == RUNNING

        for setting, trial in record.trials():
            # A trial that is stopped takes a last step or two, so each is looked at again when the sweep ends.
            if not is_sweep_running or self._final_statuses.get(trial.name) != trial.status:
                self._catch_up_trial(record, setting, trial, is_sweep_running=is_sweep_running)
        if is_sweep_running:
            return

        if record.is_finished:
            best_setting = rank_settings(record)[0]
            if best_setting.finished:
                self.send_scores({f"best_{record.metric}": best_setting.score}, len(record.trials()))
                self.store.client.set_tag(self.id, "best", best_setting.label)
        self.send_files(self.folder, [self.folder / BEST, self.folder / RESULTS, *self.folder.glob(f"{ANALYSIS}/*")])
        self.store.client.set_tag(self.id, "trials", _count_outcomes(record))
        self.store.client.set_terminated(self.id, status)

    def _catch_up_trial(self, record: SweepRecord, setting: Setting, trial: Trial, *, is_sweep_running: bool) -> None:
        run = trial.folder(self.folder)
        is_queued = is_sweep_running and trial.status == "waiting" and trial.name not in self._running_syncs
        if is_queued or not (run.path / RECIPE).exists():
            return

        outcome: str = trial.status
        if trial.has_ended:
            mlflow_status = _MLFLOW_STATUS_OF_ENDED_TRIAL[trial.status]
        elif trial.status == "running" and is_sweep_running:
            mlflow_status = RUNNING
        else:
            mlflow_status = KILLED
            outcome = "unfinished"

        sync = self._running_syncs.pop(trial.name, None)
        if sync is None:
            tags = {"mlflow.parentRunId": self.id, "node": trial.node}
            sync = RunSync(self.store, run, f"{trial.name} {setting.label}", tags)
        sync.closing_tags = {"outcome": outcome}
        if trial.reason:
            sync.closing_tags["reason"] = trial.reason
        sync.closing_scores = {f"best_{record.metric}": trial.scores[-1]} if trial.scores else {}

        if mlflow_status == RUNNING:
            self._running_syncs[trial.name] = sync
        if sync.id or not sync.is_current(mlflow_status) or mlflow_status == RUNNING:
            sync.catch_up(mlflow_status)

        if trial.has_ended:
            self._final_statuses[trial.name] = trial.status
        else:
            self._final_statuses.pop(trial.name, None)


def _count_outcomes(record: SweepRecord) -> str:
    """Returns the parent run's `trials` tag, such as "3 finished, 1 stopped"."""
    counts = Counter(trial.status if trial.has_ended else "unfinished" for _, trial in record.trials())
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in sorted(counts))
