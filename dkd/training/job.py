"""The training job: checks what it was given, trains from the last checkpoint, exports and scores."""

import copy
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch

from dkd import heap, precision
from dkd.cache.joined import JoinedReader, Parts, check_cache
from dkd.cache.staging import Staging
from dkd.errors import Stopped, UserError
from dkd.locks import locked, locked_if_writable
from dkd.operations import peak_rate
from dkd.progress import Progress, counted, log, log_file
from dkd.ranks import Ranks
from dkd.task import Task
from dkd.training.card import card_text
from dkd.training.checkpoint import OPTIMIZER, WEIGHTS, Standing, State
from dkd.training.compiling import warm_up
from dkd.training.evaluation import Records, evaluate_export, validate
from dkd.training.loader import Steps, to_device
from dkd.training.loop import Loop
from dkd.training.meter import small_batch_warning
from dkd.training.metrics_file import LOG, VALIDATED
from dkd.training.mirror import FINISHED, RunMirror
from dkd.training.model_folder import Exported, ModelFolder
from dkd.training.overlap import overlapping_rows, plan_without, scored_records
from dkd.training.run_folder import IDENTITY, RunFolder
from dkd.training.state import assign_buffers, assign_weights, buffers_of
from dkd.training.store import Store, open_store
from dkd.training.tracking import Tracker, bring_up_to_date, track
from dkd.training.zero import Zero
from dkd.training.zero_config import deepspeed_config

_BATCHES_TO_LOOK_AT = 8


def train_student(task: Task[Any], ranks: Ranks, *, is_shared: bool, store_answered: bool) -> dict[str, Any]:
    """Returns the content of `results.json`. A job waits for another at a run that `is_shared`, as a teacher's is."""
    folder = RunFolder(task.recipe.output)
    ranks.on_main(lambda: folder.refuse_other_run(task.recipe))
    cache = ranks.on_main(lambda: check_cache(task))
    # A finished run needs no staging, student or GPU, so that any machine can send it to a store.
    job = None if ranks.on_main(lambda: folder.is_finished(task.recipe)) else _Job(task, cache, ranks)
    store = None
    try:
        with ExitStack() as held:
            with ranks.together():
                if ranks.is_main:
                    held.enter_context((locked if job else locked_if_writable)(folder.path, wait=is_shared))
                    folder.refuse_other_run(task.recipe, cache.fingerprint)
                    store = open_store(task.recipe, has_answered=store_answered)
            if ranks.on_main(lambda: folder.is_finished(task.recipe)):
                return ranks.on_main(lambda: _leave_finished(folder, store))
            return (job or _Job(task, cache, ranks)).run(store)
    except Stopped:
        ranks.gather(None)  # The first rank to exit ends the others, and the main one has its tracker to close.
        raise


def _leave_finished(folder: RunFolder, store: Store | None) -> dict[str, Any]:
    """Only a store that lacks the run has anything to do."""
    results = folder.results() or {}
    if store:
        bring_up_to_date(RunMirror(store, folder), FINISHED)
    log.info(f"{folder.path} finished at step {results['steps']:,}. There is nothing to do.")
    return results


