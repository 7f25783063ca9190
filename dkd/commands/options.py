"""Arguments that several commands share."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe such as translation/smoke.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as train.lr=3e-4.")
]
RankCount = Annotated[
    int | None, typer.Option("--ranks", min=1, help="Processes on this machine. Default: one a GPU, or one.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def start_ranks(count: int | None, arguments: Sequence[str]) -> None:
    """If `--ranks` asks for several, run `dkd ARGUMENTS` on them and exit. Returns in a process that is to work."""
    from dkd.launch import local

    if not local.is_rank() and (ranks := count or local.default_ranks()) > 1:
        sys.exit(local.launch(ranks, arguments))
