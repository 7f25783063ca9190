"""The options that dkd's commands and those of tasks have in common."""

from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
"""The `--json` flag. Declare it as `as_json: JsonFlag = False`, and pass its value to `print_result`."""

RanksOption = Annotated[
    int | None,
    typer.Option(
        "--ranks", min=1, help="The number of processes on this machine. Default: one for each GPU, or one on the CPU."
    ),
]
"""The `--ranks` option. Declare it as `ranks: RanksOption = None`, and pass its value to `start_ranks`."""
