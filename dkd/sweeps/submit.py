"""Submits a sweep to Slurm."""

from typing import Any

from dkd.io.locks import locked
from dkd.launch.scripts import NEW_RAY_TOKEN
from dkd.launch.slurm import Submission, for_nodes
from dkd.pipeline import unbuilt_stages
from dkd.sweeps.caches import Caches
from dkd.sweeps.sweep import Sweep


def submit_sweep(submission: Submission, sweep: Sweep, *, dry_run: bool) -> list[dict[str, Any]]:
    """The jobs of each cache that it lacks, and then one in which each node runs Ray."""
    with locked(submission.folder):
        submission.refuse_queued_jobs()
        scripts = []
        for number, task in enumerate(Caches(sweep).needed(), 1):
            scripts += submission.write_stages(task, unbuilt_stages(task), f"-{number}" if number > 1 else "")
        setup = f"{submission.site.setup.strip()}\n{NEW_RAY_TOKEN}"
        own = submission.site.as_one_task_a_node().model_copy(update={"setup": setup})
        file = sweep.write(submission.folder, for_nodes(submission.task.recipe))
        scripts.append(submission.write("sweep", own, ["sweep-node", str(file)]))
        return submission.chain(scripts, dry_run=dry_run)
