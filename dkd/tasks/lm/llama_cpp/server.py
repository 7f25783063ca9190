"""Runs llama.cpp's `llama-server` on loopback, for as long as one GGUF file is in use."""

import ctypes
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from dkd.api import Progress, UserError

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.02
_LOG_LINES_SHOWN = 5
_PR_SET_PDEATHSIG = 1
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
"""Opens addresses with no proxy, since a proxy from the environment could not reach this machine's loopback."""


class MalformedReply(UserError):
    """Raised when the model has written bytes that are not UTF-8, for which the server gives an error and no reply."""


class LlamaServer:
    """A `llama-server` process that has loaded a model. Use it in a `with` block, or it ends when it is dropped.

    `options` are further arguments of the program. By default it is found on the PATH, and takes a free port. Every
    user of the machine can reach loopback, so the server answers only to a random `key`, unless `needs_key` is False.
    """

    def __init__(
        self,
        model: Path,
        options: Sequence[object] = (),
        *,
        port: int | None = None,
        program: str | None = None,
        needs_key: bool = True,
    ) -> None:
        program = program or shutil.which("llama-server")
        if not program:
            raise UserError(f"{model} needs llama.cpp to run it. Install that, with `llama-server` on the PATH.")

        self.model = model
        self.port = port or _free_port()
        self.url = f"http://{_HOST}:{self.port}"
        self.key = secrets.token_hex() if needs_key else ""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `_end` closes it.

        command = [program, "--model", model, "--host", _HOST, "--port", self.port, "--offline", *options]
        self.process = subprocess.Popen(
            [str(part) for part in command],
            env=os.environ | {"LLAMA_API_KEY": self.key},  # Other users could read it in a command line.
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            preexec_fn=_end_with_parent(),
        )
        self._finalizer = weakref.finalize(self, _end, self.process, self._log)
        try:
            self._wait_until_loaded()
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends the server at once, even in the middle of a request."""
        self._finalizer()

    def post(self, path: str, **body: Any) -> Any:
        """Sends a JSON request to an endpoint, such as `/completion`, and returns the parsed answer."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with _DIRECT.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            reason = error.read().decode(errors="replace")
            error_class = MalformedReply if "Failed to parse input" in reason else UserError
            raise error_class(f"llama-server refused a request to {self.model}: {reason}") from None
        except OSError:
            raise self._failure() from None

    def _wait_until_loaded(self) -> None:
        while self.process.poll() is None:
            # The server refuses connections at first, and then answers with an error until it has loaded the model.
            with suppress(OSError), _DIRECT.open(f"{self.url}/health", timeout=1):
                return
            Progress.moved()
            time.sleep(_POLL_SECONDS)
        raise self._failure()

    def _failure(self) -> UserError:
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return UserError("\n".join([f"llama-server could not run {self.model}. Its log ends:", *last_lines]))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]


def _end_with_parent() -> Callable[[], object] | None:
    """Returns the call with which a new process asks Linux to kill it if this one is killed.

    Linux goes by the thread that started the process, so only the main thread may ask.
    """
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)


def _end(process: subprocess.Popen[bytes], log: Any) -> None:
    process.kill()  # It has nothing to save, and it may outlive a TERM while it has a request.
    process.wait()
    log.close()
