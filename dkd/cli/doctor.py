"""The command that checks a machine."""

from collections.abc import Iterator
from typing import Annotated

import typer

from dkd.commands.options import AsJson, Overrides, RecipeName
from dkd.commands.output import Result, report, stdout_to_stderr

app = typer.Typer()


@app.command()
def doctor(
    recipe: RecipeName = "",
    overrides: Overrides = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="Of all nodes, for the estimate of memory.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the devices, memory, compiler, DeepSpeed, disk, models, data, scores and tracking. Exits 1 on a fault."""
    from dkd.launch.doctor import FAILED, FILES, INPUTS, MEMORY, examine
    from dkd.sdk.registry import load_task

    with stdout_to_stderr():
        if recipe:
            checks = examine(load_task(recipe, overrides or []), ranks)
        else:
            checks = examine(load_task("translation/smoke", ["train.precision=auto"]))
            del checks[INPUTS], checks[FILES], checks[MEMORY]
    report({name: check._asdict() for name, check in checks.items()}, as_json, _describe)
    raise typer.Exit(int(any(check.status == FAILED for check in checks.values())))


def _describe(checks: Result) -> Iterator[str]:
    for name, check in checks.items():
        yield f"{check['status']:<8}{name}: {check['found']} {check['remedy']}".rstrip()
