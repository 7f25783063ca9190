"""Lets a command run itself again on several ranks of this machine."""

import sys
from collections.abc import Sequence
from contextvars import ContextVar

current_arguments: ContextVar[Sequence[str]] = ContextVar("current_arguments")
"""The arguments of the running `dkd` command. They are not `sys.argv` when a script calls dkd's `main`."""


def start_ranks(num_ranks: int | None, arguments: Sequence[str] | None = None) -> None:
    """Runs the current command on several ranks of this machine, waits for them, and exits with their exit code.

    The function returns only in a process that should do the work itself: when a single rank is wanted, or when
    this process is already a rank. Each rank runs the command from its start, so whatever precedes this call runs
    once in the parent and again on every rank.

    Args:
        num_ranks: The value of `RanksOption`. None means one rank for each GPU, or one rank on the CPU.
        arguments: The arguments of `dkd` on the ranks, if they should differ from those of the current command.
    """
    from dkd.launch import local

    if local.is_rank():
        return
    num_ranks = num_ranks or local.default_ranks()
    if num_ranks > 1:
        sys.exit(local.launch(num_ranks, arguments or current_arguments.get()))
