"""A trial, as a Ray actor: it starts the ranks of an ordinary training job, and relays its validations."""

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
from dkd.distributed.signals import SIGNALS
from dkd.launch.local import LocalRanks
from dkd.launch.ray_cluster import users_environment
from dkd.runs.metrics_file import LOG, ValidationCurve

OUTPUT = "output.log"
ASKED_TO_STOP = {128 + number for number in SIGNALS}
_SECONDS_BETWEEN_LOOKS = 0.1
_LOOKS_BETWEEN_REPORTS = 20
_REASON_LENGTH = 2000


@dataclass(frozen=True)
class TrialSpec:
    """What the driver tells an actor."""

    name: str
    recipe: Path
    """In the trial's run folder."""
    curve: ValidationCurve
    reported: int
    """The validations that the driver already has."""
    ranks: int
    threads: int
    cwd: Path


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self.spec: TrialSpec = config["spec"]
        self.job: LocalRanks | None = None
        self.folder, self.reports = self.spec.recipe.parent, self._run()

    def step(self) -> dict[str, Any]:
        return next(self.reports)

    def cleanup(self) -> None:
        if self.job:
            self.job.close()

    def _run(self) -> Iterator[dict[str, Any]]:
        spec, gpus = self.spec, ",".join(map(str, ray.get_gpu_ids()))
        env = users_environment() | {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": str(spec.threads)}
        env[GPUS_FROM_RAY] = str(len(ray.get_gpu_ids()))
        before = self._logged()
        with (self.folder / OUTPUT).open("ab") as output:
            start = output.tell()
            job = self.job = LocalRanks(["train", str(spec.recipe)], spec.ranks, env, spec.cwd, output, output)
        yield {"node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(), "gpus": gpus}

        # A job that resumes cuts metrics.jsonl back to its checkpoint, and only then writes to its log.
        while self._logged() == before and job.exit_code() is None:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        curve, reported, looks = spec.curve, spec.reported, 0
        while (code := job.exit_code()) is None:
            curve.read()
            # The last validation must never reach ASHA, which would stop a trial that is already trained.
            if reported < len(curve.scores) - curve.ends_with_validation:
                reported += 1
                yield {"validation": reported, "score": curve.scores[reported - 1]}
            elif looks % _LOOKS_BETWEEN_REPORTS == 0:
                yield {"has_begun": True}
            looks += 1
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        job.close()
        yield {"done": True, "exit_code": code, "reason": self._reason(code, start) if code else ""}

    def _logged(self) -> int:
        return (self.folder / LOG).stat().st_size if (self.folder / LOG).exists() else 0

    def _reason(self, code: int, start: int) -> str:
        lines = (self.folder / OUTPUT).read_bytes()[start:].decode(errors="replace").strip().split("\n")
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        otherwise = f"A rank was ended by {signal.Signals(-code).name}." if code < 0 else lines[-1]
        return next(iter(errors), otherwise)[:_REASON_LENGTH]
