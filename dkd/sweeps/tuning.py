"""Hands the trials to Ray Tune, which places them, and to its ASHA, which stops the poor ones.

Each start of a sweep is a new experiment to Tune. Tune's own snapshots lag behind a SIGKILL and are pickles, so the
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

from dkd.distributed.signals import SIGNALS
from dkd.errors import UserError, first_line
from dkd.reporting.progress import log
from dkd.sweeps.controller import SweepController
from dkd.sweeps.sweep import Resources
from dkd.sweeps.trial import TrialActor, TrialSpec

_UNLIMITED = 10**9
_TUNE_SWITCHES = {
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Most reports have no score.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(_UNLIMITED),
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}


@dataclass(frozen=True)
class Placement:
    """How the trials fit on a Ray cluster."""

    bundle: dict[str, float]
    """The resources of a whole trial. They are a single bundle, which puts all its ranks on one node."""
    max_concurrent_trials: int


def plan_placement(resources: Resources) -> Placement:
    """Fits the trials to Ray's nodes. A trial that fits on none is refused, because Ray would wait for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus_per_rank = resources.gpus
    if gpus_per_rank is None:
        gpus_per_rank = 1 if any(node.get("GPU") for node in nodes) else 0

    cpus = resources.ranks * resources.cpus
    gpus = float(resources.ranks * gpus_per_rank)
    bundle = {"CPU": cpus}
    if gpus:
        bundle["GPU"] = gpus

    # The capacity is the number of trials that fit at once. On each node, the scarcest resource decides.
    capacity = 0
    for node in nodes:
        # The epsilon keeps a quotient of fractions from being rounded down to one trial fewer.
        capacity += min(int(node.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
    if not capacity:
        max_cpus = max(node.get("CPU", 0) for node in nodes)
        max_gpus = max(node.get("GPU", 0) for node in nodes)
        raise UserError(
            f"A trial needs {cpus:g} cores and {gpus:g} GPUs on one node, and Ray's nodes have at most "
            f"{max_cpus:g} and {max_gpus:g}. Lower resources.ranks, resources.cpus or resources.gpus."
        )
    return Placement(bundle, min(capacity, resources.concurrent or capacity))


def run_trials(controller: SweepController, placement: Placement, scratch: Path) -> None:
    """Runs trials until the controller has no more to start, and all that it started have ended."""
    os.environ.update(_TUNE_SWITCHES)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    log.info(
        f"Running trials, {placement.max_concurrent_trials} at a time. Each has its log in {controller.folder}/trials."
    )

    tuner = tune.Tuner(
        tune.with_resources(TrialActor, tune.PlacementGroupFactory([placement.bundle])),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(controller),
            scheduler=_Asha(controller) if controller.sweep.plan.asha.after else None,
            num_samples=-1,  # Tune sets no limit, and the searcher says when there are no more trials.
            max_concurrent_trials=placement.max_concurrent_trials,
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


class _HoldsController:
    """Keeps the controller, which has threads, out of the pickles that Tune makes for a restore that never happens."""

    controller: SweepController

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "controller"}


class _Searcher(_HoldsController, Searcher):
    """Gives Tune the trials that the controller chooses."""

    def __init__(self, controller: SweepController) -> None:
        super().__init__(metric="score", mode="max")
        self.controller = controller

    def suggest(self, trial_id: str) -> Any:
        """Returns the next trial's configuration for Tune or, if none can start, whether to ask again."""
        controller = self.controller
        trial = controller.start_next_trial()
        if trial is None:
            # None makes Tune ask again later. A trial that finishes may bring its setting's other seeds.
            return None if controller.running_trials else Searcher.FINISHED

        resources = controller.sweep.plan.resources
        spec = TrialSpec(
            name=trial.name,
            recipe_path=controller.recipe_path(trial),
            curve=controller.validation_curve(trial),
            reported_validations=len(trial.scores),
            num_ranks=resources.ranks,
            threads_per_rank=max(1, int(resources.cpus)),
            cwd=Path.cwd(),
        )
        return {"spec": spec}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Does nothing, because the search learns from the record."""

    def save(self, checkpoint_path: str) -> None:
        """Does nothing, because the searcher has no state."""


class _Asha(_HoldsController, ASHAScheduler):
    """Tune's ASHA, but it knows trials by dkd's names, which outlast a restart, and judges only first seeds."""

    def __init__(self, controller: SweepController) -> None:
        asha = controller.sweep.plan.asha
        super().__init__(
            time_attr="validation",
            metric="score",
            mode="max" if controller.record.sign > 0 else "min",
            max_t=_UNLIMITED,
            grace_period=asha.after or 1,
            reduction_factor=asha.reduction,
        )
        self.controller = controller
        self._known_names: set[str] = set()

        # Replay the scores from before a restart, so that new trials are compared with them.
        first_trials = [setting.trials[0] for setting in controller.record.settings if setting.trials]
        for trial in first_trials:
            for validation, score in enumerate(trial.scores, start=1):
                self._judge(trial.name, {"validation": validation, "score": score})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name = trial.config["spec"].name
        is_first_seed = any(setting.trials[0].name == name for setting in self.controller.record.settings)
        return self._judge(name, result) if is_first_seed else TrialScheduler.CONTINUE

    def _judge(self, name: str, result: dict[str, Any]) -> str:
        """Returns ASHA's verdict on a result. ASHA reads only a trial's id, and does not use Tune's controller."""
        stand_in_trial: Any = SimpleNamespace(trial_id=name)
        tune_controller: Any = None
        if name not in self._known_names:
            self._known_names.add(name)
            super().on_trial_add(tune_controller, stand_in_trial)
        return super().on_trial_result(tune_controller, stand_in_trial, result)


class _Recorder(_HoldsController, tune.Callback):
    """Passes the reports of each `TrialActor`, and the way in which it ended, on to the controller."""

    def __init__(self, controller: SweepController) -> None:
        self.controller = controller

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.controller.stop.listen()  # Tune installs a signal handler of its own as it starts.

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        name = trial.config["spec"].name
        # A report with a node tells the placement, and one with an exit code is left to `on_trial_complete`. Any other
        # is a validation or, without a score, a heartbeat.
        if "node" in result:  # `TrialActor` lists the kinds of report, and their keys.
            self.controller.record_placement(name, result["node"], result["gpus"])
        elif "exit_code" not in result and result.get("has_begun", True):
            self.controller.record_progress(name, result.get("score"))

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        name = trial.config["spec"].name
        exit_code = trial.last_result.get("exit_code")
        if exit_code is None:  # ASHA ended the actor before its job had exited.
            self.controller.end_trial(name, "stopped")
        elif exit_code == 0:
            self.controller.end_trial(name, "finished")
        elif _was_asked_to_stop(exit_code) or self.controller.stop.is_requested:
            self.controller.end_trial(name, "waiting", "it was asked to stop")
        else:
            self.controller.end_trial(name, "failed", trial.last_result["reason"])

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Queues again a trial whose actor or node was lost, since that says nothing about its setting."""
        error = trial.get_error()
        reason = first_line(getattr(error, "cause", None) or error)
        self.controller.end_trial(trial.config["spec"].name, "waiting", f"Ray lost it: {reason}")


def _was_asked_to_stop(exit_code: int) -> bool:
    """Returns whether a job ended for a signal to stop: N killed it (code -N), or it saved and exited (128 + N)."""
    signal_number = -exit_code if exit_code < 0 else exit_code - 128
    return signal_number in SIGNALS
