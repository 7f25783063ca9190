"""The Ray actor of a trial. It starts the ranks of an ordinary training job, and relays that job's validations."""

import itertools
import os
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune

from dkd.distributed.devices import GPUS_FROM_RAY
from dkd.launch.local import LocalRanks
from dkd.launch.ray_cluster import environment_with_users_home
from dkd.runs.metrics_file import LOG, ValidationCurve

_OUTPUT_FILE = "output.log"
_POLL_SECONDS = 0.1
_POLLS_PER_HEARTBEAT = 20
_MAX_REASON_LENGTH = 2000


@dataclass(frozen=True)
class TrialSpec:
    """What the driver tells an actor about its trial."""

    name: str
    recipe_path: Path
    """The trial's recipe, which lies in its run folder."""
    curve: ValidationCurve
    reported_validations: int
    """The number of validations that the driver already has from earlier starts."""
    num_ranks: int
    threads_per_rank: int
    cwd: Path


class TrialActor(tune.Trainable):
    """Runs one trial. Each of Tune's steps returns the next of these reports:

    - `{"node", "gpus"}` comes first, once the ranks have been started.
    - `{"validation", "score"}` follows each validation but the last.
    - `{"has_begun"}` is a heartbeat in between, which lets Tune stop the actor and the driver update MLflow. It is
      false until the job has opened the trial's run.
    - `{"done", "exit_code", "reason"}` comes last.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self.spec: TrialSpec = config["spec"]
        self.run_folder = self.spec.recipe_path.parent
        self.job: LocalRanks | None = None
        self.reports = self._run_job()

    def step(self) -> dict[str, Any]:
        return next(self.reports)

    def cleanup(self) -> None:
        if self.job:
            self.job.close()

    def _run_job(self) -> Iterator[dict[str, Any]]:
        """Starts the ranks, and yields the reports that the class's docstring lists until they have exited."""
        spec = self.spec
        gpu_ids = ray.get_gpu_ids()
        visible_gpus = ",".join(map(str, gpu_ids))
        env = environment_with_users_home()
        env["CUDA_VISIBLE_DEVICES"] = visible_gpus
        env["OMP_NUM_THREADS"] = str(spec.threads_per_rank)
        env[GPUS_FROM_RAY] = str(len(gpu_ids))

        initial_log_size = self._log_size()
        with (self.run_folder / _OUTPUT_FILE).open("ab") as output:
            output_offset = output.tell()
            arguments = ["train", str(spec.recipe_path)]
            job = LocalRanks(arguments, spec.num_ranks, env, spec.cwd, stdout=output, stderr=output)
            self.job = job
        yield {"node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(), "gpus": visible_gpus}

        # A job that resumes cuts metrics.jsonl back to its checkpoint, and only then writes to its log. So the
        # metrics can be trusted once the log has grown.
        for poll in itertools.count(1):
            if self._log_size() != initial_log_size or job.exit_code() is not None:
                break
            if poll % _POLLS_PER_HEARTBEAT == 0:  # The earlier phases of a recipe all come before this log.
                yield {"has_begun": False}
            time.sleep(_POLL_SECONDS)

        curve = spec.curve
        reported_validations = spec.reported_validations
        for poll in itertools.count():
            exit_code = job.exit_code()
            if exit_code is not None:
                break

            curve.read()
            reportable_validations = len(curve.scores)
            if curve.ends_with_validation:
                # The last validation must never reach ASHA, which would stop a trial that is already trained.
                reportable_validations -= 1
            if reported_validations < reportable_validations:
                reported_validations += 1
                yield {"validation": reported_validations, "score": curve.scores[reported_validations - 1]}
            elif poll % _POLLS_PER_HEARTBEAT == 0:
                yield {"has_begun": True}
            time.sleep(_POLL_SECONDS)

        job.close()
        reason = self._failure_reason(exit_code, output_offset) if exit_code else ""
        yield {"done": True, "exit_code": exit_code, "reason": reason}

    def _log_size(self) -> int:
        path = self.run_folder / LOG
        return path.stat().st_size if path.exists() else 0

    def _failure_reason(self, exit_code: int, output_offset: int) -> str:
        """Returns why the job failed: its first error message, the signal that ended it, or its last line.

        `output_offset` is where this start's output begins, in a file that earlier starts have written to as well.
        """
        output = (self.run_folder / _OUTPUT_FILE).read_bytes()[output_offset:]
        lines = output.decode(errors="replace").strip().split("\n")
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]

        if errors:
            reason = errors[0]
        elif exit_code < 0:
            reason = f"A rank was ended by {signal.Signals(-exit_code).name}."
        else:
            reason = lines[-1]
        return reason[:_MAX_REASON_LENGTH]
