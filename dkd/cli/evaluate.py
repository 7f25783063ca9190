"""The command that scores a trained student again."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.commands.options import AsJson, Overrides
from dkd.commands.output import describe_evaluation, report, stdout_to_stderr

app = typer.Typer()


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    overrides: Overrides = None,
    split: Annotated[list[str] | None, typer.Option(help="Only this split of the corpus; may be repeated.")] = None,
    out: Annotated[Path | None, typer.Option(help="For the predictions and scores. Default: RUN/evaluation.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score an exported student again, or on other test sets. The run's own results stay as they are."""
    from dkd.distributed.ranks import join
    from dkd.training.rescoring import rescore

    with stdout_to_stderr():
        results = rescore(run, overrides or [], split or [], out or run / "evaluation", join())
    report(results, as_json, describe_evaluation)
