"""The commands that review finished runs and sweeps."""

import os
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dkd.cli.arguments import FetchFlag, OnOption
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result, stdout_to_stderr

app = typer.Typer()


class TableFormat(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"
    JSON = "json"


@app.command()
def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SYSTEM... [KEY=VALUE]...",
            help="Runs, sweeps, hub models, model folders, or files of predictions. The first is the baseline.",
        ),
    ],
    splits: Annotated[
        list[str] | None,
        typer.Option("--split", help="Compare on this split only. May be repeated. Default: the test sets."),
    ] = None,
    table_format: Annotated[
        TableFormat, typer.Option("--format", help="The format in which to print the table.")
    ] = TableFormat.TEXT,
    by_name: Annotated[
        bool, typer.Option("--by-name", help="Make one row of NAME-seed1, NAME-seed2..., even if their recipes differ.")
    ] = False,
    with_teacher: Annotated[
        bool, typer.Option("--teacher", help="Add the runs' teacher as the baseline, from its stored predictions.")
    ] = False,
    on: OnOption = None,
    may_download: FetchFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Put runs and models side by side, with seeds grouped, and test each one's difference from the first."""
    from dkd.review import comparison, score_tables
    from dkd.review.outside import load_systems

    names, overrides = _split_names_and_overrides(arguments)
    with stdout_to_stderr():
        systems = load_systems(names, overrides, splits or [], on, with_teacher=with_teacher, may_download=may_download)
        result = comparison.compare(systems, splits or [], by_name)
    if as_json or table_format == TableFormat.JSON:
        print_result(result, as_json=True)
    else:
        print_result(result, score_tables.format_comparison(result, table_format), as_json=False)


@app.command()
def analyze(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN [OTHER]... [KEY=VALUE]...",
            help="The folder of a sweep, or that of a run and of other runs to show beside it.",
        ),
    ],
    split: Annotated[str | None, typer.Option(help="The split to analyze. Default: the first test set.")] = None,
    limit: Annotated[
        int, typer.Option(min=1, help="The most records that a student predicts again for the report.")
    ] = 200,
    as_json: JsonFlag = False,
) -> None:
    """Write figures and one HTML report into the folder's `analysis/`, and log them to MLflow."""
    from dkd.review import analysis

    paths, overrides = _split_paths_and_overrides(arguments)
    result = analysis.analyze(paths, overrides, split, limit)
    print_result(result, result["report"], as_json=as_json)


@app.command()
def ui(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FOLDER]... [tracking.uri=URI]", help="Folders whose runs and sweeps are first copied into MLflow."
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to serve on. Default: 5000, or else any free one.")
    ] = None,
) -> None:
    """Open MLflow on this machine's loopback, with a new password, on the store that the runs use."""
    from dkd.review import stores, viewer

    folders, overrides = _split_paths_and_overrides(arguments or [])
    store = stores.import_folders(folders, overrides)
    if store.name.startswith(("http://", "https://")):
        print(store.name)  # The store is a server, which has its own UI.
        return

    # The address and the password are printed while the server runs, so the real stdout is kept for them.
    with os.fdopen(os.dup(1), "w") as real_stdout, stdout_to_stderr():
        viewer.serve(store, port, partial(print, file=real_stdout, flush=True))


def _split_names_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Sorts arguments into names and overrides. One that exists is a name, since a folder may be called `nst=2`."""
    names = []
    overrides = []
    for argument in arguments:
        if "=" in argument and not Path(argument).exists():
            overrides.append(argument)
        else:
            names.append(argument)
    return names, overrides


def _split_paths_and_overrides(arguments: list[str]) -> tuple[list[Path], list[str]]:
    names, overrides = _split_names_and_overrides(arguments)
    return [Path(name) for name in names], overrides
