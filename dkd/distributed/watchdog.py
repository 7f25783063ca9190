"""Ends a job in which a rank has died or hangs, and names that rank.

Each rank puts a heartbeat in the job's key-value store and reads everyone's, from threads that no collective holds up.
Every rank judges for itself, so the ranks on both sides of a cut link come to an end.
"""

import itertools
import json
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch.distributed as dist

from dkd.config.recipe import Timeouts
from dkd.reporting.progress import Progress

_RANKS_PER_SECOND_OF_INTERVAL = 64
"""Beats are a second apart for every so many ranks, because the store's load grows with the square of the ranks."""
_SKEW_BEATS = 2
"""Ranks do not beat in step, so news may take this many beats to reach them all."""
_MIN_BEATS = 5
"""A fault must last for this many beats before it ends the job."""
_MAX_NAMED = 4
"""A diagnosis names at most this many ranks in a list, and this many lines of code."""


class Heartbeat(NamedTuple):
    """Holds what a rank tells the others at each beat."""

    beat: int = -1
    """The index of the rank's latest beat, or -1 if none has been read yet."""
    idle_seconds: float | None = None
    """The time since the rank's work last advanced, or None outside work that reports its progress."""
    location: str = ""
    """The file and line that the rank's main thread is at."""
    diagnosis: str = ""
    """The reason why the rank is ending the job, if it is."""


