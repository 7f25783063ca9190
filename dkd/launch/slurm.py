"""Submits a recipe's stages, or a sweep, to Slurm, as a chain of jobs whose scripts stay in the output folder."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from dkd.cache.layout import resolved_recipe
from dkd.config.files import secret_environment, to_yaml
from dkd.config.recipe import Recipe
from dkd.config.stages import Stage
from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.storage import write_text_atomically
from dkd.launch.scripts import sbatch_script
from dkd.launch.site import Site
from dkd.pipeline import Phase
from dkd.reporting.progress import log
from dkd.sdk.task import Task

_JOB_IDS_FILE = "jobs.txt"
_CHECK_TIME_LIMIT = "10:00"


class Job(TypedDict):
    """A Slurm job, as `dkd submit --json` prints it. After a dry run it has no id and no log."""

    stage: str
    script: str
    id: str | None
    log: str | None
    report: NotRequired[str]
    """The log of the job of `--check`."""


class _SbatchResult(NamedTuple):
    job_id: str
    exit_code: int
    """The exit code of `sbatch`, which with `--wait` is the job's."""


@dataclass
class Submission:
    """Writes the scripts of a recipe's jobs into the `slurm` folder of its output, and submits them."""

    task: Task[Any]
    site: Site
    nodes: int

    def __post_init__(self) -> None:
        recipe = self.task.recipe
        self.folder = recipe.output / "slurm"
        self._secret_env = secret_environment(recipe, "tracking.uri", "cache.dir")

    def submit_phases(self, phases: Sequence[Phase], *, dry_run: bool) -> list[Job]:
        """Submits a job for each stage of each phase."""
        with locked(self.folder):
            self.refuse_queued_jobs()
            scripts = []
            for number, phase in enumerate(phases, start=1):
                scripts += self.write_stage_scripts(phase.task, phase.stages, f"-{number}" if number > 1 else "")
            return self.submit_chain(scripts, dry_run=dry_run)

    def submit_check(self, *, dry_run: bool) -> Job:
        """Submits a short job that tries the nodes, waits for it, and returns it with its report."""
        site = self.site.model_copy(update={"time": _CHECK_TIME_LIMIT, "max_requeues": 0})
        recipe_path = self._write_recipe(self.task, "check.yaml")
        script = self.write_script("check", site, ["check-nodes", str(recipe_path)])
        if dry_run:
            return self._describe_job(script, job_id=None)

        log.info("Waiting for the check's job.")
        job_id, exit_code = self._sbatch(script, "--wait")
        log_path = self._log_path(script, job_id)
        if log_path.exists():
            report = log_path.read_text(errors="replace").strip()
        else:
            report = f"The job did not write {log_path}."
        if exit_code:
            raise UserError(f"The check failed (job {job_id}).\n{report}")

        job = self._describe_job(script, job_id)
        job["report"] = report
        return job

    def submit_chain(self, scripts: list[Path], *, dry_run: bool) -> list[Job]:
        """Submits scripts so that each job starts when the one before has succeeded, and is cancelled if that fails.

        If Slurm refuses a script, the jobs before it are cancelled too.
        """
        if dry_run:
            return [self._describe_job(script, job_id=None) for script in scripts]

        job_ids: list[str] = []
        for script in scripts:
            options = []
            if job_ids:
                options = [f"--dependency=afterok:{job_ids[-1]}", "--kill-on-invalid-dep=yes"]
            try:
                job_ids.append(self._sbatch(script, *options).job_id)
            except UserError:
                if job_ids:
                    _run_slurm_command("scancel", *job_ids)
                raise
            # The ids are saved after each job, so that a later submission sees them even if this one is cut off.
            write_text_atomically(self.folder / _JOB_IDS_FILE, " ".join(job_ids))
        return [self._describe_job(script, job_id) for script, job_id in zip(scripts, job_ids, strict=True)]

    def refuse_queued_jobs(self) -> None:
        """Refuses to go on while a job of an earlier submission to the same folder is queued or running."""
        ids_path = self.folder / _JOB_IDS_FILE
        if not ids_path.exists() or not shutil.which("squeue"):
            return
        queue = _run_slurm_command("squeue", "--me", "--noheader", "--format=%i").stdout.split()
        queued_ids = [job_id for job_id in ids_path.read_text().split() if job_id in queue]
        if queued_ids:
            raise UserError(
                f"{self.folder.parent} already has jobs in the queue. Wait, or run: scancel {' '.join(queued_ids)}"
            )

    def write_stage_scripts(self, task: Task[Any], stages: Sequence[Stage], suffix: str = "") -> list[Path]:
        """Writes a task's recipe and a script for each stage. The `suffix` keeps several tasks' files apart."""
        recipe_path = self._write_recipe(task, f"recipe{suffix}.yaml")
        return [
            self.write_script(f"{stage}{suffix}", self.site, ["run", f"--stage={stage}", str(recipe_path)])
            for stage in stages
        ]

    def write_script(self, name: str, site: Site, arguments: list[str]) -> Path:
        """Writes the script of a job that runs `dkd ARGUMENTS`, and returns its path."""
        path = self.folder / f"{name}.sbatch"
        has_passwords = any(self._secret_env.values())
        write_text_atomically(path, sbatch_script(name, site, self.nodes, arguments, has_passwords=has_passwords))
        return path

    def _write_recipe(self, task: Task[Any], file_name: str) -> Path:
        """Writes the copy of a recipe that jobs read, so that editing the original does not change queued jobs."""
        path = self.folder / file_name
        write_text_atomically(path, to_yaml(recipe_for_nodes(resolved_recipe(task))))
        return path

    def _log_path(self, script: Path, job_id: str) -> Path:
        return self.folder / f"{script.stem}-{job_id}.log"

    def _describe_job(self, script: Path, job_id: str | None) -> Job:
        log_path = str(self._log_path(script, job_id)) if job_id else None
        return Job(stage=script.stem, script=str(script), id=job_id, log=log_path)

    def _sbatch(self, script: Path, *options: str) -> _SbatchResult:
        """Submits a script with these options of `sbatch`, and raises if Slurm refuses it."""
        if "\\" in str(self.folder):
            raise UserError(f"Slurm cannot write a log in {self.folder}. Set output to a path with no backslash.")

        # The log's whole path is given here, because Slurm would expand a % in the folder that it starts from.
        escaped_folder = str(self.folder).replace("%", "%%")
        log_option = f"--output={escaped_folder}/{script.stem}-%j.log"
        env = os.environ | self._secret_env
        process = _run_slurm_command(
            "sbatch", "--parsable", *options, log_option, script.name, cwd=self.folder, env=env
        )

        last_line = process.stdout.strip().rpartition("\n")[2]  # It is `ID`, or `ID;CLUSTER`.
        job_id = last_line.partition(";")[0]
        if not job_id.isdecimal():
            raise UserError(f"Slurm refused {script} ({process.stderr.strip()}). Check --nodes and the site file.")
        return _SbatchResult(job_id, process.returncode)


def recipe_for_nodes(recipe: Recipe) -> Recipe:
    """Returns a recipe with the tracking that suits a job on a cluster.

    SQLite is not safe to write from two hosts, so it is turned off. A server that is down must not cost a job its
    turn in the queue, so it is not required.
    """
    changes = {"uri": "none"} if recipe.tracking.database else {"required": False}
    return recipe.model_copy(update={"tracking": recipe.tracking.model_copy(update=changes)})


def _run_slurm_command(program: str, *arguments: str, **options: Any) -> "subprocess.CompletedProcess[str]":
    if not shutil.which(program):
        raise UserError(f"There is no {program} on this machine. Submit from a login node, or add --dry-run.")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False, **options)
