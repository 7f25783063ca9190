"""Starts the ranks of a job on this machine. They end when their parent does, however it ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from dkd.distributed.signals import handlers_restored, listen, unshield
from dkd.errors import Failure

_LIFELINE = "DKD_LIFELINE"
_SECONDS_TO_SAVE, _SECONDS_AFTER_A_FAILURE = 600, 30
_IF_KILLED = (
    " Linux sends that when memory runs out: try train.accumulation, train.activation_checkpointing and "
    "train.zero_stage=3, or in the cache job a smaller cache.shard_size. `dkd doctor RECIPE` estimates the need."
)


class LocalRanks:
    def __init__(
        self,
        arguments: Sequence[str],
        ranks: int,
        env: Mapping[str, str],
        cwd: Path,
        output: Any = None,
        errors: Any = None,
    ) -> None:
        """Runs `dkd ARGUMENTS` on each rank. `output` and `errors` are as `stdout` and `stderr` in `subprocess`."""
        # While it is bound and not listening, the port is rank 0's to take, and the kernel gives it to no other job.
        self.port = socket.socket()
        self.port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), _LIFELINE: "1"}
        command = [sys.executable, "-m", "dkd", *arguments]
        start = partial(
            subprocess.Popen,
            command,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        self.processes = [start(env={**env, **job, "RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(ranks)]
        self._failed_at: float | None = None

    def exit_code(self) -> int | None:
        """None while they work. Once a rank has failed, the others get a while to say why."""
        codes = [process.poll() for process in self.processes]
        if not any(codes):
            return None if None in codes else 0
        self._failed_at = self._failed_at or time.monotonic()
        is_over = codes[0] is not None or time.monotonic() - self._failed_at > _SECONDS_AFTER_A_FAILURE
        return min(filter(None, codes), key=lambda code: code > 0) if is_over else None

    def close(self) -> None:
        for process in self.processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        self.port.close()


def end_with_parent() -> None:
    """In such a rank, standard input is a pipe that only the parent holds open."""

    def wait() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_LIFELINE, None):
        unshield()
        threading.Thread(target=wait, daemon=True).start()


def is_rank() -> bool:
    return "WORLD_SIZE" in os.environ


def default_ranks() -> int:
    """One for each GPU, or one on the CPU."""
    from dkd.distributed.devices import usable_gpus

    return max(1, usable_gpus())


def with_threads_divided(ranks: int) -> dict[str, str]:
    """This process's environment, for each of so many ranks."""
    import torch

    return {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)), **os.environ}


def launch(ranks: int, arguments: Sequence[str]) -> int:
    """Run `dkd ARGUMENTS` on each rank, pass on any request to stop, and return the job's exit code."""
    patience, requests = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _SECONDS_TO_SAVE)), []

    def pass_on(number: int, _: object) -> None:
        requests.append((number, time.monotonic()))
        for process in job.processes:
            process.send_signal(number)

    with closing(LocalRanks(arguments, ranks, with_threads_divided(ranks), Path.cwd())) as job, handlers_restored():
        listen(pass_on)
        while (code := job.exit_code()) is None and not (requests and time.monotonic() > requests[0][1] + patience):
            time.sleep(0.1)
    if requests and code != 0:
        return 128 + requests[0][0]
    if code and code < 0:
        rank = [process.returncode for process in job.processes].index(code)
        hint = _IF_KILLED if -code == signal.SIGKILL else ""
        raise Failure(f"Rank {rank} was ended by {signal.Signals(-code).name}.{hint}")
    return code or 0
