"""The command that scores a trained student again."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.cli.arguments import OverridesArgument
from dkd.cli.formatting import evaluation_lines
from dkd.commands.options import JsonFlag
from dkd.commands.output import is_main_process, print_result, stdout_to_stderr

app = typer.Typer()


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(help="The folder of a finished run.")],
    overrides: OverridesArgument = None,
    splits: Annotated[
        list[str] | None, typer.Option("--split", help="Score only this split of the corpus. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the predictions and scores. Default: RUN/evaluation.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score an exported student again, or on other test sets. The run's own results stay as they are."""
    from dkd.distributed.ranks import join
    from dkd.training.rescoring import rescore

    with stdout_to_stderr():
        results = rescore(run, overrides or [], splits or [], out or run / "evaluation", join())
    if is_main_process():
        print_result(results, "\n".join(evaluation_lines(results)), as_json=as_json)
