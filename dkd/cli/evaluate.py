"""The command that scores a trained student again, or any other model."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.cli.arguments import FetchFlag, OnOption, OverridesArgument
from dkd.cli.formatting import evaluation_lines
from dkd.commands.options import JsonFlag
from dkd.commands.output import is_main_process, print_result, stdout_to_stderr

app = typer.Typer()


@app.command()
def evaluate(
    run: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A finished run, a hub name, a model's folder, or a converted export."),
    ],
    overrides: OverridesArgument = None,
    on: OnOption = None,
    splits: Annotated[
        list[str] | None, typer.Option("--split", help="Score only this split of the corpus. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder for the predictions and scores. Default: RUN/evaluation, or models/NAME in it."),
    ] = None,
    may_download: FetchFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Score and time a student again, or any other model, on a run's or a recipe's data. No run's results change."""
    from dkd.distributed.ranks import join
    from dkd.runs.folder import RunFolder
    from dkd.training.named_models import is_run, run_of_export
    from dkd.training.outside_models import evaluate_model
    from dkd.training.rescoring import rescore

    folder = run_of_export(Path(run)) or Path(run)
    is_unfinished_run = RunFolder(folder).has_begun() and not is_run(folder)
    with stdout_to_stderr():
        if is_unfinished_run or (is_run(folder) and not on):
            results = rescore(folder, overrides or [], splits or [], out, join())
        else:
            results = evaluate_model(run, on, overrides or [], splits or [], out, join(), may_download=may_download)
    if is_main_process():
        print_result(results, "\n".join(evaluation_lines(results)), as_json=as_json)
