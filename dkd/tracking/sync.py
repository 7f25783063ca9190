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
from dkd.tracking.store import Store, key_name

RUNNING, FINISHED, FAILED, KILLED = "RUNNING", "FINISHED", "FAILED", "KILLED"
_ROWS_A_REQUEST = 25  # MLflow takes 1,000 values at a time.


def _milliseconds(row: dict[str, Any]) -> int:
    return round(1000 * row.get("time", time.time()))


class MlflowSync(ABC):
    """Keeps one run of a store up to date."""

    def __init__(self, store: Store) -> None:
        self.store, self.id = store, ""

    @abstractmethod
    def is_current(self, status: str) -> bool:
        """Whether the store has all of the run, and has it with this status."""

    @abstractmethod
    def connect(self) -> None:
        """Find or create the run, and set `id`."""

    @abstractmethod
    def catch_up(self, status: str) -> None:
        """Send what the store lacks. Any status but `RUNNING` also ends the run."""

    def forget(self) -> None:
        """After a request that failed, and may still have arrived."""
        self.id = ""

    def send_files(self, folder: Path, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_file() and not path.name.startswith("."):
                inside = path.parent.relative_to(folder).as_posix()
                self.store.client.log_artifact(self.id, str(path), None if inside == "." else inside)
                self.store.deliveries += 1

    def send_scores(self, scores: Mapping[str, Any], step: int) -> None:
        """Those that the store does not have yet."""
        sent = self.store.client.get_run(self.id).data.metrics
        self.send_rows([{"step": step} | {k: v for k, v in scores.items() if sent.get(key_name(k)) != v}])

    def send_rows(self, rows: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key_name(key), value, _milliseconds(row), row["step"])
            for row in rows
            for key, value in row.items()
            if key not in ("step", "time") and isinstance(value, int | float)
        ]
        if metrics:
            self.store.client.log_batch(self.id, metrics)
        self.store.deliveries += 1


class RunSync(MlflowSync):
    def __init__(self, store: Store, run: RunFolder, name: str = "", tags: Mapping[str, str] | None = None) -> None:
        super().__init__(store)
        self.run, self.name, self.tags = run, name or run.path.name, tags or {}
        self.identity, self.values = run.identity(), run.recipe().flat()
        self.results: dict[str, Any] | None = None
        """Of a job that has yet to write them."""
        self.closing_tags: dict[str, str] = {}
        self.closing_scores: dict[str, float] = {}
        self.sent_step, self.sent_bytes, self.sent_samples = 0, 0, set[Path]()
        self.unmatched: deque[Any] = deque()
        """The store's losses after `sent_step`. They may be of steps that a resume takes again."""

    def is_current(self, status: str) -> bool:
        found = self.store.find(self.identity.id)
        if not (found and found.info.status == status and self.closing_tags.items() <= found.data.tags.items()):
            return False
        rows, losses = [row for row, _ in self.run.metrics()], self.store.losses(found.info.run_id)
        return len(losses) >= len(rows) and all(map(self._is_same, rows, losses))

    def _is_same(self, row: dict[str, Any], loss: Any) -> bool:
        """A step that was taken again to the same loss has only other timings. That is not worth a new run."""
        is_same_time = loss.timestamp == _milliseconds(row) if "time" in row else True
        return loss.step == row["step"] and (is_same_time if self.store.is_database else loss.value == row["loss"])

    def connect(self) -> None:
        tags = {"cache.fingerprint": self.identity.cache_fingerprint, **self.tags}
        run_id = self.store.begin(self.identity.id, self.name, self.values, tags)
        self.id, self.sent_step, self.sent_bytes, self.unmatched = run_id, 0, 0, deque(self.store.losses(run_id))
        self.send_files(self.run.path, [self.run.path / RECIPE])

    def catch_up(self, status: str) -> None:
        if not self.id:
            self.connect()
        self._send_metrics()
        if self.unmatched and self.results:  # The job has ended before the step that it had once reached.
            self._drop_unmatched()
            self._send_metrics()
        samples = set(self.run.path.glob(f"{SAMPLES}/*"))
        self.send_files(self.run.path, sorted(samples - self.sent_samples))
        self.sent_samples = samples
        if status == RUNNING:
            return
        if results := self.results or self.run.results():
            self.send_scores(flatten(results["scores"], "final."), results["steps"])
            self.store.client.log_dict(self.id, results, RESULTS)
            self.store.client.set_tag(self.id, "layout", results["layout"])
        if self.closing_scores:
            self.send_scores(self.closing_scores, self.sent_step)
        for key, value in self.closing_tags.items():
            self.store.client.set_tag(self.id, key, value)
        self.send_files(self.run.path, self.run.path.glob(f"{ANALYSIS}/*"))
        self.store.client.set_terminated(self.id, status)

    def _send_metrics(self) -> None:
        while chunk := deque(islice(self.run.metrics(self.sent_bytes), _ROWS_A_REQUEST)):
            while chunk and self.unmatched and self._is_same(chunk[0][0], self.unmatched[0]):
                self.sent_step, self.sent_bytes = self.unmatched.popleft().step, chunk.popleft()[1]
            if chunk and self.unmatched:
                self._drop_unmatched()
            elif chunk:
                self.send_rows([row for row, _ in chunk])
                self.sent_step, self.sent_bytes = chunk[-1][0]["step"], chunk[-1][1]

    def _drop_unmatched(self) -> None:
        """MLflow would keep both values of a step. On a server, the run goes to its bin and a new one has it all."""
        if self.store.is_database:
            self.store.delete_metrics_after(self.id, self.sent_step)
            self.unmatched.clear()
        else:
            self.store.client.delete_run(self.id)
            self.sent_samples = set()
            self.connect()
