"""The commands for a Slurm cluster."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dkd.commands.options import AsJson, Overrides, RecipeName
from dkd.commands.output import Result, report, stdout_to_stderr
from dkd.config.stages import Stage
from dkd.errors import UserError
from dkd.reporting.progress import log

if TYPE_CHECKING:
    from dkd.sdk.task import Task

app = typer.Typer()


@app.command()
def submit(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE|SWEEP", help="A YAML file, or the name of a shipped one.")],
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes for each job.")] = 1,
    site: Annotated[
        Path | None, typer.Option(envvar="DKD_SITE", help="The cluster's settings. Default: ~/.config/dkd/site.yaml.")
    ] = None,
    stage: Annotated[
        list[Stage] | None, typer.Option(help="Only this stage, even if it looks finished; may be repeated.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only write the scripts.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Instead, wait for a short job that tries the nodes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download what a recipe or a sweep needs, and submit a Slurm job for each of its unfinished stages."""
    from dkd import pipeline
    from dkd.cache.placing import placed
    from dkd.config.files import find, is_sweep, read_settings
    from dkd.launch.site import Site
    from dkd.launch.slurm import Submission
    from dkd.runs.folder import RunFolder
    from dkd.sdk.registry import load_task
    from dkd.sweeps.caches import Caches
    from dkd.sweeps.driver import earlier_record
    from dkd.sweeps.submit import submit_sweep
    from dkd.sweeps.sweep import Sweep
    from dkd.tracking.store import open_store

    sweep = Sweep.load(recipe, overrides or []) if is_sweep(read_settings(find(recipe))) else None
    task = sweep.base if sweep else load_task(recipe, overrides or [])
    submission, database = Submission(task, Site.read(site), nodes), task.recipe.tracking.database
    if sweep:
        if stage:
            raise UserError("--stage is for a recipe. To repair a sweep's cache, submit that stage of its recipe.")
        Caches(sweep).refuse_ranges()
        earlier_record(sweep)
    else:
        RunFolder(task.recipe.output).refuse_other_run(task.recipe)
        RunFolder(task.recipe.output).refuse_other_student(task)
    task.data_spec.check_columns()
    task.metrics_spec.check()
    if not dry_run:
        Caches(sweep).fetch() if sweep else pipeline.fetch(task)
    if not sweep:
        task = submission.task = placed(task)
    if check:
        jobs = [submission.check(dry_run=dry_run)]
    elif sweep or (stages := _stages(task, stage)):
        if not (dry_run or database):
            open_store(task.recipe)
        jobs = submit_sweep(submission, sweep, dry_run=dry_run) if sweep else submission.stages(stages, dry_run=dry_run)
        if database:
            command = ["dkd", "ui", str(task.recipe.output), f"tracking.uri=sqlite:///{database}"]
            log.info(f"Nodes do not write to SQLite. This brings their work in, and shows it: {shlex.join(command)}")
    else:
        jobs = []
    report({"jobs": jobs}, as_json, _describe)


def _stages(task: "Task[Any]", asked: list[Stage] | None) -> list[Stage]:
    from dkd.pipeline import computing_stages, unfinished_stages

    stages = [one for one in computing_stages(task) if one in asked] if asked else unfinished_stages(task)
    if asked and not stages:
        raise UserError(f"This recipe has no such job. Its stages are: {', '.join(computing_stages(task))}.")
    return stages


def _describe(result: Result) -> Iterator[str]:
    for job in result["jobs"]:
        submitted = f"job {job['id']}, which logs to {job['log']}" if job["id"] else job["script"]
        yield job.get("report") or f"{job['stage']}: {submitted}"
    if not result["jobs"]:
        yield "The run is finished. There is nothing to submit."


@app.command(hidden=True)
def check_nodes(recipe: RecipeName, overrides: Overrides = None) -> None:
    """What the job of `dkd submit --check` runs on each rank."""
    from dkd.distributed.ranks import join
    from dkd.launch import check, links
    from dkd.sdk.registry import load_task

    task = load_task(recipe, overrides or [])
    results = os.fdopen(os.dup(1), "w", encoding="utf-8")
    with results, stdout_to_stderr(), links.nccl_log(), join().watchdog.within(task.recipe.timeouts):
        for line in check.check_nodes(task, join()):
            if join().is_main:
                print(line, file=results, flush=True)
