"""The ranks of a job that a sweep starts. They end when their parent does, however it ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from dkd.signals import unshield

_LIFELINE = "DKD_LIFELINE"


class Children:
    def __init__(
        self, arguments: Sequence[str], ranks: int, env: Mapping[str, str], cwd: Path, log: IO[bytes] | None = None
    ) -> None:
        """Runs `dkd ARGUMENTS` on each rank. Without a `log` they share this process's stderr."""
        # While it is bound and not listening, the port is rank 0's to take, and the kernel gives it to no other job.
        self.port = socket.socket()
        self.port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), _LIFELINE: "1"}
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-m", "dkd", *arguments],
                cwd=cwd,
                env={**env, **job, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=log or subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
            for rank in range(ranks)
        ]

    def exit_code(self) -> int | None:
        """None while they work. The others name a rank that fails, and the first rank's end is the job's."""
        codes = [process.poll() for process in self.processes]
        return codes[0] or (None if None in codes else next(filter(None, codes), 0))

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
