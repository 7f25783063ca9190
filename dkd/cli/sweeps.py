"""The commands that run a sweep."""

import os
import shlex
from typing import Annotated

import typer

from dkd.cli.formatting import tracking_lines
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result, stdout_to_stderr

app = typer.Typer()

SweepArgument = Annotated[
    str, typer.Argument(metavar="SWEEP", help="A YAML file, or the name of a shipped sweep such as sweeps/smoke.")
]


@app.command("sweep")
def sweep_command(
    name: SweepArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the sweep or to its recipe.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            envvar="RAY_ADDRESS",
            help="The Ray cluster to use, as HOST:PORT or auto. Default: start one on this machine.",
        ),
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the trials that failed again.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a student for each of many settings, from one cache, and rank them. Resumes an earlier sweep."""
    _run_and_print(name, overrides or [], address, retry_failed=retry_failed, nodes=1, as_json=as_json)


@app.command(hidden=True)
def sweep_node(name: SweepArgument, retry_failed: bool = False) -> None:
    """Run Ray on this node, and the sweep too on the first. The job of `dkd submit SWEEP` runs this on each node."""
    from dkd.launch.ray_cluster import run_on_slurm_node

    with run_on_slurm_node() as address:
        if address:
            nodes = int(os.environ["SLURM_NNODES"])
            _run_and_print(name, [], address, retry_failed=retry_failed, nodes=nodes, as_json=False)


def _run_and_print(
    name: str, overrides: list[str], address: str | None, *, retry_failed: bool, nodes: int, as_json: bool
) -> None:
    from dkd.review.analysis import analyze_sweep
    from dkd.review.report import REPORT
    from dkd.runs.folder import ANALYSIS
    from dkd.sweeps.driver import run_sweep
    from dkd.sweeps.ranking import ranking_table
    from dkd.sweeps.sweep import Sweep

    sweep = Sweep.load(name, overrides)
    with stdout_to_stderr():
        results = run_sweep(sweep, address, retry_failed=retry_failed, nodes=nodes, analyze=analyze_sweep)

    folder = sweep.plan.output
    lines = [
        ranking_table(results).text(),
        "",
        f"The report is {folder / ANALYSIS / REPORT}",
        f"To train the best setting: {shlex.join(['dkd', 'train', results['best']])}",
        *tracking_lines(sweep.base.recipe.tracking, folder),
    ]
    print_result(results, "\n".join(lines), as_json=as_json)
