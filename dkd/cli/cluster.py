"""The commands for a Slurm cluster."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dkd.cli.arguments import OverridesArgument, RecipeArgument
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result, stdout_to_stderr
from dkd.config.stages import Stage
from dkd.errors import UserError

if TYPE_CHECKING:
    from dkd.launch.slurm import Job

app = typer.Typer()


@app.command()
def submit(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE|SWEEP", help="A YAML file, or the name of a shipped recipe or sweep.")
    ],
    overrides: OverridesArgument = None,
    nodes: Annotated[int, typer.Option(min=1, help="The number of nodes for each job.")] = 1,
    site: Annotated[
        Path | None,
        typer.Option(envvar="DKD_SITE", help="The file of the cluster's settings. Default: ~/.config/dkd/site.yaml."),
    ] = None,
    stages: Annotated[
        list[Stage] | None,
        typer.Option("--stage", help="Submit only this stage, even if it looks finished. May be repeated."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write the scripts, and submit nothing.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Submit only a short job that tries the nodes, and wait for its report.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Download what a recipe or a sweep needs, and submit a Slurm job for each of its unfinished stages."""
    from dkd.config.files import find_recipe, is_sweep, read_settings
    from dkd.launch.site import Site
    from dkd.launch.submit import submit_recipe
    from dkd.sdk.registry import load_task
    from dkd.sweeps.submit import submit_sweep
    from dkd.sweeps.sweep import Sweep

    if is_sweep(read_settings(find_recipe(recipe))):
        if stages:
            raise UserError("--stage is for a recipe. To repair a sweep's cache, submit that stage of its recipe.")
        sweep = Sweep.load(recipe, overrides or [])
        jobs = submit_sweep(sweep, Site.read(site), nodes, check=check, dry_run=dry_run)
    else:
        task = load_task(recipe, overrides or [])
        jobs = submit_recipe(task, Site.read(site), nodes, stages or [], check=check, dry_run=dry_run)

    text = "\n".join(_format_job(job) for job in jobs) or "The run is finished. There is nothing to submit."
    print_result({"jobs": jobs}, text, as_json=as_json)


def _format_job(job: "Job") -> str:
    if job.get("report"):
        return job["report"]
    was_submitted = job["id"] is not None  # A dry run only writes the script.
    if was_submitted:
        return f"{job['stage']}: job {job['id']}, which logs to {job['log']}"
    return f"{job['stage']}: {job['script']}"


@app.command(hidden=True)
def check_nodes(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Check this rank's node. The job of `dkd submit --check` runs this on each rank."""
    from dkd.distributed.ranks import join
    from dkd.launch import check
    from dkd.launch.links import capture_nccl_log
    from dkd.sdk.registry import load_task

    task = load_task(recipe, overrides or [])
    # Each line is printed as it comes, so the real stdout is kept before the libraries' output is sent away.
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as real_stdout, stdout_to_stderr(), capture_nccl_log():
        ranks = join()
        with ranks.watchdog.within(task.recipe.timeouts):
            for line in check.check_nodes(task, ranks):
                if ranks.is_main:
                    print(line, file=real_stdout, flush=True)
