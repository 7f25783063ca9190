"""Runs the training job: checks what it was given, trains from the last checkpoint, exports and scores.

Every rank runs all of this. Work on the run's files happens inside `ranks.on_main` or `ranks.together`, which make a
failure on one rank a failure on all.
"""

import math
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch

from dkd.cache.joined import CacheColumns, JoinedReader, check_cache
from dkd.cache.staging import Staging
from dkd.distributed import heap
from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.errors import Stopped, UserError
from dkd.io.locks import locked_if_writable
from dkd.io.storage import restore_replaced_folder
from dkd.reporting.progress import Progress, log, log_file
from dkd.runs.card import card_text
from dkd.runs.checkpoint import CheckpointInfo, TrainState
from dkd.runs.folder import IDENTITY_FILE, RunFolder
from dkd.runs.metrics_file import LOG
from dkd.runs.model_folder import ModelFolder
from dkd.runs.shards import Pieces, StoredTensors
from dkd.runs.upgrade import upgrade_checkpoint
from dkd.runs.verdict import Verdict
from dkd.sdk.data import Record
from dkd.sdk.nn.precision import choose_precision
from dkd.sdk.task import Task
from dkd.sharding.state import (
    assign_buffers,
    build_student,
    frozen_weights_to_save,
    load_buffers,
    parameter_shapes,
    persistent_buffers,
    weight_memory_budget,
)
from dkd.sharding.zero import RangeReader, ZeroEngine
from dkd.sharding.zero_config import deepspeed_config
from dkd.tracking.store import Store, open_store
from dkd.tracking.sync import FINISHED, RunSync
from dkd.tracking.tracker import Tracker, bring_up_to_date, track
from dkd.training import announcing
from dkd.training.curriculum import TrainingPlan
from dkd.training.earlier_student import EarlierStudent
from dkd.training.evaluation import SplitRecords, TeacherReferences, validate
from dkd.training.exporting import export_student
from dkd.training.final_scores import score_model
from dkd.training.initial_student import initial_student
from dkd.training.leakage import LeftOut, find_left_out, scored_records
from dkd.training.loader import StepDataset, to_device
from dkd.training.loop import TrainingLoop
from dkd.training.saving import CheckpointSaver
from dkd.training.stored_teacher import find_teacher
from dkd.weights import on_demand
from dkd.weights.on_demand import WeightLoader

_RECORDS_TO_CHECK = 2

Results = dict[str, Any]
"""Results are the content of `results.json`. `_TrainingJob._export_and_score` lists its keys."""


def train_student(task: Task[Any], ranks: Ranks, *, is_shared: bool, has_store_answered: bool) -> Results:
    """Trains, exports and scores the recipe's student, or does what is left of that. Returns the run's results.

    Args:
        task: The task, with the run's recipe.
        ranks: The job's ranks.
        is_shared: Whether other jobs may need the same run, as with a teacher's. While another job is working on
            the run, this job then waits. Otherwise it is refused.
        has_store_answered: Whether the tracking store has already answered an earlier stage of this command.
    """
    folder = RunFolder(task.recipe.output)
    ranks.on_main(lambda: folder.refuse_other_run(task.recipe))
    ranks.on_main(lambda: folder.refuse_other_student(task))
    cache = ranks.on_main(lambda: check_cache(task))

    # A new run is checked before its folder is made. An existing run may be finished, and then needs no staging,
    # student or GPU, so its job is set up later.
    is_new_run = not ranks.on_main((folder.path / IDENTITY_FILE).exists)
    job = _TrainingJob(task, cache, ranks) if is_new_run else None

    store = None
    try:
        # Only the main rank locks the run's folder, and it holds the lock until the job ends.
        with ExitStack() as lock:
            with ranks.together():
                if ranks.is_main:
                    lock.enter_context(locked_if_writable(folder.path, wait=is_shared))
                    # This check is repeated under the lock, since another job may have begun the run meanwhile.
                    folder.refuse_other_run(task.recipe, cache.fingerprint)
                    restore_replaced_folder(ModelFolder(folder.path).path)
                    store = open_store(task.recipe, has_answered=has_store_answered)

            if ranks.on_main(lambda: folder.is_finished(task.recipe)):
                return ranks.on_main(lambda: _report_finished_run(folder, store))
            job = job or _TrainingJob(task, cache, ranks)
            return job.run(store)
    except Stopped:
        # This is a barrier. The first rank to exit ends the others, and the main rank has its tracker to close.
        ranks.gather(None)
        raise


def _report_finished_run(folder: RunFolder, store: Store | None) -> Results:
    """Returns the results of a run that has nothing left to do, and sends the run to a tracking store that lacks it."""
    results = folder.results() or {}
    if store:
        bring_up_to_date(RunSync(store, folder), FINISHED)
    log.info(f"{folder.path} finished at step {results['steps']:,}. There is nothing to do.")
    return results


