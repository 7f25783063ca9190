"""The signals that ask dkd to stop: who handles them, and which processes are shielded from them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
IGNORES_HANGUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
"""As under `nohup`."""


def listen(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in SIGNALS:
        if not (number == signal.SIGHUP and IGNORES_HANGUP):
            signal.signal(number, handler)


@contextmanager
def handlers_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def shielded_children() -> Iterator[None]:
    """Terminals, launchers and Slurm signal children too, but a rank needs its loader to stop well, and a sweep Ray."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unshield() -> None:
    """For a descendant of a shielded child, which inherits the shield."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def obey_parent(_: int) -> None:
    """For a shielded child, which its parent must still be able to end."""

    def wait() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
