"""The training loop."""

from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd import stopping
from dkd.errors import Failure
from dkd.operations import peak_rate
from dkd.precision import DTYPES
from dkd.progress import Progress, log
from dkd.ranks import Ranks
from dkd.recipe import flatten
from dkd.task import Student, Task
from dkd.training.agreement import Agreement
from dkd.training.checkpoint import OPTIMIZER, WEIGHTS, Standing
from dkd.training.evaluation import Records, validate
from dkd.training.loader import Steps
from dkd.training.meter import Meter
from dkd.training.metrics_file import VALIDATED
from dkd.training.run_folder import RunFolder
from dkd.training.schedule import learning_rate
from dkd.training.state import assign_buffers, buffers_of, weights_of
from dkd.training.trace import traced
from dkd.training.tracking import Tracker
from dkd.training.zero import MOMENTS, Zero


@dataclass
class Loop:
    task: Task[Any]
    ranks: Ranks
    zero: Zero
    twin: Student
    """An undivided fp32 copy on the CPU. It validates, and holds the frozen weights, which ZeRO may round."""
    steps: Steps
    validation: Records
    run: RunFolder
    tracker: Tracker

    def train(self, standing: Standing, total: int) -> None:
        train, plan, device = self.task.recipe.train, self.steps.plan, self.ranks.device
        meter = Meter(device, peak_rate(device, DTYPES[self.zero.precision]))
        with (
            stopping.deferred(self.ranks, lambda: f"Step {standing.step:,} is saved in {self.run.path}.") as stop,
            Progress("train", "steps", total, standing.step) as progress,
            closing(self.steps.stream(range(standing.step + 1, total + 1), device)) as steps,
        ):
            agreement = Agreement(self.ranks, stop)
            with self.ranks.together(), meter.waiting_for_data():
                following = next(steps, None)
            while step := following:
                standing.step = k = step.number
                self._seed(k)
                lr = learning_rate(train, k, total)
                with traced(self.run.trace(k), self.ranks) if k in train.profile_steps else nullcontext():
                    shares = self.zero.start_step(step, lr)
                    with agreement.postponing(), meter.waiting_for_data():  # While the device computes.
                        following = next(steps, None)
                    result = self.zero.finish_step(step, shares, agreement.flags())
                agreement.settle(result.flags)
                if not result.is_finite:  # Both figures are global, so all ranks stop here.
                    raise self._diverged(k, f"the loss is {result.loss} and the gradient norm {result.grad_norm}")

                meter.count(step)
                row: dict[str, Any] = {"step": k, "epoch": plan.epoch_of(k) + 1, "loss": result.loss}
                row |= dict.fromkeys(self.task.weights()) | result.terms
                row |= {"grad_norm": result.grad_norm, "lr": lr}
                validates = k == total or (
                    k % train.validate_every == 0 if train.validate_every else plan.ends_epoch(k)
                )
                if logs := validates or k == 1 or k % train.log_every == 0:
                    row |= meter.read()
                if validates:
                    row |= self._validate(standing)
                    stop.is_due()  # A request that came meanwhile does not wait for another step.
                ends = bool(stop.agreed) or k == total or standing.is_out_of(train.patience)
                saves = ends or k == standing.best_step or k % train.checkpoint_every == 0
                if logs:  # Before the checkpoint: a resume cuts off later lines, and cannot make up lost ones.
                    with self.ranks.together() if saves else agreement.postponing():
                        self._log(row, durable=saves)
                if saves:
                    self._save(standing)
                if logs or saves:
                    meter.restart()
                progress.note = f"loss {result.loss:.3f}"
                progress.advance()
                if ends:
                    break

    def _log(self, row: dict[str, Any], *, durable: bool) -> None:
        if self.ranks.is_main:
            self.run.append_metrics(row, durable=durable)
            self.tracker.sync()

    def _seed(self, step: int) -> None:
        """Dropout follows from the step, so a resume needs no saved random state."""
        sequence = np.random.SeedSequence([self.task.recipe.seed, step, self.ranks.index])
        torch.manual_seed(int(sequence.generate_state(1)[0]))

    def _validate(self, standing: Standing) -> dict[str, float]:
        self._update_twin(standing.step)
        evaluation, score = validate(self.task, self.twin, self.validation, self.ranks)
        standing.record(score)
        log.info(
            f"step {standing.step:,}: validation {self.task.chosen_metric} {score:.2f} "
            f"(best {standing.best_score:.2f}, at step {standing.best_step:,})"
        )
        self.ranks.on_main(lambda: self.run.write_samples(standing.step, evaluation.samples))
        scores = flatten(evaluation.scores, VALIDATED)
        return {name: value for name, value in scores.items() if isinstance(value, float)}

    def _save(self, standing: Standing) -> None:
        self._update_twin(standing.step)
        counters, moments = self.zero.counters(), {}
        for moment in MOMENTS if counters.updates else ():
            for name, value in self.zero.whole(moment):
                if self.ranks.is_main:
                    moments[f"{moment}.{name}"] = value.to("cpu", copy=True)
        tensors = {WEIGHTS: weights_of(self.twin), OPTIMIZER: moments}
        keep = self.task.recipe.train.keep_checkpoints
        self.ranks.on_main(lambda: self.run.checkpoints.save(standing, tensors, counters, keep))

    def _update_twin(self, step: int) -> None:
        for name, value in self.zero.whole():
            if not value.isfinite().all():
                raise self._diverged(step, f"the weights {name} are not finite")
            self.twin.get_parameter(name).data.copy_(value)
        assign_buffers(self.twin, buffers_of(self.zero.student))

    def _diverged(self, step: int, how: str) -> Failure:
        steps = self.run.checkpoints.steps()
        kept = f"The last good checkpoint is {self.run.checkpoints.path(steps[-1])}. " if steps else ""
        return Failure(
            f"Training stopped at step {step:,}: {how}. {kept}"
            "Try a lower train.lr or a longer warm-up, in a new output folder."
        )
