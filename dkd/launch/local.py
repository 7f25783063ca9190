"""Starts the ranks of a job on this machine. They end when their parent does, however it ends."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from dkd.distributed.signals import handlers_restored, set_stop_handler, unshield
from dkd.errors import Failure

_STDIN_IS_LIFELINE = "DKD_LIFELINE"
"""The environment variable that tells a rank to end when its standard input closes."""
_SECONDS_TO_SAVE = 600
_SECONDS_AFTER_A_FAILURE = 30
_OUT_OF_MEMORY_HINT = (
    " Linux sends that when memory runs out: try train.accumulation, train.activation_checkpointing and "
    "train.zero_stage=3, or in the cache job a smaller cache.shard_size. `dkd doctor RECIPE` estimates the need."
)


class LocalRanks:
    """The processes that run `dkd ARGUMENTS` as the ranks of one job. `stdout` and `stderr` are as in `subprocess`."""

    def __init__(
        self,
        arguments: Sequence[str],
        num_ranks: int,
        env: Mapping[str, str],
        cwd: Path,
        stdout: IO[bytes] | int | None = None,
        stderr: IO[bytes] | int | None = None,
    ) -> None:
        # While a port is bound and not listening, rank 0 can take it, and the kernel gives it to no other job.
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))

        job_env = {
            **env,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._port_reservation.getsockname()[1]),
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(num_ranks),
            "LOCAL_WORLD_SIZE": str(num_ranks),
            _STDIN_IS_LIFELINE: "1",
        }
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-m", "dkd", *arguments],
                env=job_env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            for rank in range(num_ranks)
        ]
        self._first_failure_time: float | None = None

    def exit_code(self) -> int | None:
        """Returns the job's exit code, or None while it runs. The code is -N if the signal N ended a rank.

        Once a rank has failed, rank 0 gets some time to say why.
        """
        codes = [process.poll() for process in self.processes]  # A rank that still runs has None.
        failure_codes = [code for code in codes if code]
        if not failure_codes:
            return None if None in codes else 0

        if self._first_failure_time is None:
            self._first_failure_time = time.monotonic()
        is_rank_0_running = codes[0] is None
        if is_rank_0_running and time.monotonic() - self._first_failure_time <= _SECONDS_AFTER_A_FAILURE:
            return None

        # A rank that a signal ended is the likely cause of the others' errors.
        signal_codes = [code for code in failure_codes if code < 0]
        return (signal_codes or failure_codes)[0]

    def close(self) -> None:
        """Kills the ranks that still run, with their children, and waits for them."""
        for process in self.processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        self._port_reservation.close()


def end_with_parent() -> None:
    """Makes a rank that `LocalRanks` started end when its parent does. In any other process it does nothing.

    Such a rank's standard input is a pipe that only the parent holds open, so it closes even if the parent is killed.
    """

    def kill_group_when_stdin_closes() -> None:
        os.read(0, 1)  # Nothing is ever written, so this returns only when the pipe closes.
        os.killpg(0, signal.SIGKILL)  # 0 is this process's own group, which includes its children.

    if os.environ.pop(_STDIN_IS_LIFELINE, None):
        unshield()
        threading.Thread(target=kill_group_when_stdin_closes, daemon=True).start()


def is_rank() -> bool:
    """Returns whether a launcher, dkd's own or another, started this process as a rank."""
    return "WORLD_SIZE" in os.environ


def default_ranks() -> int:
    """Returns the number of GPUs on this machine, or 1 if it has none."""
    from dkd.distributed.devices import usable_gpus

    return max(1, usable_gpus())


def rank_environment(num_ranks: int) -> dict[str, str]:
    """Returns this process's environment, with its threads divided among the ranks unless OMP_NUM_THREADS is set."""
    import torch

    threads_per_rank = max(1, torch.get_num_threads() // num_ranks)
    return {"OMP_NUM_THREADS": str(threads_per_rank), **os.environ}


def launch(num_ranks: int, arguments: Sequence[str]) -> int:
    """Runs `dkd ARGUMENTS` on each rank, passes on any request to stop, and returns the job's exit code."""
    seconds_to_save = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _SECONDS_TO_SAVE))
    # The first request to stop is kept here, and starts the time that the ranks have to save.
    stop_signal = 0
    deadline = math.inf

    def forward_signal(signal_number: int, _frame: object) -> None:
        nonlocal stop_signal, deadline
        if not stop_signal:
            stop_signal = signal_number
            deadline = time.monotonic() + seconds_to_save
        for process in job.processes:
            process.send_signal(signal_number)

    job = LocalRanks(arguments, num_ranks, rank_environment(num_ranks), Path.cwd())
    with closing(job), handlers_restored():
        set_stop_handler(forward_signal)
        exit_code = job.exit_code()
        while exit_code is None and time.monotonic() <= deadline:
            time.sleep(0.1)
            exit_code = job.exit_code()

    if stop_signal and exit_code != 0:
        return 128 + stop_signal  # This is how a shell reports a process that a signal ended.
    if exit_code is not None and exit_code < 0:
        rank = [process.returncode for process in job.processes].index(exit_code)
        fatal_signal = signal.Signals(-exit_code)
        hint = _OUT_OF_MEMORY_HINT if fatal_signal == signal.SIGKILL else ""
        raise Failure(f"Rank {rank} was ended by {fatal_signal.name}.{hint}")
    return exit_code or 0
