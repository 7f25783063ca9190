"""Times programs in turns. Each is started once, and is suspended while it is another's turn.

A slow minute of the machine therefore falls on all sides alike, and the programs need know nothing of the benchmark.
"""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

CORES = sorted(os.sched_getaffinity(0))
_POLL_SECONDS = 0.01
_SECONDS_TO_HANG = 300
_LOG_CHARACTERS_IN_AN_ERROR = 3000


@dataclass
class Side:
    """A program to time, and its timings. Its work comes in pieces, such as a step, some steps or a shard."""

    name: str
    command: Sequence[object]
    log: Path
    finished_pieces: Callable[[], list[float]]
    """Returns the amount of work in each piece that the program has finished so far."""
    pieces_a_turn: int = 1
    cores: Sequence[int] = tuple(CORES[:1])
    environment: dict[str, str] = field(default_factory=dict)
    must_end: bool = False
    """Whether the program makes something that is needed later, so that it must not be killed after its last turn."""

    rates: list[float] = field(default_factory=list)
    """The work a second, in each turn."""
    turn_ends: list[int] = field(default_factory=list)
    """The number of finished pieces at the end of each turn."""
    seconds_to_first_piece: float = 0


def pieces_in_log(log: Path) -> list[float]:
    """Returns the pieces of a side that prints `done: WORK` after each of them."""
    whole_lines = log.read_text().split("\n")[:-1]  # The last line may still be being written.
    return [int(line.removeprefix("done: ")) for line in whole_lines if line.startswith("done: ")]


def take_turns(sides: Sequence[Side], rounds: int, seconds_a_slice: float = math.inf) -> None:
    """Warms each side up, and then gives each a turn in every round. The timings go into the sides.

    With short slices the turns of a round overlap, so that even a slow second of the machine falls on all sides alike.
    """
    with ExitStack() as stack:
        programs = [stack.enter_context(_warmed_up(side)) for side in sides]
        for round_index in range(rounds):
            order = programs if round_index % 2 == 0 else programs[::-1]
            turns = [program.take_turn(seconds_a_slice) for program in order]
            while turns:
                # This runs one slice of each turn, and keeps the turns that have more.
                turns = [turn for turn in turns if next(turn, False)]

        for program in programs:
            if program.side.must_end:
                program.finish()


class _Program:
    """A side's running process, with its descendants."""

    def __init__(self, side: Side, process: psutil.Popen) -> None:
        self.side = side
        self.process = process
        self.family = [process]

    def wait_for(self, num_pieces: int, max_seconds: float = math.inf) -> list[float]:
        """Returns the finished pieces, once there are `num_pieces` of them or `max_seconds` have passed."""
        start_time = time.monotonic()
        while True:
            elapsed = time.monotonic() - start_time
            if elapsed >= _SECONDS_TO_HANG:
                raise self._hang_error()

            has_ended = self.process.poll() is not None  # It is asked first, so that its last piece is not missed.
            pieces = self.side.finished_pieces()
            if len(pieces) >= num_pieces or elapsed >= max_seconds:
                return pieces
            if has_ended:
                raise self._exit_error()
            time.sleep(_POLL_SECONDS)

    def take_turn(self, seconds_a_slice: float) -> Iterator[bool]:
        """Runs the program for one turn, and records its rate. It yields True after each slice but the last."""
        side = self.side
        pieces_before = len(side.finished_pieces())
        pieces_at_end = pieces_before + side.pieces_a_turn
        seconds = 0.0
        while True:
            start_time = time.perf_counter()
            self.signal(psutil.Process.resume)
            pieces = self.wait_for(pieces_at_end, seconds_a_slice)
            self.signal(psutil.Process.suspend)
            seconds += time.perf_counter() - start_time

            if len(pieces) >= pieces_at_end:
                break
            if seconds > _SECONDS_TO_HANG:
                raise self._hang_error()
            yield True

        side.rates.append(sum(pieces[pieces_before:]) / seconds)
        side.turn_ends.append(len(pieces))
        print(f"{side.name}: {side.rates[-1]:,.1f} a second", file=sys.stderr)

    def finish(self) -> None:
        """Lets the program run to its end."""
        self.signal(psutil.Process.resume)
        if self.process.wait():
            raise self._exit_error()

    def find_family(self) -> None:
        """Looks the descendants up. That is too slow to do at every signal."""
        with suppress(psutil.NoSuchProcess):
            self.family = [self.process, *self.process.children(recursive=True)]

    def signal(self, send: Callable[[psutil.Process], None]) -> None:
        for member in self.family:
            with suppress(psutil.NoSuchProcess):
                send(member)

    def _hang_error(self) -> SystemExit:
        return self._error(f"hung for {_SECONDS_TO_HANG} s")

    def _exit_error(self) -> SystemExit:
        return self._error(f"ended early, with code {self.process.returncode}")

    def _error(self, cause: str) -> SystemExit:
        end_of_log = self.side.log.read_text()[-_LOG_CHARACTERS_IN_AN_ERROR:]
        return SystemExit(f"{end_of_log}\n{self.side.name} {cause}.")


@contextmanager
def _warmed_up(side: Side) -> Iterator[_Program]:
    """Starts a side, and suspends it after one turn that is not timed. It is killed when the block ends."""
    print(f"Starting {side.name}.", file=sys.stderr)
    command = ["taskset", "--cpu-list", ",".join(map(str, side.cores)), *map(str, side.command)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | side.environment

    start_time = time.perf_counter()
    with side.log.open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=side.log.parent)
    program = _Program(side, process)
    try:
        program.wait_for(1)
        side.seconds_to_first_piece = time.perf_counter() - start_time
        program.find_family()
        program.wait_for(side.pieces_a_turn)
        program.signal(psutil.Process.suspend)
        yield program
    finally:
        program.find_family()
        program.signal(psutil.Process.kill)
        process.wait()
