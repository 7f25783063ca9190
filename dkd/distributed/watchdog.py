"""Ends a job in which a rank has died or hangs, and names that rank.

Each rank puts a heartbeat in the job's key-value store and reads everyone's, from threads that no collective holds up.
Every rank judges for itself, so those on both sides of a cut link come to an end.
"""

import json
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

import torch.distributed as dist

from dkd.config.recipe import Timeouts
from dkd.reporting.progress import Progress

_RANKS_A_SECOND = 64  # The store's load grows with the square of the ranks, so a large job's heartbeat is slower.
_BEATS_OF_DOUBT = 2
_FEWEST_BEATS = 5
_MOST_NAMED = 4


class Heartbeat(NamedTuple):
    number: int = -1
    idle: float | None = None
    """Seconds since this rank's work last advanced, or None outside work that reports its progress."""
    place: str = ""
    """Where its main thread is."""
    diagnosis: str = ""


class Watchdog:
    def __init__(self, store: dist.Store, index: int, hosts: Sequence[str]) -> None:
        self.store, self.index, self.hosts, self.limits = store, index, hosts, Timeouts()
        self.interval = max(1, len(hosts) / _RANKS_A_SECOND)
        self.heartbeats, self.diagnosis, self.suspects = [Heartbeat()] * len(hosts), "", False
        self.over = threading.Event()
        self.threads = [threading.Thread(target=work, daemon=True) for work in (self._exchange, self._judge)]
        for thread in self.threads:
            thread.start()

    def close(self) -> None:
        self.over.set()
        for thread in self.threads:
            thread.join(self.interval)

    @contextmanager
    def within(self, limits: Timeouts) -> Iterator[None]:
        """A broken connection does not say whose it was, so this holds it back until the heartbeats have."""
        usual, self.limits = self.limits, limits
        try:
            yield
        except RuntimeError:  # gloo reports a broken connection as one.
            if len(self.hosts) > 1:
                self.suspects = True
                time.sleep(3 * _FEWEST_BEATS * self.interval)
            raise
        finally:
            self.limits = usual

    def _exchange(self) -> None:
        keys = [f"heartbeat/{rank}" for rank in range(len(self.hosts))]
        with suppress(RuntimeError):  # With the store gone all heartbeats stop, which `_judge` sees.
            for number in count():
                place = _main_threads_place()
                self.store.set(keys[self.index], json.dumps([number, Progress.seconds_idle(), place, self.diagnosis]))
                if number or self.store.check(keys):
                    self.heartbeats = [Heartbeat(*json.loads(value)) for value in self.store.multi_get(keys)]
                if self.over.wait(self.interval):
                    return

    def _judge(self) -> None:
        """Time is counted in this thread's own beats, so a job that was suspended as a whole is not taken for dead."""
        before, silent, stalled = self.heartbeats, [0] * len(self.hosts), 0
        while not self.over.wait(self.interval):
            heartbeats = self.heartbeats
            is_silent = (new.number == old.number for new, old in zip(heartbeats, before, strict=True))
            silent = [beats + 1 if same else 0 for beats, same in zip(silent, is_silent, strict=True)]
            idle = min((heartbeat.idle for heartbeat in heartbeats if heartbeat.idle is not None), default=0)
            before, stalled = heartbeats, stalled + 1 if idle >= self.limits.stall else 0
            told = next((heartbeat.diagnosis for heartbeat in heartbeats if heartbeat.diagnosis), "")
            if diagnosis := told or self._silence(silent) or (stalled >= _FEWEST_BEATS and self._stall(heartbeats)):
                self._end(diagnosis)

    def _silence(self, beats: list[int]) -> str:
        longest = max(beats)
        if longest < _FEWEST_BEATS or (longest * self.interval < self.limits.silence and not self.suspects):
            return ""
        gone = [rank for rank, number in enumerate(beats) if number >= longest - _BEATS_OF_DOUBT]
        took = f"{longest * self.interval:.0f} s"
        if self.index in gone:  # Its own heartbeat does not come back from the store, which is on the main node.
            return f"{self._names([self.index])} lost contact with {self._names([0])} {took} ago (timeouts.silence)"
        return f"{self._names(gone)} stopped answering {took} ago: dead, frozen or cut off (timeouts.silence)"

    def _stall(self, heartbeats: list[Heartbeat]) -> str:
        """Says where each rank is. The rarest place comes first, since the others are probably waiting for it."""
        places = [place for place, _ in reversed(Counter(heartbeat.place for heartbeat in heartbeats).most_common())]
        ranks = ([rank for rank, heartbeat in enumerate(heartbeats) if heartbeat.place == place] for place in places)
        where = (f"{self._names(some)} at {place}" for some, place in zip(ranks, places[:_MOST_NAMED], strict=False))
        return f"The job made no progress for {self.limits.stall:g} s (timeouts.stall), with {'; '.join(where)}"

    def _names(self, ranks: list[int]) -> str:
        more = [f"{len(ranks) - _MOST_NAMED} more"] if len(ranks) > _MOST_NAMED else []
        return ", ".join([f"rank {rank} on {self.hosts[rank]}" for rank in ranks[:_MOST_NAMED]] + more)

    def _end(self, diagnosis: str) -> None:
        """The main thread may never wake, and may hold any lock, so this takes none."""
        self.diagnosis = diagnosis
        with suppress(OSError):
            os.write(2, f"error: {diagnosis}. The same command resumes from the last finished piece.\n".encode())
        time.sleep(_BEATS_OF_DOUBT * self.interval)  # For the others to read the diagnosis.
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)


def _main_threads_place() -> str:
    """Returns its file and line. The frame is not kept, since it would keep its callers' variables, a teacher too."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
