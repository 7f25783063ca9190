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
    """Hears of a job's progress. This base class does nothing, as suits `tracking.uri=none` and all ranks but one."""

    def notify(self) -> None:
        """Asks for the folder's new lines and files to be sent to the store, and returns at once."""

    def close(self, status: str) -> None:
        """Waits for what is still to be sent, and ends the run with this status."""


@contextmanager
def track(sync: MlflowSync | None) -> Iterator[Tracker]:
    """Yields a tracker, and ends its run as finished, killed or failed, by how the block ends."""
    tracker = _BackgroundTracker(sync) if sync else Tracker()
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
    """Sends the store what it lacks of a folder that no job is writing to.

    A server that is down only earns a warning, unless it is required.
    """
    try:
        with sync.store.explaining_errors():
            if not sync.is_current(status):
                sync.catch_up(status)
    except UserError as error:
        if sync.store.is_required:
            raise
        log.warning(f"{error} Once it answers, the same command sends it the run.")


class _BackgroundTracker(Tracker):
    def __init__(self, sync: MlflowSync) -> None:
        self.sync = sync
        self.store = sync.store
        self.status = RUNNING
        self.is_failing = False
        self.has_news = threading.Event()
        self.is_closing = threading.Event()

        if self.store.is_required:
            with self.store.explaining_errors():
                sync.connect()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def notify(self) -> None:
        self.has_news.set()

    def close(self, status: str) -> None:
        self.status = status
        self.is_closing.set()
        self.has_news.set()

        # Keep waiting while the store answers requests, and give up once a whole wait passes with no answer.
        previous_count = None
        while self.thread.is_alive() and self.store.answered_requests != previous_count:
            previous_count = self.store.answered_requests
            self.thread.join(SECONDS_FOR_AN_ANSWER_AT_THE_END)

        if self.is_failing or self.thread.is_alive():
            log.warning(f"{self.store.name} lacks the end of this run. Once it answers, the same command sends that.")

    def _serve(self) -> None:
        """Catches up after each `notify`, or at intervals while the store fails, until it has tried the last status."""
        status = RUNNING
        while status == RUNNING:
            if self.is_failing:
                self.is_closing.wait(SECONDS_BETWEEN_TRIES)
            else:
                self.has_news.wait()
            self.has_news.clear()

            status = self.status
            self._try_to_catch_up(status)

    def _try_to_catch_up(self, status: str) -> None:
        """Sends what is new, and logs only when the store begins or ceases to fail."""
        try:
            self.sync.catch_up(status)
        except Exception as error:  # No fault of the store is worth a training run.
            if not self.is_failing:
                reason = self.store.describe_error(error)
                log.warning(f"Could not log to {self.store.name} ({reason}). The run folder has the record.")
            self.is_failing = True
            self.sync.disconnect()
        else:
            if self.is_failing:
                log.info(f"{self.store.name} answers again, and has caught up.")
            self.is_failing = False
