"""Times programs in turns. Each is started once, and is suspended while it is another's turn.

So a slow minute of the machine falls on all sides alike, and the programs need know nothing of the benchmark.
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
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_HANG = 0.01, 300


@dataclass
class Side:
    name: str
    command: Sequence[object]
    log: Path
    done: Callable[[], list[float]]
    """The work in each piece that it has finished: a step, some steps or a shard."""
    pieces_a_turn: int = 1
    cores: Sequence[int] = tuple(CORES[:1])
    environment: dict[str, str] = field(default_factory=dict)
    must_end: bool = False
    """It makes something that is needed later, so it is not killed after its last turn."""

    rates: list[float] = field(default_factory=list)
    """Work a second, in each turn."""
    turn_ends: list[int] = field(default_factory=list)
    """How many pieces were done after each."""
    seconds_to_first_piece: float = 0


def done_lines(log: Path) -> list[float]:
    """For a side that prints `done: WORK` after each piece. Its last line may not be whole yet."""
    lines = log.read_text().split("\n")[:-1]
    return [int(line.removeprefix("done: ")) for line in lines if line.startswith("done: ")]


def take_turns(sides: Sequence[Side], rounds: int, seconds_a_slice: float = math.inf) -> None:
    """A side's first turn warms it up, and does not count.

    In short slices, the turns of a round overlap, so that a slow second of the machine falls on all sides alike too.
    """
    with ExitStack() as stack:
        programs = [stack.enter_context(_warmed_up(side)) for side in sides]
        for number in range(rounds):
            turns = [program.take_turn(seconds_a_slice) for program in programs[:: -1 if number % 2 else 1]]
            while turns:
                turns = [turn for turn in turns if next(turn, False)]
        for program in programs:
            if program.side.must_end:
                program.finish()


class _Program:
    def __init__(self, side: Side, process: psutil.Popen) -> None:
        self.side, self.process, self.family = side, process, [process]

    def wait_for(self, pieces: int, seconds: float = math.inf) -> list[float]:
        """Returns the pieces that are done, once there are so many or the seconds are over."""
        started = time.monotonic()
        while (waited := time.monotonic() - started) < _SECONDS_TO_HANG:
            has_ended = self.process.poll() is not None
            if len(done := self.side.done()) >= pieces or waited >= seconds:
                return done
            if has_ended:
                raise self._failure()
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        raise self._failure(f"hung for {_SECONDS_TO_HANG} s")

    def take_turn(self, seconds_a_slice: float) -> Iterator[bool]:
        """Yields True after each slice but the last."""
        side, before, seconds = self.side, len(self.side.done()), 0.0
        while True:
            started = time.perf_counter()
            self.signal(psutil.Process.resume)
            done = self.wait_for(before + side.pieces_a_turn, seconds_a_slice)
            self.signal(psutil.Process.suspend)
            seconds += time.perf_counter() - started
            if len(done) >= before + side.pieces_a_turn:
                break
            if seconds > _SECONDS_TO_HANG:
                raise self._failure(f"hung for {_SECONDS_TO_HANG} s")
            yield True
        side.rates.append(sum(done[before:]) / seconds)
        side.turn_ends.append(len(done))
        print(f"{side.name}: {side.rates[-1]:,.1f} a second", file=sys.stderr)

    def finish(self) -> None:
        self.signal(psutil.Process.resume)
        if self.process.wait():
            raise self._failure()

    def find_family(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.family = [self.process, *self.process.children(recursive=True)]

    def signal(self, send: Callable[[psutil.Process], None]) -> None:
        for member in self.family:
            with suppress(psutil.NoSuchProcess):
                send(member)

    def _failure(self, how: str = "") -> SystemExit:
        said = self.side.log.read_text()[-3000:]
        how = how or f"ended early, with code {self.process.returncode}"
        return SystemExit(f"{said}\n{self.side.name} {how}.")


@contextmanager
def _warmed_up(side: Side) -> Iterator[_Program]:
    print(f"Starting {side.name}.", file=sys.stderr)
    command = ["taskset", "--cpu-list", ",".join(map(str, side.cores)), *map(str, side.command)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | side.environment
    started = time.perf_counter()
    with side.log.open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=side.log.parent)
    program = _Program(side, process)
    try:
        program.wait_for(1)
        side.seconds_to_first_piece = time.perf_counter() - started
        program.find_family()
        program.wait_for(side.pieces_a_turn)
        program.signal(psutil.Process.suspend)
        yield program
    finally:
        program.find_family()
        program.signal(psutil.Process.kill)
        process.wait()
