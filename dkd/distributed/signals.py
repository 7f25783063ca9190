"""Handles the signals that ask dkd to stop, and shields child processes from them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
IGNORES_HANGUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
"""This is true if the process started with SIGHUP ignored, as under `nohup`."""


def set_stop_handler(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    """Sets the handler of every signal that asks for a stop. A process under `nohup` goes on ignoring SIGHUP."""
    for signum in SIGNALS:
        if signum == signal.SIGHUP and IGNORES_HANGUP:
            continue
        signal.signal(signum, handler)


@contextmanager
def handlers_restored() -> Iterator[None]:
    """Puts the present signal handlers back when the block ends."""
    handlers = {signum: signal.getsignal(signum) for signum in SIGNALS}
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)


@contextmanager
def shielded_children() -> Iterator[None]:
    """Blocks the stop signals in every process that is started in the block.

    Terminals, launchers and Slurm signal a process's children too. But to stop cleanly, a rank still needs its loader,
    and a sweep still needs Ray.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def unshield() -> None:
    """Unblocks the stop signals. A descendant of a shielded child needs this, because it inherits the shield."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def obey_parent() -> None:
    """Makes a shielded child exit at a stop signal from its parent, while it ignores those from anyone else."""

    def exit_at_signal_from_parent() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_at_signal_from_parent, daemon=True).start()
