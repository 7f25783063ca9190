"""What `dkd submit` does with a sweep: it checks it, downloads what it needs, and queues its jobs."""

from pathlib import Path

from dkd.io.locks import locked
from dkd.launch.scripts import NEW_RAY_TOKEN
from dkd.launch.site import Site
from dkd.launch.slurm import Job, Submission, recipe_for_nodes
from dkd.launch.submit import check_tracking_server, explain_sqlite_tracking
from dkd.pipeline import unbuilt_stages
from dkd.sweeps.caches import SweepCaches
from dkd.sweeps.driver import read_record_to_resume
from dkd.sweeps.sweep import Sweep


def submit_sweep(sweep: Sweep, site: Site, nodes: int, *, check: bool, dry_run: bool) -> list[Job]:
    """Submits the jobs of each cache that a sweep lacks, and after them one job in which every node runs Ray.

    The arguments are as for `submit_recipe`.
    """
    # Whatever can be refused here is refused before a job has waited in the queue.
    caches = SweepCaches(sweep)
    caches.check_ranges()
    record = read_record_to_resume(sweep)
    is_resuming = bool(record and record.cache_fingerprint)
    sweep.base.data_spec.check_columns()
    sweep.base.metrics_spec.check()
    if not dry_run:
        caches.fetch()

    submission = Submission(sweep.base, site, nodes)
    if check:
        return [submission.submit_check(dry_run=dry_run)]

    if not dry_run:
        check_tracking_server(sweep.base.recipe)
    with locked(submission.folder):
        submission.refuse_queued_jobs()
        scripts = []
        for cache_number, task in enumerate(caches.tasks_to_cache(), start=1):
            suffix = f"-{cache_number}" if cache_number > 1 else ""
            scripts += submission.write_stage_scripts(task, unbuilt_stages(task, is_resuming=is_resuming), suffix)
        scripts.append(_write_sweep_script(submission, sweep))
        jobs = submission.submit_chain(scripts, dry_run=dry_run)
    explain_sqlite_tracking(sweep.base.recipe)
    return jobs


def _write_sweep_script(submission: Submission, sweep: Sweep) -> Path:
    """Writes the script of the job that runs the trials. Each node has one task, and Ray divides the node."""
    setup = f"{submission.site.setup.strip()}\n{NEW_RAY_TOKEN}"
    site = submission.site.with_one_task_per_node().model_copy(update={"setup": setup})
    sweep_path = sweep.write(submission.folder, recipe_for_nodes(sweep.base.recipe))
    return submission.write_script("sweep", site, ["sweep-node", str(sweep_path)])
