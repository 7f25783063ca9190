"""The commands that review finished runs and sweeps."""

import os
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dkd.commands.options import AsJson
from dkd.commands.output import report, stdout_to_stderr

app = typer.Typer()


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"
    JSON = "json"


def _divided(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """Into paths and overrides. A folder may be called `nst=2`."""
    overrides = [one for one in arguments if "=" in one and not Path(one).exists()]
    return [Path(one) for one in arguments if one not in overrides], overrides


@app.command()
def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [KEY=VALUE]...",
            help="Runs, sweeps, or an outside system's predictions. The first is the baseline.",
        ),
    ],
    split: Annotated[
        list[str] | None, typer.Option(help="Only this split; may be repeated. Default: the tests.")
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="How to print the table.")] = Format.TEXT,
    by_name: Annotated[
        bool, typer.Option("--by-name", help="Make one row of NAME-seed1, NAME-seed2..., even if their recipes differ.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Put runs side by side, with seeds grouped, and test each one's difference from the first."""
    from dkd.review import comparison, score_tables
    from dkd.review.outside import systems

    result = comparison.compare(systems(*_divided(arguments)), split or [], by_name)
    report(result, as_json or form == Format.JSON, lambda _: iter([score_tables.written(result, form)]))


@app.command()
def analyze(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="RUN [OTHER]... [KEY=VALUE]...", help="A sweep, or a run and others to show beside it."),
    ],
    split: Annotated[str | None, typer.Option(help="Default: the first test set.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most images that a student is asked about again.")] = 200,
    as_json: AsJson = False,
) -> None:
    """Write figures and one HTML report into the folder's `analysis/`, and log them to MLflow."""
    from dkd.review import analysis

    result = analysis.analyze(*_divided(arguments), split, limit)
    report(result, as_json, lambda _: iter([result["report"]]))


@app.command()
def ui(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FOLDER]... [tracking.uri=URI]", help="Bring in the runs and sweeps in these folders."),
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or else any free one.")] = None,
) -> None:
    """Open MLflow on this machine's loopback, with a new password, on the store that the runs use."""
    from dkd.review import stores, viewer

    store = stores.bring_in(*_divided(arguments or []))
    if store.name.startswith(("http://", "https://")):
        print(store.name)
    else:
        with os.fdopen(os.dup(1), "w") as stdout, stdout_to_stderr():
            viewer.serve(store, port, partial(print, file=stdout, flush=True))
