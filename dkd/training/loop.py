"""The training loop."""

import math
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd.config.recipe import flatten
from dkd.distributed import stopping
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure
from dkd.reporting.progress import Progress, log
from dkd.runs.checkpoint import OPTIMIZER, WEIGHTS, TrainState
from dkd.runs.folder import RunFolder
from dkd.runs.metrics_file import VALIDATED
from dkd.runs.shards import Piece, Pieces
from dkd.sdk.nn.flops import peak_rate
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sharding.state import assign_buffers, buffers_of, room_for_weights
from dkd.sharding.zero import ZeroEngine
from dkd.tracking.tracker import Tracker
from dkd.training.agreement import Agreement
from dkd.training.evaluation import Records, validate, validation_dtype
from dkd.training.loader import StepDataset
from dkd.training.meter import ThroughputMeter
from dkd.training.saving import Saver
from dkd.training.schedule import learning_rate
from dkd.training.trace import traced


@dataclass
class Loop:
    task: Task[Any]
    ranks: Ranks
    zero: ZeroEngine
    eval_model: StudentModel
    """Hollow. It validates with the live model's weights, and has none of DeepSpeed's hooks."""
    steps: StepDataset
    validation: Records
    run: RunFolder
    tracker: Tracker
    saver: Saver

    def train(self, train_state: TrainState, total: int, unvalidated_row: dict[str, Any] | None = None) -> None:
        """Trains up to step `total`. The `unvalidated_row` is that of a checkpoint whose validation was cut off."""
        if unvalidated_row:
            self._validate_saved_step(train_state, unvalidated_row)
            if train_state.step == total or train_state.is_out_of(self.task.recipe.train.patience):
                return

        train, plan, device = self.task.recipe.train, self.steps.plan, self.ranks.device
        meter = ThroughputMeter(device, peak_rate(device, DTYPES[self.zero.precision]))
        with (
            stopping.deferred(self.ranks, lambda: f"Step {train_state.step:,} is saved in {self.run.path}.") as stop,
            Progress("train", "steps", total, train_state.step) as progress,
            closing(self.steps.stream(range(train_state.step + 1, total + 1), device)) as steps,
        ):
            agreement = Agreement(self.ranks, stop)
            with self.ranks.together(), meter.waiting_for_data():
                following = next(steps, None)
            while step := following:
                train_state.step = k = step.number
                self._seed(k)
                lr = learning_rate(train, k, total)
                with traced(self.run.trace(k), self.ranks) if k in train.profile_steps else nullcontext():
                    shares = self.zero.start_step(step, lr)
                    with agreement.postponing(), meter.waiting_for_data():  # While the device computes.
                        following = next(steps, None)
                        self.saver.raise_any_failure()
                    result = self.zero.finish_step(step, shares, agreement.flags())
                agreement.settle(result.flags)
                if not result.is_finite:  # Both figures are global, so all ranks stop here.
                    raise self._diverged(k, f"the loss is {result.loss} and the gradient norm {result.grad_norm}")

                meter.count(step)
                row: dict[str, Any] = {"step": k, "epoch": plan.epoch_of(k) + 1, "loss": result.loss}
                row |= dict.fromkeys(self.task.student_spec.weights()) | result.terms
                row |= {"grad_norm": result.grad_norm, "lr": lr}
                is_due = k % train.validate_every == 0 if train.validate_every else plan.ends_epoch(k)
                validates = is_due or k == total
                logs = validates or k == 1 or k % train.log_every == 0
                saves = bool(stop.agreed) or k == total or k % train.checkpoint_every == 0
                if logs:
                    row |= meter.read()

                if validates:
                    self._end_step_with_validation(train_state, row, stop, is_checkpoint_due=saves)
                else:
                    if logs:  # Before the checkpoint: a resume cuts off later lines, and cannot make up lost ones.
                        with self.ranks.together() if saves else agreement.postponing():
                            self._log(row, durable=saves)
                    if saves:
                        self._save(train_state, is_last=bool(stop.agreed))
                if logs or saves:
                    meter.restart()
                progress.note = f"loss {result.loss:.3f}"
                progress.advance()
                if stop.agreed or k == total or train_state.is_out_of(train.patience):
                    break

    def _end_step_with_validation(
        self, train_state: TrainState, row: dict[str, Any], stop: stopping.Stop, *, is_checkpoint_due: bool
    ) -> None:
        """A checkpoint that is due is saved first. Any other is saved only if the validation calls for one."""
        self._refuse_diverged_weights(train_state.step)
        if is_checkpoint_due:
            self.saver.save_before_validation(train_state, self._pieces(), self.zero.counters(), row)

        row = row | self._validate(train_state)
        # A request to stop that came meanwhile does not wait for another step.
        ends = stop.is_due() or train_state.is_out_of(self.task.recipe.train.patience)
        saves = is_checkpoint_due or ends or train_state.step == train_state.best_step
        with self.ranks.together():
            self._log(row, durable=saves)

        if is_checkpoint_due:
            self.saver.record_validation(train_state)
        elif saves:
            self._save(train_state, is_last=ends)

    def _validate_saved_step(self, train_state: TrainState, row: dict[str, Any]) -> None:
        """The job that saved the step may have been killed after it had logged the scores."""
        row = row | self._validate(train_state)
        with self.ranks.together():
            if self.ranks.is_main and all(logged["step"] < row["step"] for logged, _ in self.run.metrics()):
                self._log(row, durable=True)
        self.saver.record_validation(train_state)

    def _log(self, row: dict[str, Any], *, durable: bool) -> None:
        if self.ranks.is_main:
            self.run.append_metrics(row, durable=durable)
            self.tracker.notify()

    def _seed(self, step: int) -> None:
        """Dropout follows from the step, so a resume needs no saved random state."""
        sequence = np.random.SeedSequence([self.task.recipe.seed, step, self.ranks.index])
        torch.manual_seed(int(sequence.generate_state(1)[0]))

    def _validate(self, train_state: TrainState) -> dict[str, float]:
        assign_buffers(self.eval_model, buffers_of(self.zero.student))
        dtype = validation_dtype(self.eval_model, self.zero.precision, self.ranks.device)
        room: float = room_for_weights(self.task.recipe.train, self.ranks.device)
        if self.zero.has_weights_in(dtype):
            room = math.inf
        weights = self.zero.weights(dtype)
        evaluation, score = validate(self.task, self.eval_model, weights, room, self.validation, self.ranks, dtype)
        train_state.record(score, self.task.metrics_spec.sign())
        log.info(
            f"step {train_state.step:,}: validation {self.task.metrics_spec.chosen} {score:.2f} "
            f"(best {train_state.best_score:.2f}, at step {train_state.best_step:,})"
        )
        self.ranks.on_main(lambda: self.run.write_samples(train_state.step, evaluation.samples))
        scores = flatten(evaluation.scores, VALIDATED)
        return {name: value for name, value in scores.items() if isinstance(value, float)}

    def _save(self, train_state: TrainState, *, is_last: bool) -> None:
        self._refuse_diverged_weights(train_state.step)
        self.saver.save(train_state, self._pieces(), self.zero.counters(), is_last=is_last)

    def _pieces(self) -> dict[str, Pieces]:
        """Returns this rank's share of a checkpoint."""
        buffers = buffers_of(self.zero.student) if self.ranks.is_main else {}
        weights = self.zero.own_weights() | {name: Piece.whole(buffer.clone()) for name, buffer in buffers.items()}
        return {WEIGHTS: weights, OPTIMIZER: self.zero.own_moments()}

    def _refuse_diverged_weights(self, step: int) -> None:
        sums = {name: piece.values.sum() for name, piece in self.zero.own_weights().items()}
        are_finite = torch.stack(list(sums.values())).isfinite().tolist() if sums else []
        mine = [name for name, is_finite in zip(sums, are_finite, strict=True) if not is_finite]
        if names := [name for own in self.ranks.gather(mine) for name in own]:
            raise self._diverged(step, f"the weights {names[0]} are not finite")

    def _diverged(self, step: int, how: str) -> Failure:
        self.saver.wait()
        steps = self.ranks.on_main(self.run.checkpoints.steps)
        kept = f"The last good checkpoint is {self.run.checkpoints.path(steps[-1])}. " if steps else ""
        return Failure(
            f"Training stopped at step {step:,}: {how}. {kept}"
            "Try a lower train.lr or a longer warm-up, in a new output folder."
        )
