"""Copies a run folder into MLflow. The folder is the record, so a store can always catch up."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from dkd.config.recipe import flatten
from dkd.runs.folder import ANALYSIS, RECIPE, RESULTS, SAMPLES, RunFolder
from dkd.runs.metrics_file import MetricsLine
from dkd.runs.verdict import Verdict
from dkd.tracking.store import Store, key_name
from dkd.tracking.upgrade import logged_milliseconds
from dkd.tracking.verdicts import verdict_metrics, verdict_tags

# MLflow's statuses of a run.
RUNNING = "RUNNING"
FINISHED = "FINISHED"
FAILED = "FAILED"
KILLED = "KILLED"

_ROWS_PER_REQUEST = 25  # MLflow takes 1,000 values at a time.


class MlflowSync(ABC):
    """Keeps one MLflow run up to date with a folder."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.id = ""
        """MLflow's id for the run. It is empty unless `is_connected`."""

    @property
    def is_connected(self) -> bool:
        """Whether `connect` has found or created the MLflow run, and `disconnect` has not been called since."""
        return self.id != ""

    @abstractmethod
    def is_current(self, status: str) -> bool:
        """Returns whether the store has all of the run, and has it with this status."""

    @abstractmethod
    def connect(self) -> None:
        """Finds or creates the run, and sets `id`."""

    @abstractmethod
    def catch_up(self, status: str) -> None:
        """Sends what the store lacks. Any status but `RUNNING` also ends the run."""

    def disconnect(self) -> None:
        """Makes the next `catch_up` ask the store what it has, since a request that failed may still have arrived."""
        self.id = ""

    def send_files(self, folder: Path, paths: Iterable[Path]) -> None:
        """Uploads files as artifacts, under their paths inside `folder`. It skips those that are hidden or absent."""
        for path in paths:
            if path.is_file() and not path.name.startswith("."):
                subfolder = path.parent.relative_to(folder).as_posix()
                self.store.client.log_artifact(self.id, str(path), None if subfolder == "." else subfolder)
                self.store.answered_requests += 1

    def send_scores(self, scores: Mapping[str, Any], step: int) -> None:
        """Logs the scores that the store does not have yet."""
        logged_scores = self.store.client.get_run(self.id).data.metrics
        new_scores = {key: value for key, value in scores.items() if logged_scores.get(key_name(key)) != value}
        self.send_rows([{"step": step} | new_scores])

    def send_verdict(self, results: Mapping[str, Any] | None, step: int) -> None:
        """Logs the table that ended a run, if its results have one, as metrics and as the description."""
        from mlflow.entities import RunTag

        verdict = Verdict.of(results)
        if not verdict:
            return
        self.send_scores(verdict_metrics(verdict), step)

        tags = verdict_tags(verdict, self.store.client.get_run(self.id).data.tags)
        self.store.client.log_batch(self.id, tags=[RunTag(key, value) for key, value in tags.items()])

    def send_rows(self, rows: list[dict[str, Any]]) -> None:
        """Logs the numbers in some lines of metrics, in one request."""
        from mlflow.entities import Metric

        metrics = []
        for row in rows:
            timestamp = logged_milliseconds(row) or round(1000 * time.time())
            for key, value in row.items():
                if key not in ("step", "time") and isinstance(value, int | float):
                    metrics.append(Metric(key_name(key), value, timestamp, row["step"]))

        if metrics:
            self.store.client.log_batch(self.id, metrics)
        self.store.answered_requests += 1


