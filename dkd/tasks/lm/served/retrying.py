"""Runs requests side by side, and repeats those that fail for a passing reason, such as a rate limit or a restart."""

import random
import threading
import time
from collections.abc import Callable, Generator, Sequence
from queue import Empty, SimpleQueue
from typing import TypeVar

from dkd.api import Failure, Progress, log
from dkd.tasks.lm.served.connection import RateLimited, RequestFailed, TransientError

Item = TypeVar("Item")
Result = TypeVar("Result")

_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 30
_MAX_FAILURES_OF_A_REQUEST = 10
"""A server that fails at one request so often would do so again, and may charge for every attempt."""
_SECONDS_BETWEEN_WARNINGS = 60
_HEARTBEAT_SECONDS = 1


class Retrier:
    """Repeats failed requests until the server has answered none for `patience` seconds. Threads share one."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.is_cancelled = threading.Event()
        """Once this is set, no request is repeated."""
        self._last_success_time = float("-inf")
        self._last_warning_time = float("-inf")
        self._paused_until = float("-inf")
        """A rate limit holds back every thread until this time."""

    def call(self, send: Callable[[], Result], before_retry: Callable[[], object] = lambda: None) -> Result:
        """Returns what `send` does. If the server may have restarted, `before_retry` precedes each repetition."""
        first_failure_time = None
        delay = _FIRST_DELAY_SECONDS
        failure_count = 0
        may_have_restarted = False
        self._sleep_until(self._paused_until)
        while True:
            try:
                if may_have_restarted:
                    before_retry()
                result = send()
                self._last_success_time = time.monotonic()
                return result
            except TransientError as error:
                first_failure_time = first_failure_time or time.monotonic()
                failure_count += isinstance(error, RequestFailed)
                if failure_count == _MAX_FAILURES_OF_A_REQUEST:
                    raise RequestFailed(f"{error} It has failed {failure_count} times at this request.") from None
                may_have_restarted = may_have_restarted or not isinstance(error, RateLimited)
                self._wait_after(error, delay, first_failure_time)
            delay = min(2 * delay, _MAX_DELAY_SECONDS)

    def _wait_after(self, error: TransientError, delay: float, first_failure_time: float) -> None:
        """Waits about `delay` seconds, or as long as the server has asked. It gives up if that is past the patience."""
        now = time.monotonic()
        deadline = max(first_failure_time, self._last_success_time) + self.patience
        if now + error.retry_after >= deadline:
            raise Failure(
                f"{error} That outlasts teacher.patience, which is {self.patience:g} seconds. Finished replies are "
                "kept, and the same command resumes from there."
            ) from None

        if now - self._last_warning_time >= _SECONDS_BETWEEN_WARNINGS:
            self._last_warning_time = now
            log.warning(f"{error} Trying again for up to {self.patience:g} seconds.")
        Progress.moved()
        self._paused_until = max(self._paused_until, now + error.retry_after)
        # The jitter keeps the threads from coming back all at once.
        retry_time = max(now, self._paused_until) + random.uniform(delay / 2, delay)
        self._sleep_until(min(retry_time, deadline))

    def _sleep_until(self, wake_time: float) -> None:
        if self.is_cancelled.wait(max(0, wake_time - time.monotonic())):
            raise Failure("The request was cancelled.")


def run_concurrently(
    work: Callable[[Item], Result], items: Sequence[Item], limit: int, is_cancelled: threading.Event
) -> Generator[tuple[int, Result], None, None]:
    """Yields each item's index and result as it is finished. At most `limit` are begun and not yet yielded.

    After a failure it sets `is_cancelled` and begins no more. It still yields the results of those that are running,
    since they are paid for, and then raises the failure.
    """
    outcomes: SimpleQueue[tuple[int, Result] | Exception] = SimpleQueue()

    def run(index: int) -> None:
        try:
            outcomes.put((index, work(items[index])))
        except Exception as error:
            outcomes.put(error)

    errors: list[Exception] = []
    begun_count = 0
    finished_count = 0
    try:
        while True:
            while not errors and begun_count < min(len(items), finished_count + limit):
                # Unlike the threads of a pool, a daemon that waits for a reply does not hold up a job that is stopped.
                threading.Thread(target=run, args=(begun_count,), daemon=True).start()
                begun_count += 1
            if finished_count == begun_count:
                break

            outcome = _wait_for(outcomes)
            finished_count += 1
            if isinstance(outcome, Exception):
                errors.append(outcome)
                is_cancelled.set()
            else:
                yield outcome
    finally:
        is_cancelled.set()
    if errors:
        raise errors[0]


def _wait_for(outcomes: SimpleQueue[Result]) -> Result:
    """Returns the next outcome. The wait is bounded by the requests' own limits, so the watchdog need not end it."""
    while True:
        try:
            return outcomes.get(timeout=_HEARTBEAT_SECONDS)
        except Empty:
            Progress.moved()
