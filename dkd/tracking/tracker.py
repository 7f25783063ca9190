"""Keeps an MLflow run up to date from a thread that training never waits for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dkd.errors import Stopped, UserError
from dkd.reporting.progress import log
from dkd.tracking.sync import FAILED, FINISHED, KILLED, RUNNING, MlflowSync

SECONDS_BETWEEN_TRIES = 10
SECONDS_FOR_AN_ANSWER_AT_THE_END = 20


class Tracker:
    """Tracks nothing: for `tracking.uri=none`, and for every rank but the main one."""

    def notify(self) -> None:
        """Send what is new in the folder."""

    def close(self, status: str) -> None:
        """Wait for what is still to be sent, and end the run."""


@contextmanager
def track(sync: MlflowSync | None) -> Iterator[Tracker]:
    tracker = _Background(sync) if sync else Tracker()
    status = FAILED
    try:
        yield tracker
        status = FINISHED
    except (KeyboardInterrupt, Stopped):
        status = KILLED
        raise
    finally:
        tracker.close(status)


def bring_up_to_date(sync: MlflowSync, status: str) -> None:
    """For a folder that no job is writing to. A server that is down only earns a warning, unless it is required."""
    try:
        with sync.store.refusing():
            if not sync.is_current(status):
                sync.catch_up(status)
    except UserError as error:
        if sync.store.is_required:
            raise
        log.warning(f"{error} Once it answers, the same command sends it the run.")


class _Background(Tracker):
    def __init__(self, sync: MlflowSync) -> None:
        self.sync, self.store, self.status = sync, sync.store, RUNNING
        self.failing, self.news, self.closing = False, threading.Event(), threading.Event()
        if self.store.is_required:
            with self.store.refusing():
                sync.connect()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def notify(self) -> None:
        self.news.set()

    def close(self, status: str) -> None:
        """It waits for as long as the store takes what it is sent."""
        self.status, before = status, None
        self.closing.set()
        self.news.set()
        while self.thread.is_alive() and before != (before := self.store.deliveries):
            self.thread.join(SECONDS_FOR_AN_ANSWER_AT_THE_END)
        if self.failing or self.thread.is_alive():
            log.warning(f"{self.store.name} lacks the end of this run. Once it answers, the same command sends that.")

    def _serve(self) -> None:
        status = RUNNING
        while status == RUNNING:
            self.closing.wait(SECONDS_BETWEEN_TRIES) if self.failing else self.news.wait()
            self.news.clear()
            status = self.status
            try:
                self.sync.catch_up(status)
                if self.failing:
                    log.info(f"{self.store.name} answers again, and has caught up.")
                self.failing = False
            except Exception as error:  # No fault of the store is worth a training run.
                if not self.failing:
                    reason = self.store.reason(error)
                    log.warning(f"Could not log to {self.store.name} ({reason}). The run folder has the record.")
                self.failing = True
                self.sync.forget()
