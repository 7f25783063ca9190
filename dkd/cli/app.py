"""Assembles the `dkd` command, and turns a failure into a message and an exit code."""

import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Annotated, Any, NoReturn, TextIO, cast

import typer
from typer.core import TyperGroup

from dkd import __version__
from dkd.cli import caches, cluster, data, doctor, evaluate, export, recipes, review, stages, sweeps
from dkd.cli.plugins import load_plugins
from dkd.commands.output import is_main_process
from dkd.commands.plugin import Commands
from dkd.commands.ranks import current_arguments
from dkd.errors import Failure, UserError
from dkd.launch.local import end_with_parent
from dkd.reporting.progress import LastingStream, start_logging

_SECONDS_FOR_THE_FIRST_RANK = 10


class _RootGroup(TyperGroup):
    """Remembers the arguments of the command, so that `start_ranks` can run it again."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        current_arguments.set(tuple(args))
        return super().parse_args(ctx, args)


app = typer.Typer(cls=_RootGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
score_app = typer.Typer(no_args_is_help=True, help="Score predictions against references.")
for module in (stages, caches, sweeps, cluster, review, evaluate, export, doctor):
    app.add_typer(module.app)
app.add_typer(score_app, name="score")
app.add_typer(data.app, name="data")
app.add_typer(recipes.app, name="recipes")

plugins = load_plugins(Commands(main=app, data=data.app, score=score_app))
for task_commands in plugins.commands.values():
    app.add_typer(task_commands.main)
    data.app.add_typer(task_commands.data)
    score_app.add_typer(task_commands.score)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Distributed knowledge distillation: run the teacher once, and train many students."""
    context.obj = plugins
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Or each forked loader worker says that it is off.
    start_logging(speak=is_main_process())


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs `dkd` with these arguments, or else with those of this process, and exits."""
    end_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Results are UTF-8 like the files, whatever a node's locale is.

    with redirect_stderr(cast(TextIO, LastingStream(sys.stderr))):
        if is_main_process():
            for warning in plugins.warnings:
                print(f"warning: {warning}", file=sys.stderr)
        try:
            app(arguments, prog_name="dkd")
        except Failure as failure:
            _exit_with(failure)
        except OSError as error:
            message = f"{error.strerror or error}. Check the path, its permissions and the free space."
            if error.filename:
                message = f"{error.filename}: {message}"
            _exit_with(UserError(message))


def _exit_with(failure: Failure) -> NoReturn:
    """Prints a failure and exits with its code.

    Ranks usually fail together. The first on each machine says why, and the others wait for the launcher to end them.
    A rank that is still alive after that wait reports its failure too, unless every rank has the same failure.
    """
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        if failure.is_shared:
            sys.exit(failure.exit_code)
    print(f"{failure.label}: {failure}", file=sys.stderr)
    sys.exit(failure.exit_code)