class _Job:
    def __init__(self, task: Task[Any], cache: Parts, ranks: Ranks) -> None:
        """Makes every further check that can refuse the job, and writes nothing in the run folder."""
        self.task, self.ranks, self.train = task, ranks, task.recipe.train
        self.folder, staging = RunFolder(task.recipe.output), Staging(cache, task.recipe.cache.stage)
        with ranks.together():
            if ranks.is_first_on_node:
                staging.bring()
        self.cache, self.model, splits = staging.parts, ModelFolder(self.folder.path), task.splits()
        with Progress.expected():
            self.left_out = ranks.on_main(self._overlap)
        with Progress.expected(), ranks.together():
            self.evaluated: dict[str, Records] = {
                name: JoinedReader(self.cache, name, task.evaluation_fields()) for name in splits.evaluated
            }
            reader = JoinedReader(self.cache, splits.train, task.training_fields(self.cache.stored(splits.train)))
            self.precision = precision.choose(self.train.precision, ranks.device)
            task.check_scores(scored_records(task, self.cache, [splits.validation]))
            torch.manual_seed(task.recipe.seed)
            self.student = task.student(self.cache.assets)
            plan = plan_without(task, reader, self.left_out)
            self.total = self.train.steps or plan.steps_in(self.train.epochs)
            is_fixed = self.train.fixed_shapes
            if is_fixed is None:
                is_fixed = self.train.compile or ranks.device.type != "cpu"
            self.steps = Steps(task, self.student, reader, plan, self.total, ranks.index, ranks.count, is_fixed)
            self.config = deepspeed_config(self.train, self.precision, self.student, ranks.device, ranks.count)
            self.student.check(self.steps.first_batch, ranks.count * self.train.accumulation)

    def _overlap(self) -> np.ndarray:
        return overlapping_rows(self.task, self.cache) if self.folder.leaves_out_overlap() else np.empty(0, np.int64)

    def run(self, store: Store | None) -> dict[str, Any]:
        with Progress.expected(), ExitStack() as held:
            state, earlier = self.ranks.on_main(lambda: (self.folder.checkpoints.latest(), self.folder.results()))
            standing = state.standing if state else Standing()
            self.ranks.on_main(lambda: self._refuse_fewer_steps(standing, earlier))
            if earlier and self.ranks.on_main(lambda: self._has_no_more_to_do(earlier, standing)):
                return self.ranks.on_main(lambda: _leave_finished(self.folder, store))
            with self.ranks.together():
                if self.ranks.is_main:
                    self._begin(standing, earlier)
                    held.enter_context(log_file(self.folder.path / LOG))
            self.ranks.wait_for(self.folder.path / IDENTITY)
            self._announce(standing, was_finished=bool(earlier))
            with ExitStack() as tracking:
                with self.ranks.together():
                    mirror = RunMirror(store, self.folder, tags={"layout": self._layout()}) if store else None
                    tracker = tracking.enter_context(track(mirror))
                if not self._is_trained(standing):
                    self._train(state, standing, tracker)
                results = self._export_and_score(standing)
                if mirror:
                    mirror.results = results
            # Last of all: once the results are there, the same command does nothing.
            self.ranks.on_main(lambda: self.folder.write_results(results))
            return results

    def _is_trained(self, standing: Standing) -> bool:
        return standing.step >= self.total or standing.is_out_of(self.train.patience)

    def _refuse_fewer_steps(self, standing: Standing, results: dict[str, Any] | None) -> None:
        exported = self.model.exported()
        reached = max(standing.step, results["steps"] if results else 0, exported.step if exported else 0)
        if reached > self.total:
            raise UserError(
                f"{self.folder.path} has already trained for {reached:,} steps, and the recipe asks for "
                f"{self.total:,}. Ask for at least as many, or set output to a new folder."
            )

    def _has_no_more_to_do(self, results: dict[str, Any], standing: Standing) -> bool:
        """For a run that has results, and has been given another length or has lost its export."""
        step = results["steps"]
        has_model = self.model.path.is_dir() and self.folder.recipe().train.export == self.train.export
        if standing.step == step:
            return has_model and self._is_trained(standing)
        if has_model and (step >= self.total or results["stopped_early"]):
            return True
        if not standing.step:
            raise UserError(
                f"{self.folder.path} finished at step {step:,}, and the checkpoint to go on from is gone. "
                "Restore it, or set output to a new folder."
            )
        return False

    def _begin(self, standing: Standing, results: dict[str, Any] | None) -> None:
        if results and self.model.path.is_dir() and not self.model.exported():  # A run of version 1 has no record.
            rows = (row for row, _ in self.folder.metrics() if row["step"] == results["best_step"])
            score = next(rows, {}).get(VALIDATED + self.task.chosen_metric)
            self.model.record(Exported(step=results["best_step"], score=score))
        before = self.folder.recipe().train if standing.step else self.train
        length = before.steps or self.steps.plan.steps_in(before.epochs or 0)
        recipe = self.task.resolved_recipe()
        self.folder.begin(recipe, self.cache.fingerprint, standing.step, None if length == self.total else length)

    def _announce(self, standing: Standing, *, was_finished: bool) -> None:
        whole = sum(parameter.numel() for parameter in self.student.parameters())
        trained = sum(parameter.numel() for parameter in self.student.parameters() if parameter.requires_grad)
        share = f"{trained:,} of " * (trained < whole)
        log.info(f"Training {share}{whole:,} parameters for {self.total:,} steps: {self._layout()}.")
        if len(self.left_out):
            examples = counted(len(self.left_out), "training examples")
            log.info(f"Left out {examples} whose text is also in the validation or test set.")
        shares = self.ranks.count * self.train.accumulation
        if (most := max(len(self.steps.plan.batch(step)) for step in range(1, _BATCHES_TO_LOOK_AT + 1))) < shares:
            log.warning(
                f"A batch has about {most} samples to divide among {shares} ranks and micro-batches, so some "
                "are idle. Use fewer, or a larger batch."
            )
        if self.ranks.device.type != "cpu":
            self._warn_of_small_batches()
        if was_finished and not self._is_trained(standing):
            log.info(f"The run had finished at step {standing.step:,}. It follows the new schedule from there.")
        elif standing.step:
            log.info(f"Resuming after step {standing.step:,}.")

    def _warn_of_small_batches(self) -> None:
        rate = peak_rate(self.ranks.device, precision.DTYPES[self.precision])
        with self.ranks.together():
            if self.ranks.is_main and (warning := small_batch_warning(self.steps, rate)):
                log.warning(warning)

    def _layout(self) -> str:
        offload = ", optimizer offloaded" * self.train.offload_optimizer
        accumulation = f", {self.train.accumulation} micro-batches" * (self.train.accumulation > 1)
        shapes = ", fixed shapes" if self.steps.shapes else ""
        compiled = ", compiled" if self.train.compile else ""
        return f"{self.ranks}, ZeRO-{self.train.zero_stage}, {self.precision}{offload}{accumulation}{shapes}{compiled}"

    def _train(self, state: State | None, standing: Standing, tracker: Tracker) -> None:
        checkpoints = self.folder.checkpoints
        weights = checkpoints.load(standing.step, WEIGHTS) if state else {}
        validation = self.evaluated[self.task.splits().validation]
        if state:
            if state.format_version == 1:
                self._score_best_again(standing, validation)
            assign_weights(self.student, weights)
        live = copy.deepcopy(self.student)
        if self.train.compile:
            with self.ranks.together():
                warm_up(live, self.steps.one_sample())
        with closing(Zero(live, self.config, self.train, self.precision, self.ranks)) as zero:
            if state:
                with self.ranks.together():
                    step = to_device(self.steps.read(standing.step + 1), self.ranks.device)
                zero.restore(weights, checkpoints.load(standing.step, OPTIMIZER), state.optimizer, step)
                weights.clear()
            assign_buffers(live, buffers_of(self.student))  # The passes so far were not steps, and may have moved them.
            if self.ranks.device.type == "cpu":
                heap.keep_freed_memory()
            loop = Loop(self.task, self.ranks, zero, self.student, self.steps, validation, self.folder, tracker)
            loop.train(standing, self.total)
        if standing.step < self.total:
            log.info(f"Stopped early: {standing.validations_since_best} validations brought no better score.")

    def _score_best_again(self, standing: Standing, validation: Records) -> None:
        """A checkpoint of version 1 has its best score by measures that have since been corrected."""
        if step := standing.best_step:
            assign_weights(self.student, self.folder.checkpoints.load(step, WEIGHTS))
            _, score = validate(self.task, self.student, validation, self.ranks)
            standing.best_score = score
            with self.ranks.together():
                if self.ranks.is_main and (exported := self.model.exported()) and exported.step == step:
                    self.model.record(exported.model_copy(update={"score": score}))

    def _export_and_score(self, standing: Standing) -> dict[str, Any]:
        best = self.ranks.on_main(lambda: self._export(standing))
        self.ranks.wait_for(self.model.path)
        scored = evaluate_export(self.task, self.model.path, self.evaluated, self.folder, self.ranks)
        self.ranks.on_main(lambda: self.model.write_card(card_text(self.task, scored["scores"], best)))
        return {
            "task": self.task.recipe.task,
            "steps": standing.step,
            "best_step": best,
            "stopped_early": standing.step < self.total,
            "world_size": self.ranks.count,
            "zero_stage": self.train.zero_stage,
            "precision": self.precision,
            "layout": self._layout(),
            "cache_fingerprint": self.cache.fingerprint,
            "overlapping_examples_left_out": len(self.left_out),
            **scored,
        }

    def _export(self, standing: Standing) -> int:
        """Returns the step that is in `model/`."""
        # A run that was cut short may never have validated.
        is_by_score = self.train.export == "best" and standing.best_step
        step, score = (standing.best_step, standing.best_score) if is_by_score else (standing.step, None)
        earlier = self.model.exported() if self.train.export == "best" else None
        if earlier and earlier.score is not None and (score is None or earlier.score > score):
            log.info(f"No checkpoint is as good as the export of step {earlier.step:,}, so that stays.")
            return earlier.step
        if damaged := self.folder.checkpoints.damage(step, WEIGHTS):
            raise UserError(f"{damaged} is damaged or missing. Restore it, or run the command again to do without it.")
        assign_weights(self.student, self.folder.checkpoints.load(step, WEIGHTS))
        self.model.replace(self.student, step, score)
        return step
