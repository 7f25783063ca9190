"""The `dkd` command, and how a failure becomes a message and an exit code."""

import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Annotated, Any, TextIO, cast

import typer
from typer.core import TyperGroup

from dkd import __version__
from dkd.cli import cluster, data, doctor, evaluate, recipes, review, stages, sweeps
from dkd.commands.plugin import installed_commands
from dkd.commands.ranks import current_arguments
from dkd.errors import Failure, UserError
from dkd.launch.local import end_with_parent
from dkd.reporting.progress import LastingStream, start_logging

_SECONDS_FOR_THE_FIRST_RANK = 10


class _RootGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        current_arguments.set(tuple(args))
        return super().parse_args(ctx, args)


app = typer.Typer(cls=_RootGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(stages.app)
app.add_typer(sweeps.app)
app.add_typer(cluster.app)
app.add_typer(review.app)
app.add_typer(evaluate.app)
app.add_typer(doctor.app)

score = typer.Typer(no_args_is_help=True, help="Score predictions against references.")
for task_commands in installed_commands().values():
    app.add_typer(task_commands.main)
    data.app.add_typer(task_commands.data)
    score.add_typer(task_commands.score)

app.add_typer(score, name="score")
app.add_typer(data.app, name="data")
app.add_typer(recipes.app, name="recipes")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Distributed knowledge distillation: run the teacher once, train many students."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Or each forked loader worker says that it is off.
    start_logging(speak=os.environ.get("RANK", "0") == "0")


def main(arguments: Sequence[str] | None = None) -> None:
    end_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8 like the files, whatever a node's locale is.
        sys.stdout.reconfigure(encoding="utf-8")
    with redirect_stderr(cast(TextIO, LastingStream(sys.stderr))):
        _run(arguments)


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, prog_name="dkd")
    except Failure as failure:
        _fail(failure)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(UserError(f"{place}{error.strerror or error}. Check the path, its permissions and the free space."))


def _fail(failure: Failure) -> None:
    # Ranks fail together. The first on each machine says why, and the launcher then ends the others.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        if failure.is_shared:
            sys.exit(failure.exit_code)
    print(f"{failure.label}: {failure}", file=sys.stderr)
    sys.exit(failure.exit_code)