class Watchdog:
    """Watches all ranks from two daemon threads: one exchanges heartbeats, and the other judges them."""

    def __init__(self, store: dist.Store, rank: int, hosts: Sequence[str]) -> None:
        """Starts watching. `hosts` has the host name of each rank."""
        self.store = store
        self.rank = rank
        self.hosts = hosts
        self.timeouts = Timeouts()
        self.interval = max(1, len(hosts) / _RANKS_PER_SECOND_OF_INTERVAL)
        self.heartbeats = [Heartbeat()] * len(hosts)
        self.diagnosis = ""
        self.has_broken_connection = False

        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._exchange_heartbeats, daemon=True),
            threading.Thread(target=self._judge_heartbeats, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(self.interval)

    @contextmanager
    def within(self, timeouts: Timeouts) -> Iterator[None]:
        """Applies these timeouts in the block.

        The error of a broken connection does not say which rank is gone. So it is held back for a while, in which the
        heartbeats can name that rank and end the job.
        """
        previous_timeouts = self.timeouts
        self.timeouts = timeouts
        try:
            yield
        except RuntimeError:  # This is how gloo reports a broken connection.
            if len(self.hosts) > 1:
                self.has_broken_connection = True
                # This is well over the `_MIN_BEATS` of silence after which the watchdog ends the job itself.
                time.sleep(3 * _MIN_BEATS * self.interval)
            raise
        finally:
            self.timeouts = previous_timeouts

    def _exchange_heartbeats(self) -> None:
        """Writes this rank's heartbeat to the store once an interval, and reads all ranks' into `self.heartbeats`."""
        keys = [f"heartbeat/{rank}" for rank in range(len(self.hosts))]
        with suppress(RuntimeError):  # With the store gone all heartbeats stop, which the other thread sees.
            for beat in itertools.count():
                heartbeat = Heartbeat(beat, Progress.seconds_idle(), _main_thread_location(), self.diagnosis)
                self.store.set(keys[self.rank], json.dumps(heartbeat))
                # Reading blocks until every rank has written its key. So the first round reads only if they all have.
                if beat > 0 or self.store.check(keys):
                    self.heartbeats = [Heartbeat(*json.loads(value)) for value in self.store.multi_get(keys)]
                if self._closed.wait(self.interval):
                    return

    def _judge_heartbeats(self) -> None:
        """Looks at the latest heartbeats once an interval, and ends the job if a rank is silent or all have stalled.

        A rank is silent while its heartbeat's number, `beat`, stays the same. Durations are counted in checks, which
        are the turns of this loop, and not by the clock. So a job that was suspended as a whole is not taken for dead.
        """
        previous_heartbeats = self.heartbeats
        silent_checks = [0] * len(self.hosts)  # It counts, for each rank, the checks in a row that found it silent.
        stalled_checks = 0  # It counts the checks in a row that found the job stalled.
        while not self._closed.wait(self.interval):
            heartbeats = self.heartbeats
            for rank, heartbeat in enumerate(heartbeats):
                is_silent = heartbeat.beat == previous_heartbeats[rank].beat
                silent_checks[rank] = silent_checks[rank] + 1 if is_silent else 0
            previous_heartbeats = heartbeats

            # The job has stalled only if no rank is making progress. One that is in no tracked work is left out.
            idle_times = [heartbeat.idle_seconds for heartbeat in heartbeats if heartbeat.idle_seconds is not None]
            is_stalled = min(idle_times, default=0) >= self.timeouts.stall
            stalled_checks = stalled_checks + 1 if is_stalled else 0

            diagnosis = self._diagnose(heartbeats, silent_checks, stalled_checks)
            if diagnosis:
                self._end_job(diagnosis)

    def _diagnose(self, heartbeats: list[Heartbeat], silent_checks: list[int], stalled_checks: int) -> str | None:
        """Returns why the job must end, or None. Another rank's diagnosis comes first, so that all ranks agree.

        `silent_checks` says for how many intervals in a row each rank has sent no new heartbeat, and `stalled_checks`
        for how many the whole job has been past its stall timeout.
        """
        for heartbeat in heartbeats:
            if heartbeat.diagnosis:
                return heartbeat.diagnosis

        longest_silence = max(silent_checks)
        has_timed_out = longest_silence * self.interval >= self.timeouts.silence
        if longest_silence >= _MIN_BEATS and (has_timed_out or self.has_broken_connection):
            return self._describe_silence(silent_checks)
        if stalled_checks >= _MIN_BEATS:
            return self._describe_stall(heartbeats)
        return None

    def _describe_silence(self, silent_checks: list[int]) -> str:
        """Names the ranks that went silent first. `silent_checks` counts each rank's intervals of silence."""
        longest_silence = max(silent_checks)
        # Ranks that went silent together may differ by a few intervals, since they do not send in step.
        silent_ranks = [rank for rank, checks in enumerate(silent_checks) if checks >= longest_silence - _SKEW_BEATS]
        duration = f"{longest_silence * self.interval:.0f} s"
        if self.rank in silent_ranks:  # This rank's heartbeat does not come back from the main node's store.
            this_rank = self._name_ranks([self.rank])
            return f"{this_rank} lost contact with {self._name_ranks([0])} {duration} ago (timeouts.silence)"
        names = self._name_ranks(silent_ranks)
        return f"{names} stopped answering {duration} ago: dead, frozen or cut off (timeouts.silence)"

    def _describe_stall(self, heartbeats: list[Heartbeat]) -> str:
        """Says where each rank is. The rarest location comes first, since the others are probably waiting for it."""
        rarest_first = Counter(heartbeat.location for heartbeat in heartbeats).most_common()[::-1]
        clauses = []
        for location, _ in rarest_first[:_MAX_NAMED]:
            ranks = [rank for rank, heartbeat in enumerate(heartbeats) if heartbeat.location == location]
            clauses.append(f"{self._name_ranks(ranks)} at {location}")
        return f"The job made no progress for {self.timeouts.stall:g} s (timeouts.stall), with {'; '.join(clauses)}"

    def _name_ranks(self, ranks: list[int]) -> str:
        names = [f"rank {rank} on {self.hosts[rank]}" for rank in ranks[:_MAX_NAMED]]
        if len(ranks) > _MAX_NAMED:
            names.append(f"{len(ranks) - _MAX_NAMED} more")
        return ", ".join(names)

    def _end_job(self, diagnosis: str) -> None:
        """Prints the diagnosis and exits. It takes no lock, because the main thread may hold any and never wake."""
        self.diagnosis = diagnosis
        with suppress(OSError):
            os.write(2, f"error: {diagnosis}. The same command resumes from the last finished piece.\n".encode())
        time.sleep(_SKEW_BEATS * self.interval)  # This lets the other ranks read the diagnosis.
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)


def _main_thread_location() -> str:
    """Returns the main thread's file and line."""
    # The frame must not outlive this call. It would keep its callers' variables alive, and one may be a teacher.
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
