"""The arguments and options that several of dkd's own commands take."""

from typing import Annotated

import typer

RecipeArgument = Annotated[
    str,
    typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe from `dkd recipes list`."),
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as train.lr=3e-4."),
]
OnOption = Annotated[
    str | None,
    typer.Option(
        "--on", metavar="RUN|RECIPE", help="Whose data to score a model on. Default: the run that it came from."
    ),
]
FetchFlag = Annotated[bool, typer.Option("--fetch", help="Download a hub model that is not on this machine.")]
