"""Submits a recipe's stages, or a sweep, to Slurm, as a chain of jobs whose scripts stay in the output folder."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dkd.cache.layout import resolved_recipe
from dkd.config.files import private_overrides, to_yaml
from dkd.config.recipe import Recipe
from dkd.config.stages import Stage
from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.storage import write_text
from dkd.launch.scripts import script
from dkd.launch.site import Site
from dkd.reporting.progress import log
from dkd.sdk.task import Task

_JOB_IDS = "jobs.txt"
_TIME_TO_CHECK = "10:00"


@dataclass
class Submission:
    task: Task[Any]
    site: Site
    nodes: int

    def __post_init__(self) -> None:
        recipe = self.task.recipe
        self.folder = recipe.output / "slurm"
        self.private = private_overrides(recipe, "tracking.uri", "cache.dir")

    def stages(self, stages: Sequence[Stage], *, dry_run: bool) -> list[dict[str, Any]]:
        with locked(self.folder):
            self.refuse_queued_jobs()
            return self.chain(self.write_stages(self.task, stages), dry_run=dry_run)

    def write_stages(self, task: Task[Any], stages: Sequence[Stage], suffix: str = "") -> list[Path]:
        recipe = self._write_recipe(task, f"recipe{suffix}.yaml")
        return [self.write(stage + suffix, self.site, ["run", f"--stage={stage}", recipe]) for stage in stages]

    def chain(self, scripts: list[Path], *, dry_run: bool) -> list[dict[str, Any]]:
        """Each job starts when the one before has succeeded, and is cancelled if that fails."""
        ids: list[str] = []
        for path in [] if dry_run else scripts:
            after = [f"--dependency=afterok:{ids[-1]}", "--kill-on-invalid-dep=yes"] if ids else []
            try:
                ids.append(self._sbatch(path, *after)[0])
            except UserError:
                if ids:
                    _slurm("scancel", *ids)
                raise
            write_text(self.folder / _JOB_IDS, " ".join(ids))
        return [self._job(path, ids[number] if ids else None) for number, path in enumerate(scripts)]

    def check(self, *, dry_run: bool) -> dict[str, Any]:
        """Waits for the job, and adds its log."""
        site = self.site.model_copy(update={"time": _TIME_TO_CHECK, "max_requeues": 0})
        path = self.write("check", site, ["check-nodes", self._write_recipe(self.task, "check.yaml")])
        if dry_run:
            return self._job(path, None)
        log.info("Waiting for the check's job.")
        number, status = self._sbatch(path, "--wait")
        job = self._job(path, number)
        output = Path(job["log"])
        said = output.read_text(errors="replace").strip() if output.exists() else f"The job did not write {output}."
        if status:
            raise UserError(f"The check failed (job {number}).\n{said}")
        return job | {"report": said}

    def _write_recipe(self, task: Task[Any], name: str) -> str:
        """Jobs read this copy, so that editing the original does not change those that are queued."""
        write_text(self.folder / name, to_yaml(for_nodes(resolved_recipe(task))))
        return str(self.folder / name)

    def write(self, name: str, site: Site, arguments: list[str]) -> Path:
        path = self.folder / f"{name}.sbatch"
        write_text(path, script(name, site, self.nodes, arguments, has_passwords=any(self.private.values())))
        return path

    def _job(self, path: Path, number: str | None) -> dict[str, Any]:
        output = str(self.folder / f"{path.stem}-{number}.log") if number else None
        return {"stage": path.stem, "script": str(path), "id": number, "log": output}

    def _sbatch(self, path: Path, *options: str) -> tuple[str, int]:
        """The log's path is given here, because Slurm would expand a % in the folder that it starts from."""
        if "\\" in str(self.folder):
            raise UserError(f"Slurm cannot write a log in {self.folder}. Set output to a path with no backslash.")
        options += (f"--output={str(self.folder).replace('%', '%%')}/{path.stem}-%j.log",)
        environment = os.environ | self.private
        done = _slurm("sbatch", "--parsable", *options, path.name, cwd=self.folder, env=environment)
        number = done.stdout.strip().rpartition("\n")[2].partition(";")[0]
        if not number.isdecimal():
            raise UserError(f"Slurm refused {path} ({done.stderr.strip()}). Check --nodes and the site file.")
        return number, done.returncode

    def refuse_queued_jobs(self) -> None:
        if (self.folder / _JOB_IDS).exists() and shutil.which("squeue"):
            queued = _slurm("squeue", "--me", "--noheader", "--format=%i").stdout.split()
            if ids := " ".join(one for one in (self.folder / _JOB_IDS).read_text().split() if one in queued):
                raise UserError(f"{self.folder.parent} already has jobs in the queue. Wait, or run: scancel {ids}")


def for_nodes(recipe: Recipe) -> Recipe:
    """SQLite is not safe to write from two hosts, and a server that is down must not cost a job its turn."""
    changes = {"uri": "none"} if recipe.tracking.database else {"required": False}
    return recipe.model_copy(update={"tracking": recipe.tracking.model_copy(update=changes)})


def _slurm(*command: str, **options: Any) -> "subprocess.CompletedProcess[str]":
    if not shutil.which(command[0]):
        raise UserError(f"There is no {command[0]} on this machine. Submit from a login node, or add --dry-run.")
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
