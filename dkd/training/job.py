"""The training job: checks what it was given, trains from the last checkpoint, exports and scores."""

import math
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from dkd.cache.joined import CacheColumns, JoinedReader, check_cache
from dkd.cache.staging import Staging
from dkd.distributed import heap
from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.errors import Stopped, UserError
from dkd.io.locks import locked_if_writable
from dkd.io.storage import restore
from dkd.reporting.progress import Progress, counted, log, log_file
from dkd.runs.card import card_text
from dkd.runs.checkpoint import CheckpointInfo, TrainState
from dkd.runs.folder import IDENTITY, RunFolder
from dkd.runs.metrics_file import LOG, VALIDATED
from dkd.runs.model_folder import Exported, ModelFolder
from dkd.sdk.nn import precision
from dkd.sdk.nn.flops import peak_rate
from dkd.sdk.task import Task
from dkd.sharding.state import (
    assign_buffers,
    buffers_of,
    build_student,
    frozen_share,
    load_buffers,
    room_for_weights,
    shapes_of,
)
from dkd.sharding.zero import Read, ZeroEngine
from dkd.sharding.zero_config import deepspeed_config
from dkd.tracking.store import Store, open_store
from dkd.tracking.sync import FINISHED, RunSync
from dkd.tracking.tracker import Tracker, bring_up_to_date, track
from dkd.training.evaluation import Records, evaluate_export, validate
from dkd.training.exporting import export
from dkd.training.leakage import overlapping_rows, plan_without, scored_records
from dkd.training.loader import StepDataset, to_device
from dkd.training.loop import Loop
from dkd.training.meter import small_batch_warning
from dkd.training.saving import Saver
from dkd.weights import on_demand

_BATCHES_TO_LOOK_AT = 8
_CPU = torch.device("cpu")


def train_student(task: Task[Any], ranks: Ranks, *, is_shared: bool, store_answered: bool) -> dict[str, Any]:
    """Returns the content of `results.json`. A job waits for another at a run that `is_shared`, as a teacher's is."""
    folder = RunFolder(task.recipe.output)
    ranks.on_main(lambda: folder.refuse_other_run(task.recipe))
    ranks.on_main(lambda: folder.refuse_other_student(task))
    cache = ranks.on_main(lambda: check_cache(task))
    # A new run is checked before its folder is made. A finished one needs no staging, student or GPU.
    job = None if ranks.on_main((folder.path / IDENTITY).exists) else _Job(task, cache, ranks)
    store = None
    try:
        with ExitStack() as held:
            with ranks.together():
                if ranks.is_main:
                    held.enter_context(locked_if_writable(folder.path, wait=is_shared))
                    folder.refuse_other_run(task.recipe, cache.fingerprint)
                    restore(ModelFolder(folder.path).path)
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
        bring_up_to_date(RunSync(store, folder), FINISHED)
    log.info(f"{folder.path} finished at step {results['steps']:,}. There is nothing to do.")
    return results