class _TrainingJob:
    """Takes a run from its last checkpoint to its results."""

    def __init__(self, task: Task[Any], cache: CacheColumns, ranks: Ranks) -> None:
        """Opens the cache and builds the student. It makes every check that it can, and writes nothing to the run."""
        self.task = task
        self.train = task.recipe.train
        self.ranks = ranks
        self.folder = RunFolder(task.recipe.output)
        self.model_folder = ModelFolder(self.folder.path)

        staging = Staging(cache, task.recipe.cache.stage)
        with ranks.together():
            if ranks.is_first_on_node:
                staging.copy_to_node()
        self.cache = staging.columns
        self.unstaged_cache = cache

        with Progress.expected():
            self.left_out = ranks.on_main(self._find_left_out)
            checkpoint_names = ranks.on_main(self.folder.checkpoints.latest_weight_names)
            # A run that has checkpoints of its own no longer needs the run that it started from.
            earlier_student = None
            if self.train.start_from and checkpoint_names is None:
                earlier_student = EarlierStudent.open(task, self.cache, ranks)
            self.start = earlier_student.origin if earlier_student else None

        splits = task.data_spec.splits
        with Progress.expected(), ranks.together():
            self.scored_splits: dict[str, SplitRecords] = {
                split: JoinedReader(self.cache, split, task.student_spec.evaluation_fields(split))
                for split in splits.evaluated
            }
            self.validation_records = self.scored_splits[splits.validation]

        with Progress.expected():
            self.validation_references = ranks.on_main(self._find_validation_references)

        with Progress.expected(), ranks.together():
            training_fields = task.student_spec.training_fields(self.cache.stored_fields(splits.train))
            reader = JoinedReader(self.cache, splits.train, training_fields)
            self.precision = choose_precision(self.train.precision, ranks.device)
            if self.validation_references:
                task.metrics_spec.check(self.validation_references.values())
            else:
                task.metrics_spec.check(scored_records(task, self.cache, [splits.validation]))

            if self.train.zero_stage == 3:
                heap.free_large_blocks_at_once()
            # The student is weightless: its parameters are placeholders. The loader holds the initial weights,
            # and is dropped as soon as they have been used.
            self.initial_weights: WeightLoader | None
            self.student, self.initial_weights = build_student(task, self.cache.assets, checkpoint_names)
            if earlier_student:
                self.initial_weights = earlier_student.start(
                    self.student, self.initial_weights, task, self.cache.assets
                )

            self.plan = TrainingPlan(task, reader, self.left_out.rows)
            self.dataset = StepDataset(
                task, self.student, reader, self.plan, ranks.index, ranks.count, self._wants_fixed_shapes()
            )
            self.deepspeed_config = deepspeed_config(
                self.train, self.precision, self.student, ranks.device, ranks.count
            )
            self._check_student(self.initial_weights)

        has_fixed_shapes = self.dataset.shapes is not None
        self.layout = announcing.describe_layout(self.train, self.precision, ranks, has_fixed_shapes=has_fixed_shapes)
        self.has_frozen_weights = not all(parameter.requires_grad for parameter in self.student.parameters())

    def _find_left_out(self) -> LeftOut:
        """Returns the training rows that would give away a record of a scored split."""
        return find_left_out(self.task, self.cache) if self.folder.leaves_out_overlap() else LeftOut()

    def _find_validation_references(self) -> TeacherReferences | None:
        """Returns the teacher's answers for a validation split that has no gold ones."""
        split = self.task.data_spec.splits.validation
        teacher = find_teacher(self.task, self.unstaged_cache, {split: self.validation_records})
        return teacher.references.get(split) if teacher else None

    def _wants_fixed_shapes(self) -> bool:
        """Returns `train.fixed_shapes`, which by default is on for a compiled student and on a GPU."""
        if self.train.fixed_shapes is not None:
            return self.train.fixed_shapes
        return self.train.compile or self.ranks.device.type != "cpu"

    def _check_student(self, weights: WeightLoader) -> None:
        """Runs the student's own checks on the CPU, with these weights."""
        cpu = torch.device("cpu")
        memory_budget = weight_memory_budget(self.train, cpu) if self.train.zero_stage == 3 else math.inf
        with on_demand.materialized(self.student, weights, cpu, memory_budget):
            self.student.check_scoring(self._some_validation_records)
            self.student.check(self.dataset.first_batch, self.ranks.count * self.train.accumulation)

    def _some_validation_records(self) -> list[Record]:
        """Returns the first few records, with the teacher's answers if the split has no gold ones."""
        if self.validation_references:
            return list(self.validation_references.values())[:_RECORDS_TO_CHECK]
        return next(self.validation_records.chunks(_RECORDS_TO_CHECK, first_chunk=0, step=1))

    def run(self, store: Store | None) -> Results:
        """Trains as far as is needed, exports and scores. Only the main rank is given the tracking `store`."""
        with Progress.expected(), ExitStack() as logging:
            checkpoint = self.folder.latest_checkpoint(self.ranks, has_frozen_weights=self.has_frozen_weights)
            train_state = checkpoint.standing if checkpoint else TrainState()
            earlier_results = self.ranks.on_main(self.folder.results)
            self.ranks.on_main(lambda: self._refuse_going_back(train_state, earlier_results))

            with self.ranks.together():
                if self.ranks.is_main:
                    self._prepare_folder(train_state)
                    logging.enter_context(log_file(self.folder.path / LOG))
            self.ranks.wait_for(self.folder.path / IDENTITY_FILE)
            self._announce(train_state, was_finished=bool(earlier_results))

            with ExitStack() as tracking:
                with self.ranks.together():
                    sync = RunSync(store, self.folder, tags={"layout": self.layout}) if store else None
                    tracker = tracking.enter_context(track(sync))

                # An earlier job may have saved this step, and then been cut off while it validated it.
                owes_validation = checkpoint is not None and checkpoint.unvalidated_row is not None
                if not self._is_fully_trained(train_state) or owes_validation:
                    self._train(checkpoint, train_state, tracker)
                self.initial_weights = None
                release_memory()

                results = self._export_and_score(train_state)
                if sync:
                    sync.results = results

            # This comes last of all, because once the results are there the same command does nothing.
            self.ranks.on_main(lambda: self.folder.write_results(results))
            return results

    def _is_fully_trained(self, train_state: TrainState) -> bool:
        return train_state.step >= self.plan.total_steps or train_state.has_run_out_of_patience(self.train.patience)

    def _refuse_going_back(self, train_state: TrainState, earlier_results: Results | None) -> None:
        """Refuses a job that would replace the run's export with one that was trained for less."""
        furthest_step = train_state.step
        if earlier_results:
            furthest_step = max(furthest_step, earlier_results["steps"])
        export = self.model_folder.exported()
        if export:
            furthest_step = max(furthest_step, export.step)

        if furthest_step > self.plan.total_steps:
            raise UserError(
                f"{self.folder.path} has already trained for {furthest_step:,} steps, and the recipe asks for "
                f"{self.plan.total_steps:,}. Ask for at least as many, or set output to a new folder."
            )
        if earlier_results and train_state.step == 0:
            raise UserError(
                f"{self.folder.path} finished at step {furthest_step:,}, and the checkpoint to resume from is gone. "
                "Restore it, or set output to a new folder."
            )

    def _prepare_folder(self, train_state: TrainState) -> None:
        """Readies the run's folder for this job. If the run's length changes, the earlier length is recorded."""
        # A run that has taken no step has no earlier length, so it is compared with itself.
        earlier_train = self.folder.recipe().train if train_state.step else self.train
        earlier_length = earlier_train.steps or self.plan.steps_in(earlier_train.epochs or 0)
        is_resized = earlier_length != self.plan.total_steps and not self._is_fully_trained(train_state)
        self.folder.begin(self.task, self.cache.fingerprint, train_state.step, earlier_length if is_resized else None)
        if self.start:
            self.folder.note_start(self.start)

    def _announce(self, train_state: TrainState, *, was_finished: bool) -> None:
        """Logs what the job is about to do. `was_finished` says that an earlier job had finished the run."""
        announcing.announce_student(self.student, self.plan.total_steps, self.layout)
        announcing.announce_schedule(self.plan.schedule, len(self.validation_records), self.task.data_spec.unit)
        self.left_out.announce()
        announcing.warn_of_wasteful_settings(self.train, self.dataset, self.precision, self.ranks)
        if was_finished and not self._is_fully_trained(train_state):
            log.info(f"The run had finished at step {train_state.step:,}. It follows the new schedule from there.")
        elif train_state.step:
            log.info(f"Resuming after step {train_state.step:,}.")

    def _train(self, checkpoint: CheckpointInfo | None, train_state: TrainState, tracker: Tracker) -> None:
        """Sets up DeepSpeed, restores any checkpoint, and runs the loop."""
        checkpoints = self.folder.checkpoints
        if checkpoint:
            self.initial_weights = None
            # A checkpoint from an older dkd is upgraded first. The upgrade calls back for what needs a student.
            frozen_weights = self._frozen_weights_in if self.has_frozen_weights else None
            upgrade_checkpoint(
                checkpoint, checkpoints, self.ranks, score_weights=self._score_weights, frozen_weights=frozen_weights
            )

        with (
            closing(self._make_engine(checkpoint)) as engine,
            CheckpointSaver(checkpoints, self.train.keep_checkpoints, self.ranks) as saver,
        ):
            if checkpoint:
                with self.ranks.together():
                    # Restoring takes a dummy step to allocate Adam's state, and any batch will do for that.
                    inputs = to_device(self.dataset.read(train_state.step + 1), self.ranks.device)
                engine.restore(checkpoints.tensors(train_state.step), checkpoint.optimizer, inputs)
            # Warming up and restoring run the student, which may have changed its buffers.
            assign_buffers(engine.student, persistent_buffers(self.student))
            if not engine.is_large and self.ranks.device.type == "cpu":
                heap.keep_freed_memory()

            loop = TrainingLoop(
                task=self.task,
                ranks=self.ranks,
                engine=engine,
                eval_model=self.student,
                dataset=self.dataset,
                validation_records=self.validation_records,
                validation_references=self.validation_references,
                folder=self.folder,
                tracker=tracker,
                saver=saver,
            )
            loop.train(train_state, checkpoint.unvalidated_row if checkpoint else None)
            engine.free_memory()

        if train_state.step < self.plan.total_steps:
            log.info(f"Stopped early: {train_state.validations_since_best} validations brought no better score.")

    def _make_engine(self, checkpoint: CheckpointInfo | None) -> ZeroEngine:
        """Returns an engine with the checkpoint's weights, or else the initial ones. The reader is freed on return."""
        read_range = self._open_checkpoint(checkpoint) if checkpoint else self._take_initial_weights()
        return ZeroEngine(
            self.student,
            read_range,
            self.deepspeed_config,
            self.train,
            self.precision,
            self.ranks,
            self.dataset.warmup_batch,
        )

    def _open_checkpoint(self, checkpoint: CheckpointInfo) -> RangeReader:
        """Gives the student the checkpoint's buffers, and returns a reader of its weights."""
        with self.ranks.together():
            tensors = self.folder.checkpoints.tensors(checkpoint.standing.step)
            tensors.refuse_other_shapes(parameter_shapes(self.student))
            load_buffers(self.student, tensors)
        return tensors.read

    def _take_initial_weights(self) -> RangeReader:
        """Returns a reader of the initial weights, and drops the job's reference so they are freed with the reader.

        Any frozen weights are saved first. They never change, so that one copy serves all checkpoints.
        """
        load_weight = self.initial_weights
        assert load_weight is not None
        self.initial_weights = None

        if self.has_frozen_weights:
            frozen_weights = frozen_weights_to_save(self.student, load_weight, self.ranks)
            self.folder.checkpoints.save_frozen(frozen_weights, self.ranks)
            del frozen_weights
            release_memory()
        return lambda name, elements: load_weight(name).reshape(-1)[elements]

    def _score_weights(self, tensors: StoredTensors) -> float:
        """Returns the validation score of a checkpoint's weights."""
        weights = nullcontext(tensors.whole)
        records = self.validation_records
        references = self.validation_references
        _, score = validate(
            self.task,
            self.student,
            weights,
            math.inf,
            records,
            self.ranks,
            references=references,
            steps_between_validations=self.plan.steps_between_validations,
        )
        return score

    def _frozen_weights_in(self, tensors: StoredTensors) -> Pieces:
        """Returns the frozen weights of a checkpoint that this rank should save."""
        tensors.refuse_other_shapes(parameter_shapes(self.student))
        return frozen_weights_to_save(self.student, tensors.whole, self.ranks)

    def _export_and_score(self, train_state: TrainState) -> Results:
        """Exports the student, scores the export, writes its model card, and returns the run's results."""
        export = self.model_folder.path
        exported_step = export_student(self.task, self.student, self.folder, train_state, self.ranks)
        self.ranks.wait_for(export)

        initial = initial_student(self.task, self.cache.assets, self.precision, self.ranks)
        evaluation = score_model(
            self.task, export, self.scored_splits, self.folder, self.ranks, self.unstaged_cache, initial
        )
        scores = evaluation["scores"]
        verdict = Verdict.of(evaluation)
        self.ranks.on_main(lambda: self.model_folder.write_card(card_text(self.task, scores, exported_step, verdict)))
        return {
            "task": self.task.recipe.task,
            "steps": train_state.step,
            "best_step": exported_step,  # With train.export=last, this is the last step.
            "stopped_early": train_state.step < self.plan.total_steps,
            "world_size": self.ranks.count,
            "zero_stage": self.train.zero_stage,
            "precision": self.precision,
            "layout": self.layout,
            "cache_fingerprint": self.cache.fingerprint,
            "overlapping_examples_left_out": self.left_out.overlap_count,
            "held_out_examples": self.left_out.held_out_count,
            **evaluation,
        }
