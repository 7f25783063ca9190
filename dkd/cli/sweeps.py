"""The commands that run a sweep."""

import os
import shlex
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from dkd.commands.options import AsJson
from dkd.commands.output import Result, describe_tracking, report, stdout_to_stderr

if TYPE_CHECKING:
    from dkd.sweeps.sweep import Sweep

app = typer.Typer()
SweepName = Annotated[str, typer.Argument(metavar="SWEEP", help="A YAML file, or a shipped one such as sweeps/smoke.")]


@app.command()
def sweep(
    name: SweepName,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the sweep or its recipe.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(envvar="RAY_ADDRESS", help="A Ray cluster, as HOST:PORT or auto. Default: start one here."),
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the trials that failed again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a student for each of many settings, from one cache, and rank them. Resumes an earlier sweep."""
    _sweep(name, overrides or [], address, retry_failed=retry_failed, nodes=1, as_json=as_json)


@app.command(hidden=True)
def sweep_node(name: SweepName, retry_failed: bool = False) -> None:
    """What the job of `dkd submit SWEEP` runs on each node."""
    from dkd.launch.ray_cluster import on_this_node

    with on_this_node() as address:
        if address:
            _sweep(name, [], address, retry_failed=retry_failed, nodes=int(os.environ["SLURM_NNODES"]), as_json=False)


def _sweep(
    name: str, overrides: list[str], address: str | None, *, retry_failed: bool, nodes: int, as_json: bool
) -> None:
    from dkd.review.analysis import analyze_sweep
    from dkd.sweeps.driver import run_sweep
    from dkd.sweeps.sweep import Sweep

    sweep = Sweep.load(name, overrides)
    with stdout_to_stderr():
        results = run_sweep(sweep, address, retry_failed=retry_failed, nodes=nodes, analyze=analyze_sweep)
    report(results, as_json, partial(_describe, sweep))


def _describe(sweep: "Sweep", results: Result) -> Iterator[str]:
    from dkd.review.report import REPORT
    from dkd.runs.folder import ANALYSIS
    from dkd.sweeps.ranking import ranking_table

    yield ranking_table(results).text()
    yield f"\nThe report is {sweep.plan.output / ANALYSIS / REPORT}"
    yield f"To train the best setting: {shlex.join(['dkd', 'train', results['best']])}"
    yield from describe_tracking(sweep.base.recipe.tracking, sweep.plan.output)