class _Job:
    def __init__(self, task: Task[Any], cache: CacheColumns, ranks: Ranks) -> None:
        """Makes every further check that can refuse the job, and writes nothing in the run folder."""
        self.task, self.ranks, self.train = task, ranks, task.recipe.train
        self.folder, staging = RunFolder(task.recipe.output), Staging(cache, task.recipe.cache.stage)
        with ranks.together():
            if ranks.is_first_on_node:
                staging.bring()
        self.cache, self.model, splits = staging.columns, ModelFolder(self.folder.path), task.data_spec.splits
        with Progress.expected():
            self.left_out = ranks.on_main(self._overlap)
            self.overlapping = ranks.on_main(self._count_overlap_in_users_data)
            stored_names = ranks.on_main(self._stored_names)
        with Progress.expected(), ranks.together():
            self.evaluated: dict[str, Records] = {
                name: JoinedReader(self.cache, name, task.student_spec.evaluation_fields(name))
                for name in splits.evaluated
            }
            fields = task.student_spec.training_fields(self.cache.stored(splits.train))
            reader = JoinedReader(self.cache, splits.train, fields)
            self.precision = precision.choose(self.train.precision, ranks.device)
            task.metrics_spec.check(scored_records(task, self.cache, [splits.validation]))
            if self.train.zero_stage == 3:
                heap.free_large_blocks_at_once()
            self.student, first = build_student(task, self.cache.assets, stored_names)
            plan, self.total = plan_without(task, reader, self.left_out)
            is_fixed = self.train.fixed_shapes
            if is_fixed is None:
                is_fixed = self.train.compile or ranks.device.type != "cpu"
            self.steps = StepDataset(task, self.student, reader, plan, self.total, ranks.index, ranks.count, is_fixed)
            self.config = deepspeed_config(self.train, self.precision, self.student, ranks.device, ranks.count)
            room = room_for_weights(self.train, _CPU) if self.train.zero_stage == 3 else math.inf
            with on_demand.lent(self.student, first, _CPU, room):
                self.student.check(self.steps.first_batch, ranks.count * self.train.accumulation)
            self._first_weights = [first]
            """Until they are taken."""

    def _overlap(self) -> np.ndarray:
        return overlapping_rows(self.task, self.cache) if self.folder.leaves_out_overlap() else np.empty(0, np.int64)

    def _count_overlap_in_users_data(self) -> int:
        """The rest of what is left out is there only because dkd itself drew the validation set from it."""
        data = self.task.data_spec
        given = [split for split in data.splits.evaluated if not data.is_drawn_from_training(split)]
        if not len(self.left_out) or given == data.splits.evaluated:
            return len(self.left_out)
        return len(overlapping_rows(self.task, self.cache, scored_records(self.task, self.cache, given)))

    def _stored_names(self) -> list[str] | None:
        """Of the weights in the run's newest checkpoint that can be read, if it has one."""
        for step in reversed(self.folder.checkpoints.steps()):
            with suppress(UserError, OSError, ValueError, SafetensorError):
                return list(self.folder.checkpoints.tensors(step).shapes)
        return None

    def run(self, store: Store | None) -> dict[str, Any]:
        with Progress.expected(), ExitStack() as held:
            state, earlier = self.folder.checkpoints.latest(self.ranks), self.ranks.on_main(self.folder.results)
            if state and state.format_version > 1 and self._has_frozen_weights:
                self.folder.checkpoints.refuse_damaged_frozen_weights(self.ranks)
            train_state = state.standing if state else TrainState()
            self.ranks.on_main(lambda: self._refuse_going_back(train_state, earlier))
            with self.ranks.together():
                if self.ranks.is_main:
                    self._begin(train_state, earlier)
                    held.enter_context(log_file(self.folder.path / LOG))
            self.ranks.wait_for(self.folder.path / IDENTITY)
            self._announce(train_state, was_finished=bool(earlier))
            with ExitStack() as tracking:
                with self.ranks.together():
                    sync = RunSync(store, self.folder, tags={"layout": self._layout()}) if store else None
                    tracker = tracking.enter_context(track(sync))
                if not self._is_trained(train_state) or (state and state.unvalidated_row):
                    self._train(state, train_state, tracker)
                self._first_weights.clear()
                release_memory()
                results = self._export_and_score(train_state)
                if sync:
                    sync.results = results
            # Last of all: once the results are there, the same command does nothing.
            self.ranks.on_main(lambda: self.folder.write_results(results))
            return results

    @property
    def _has_frozen_weights(self) -> bool:
        return not all(parameter.requires_grad for parameter in self.student.parameters())

    def _is_trained(self, train_state: TrainState) -> bool:
        return train_state.step >= self.total or train_state.is_out_of(self.train.patience)

    def _refuse_going_back(self, train_state: TrainState, results: dict[str, Any] | None) -> None:
        exported = self.model.exported()
        reached = max(train_state.step, results["steps"] if results else 0, exported.step if exported else 0)
        if reached > self.total:
            raise UserError(
                f"{self.folder.path} has already trained for {reached:,} steps, and the recipe asks for "
                f"{self.total:,}. Ask for at least as many, or set output to a new folder."
            )
        if results and not train_state.step:
            raise UserError(
                f"{self.folder.path} finished at step {reached:,}, and the checkpoint to resume from is gone. "
                "Restore it, or set output to a new folder."
            )

    def _begin(self, train_state: TrainState, results: dict[str, Any] | None) -> None:
        if results and self.model.path.is_dir() and not self.model.exported():  # A run of version 1 has no record.
            rows = (row for row, _ in self.folder.metrics() if row["step"] == results["best_step"])
            score = next(rows, {}).get(VALIDATED + self.task.metrics_spec.chosen)
            self.model.record(Exported(step=results["best_step"], score=score))
        before = self.folder.recipe().train if train_state.step else self.train
        length = before.steps or self.steps.plan.steps_in(before.epochs or 0)
        is_changed = length != self.total and not self._is_trained(train_state)
        self.folder.begin(self.task, self.cache.fingerprint, train_state.step, length if is_changed else None)

    def _announce(self, train_state: TrainState, *, was_finished: bool) -> None:
        whole = sum(parameter.numel() for parameter in self.student.parameters())
        trained = sum(parameter.numel() for parameter in self.student.parameters() if parameter.requires_grad)
        share = f"{trained:,} of " if trained < whole else ""
        log.info(f"Training {share}{whole:,} parameters for {self.total:,} steps: {self._layout()}.")
        if held_out := len(self.left_out) - self.overlapping:
            log.info(f"Held out {counted(held_out, 'training examples')} for validation, with any repeats of them.")
        if self.overlapping:
            examples = counted(self.overlapping, "training examples")
            log.info(f"Left out {examples} whose text is also in the validation or test set.")
        shares = self.ranks.count * self.train.accumulation
        if (most := max(len(self.steps.plan.batch(step)) for step in range(1, _BATCHES_TO_LOOK_AT + 1))) < shares:
            log.warning(
                f"A batch has about {most} samples to divide among {shares} ranks and micro-batches, so some "
                "are idle. Use fewer, or a larger batch."
            )
        if self.train.warmup_steps > self.total:
            log.warning(
                f"The warm-up of {self.train.warmup_steps:,} steps is longer than the run, so the learning rate never "
                "reaches train.lr. Set train.warmup_ratio=0.05."
            )
        if self.ranks.device.type != "cpu":
            self._warn_of_small_batches()
        if was_finished and not self._is_trained(train_state):
            log.info(f"The run had finished at step {train_state.step:,}. It follows the new schedule from there.")
        elif train_state.step:
            log.info(f"Resuming after step {train_state.step:,}.")

    def _warn_of_small_batches(self) -> None:
        rate = peak_rate(self.ranks.device, precision.DTYPES[self.precision])
        with self.ranks.together():
            if self.ranks.is_main and (warning := small_batch_warning(self.steps, rate)):
                log.warning(warning)

    def _layout(self) -> str:
        train = self.train
        options = {
            "optimizer offloaded": train.offload_optimizer,
            "parameters offloaded": train.offload_parameters,
            "activation checkpointing": train.activation_checkpointing,
            f"{train.accumulation} micro-batches": train.accumulation > 1,
            "fixed shapes": bool(self.steps.shapes),
            "compiled": train.compile,
        }
        in_force = (option for option, is_on in options.items() if is_on)
        return ", ".join([str(self.ranks), f"ZeRO-{train.zero_stage}", self.precision, *in_force])

    def _train(self, state: CheckpointInfo | None, train_state: TrainState, tracker: Tracker) -> None:
        task, ranks, train, checkpoints = self.task, self.ranks, self.train, self.folder.checkpoints
        validation = self.evaluated[task.data_spec.splits.validation]
        if state and state.format_version == 1:
            self._score_best_again(train_state, validation)
        settings = self.config, train, self.precision, ranks, self.steps.one_sample
        with (
            closing(ZeroEngine(self.student, self._starting_weights(state), *settings)) as zero,
            Saver(checkpoints, train.keep_checkpoints, ranks) as saver,
        ):
            if state:
                with ranks.together():
                    step = to_device(self.steps.read(train_state.step + 1), ranks.device)
                zero.restore(checkpoints.tensors(train_state.step), state.optimizer, step)
            assign_buffers(zero.student, buffers_of(self.student))  # The passes so far may have moved them.
            if not zero.is_large and ranks.device.type == "cpu":
                heap.keep_freed_memory()
            loop = Loop(task, ranks, zero, self.student, self.steps, validation, self.folder, tracker, saver)
            loop.train(train_state, self.total, state.unvalidated_row if state else None)
            zero.free_memory()
        if train_state.step < self.total:
            log.info(f"Stopped early: {train_state.validations_since_best} validations brought no better score.")

    def _starting_weights(self, state: CheckpointInfo | None) -> Read:
        """The first ones or a checkpoint's. The frozen among them are stored, unless the run has done that."""
        fetch, checkpoints = self._first_weights.pop(), self.folder.checkpoints
        with self.ranks.together():
            if stored := checkpoints.tensors(state.standing.step) if state else None:
                stored.refuse_other_shapes(shapes_of(self.student))
                load_buffers(self.student, stored)
                fetch = stored.whole
        if self._has_frozen_weights and (not state or state.format_version == 1):
            checkpoints.save_frozen(frozen_share(self.student, fetch, self.ranks), self.ranks)
            release_memory()
        return stored.read if stored else lambda name, part: fetch(name).reshape(-1)[part]

    def _score_best_again(self, train_state: TrainState, validation: Records) -> None:
        """A checkpoint of version 1 has its best score by measures that have since been corrected."""
        if step := train_state.best_step:
            weights = nullcontext(self.folder.checkpoints.tensors(step).whole)
            _, score = validate(self.task, self.student, weights, math.inf, validation, self.ranks)
            train_state.best_score = score
            with self.ranks.together():
                if self.ranks.is_main and (exported := self.model.exported()) and exported.step == step:
                    self.model.record(exported.model_copy(update={"score": score}))

    def _export_and_score(self, train_state: TrainState) -> dict[str, Any]:
        best = export(self.task, self.student, self.folder, train_state, self.ranks)
        self.ranks.wait_for(self.model.path)
        scored = evaluate_export(self.task, self.model.path, self.evaluated, self.folder, self.ranks)
        self.ranks.on_main(lambda: self.model.write_card(card_text(self.task, scored["scores"], best)))
        return {
            "task": self.task.recipe.task,
            "steps": train_state.step,
            "best_step": best,
            "stopped_early": train_state.step < self.total,
            "world_size": self.ranks.count,
            "zero_stage": self.train.zero_stage,
            "precision": self.precision,
            "layout": self._layout(),
            "cache_fingerprint": self.cache.fingerprint,
            "overlapping_examples_left_out": self.overlapping,
            "held_out_examples": len(self.left_out) - self.overlapping,
            **scored,
        }
