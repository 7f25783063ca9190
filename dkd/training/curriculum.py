"""Follows a task's `Curriculum`: decides how long a run is, and what each of its steps trains on."""

from functools import cached_property
from typing import Any

import numpy as np

from dkd.cache.joined import JoinedReader
from dkd.errors import UserError
from dkd.sdk.curriculum import Curriculum
from dkd.sdk.task import Task
from dkd.sdk.teacher import Fields
from dkd.training.plan import BatchIndices, BatchPlan
from dkd.training.schedule import Schedule


class TrainingPlan(BatchPlan):
    """Gives the batch, the loss weights and the cache fields of every step of a run.

    If the curriculum has a final phase, the batches of that phase come from a second plan. Epochs are still counted as
    if the first plan went on.
    """

    def __init__(self, task: Task[Any], reader: JoinedReader, left_out: np.ndarray) -> None:
        """Plans a run over the training split that `reader` reads. No batch has any of the rows in `left_out`."""
        train = task.recipe.train
        assets = reader.cache.assets
        self._task = task
        self._cache = reader.cache
        self._curriculum: Curriculum = task.student_spec
        self._training_fields = reader.fields
        plan_arguments = {
            "lengths": reader.lengths(),
            "shard_samples": reader.shard_samples,
            "batching": task.student_spec.batching(),
            "window": train.shuffle_shards,
            "seed": task.recipe.seed,
            "left_out": left_out,
        }

        repeats = self._curriculum.repeats(assets)
        _refuse_empty_epoch(task, len(reader), repeats, left_out)
        super().__init__(**plan_arguments, repeats=repeats)
        self.total_steps: int = train.steps or max(1, self.steps_in(train.epochs))

        self._steps_before_final_phase = self.total_steps - round(self._curriculum.final_share * self.total_steps)
        self._final_phase: BatchPlan | None = None
        if self._curriculum.final_share:
            final_repeats = self._curriculum.final_repeats(assets)
            _refuse_empty_epoch(task, len(reader), final_repeats, left_out)
            self._final_phase = BatchPlan(**plan_arguments, repeats=final_repeats)

    @cached_property
    def schedule(self) -> Schedule:
        """The run's warm-up and validations, fitted to its size where the recipe asks for that."""
        task = self._task
        split = task.data_spec.splits.validation
        validation_records = JoinedReader(self._cache, split, task.student_spec.evaluation_fields(split))
        epochs = self.total_steps / max(1, self.steps_in(1))
        trained_records = epochs * self.samples_in_first_epoch()
        return Schedule.fit(task.recipe.train, self.total_steps, trained_records, len(validation_records))

    @property
    def steps_between_validations(self) -> int:
        """The usual number of steps from one validation to the next."""
        return self.schedule.validate_every or self.steps_in(1)

    def ends_with_validation(self, step: int) -> bool:
        """Returns whether the student is validated after this step."""
        if step == self.total_steps:
            return True
        interval = self.schedule.validate_every
        return step % interval == 0 if interval else self.ends_epoch(step)

    def batch(self, step: int) -> BatchIndices:
        """Returns the step's global batch. The final phase has its own plan, which counts its steps from 1 again."""
        if self._final_phase and step > self._steps_before_final_phase:
            return self._final_phase.batch(step - self._steps_before_final_phase)
        return super().batch(step)

    def loss_weights(self, step: int) -> dict[str, float]:
        """Returns the loss weight of each term that is on at this step."""
        # A resume and the check of the batch size may read a step past the run's end.
        # So the fraction of the run that is done is capped at 1.
        return self._curriculum.weights_at(min(step / self.total_steps, 1.0))

    def fields(self, step: int) -> Fields:
        """Returns the cache's columns and arrays that this step's loss terms need."""
        return self._curriculum.fields_for(self.loss_weights(step), self._training_fields)


def _refuse_empty_epoch(task: Task[Any], sample_count: int, repeats: np.ndarray | None, left_out: np.ndarray) -> None:
    """Refuses a run that has no sample to train on, once the rows in `left_out` are removed.

    `repeats` says how often an epoch has each sample. None means that it has each once.
    """
    is_used = np.ones(sample_count, bool) if repeats is None else np.broadcast_to(repeats, sample_count) > 0
    is_used[left_out] = False
    if is_used.any():
        return

    remedy = "Give each split its own text"
    if "data.exclude_overlap" in task.recipe.flat():
        remedy += ", or set data.exclude_overlap=false"
    raise UserError(
        f"Every training example is also in the validation or test set, so none is left to train on. {remedy}."
    )
