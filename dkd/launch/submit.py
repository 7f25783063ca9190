"""What `dkd submit` does with a recipe: it checks it, downloads what it needs, and queues its unfinished stages."""

import shlex
from collections.abc import Sequence
from typing import Any

from dkd import pipeline
from dkd.cache.layout import with_cache_folder
from dkd.config.recipe import Recipe
from dkd.config.stages import Stage
from dkd.errors import UserError
from dkd.launch.site import Site
from dkd.launch.slurm import Job, Submission
from dkd.reporting.progress import log
from dkd.sdk.task import Task
from dkd.tracking.store import open_store


def submit_recipe(
    task: Task[Any], site: Site, nodes: int, requested_stages: Sequence[Stage], *, check: bool, dry_run: bool
) -> list[Job]:
    """Submits a recipe to Slurm, and returns its jobs. A finished run has none.

    Args:
        task: The recipe's task.
        site: The cluster's settings.
        nodes: The number of nodes for each job.
        requested_stages: The stages to submit, even if they look finished. If empty, the unfinished ones are.
        check: Whether to submit only a short job that tries the nodes, and to wait for it.
        dry_run: Whether only to write the scripts.
    """
    # Whatever can be refused here is refused before a job has waited in the queue.
    pipeline.refuse_other_runs(task)
    task.data_spec.check_columns()
    task.metrics_spec.check()
    if not dry_run:
        pipeline.fetch(task)

    placement = pipeline.choose_cache(task)
    task = with_cache_folder(task, placement.folder)
    submission = Submission(task, site, nodes)
    if check:
        return [submission.submit_check(dry_run=dry_run)]

    phases = _phases_to_submit(task, requested_stages)
    if not any(phase.stages for phase in phases):
        return []
    placement.refuse_read_only()
    if placement.staleness:
        log.info(f"{placement.staleness} Its new version is {placement.folder}.")
    if not dry_run:
        check_tracking_server(task.recipe)
    jobs = submission.submit_phases(phases, dry_run=dry_run)
    explain_sqlite_tracking(task.recipe)
    return jobs


def _phases_to_submit(task: Task[Any], requested_stages: Sequence[Stage]) -> list[pipeline.Phase]:
    if not requested_stages:
        return pipeline.unfinished_phases(task)

    recipe_stages = pipeline.computing_stages(task)
    stages = [stage for stage in recipe_stages if stage in requested_stages]
    if not stages:
        raise UserError(f"This recipe has no such job. Its stages are: {', '.join(recipe_stages)}.")
    return pipeline.phases_to_run(stages, task)


def check_tracking_server(recipe: Recipe) -> None:
    """Tries the recipe's MLflow server now, because the jobs carry on without one that does not answer."""
    if not recipe.tracking.database:
        open_store(recipe)  # Opening refuses a required server that does not answer.


def explain_sqlite_tracking(recipe: Recipe) -> None:
    """Tells a user whose store is an SQLite file, which jobs leave alone, how to see the jobs' work in MLflow."""
    database = recipe.tracking.database
    if database:
        command = ["dkd", "ui", str(recipe.output), f"tracking.uri=sqlite:///{database}"]
        log.info(f"Nodes do not write to SQLite. This brings their work in, and shows it: {shlex.join(command)}")
