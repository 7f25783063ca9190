"""Runs the training loop: takes steps, and logs, validates and saves checkpoints between them."""

import math
from collections import Counter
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
from dkd.runs.metrics_file import VALIDATION_PREFIX
from dkd.runs.shards import Piece, Pieces
from dkd.sdk.nn.flops import measure_peak_flops
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sharding.state import assign_buffers, persistent_buffers, weight_memory_budget
from dkd.sharding.step import StepResult
from dkd.sharding.zero import ZeroEngine
from dkd.tracking.tracker import Tracker
from dkd.training.agreement import Agreement
from dkd.training.evaluation import SplitRecords, TeacherReferences, validate, validation_dtype
from dkd.training.loader import StepDataset
from dkd.training.meter import ThroughputMeter
from dkd.training.saving import CheckpointSaver
from dkd.training.table import RightAnswers, count_right_answers
from dkd.training.trace import record_trace

MetricsRow = dict[str, Any]
"""A metrics row is one line of `metrics.jsonl`.

It has `step`, `epoch`, `loss`, each loss term by its name, `grad_norm` and `lr`, and then the figures of
`ThroughputMeter.read`. A step that was validated also has its scores, under names that start with `VALIDATION_PREFIX`.
"""


@dataclass
class TrainingLoop:
    """Trains a student whose engine is set up. Every rank runs it, and all reach each collective in the same order."""

    task: Task[Any]
    ranks: Ranks
    engine: ZeroEngine
    eval_model: StudentModel
    """The weightless student. It validates with the engine's live weights, and has none of DeepSpeed's hooks."""
    dataset: StepDataset
    validation_records: SplitRecords
    validation_references: TeacherReferences | None
    folder: RunFolder
    tracker: Tracker
    saver: CheckpointSaver

    def train(self, train_state: TrainState, unvalidated_row: MetricsRow | None = None) -> None:
        """Trains from the step after `train_state.step` until the run ends, and keeps `train_state` up to date.

        Give the `unvalidated_row` of a checkpoint whose validation was cut off, and that validation is made first. A
        request to stop saves a checkpoint and raises `Stopped`.
        """
        train = self.task.recipe.train
        total_steps = self.dataset.plan.total_steps
        device = self.ranks.device

        if unvalidated_row:
            self._validate_saved_step(train_state, unvalidated_row)
            if train_state.step == total_steps or train_state.has_run_out_of_patience(train.patience):
                return

        def describe_last_checkpoint() -> str:
            return f"Step {train_state.step:,} is saved in {self.folder.path}."

        steps = range(train_state.step + 1, total_steps + 1)
        meter = ThroughputMeter(device, measure_peak_flops(device, DTYPES[self.engine.precision]))
        with (
            stopping.deferring_stop(self.ranks, describe_last_checkpoint) as stop,
            Progress("train", "steps", total_steps, train_state.step) as progress,
            closing(self.dataset.stream(steps, device)) as loader,
        ):
            agreement = Agreement(self.ranks, stop)
            with self.ranks.together(), meter.waiting_for_data():
                next_inputs = next(loader)

            for step in steps:
                inputs = next_inputs
                train_state.step = step
                self._seed(step)
                lr = self.dataset.plan.schedule.learning_rate(step)

                is_profiled = step in train.profile_steps
                with record_trace(self.folder.trace_path(step), self.ranks) if is_profiled else nullcontext():
                    rank_shares = self.engine.start_step(inputs, lr)
                    # The host gets the next batch while the device computes. The last step has none to get.
                    with agreement.postpone_failure(), meter.waiting_for_data():
                        next_inputs = next(loader, inputs)
                        self.saver.raise_any_failure()
                    result = self.engine.finish_step(inputs, rank_shares, agreement.flags())

                agreement.settle(result.flag_counts)
                if not result.is_finite:  # Both figures are global, so all ranks stop here.
                    symptom = f"the loss is {result.loss} and the gradient norm {result.grad_norm}"
                    raise self._divergence_error(step, symptom)

                meter.count(inputs)
                self._end_step(train_state, self._metrics_row(step, result, lr), meter, agreement)
                progress.note = f"loss {result.loss:.3f}"
                progress.advance()
                if stop.is_agreed or train_state.has_run_out_of_patience(train.patience):
                    break

    def _seed(self, step: int) -> None:
        """Seeds torch from the step and the rank, so that a resume repeats the dropout with no saved random state."""
        seed_sequence = np.random.SeedSequence([self.task.recipe.seed, step, self.ranks.index])
        torch.manual_seed(int(seed_sequence.generate_state(1)[0]))

    def _metrics_row(self, step: int, result: StepResult, lr: float) -> MetricsRow:
        """Returns the step's own figures. A loss term that is off at this step is None."""
        return {
            "step": step,
            "epoch": self.dataset.plan.epoch_of(step) + 1,
            "loss": result.loss,
            # Every term starts as None, and those that this step computed are then filled in.
            **dict.fromkeys(self.task.student_spec.weights()),
            **result.terms,
            "grad_norm": result.grad_norm,
            "lr": lr,
        }

    def _end_step(self, train_state: TrainState, row: MetricsRow, meter: ThroughputMeter, agreement: Agreement) -> None:
        """Does whichever of logging, validating and saving are due after this step."""
        train = self.task.recipe.train
        plan = self.dataset.plan
        step = train_state.step
        is_last_step = step == plan.total_steps
        is_stopping = agreement.stop.is_agreed

        should_validate = plan.ends_with_validation(step)
        should_log = should_validate or step == 1 or step % train.log_every == 0
        should_save = is_stopping or is_last_step or step % train.checkpoint_every == 0
        if should_log:
            row = row | meter.read()

        if should_validate:
            self._end_step_with_validation(train_state, row, agreement.stop, is_checkpoint_due=should_save)
        else:
            # Log before saving. A resume cuts off the lines after its checkpoint, but cannot make up for lost ones.
            if should_log:
                # A failure to log must be known before saving. Otherwise it can wait for the next step's collective.
                with self.ranks.together() if should_save else agreement.postpone_failure():
                    self._log(row, durable=should_save)
            if should_save:
                self._save(train_state, is_last=is_stopping)

        if should_log or should_save:  # The time spent on these is left out of the next throughput figures.
            meter.restart()

    def _end_step_with_validation(
        self, train_state: TrainState, row: MetricsRow, stop: stopping.Stop, *, is_checkpoint_due: bool
    ) -> None:
        """Validates, logs the metrics `row` with the scores added, and perhaps saves a checkpoint.

        A checkpoint that is due is saved first, so that a crash in the validation loses nothing. Otherwise one is saved
        afterwards, if this step is the best so far or the run ends here.
        """
        self._refuse_diverged_weights(train_state.step)
        if is_checkpoint_due:
            self.saver.save_before_validation(train_state, self._checkpoint_pieces(), self.engine.counters(), row)

        row = row | self._validate(train_state)
        # A request to stop that came during the validation does not wait for another step.
        is_ending = stop.is_due() or train_state.has_run_out_of_patience(self.task.recipe.train.patience)
        is_best = train_state.step == train_state.best_step
        has_checkpoint = is_checkpoint_due or is_ending or is_best
        with self.ranks.together():
            self._log(row, durable=has_checkpoint)

        if is_checkpoint_due:
            self.saver.record_validation(train_state)
        elif has_checkpoint:
            self._save(train_state, is_last=is_ending)

    def _validate_saved_step(self, train_state: TrainState, row: MetricsRow) -> None:
        """Validates a step that an earlier job saved and then failed to validate. `row` has that step's metrics."""
        row = row | self._validate(train_state)
        with self.ranks.together():
            # The earlier job may have been killed only after it had logged the scores.
            if self.ranks.is_main and all(logged_row["step"] < row["step"] for logged_row, _ in self.folder.metrics()):
                self._log(row, durable=True)
        self.saver.record_validation(train_state)

    def _validate(self, train_state: TrainState) -> dict[str, float]:
        """Scores the live weights, and records the result in `train_state`. Returns the scores for the metrics row."""
        metrics_spec = self.task.metrics_spec
        # The model that validates is a separate copy, so it needs the buffers as training has left them.
        assign_buffers(self.eval_model, persistent_buffers(self.engine.student))
        dtype = validation_dtype(self.eval_model, self.engine.precision, self.ranks.device)
        if self.engine.has_live_weights_in(dtype):
            memory_budget = math.inf  # The weights are shared, and take no more memory.
        else:
            memory_budget = weight_memory_budget(self.task.recipe.train, self.ranks.device)

        weights = self.engine.live_weights(dtype)
        records = self.validation_records
        references = self.validation_references
        counts: Counter[str] = Counter()
        evaluation, score = validate(
            self.task,
            self.eval_model,
            weights,
            memory_budget,
            records,
            self.ranks,
            dtype,
            references,
            counts,
            steps_between_validations=self.dataset.plan.steps_between_validations,
        )
        train_state.record(score, metrics_spec.sign())
        notes = "".join(f"; {description}: {count:,}" for description, count in counts.items())
        right_answers = self.ranks.on_main(lambda: count_right_answers(metrics_spec, evaluation, references))
        log.info(_validation_line(metrics_spec.chosen, score, train_state, right_answers) + notes)
        self.ranks.on_main(lambda: self.folder.write_samples(train_state.step, evaluation.samples))

        scores = flatten(evaluation.scores, VALIDATION_PREFIX)
        return {name: value for name, value in scores.items() if isinstance(value, float)}

    def _log(self, row: MetricsRow, *, durable: bool) -> None:
        """Appends a row to the run's metrics on the main rank. With `durable`, it is on disk before this returns."""
        if self.ranks.is_main:
            self.folder.append_metrics(row, durable=durable)
            self.tracker.notify()

    def _save(self, train_state: TrainState, *, is_last: bool) -> None:
        """Saves a checkpoint. `is_last` says that the job ends here, so the write is waited for."""
        self._refuse_diverged_weights(train_state.step)
        self.saver.save(train_state, self._checkpoint_pieces(), self.engine.counters(), is_last=is_last)

    def _checkpoint_pieces(self) -> dict[str, Pieces]:
        """Returns this rank's part of a checkpoint. The buffers go with the main rank's weights."""
        weights = self.engine.weights_to_save()
        if self.ranks.is_main:
            for name, buffer in persistent_buffers(self.engine.student).items():
                weights[name] = Piece.whole(buffer.clone())
        return {WEIGHTS: weights, OPTIMIZER: self.engine.moments_to_save()}

    def _refuse_diverged_weights(self, step: int) -> None:
        """Raises on every rank if any rank has a weight that is not finite, so that it is never saved or scored."""
        # One NaN or infinity makes a whole sum not finite. Stacking the sums means only one wait for the device.
        sums = {name: piece.values.sum() for name, piece in self.engine.weights_to_save().items()}
        are_finite = torch.stack(list(sums.values())).isfinite().tolist() if sums else []
        diverged_names = [name for name, is_finite in zip(sums, are_finite, strict=True) if not is_finite]
        for rank_names in self.ranks.gather(diverged_names):
            if rank_names:
                raise self._divergence_error(step, f"the weights {rank_names[0]} are not finite")

    def _divergence_error(self, step: int, symptom: str) -> Failure:
        """Returns the error for a run that has diverged. It names the last good checkpoint, once that is on disk.

        `symptom` is the clause that follows "Training stopped at step N:".
        """
        self.saver.wait()
        checkpoints = self.folder.checkpoints
        saved_steps = self.ranks.on_main(checkpoints.steps)

        message = f"Training stopped at step {step:,}: {symptom}. "
        if saved_steps:
            message += f"The last good checkpoint is {checkpoints.path(saved_steps[-1])}. "
        return Failure(message + "Try a lower train.lr or a longer warm-up, in a new output folder.")


def _validation_line(metric: str, score: float, train_state: TrainState, right_answers: dict[str, RightAnswers]) -> str:
    """Returns a validation's line of the log. As in the table that ends a run, a few right answers are counted."""
    best_score = train_state.best_score
    assert best_score is not None
    score_text = f"{score:.2f}"
    best_text = f"{best_score:.2f}"
    other_count = ""

    count = right_answers.get(metric)
    if count and math.isclose(score, 100 * count.correct / count.examples):
        score_text = str(count)
        best_text = str(RightAnswers(round(best_score * count.examples / 100), count.examples))
    elif right_answers:
        name, count = next(iter(right_answers.items()))
        other_count = f"; {name}: {count}"

    return (
        f"step {train_state.step:,}: validation {metric} {score_text} "
        f"(best {best_text}, at step {train_state.best_step:,}){other_count}"
    )
