"""The command that checks a machine."""

from typing import Annotated

import typer

from dkd.cli.arguments import OverridesArgument, RecipeArgument
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result, stdout_to_stderr

app = typer.Typer()


@app.command()
def doctor(
    recipe: RecipeArgument = "",
    overrides: OverridesArgument = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="The number of ranks on all nodes together, for the estimate of memory.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the devices, memory, compiler, DeepSpeed, disk, models, data, scores and tracking. Exits 1 on a fault."""
    from dkd.launch.doctor import FAILED, diagnose_machine, diagnose_recipe
    from dkd.sdk.registry import load_task

    with stdout_to_stderr():
        diagnoses = diagnose_recipe(load_task(recipe, overrides or []), ranks) if recipe else diagnose_machine()

    result = {}
    lines = []
    for name, diagnosis in diagnoses.items():
        result[name] = diagnosis._asdict()
        lines.append(f"{diagnosis.status:<8}{name}: {diagnosis.found} {diagnosis.remedy}".rstrip())
    print_result(result, "\n".join(lines), as_json=as_json)

    if any(diagnosis.status == FAILED for diagnosis in diagnoses.values()):
        raise typer.Exit(1)
