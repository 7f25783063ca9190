"""Hands the trials to Ray Tune, which places them, and to its ASHA, which stops the poor ones.

Each start of a sweep is a new experiment to Tune. Its own snapshots lag behind a SIGKILL and are pickles, so the
record takes their place: the search reads it, and ASHA is told the scores in it.
"""

import io
import logging
import os
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow.fs
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher

from dkd.errors import UserError, first_line
from dkd.reporting.progress import log
from dkd.runs.folder import RECIPE
from dkd.sweeps.controller import SweepController
from dkd.sweeps.sweep import Resources
from dkd.sweeps.trial import ASKED_TO_STOP, TrialActor, TrialSpec

_ANY_LENGTH = 10**9
_SWITCHES = {
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Most reports have no score.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(_ANY_LENGTH),
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


@dataclass(frozen=True)
class Placement:
    bundle: dict[str, float]
    """One for the whole trial, which puts all its ranks on one node."""
    at_a_time: int


def place(resources: Resources) -> Placement:
    """Ray would wait for ever for a trial that fits nowhere."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = any(node.get("GPU") for node in nodes) if resources.gpus is None else resources.gpus
    wanted = {"CPU": resources.ranks * resources.cpus, "GPU": float(resources.ranks * gpus)}
    bundle = {name: amount for name, amount in wanted.items() if amount}
    fitting = sum(min(int(node.get(name, 0) / amount + 1e-6) for name, amount in bundle.items()) for node in nodes)
    if not fitting:
        most = {name: max(node.get(name, 0) for node in nodes) for name in wanted}
        raise UserError(
            f"A trial needs {wanted['CPU']:g} cores and {wanted['GPU']:g} GPUs on one node, and Ray's nodes have at "
            f"most {most['CPU']:g} and {most['GPU']:g}. Lower resources.ranks, resources.cpus or resources.gpus."
        )
    return Placement(bundle, min(fitting, resources.concurrent or fitting))


def run_trials(controller: SweepController, placement: Placement, scratch: Path) -> None:
    os.environ.update(_SWITCHES)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    log.info(f"Running trials, {placement.at_a_time} at a time. Each has its log in {controller.folder}/trials.")
    tuner = tune.Tuner(
        tune.with_resources(TrialActor, tune.PlacementGroupFactory([placement.bundle])),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(controller),
            scheduler=_Asha(controller) if controller.sweep.plan.asha.after else None,
            num_samples=-1,
            max_concurrent_trials=placement.at_a_time,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch),
            storage_filesystem=pyarrow.fs.LocalFileSystem(),
            callbacks=[_Recorder(controller)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    with redirect_stdout(io.StringIO()):  # Tune prints a banner however quiet it is told to be.
        tuner.fit()


class _WithController:
    """Tune pickles its parts, for a restore that is never made. The controller has threads, and stays out of that."""

    controller: SweepController

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "controller"}


class _Searcher(_WithController, Searcher):
    def __init__(self, controller: SweepController) -> None:
        super().__init__(metric="score", mode="max")
        self.controller = controller

    def suggest(self, trial_id: str) -> Any:
        if not (trial := self.controller.start_next()):
            return None if self.controller.running else Searcher.FINISHED  # One that ends may bring more seeds.
        sweep, recipe = self.controller.sweep, trial.folder(self.controller.folder).path / RECIPE
        ranks, threads = sweep.plan.resources.ranks, max(1, int(sweep.plan.resources.cpus))
        reported, curve = len(trial.scores), self.controller.curve(trial)
        return {"spec": TrialSpec(trial.name, recipe, curve, reported, ranks, threads, Path.cwd())}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The search learns from the record."""

    def save(self, checkpoint_path: str) -> None:
        """It has no state."""


class _Asha(_WithController, ASHAScheduler):
    """Knows trials by dkd's names, which outlast a restart, and judges only each setting's first seed."""

    def __init__(self, controller: SweepController) -> None:
        asha, mode = controller.sweep.plan.asha, "max" if controller.record.sign > 0 else "min"
        super().__init__("validation", "score", mode, _ANY_LENGTH, asha.after or 1, asha.reduction)
        self.controller, self.judged = controller, set[str]()
        for setting in controller.record.settings:
            for trial in setting.trials[:1]:
                for validation, score in enumerate(trial.scores, 1):
                    self._judge(trial.name, {"validation": validation, "score": score})

    def _judge(self, name: str, result: dict[str, Any]) -> str:
        trial: Any = SimpleNamespace(trial_id=name)
        controller: Any = None
        if name not in self.judged:
            self.judged.add(name)
            super().on_trial_add(controller, trial)
        return super().on_trial_result(controller, trial, result)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name = trial.config["spec"].name
        is_first = any(setting.trials[0].name == name for setting in self.controller.record.settings)
        return self._judge(name, result) if is_first else TrialScheduler.CONTINUE


class _Recorder(_WithController, tune.Callback):
    def __init__(self, controller: SweepController) -> None:
        self.controller = controller

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.controller.stop.listen()  # Tune takes a signal for itself as it starts.

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        name = trial.config["spec"].name
        if "node" in result:
            self.controller.placed(name, result["node"], result["gpus"])
        elif "exit_code" not in result:
            self.controller.advanced(name, result.get("score"))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        name, code = trial.config["spec"].name, trial.last_result.get("exit_code")
        if code is None:
            self.controller.end(name, "stopped")
        elif code and ((128 - code if code < 0 else code) in ASKED_TO_STOP or self.controller.stop.signal):
            self.controller.end(name, "waiting", "it was asked to stop")
        else:
            self.controller.end(name, "failed" if code else "finished", trial.last_result["reason"])

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """The actor or its node was lost, which says nothing of the setting."""
        error = trial.get_error()
        reason = first_line(getattr(error, "cause", None) or error)
        self.controller.end(trial.config["spec"].name, "waiting", f"Ray lost it: {reason}")
