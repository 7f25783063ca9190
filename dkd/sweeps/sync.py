"""Copies a sweep's folder into MLflow: a parent run, and a child for each trial."""

from pathlib import Path

from dkd.config.recipe import flatten
from dkd.runs.folder import ANALYSIS, RECIPE, RESULTS
from dkd.sweeps.ranking import ranked
from dkd.sweeps.record import BEST, Record, Setting, Trial
from dkd.sweeps.sweep import BASE_FILE, SWEEP_FILE
from dkd.tracking.store import Store
from dkd.tracking.sync import FAILED, FINISHED, KILLED, RUNNING, MlflowSync, RunSync

_ENDS = {"finished": FINISHED, "stopped": KILLED, "failed": FAILED}


class SweepSync(MlflowSync):
    def __init__(self, store: Store, folder: Path) -> None:
        super().__init__(store)
        self.folder = folder
        self.open: dict[str, RunSync] = {}
        self.closed: dict[str, str] = {}

    def is_current(self, status: str) -> bool:
        record = Record.of(self.folder)
        found = self.store.find(record.id)
        return bool(found) and found.info.status == status and found.data.tags.get("trials") == _tally(record)

    def connect(self) -> None:
        record = Record.of(self.folder)
        self.id, self.open = self.store.begin(record.id, self.folder.name, flatten(record.method), {}), {}
        self.send_files(self.folder, [self.folder / SWEEP_FILE, self.folder / BASE_FILE])

    def catch_up(self, status: str) -> None:
        if not self.id:
            self.connect()
        record = Record.of(self.folder)
        for setting, trial in record.trials():
            # A trial that is stopped takes a last step or two, so each is looked at again when the sweep ends.
            if self.closed.get(trial.name) != trial.status or status != RUNNING:
                self._catch_up_trial(record, setting, trial, is_live=status == RUNNING)
        if status == RUNNING:
            return
        if record.is_finished and (best := ranked(record)[0]).finished:
            self.send_scores({f"best_{record.metric}": best.score}, len(record.trials()))
            self.store.client.set_tag(self.id, "best", best.label)
        self.send_files(self.folder, [self.folder / BEST, self.folder / RESULTS, *self.folder.glob(f"{ANALYSIS}/*")])
        self.store.client.set_tag(self.id, "trials", _tally(record))
        self.store.client.set_terminated(self.id, status)

    def _catch_up_trial(self, record: Record, setting: Setting, trial: Trial, *, is_live: bool) -> None:
        run = trial.folder(self.folder)
        if not (run.path / RECIPE).exists() or (trial.status == "waiting" and is_live and trial.name not in self.open):
            return
        status = _ENDS.get(trial.status, RUNNING if trial.status == "running" and is_live else KILLED)
        tags = {"mlflow.parentRunId": self.id, "node": trial.node}
        sync = self.open.pop(trial.name, None) or RunSync(self.store, run, f"{trial.name} {setting.label}", tags)
        outcome = trial.status if trial.has_ended or status == RUNNING else "unfinished"
        sync.closing_tags = {"outcome": outcome} | ({"reason": trial.reason} if trial.reason else {})
        sync.closing_scores = {f"best_{record.metric}": score for score in trial.scores[-1:]}
        if status == RUNNING:
            self.open[trial.name] = sync
        if sync.id or not sync.is_current(status) or status == RUNNING:
            sync.catch_up(status)
        self.closed[trial.name] = trial.status if trial.has_ended else ""


def _tally(record: Record) -> str:
    statuses = [trial.status if trial.has_ended else "unfinished" for _, trial in record.trials()]
    return ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