class RunSync(MlflowSync):
    """Keeps the MLflow run of a training run up to date.

    A run that resumes from a checkpoint takes some steps again, which the store may already have. So the folder's
    lines are first matched against the store's losses. From the first that differs, the store's steps are replaced.
    """

    def __init__(self, store: Store, run: RunFolder, name: str = "", tags: Mapping[str, str] | None = None) -> None:
        super().__init__(store)
        self.run = run
        self.name = name or run.path.name
        self.tags = tags or {}
        self.identity = run.identity()
        self.settings = run.recipe().flat()

        self.results: dict[str, Any] | None = None
        """The results of a job that has ended, and has yet to write them into its folder."""
        self.closing_tags: dict[str, str] = {}
        """Further tags to set when the run ends."""
        self.closing_scores: dict[str, float] = {}
        """Further scores to log when the run ends."""

        self._sent_step = 0
        self._sent_bytes = 0
        """The offset in `metrics.jsonl` of the first line that the store may lack."""
        self._sent_samples: set[Path] = set()
        self._unmatched_losses: deque[Any] = deque()
        """The store's losses after `_sent_step`."""

    def is_current(self, status: str) -> bool:
        """Returns whether the store has the run with this status, its closing tags, and every logged loss."""
        mlflow_run = self.store.find(self.identity.id)
        if not mlflow_run or mlflow_run.info.status != status:
            return False
        if not self.closing_tags.items() <= mlflow_run.data.tags.items():
            return False

        rows = [line.row for line in self.run.metrics()]
        losses = self.store.loss_history(mlflow_run.info.run_id)
        return len(losses) >= len(rows) and all(map(self._matches, rows, losses))

    def connect(self) -> None:
        """Finds or creates the MLflow run, and forgets what was sent, so that the lines are matched from the start."""
        tags = {"cache.fingerprint": self.identity.cache_fingerprint, **self.tags}
        run_id = self.store.begin(self.identity.id, self.name, self.settings, tags)
        self._unmatched_losses = deque(self.store.loss_history(run_id))
        self._sent_step = 0
        self._sent_bytes = 0
        self.id = run_id
        self.send_files(self.run.path, [self.run.path / RECIPE])

    def catch_up(self, status: str) -> None:
        if not self.is_connected:
            self.connect()

        self._send_metrics()
        if self._unmatched_losses and self.results:  # The job has ended before the step that it had once reached.
            self._drop_unmatched_steps()
            self._send_metrics()

        samples = set(self.run.path.glob(f"{SAMPLES}/*"))
        self.send_files(self.run.path, sorted(samples - self._sent_samples))
        self._sent_samples = samples

        if status != RUNNING:
            self._end_run(status)

    def _end_run(self, status: str) -> None:
        """Sends the final scores, the closing tags and any report, and gives the MLflow run its last status."""
        client = self.store.client
        results = self.results or self.run.results()
        if results:
            teacher_scores = flatten(results.get("teacher_scores") or {}, "final_teacher.")
            self.send_scores(flatten(results["scores"], "final.") | teacher_scores, results["steps"])
            self.send_verdict(results, results["steps"])
            client.log_dict(self.id, results, RESULTS)
            client.set_tag(self.id, "layout", results["layout"])

        if self.closing_scores:
            self.send_scores(self.closing_scores, self._sent_step)
        for key, value in self.closing_tags.items():
            client.set_tag(self.id, key, value)
        self.send_files(self.run.path, self.run.path.glob(f"{ANALYSIS}/*"))
        client.set_terminated(self.id, status)

    def _send_metrics(self) -> None:
        """Sends the lines of metrics that the store lacks."""
        while True:
            lines = deque(islice(self.run.metrics(self._sent_bytes), _ROWS_PER_REQUEST))
            if not lines:
                return

            # The lines that the store already has are skipped. If one differs, the store's steps are dropped from
            # there, and the next turn of the loop reads the lines again.
            while lines and self._unmatched_losses and self._matches(lines[0].row, self._unmatched_losses[0]):
                self._unmatched_losses.popleft()
                self._mark_sent(lines.popleft())

            if lines and self._unmatched_losses:
                self._drop_unmatched_steps()
            elif lines:
                self.send_rows([line.row for line in lines])
                self._mark_sent(lines[-1])

    def _mark_sent(self, line: MetricsLine) -> None:
        self._sent_step = line.row["step"]
        self._sent_bytes = line.end

    def _matches(self, row: dict[str, Any], loss: Any) -> bool:
        """Returns whether the store's `loss` came from this line of metrics.

        A server is compared by value. A step that was taken again to the same loss differs only in its timings, and
        those are not worth the new run that a server would need.
        """
        if loss.step != row["step"]:
            return False
        if self.store.is_database:
            # A database is compared by the time of logging. A line from an older dkd has none, and then matches.
            return logged_milliseconds(row) in (None, loss.timestamp)
        return loss.value == row["loss"]

    def _drop_unmatched_steps(self) -> None:
        """Removes the store's steps that were taken again, since MLflow would keep both values of such a step.

        A server cannot delete values, so there the MLflow run is deleted, and a new run gets everything.
        """
        if self.store.is_database:
            self.store.delete_metrics_after(self.id, self._sent_step)
            self._unmatched_losses.clear()
        else:
            self.store.client.delete_run(self.id)
            self._sent_samples = set()
            self.connect()
