"""Starts a new run's student from the weights of an earlier run, as `train.start_from` asks."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from dkd.cache.joined import CacheColumns
from dkd.cache.layout import cache_folder
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.runs.checkpoint import FROZEN, WEIGHTS
from dkd.runs.folder import RunFolder, Start
from dkd.runs.model_folder import ModelFolder
from dkd.runs.shards import StoredTensors
from dkd.sdk.student import StudentModel
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets
from dkd.sharding.state import load_buffers
from dkd.training.earlier_leakage import refuse_seen_examples
from dkd.training.rescoring import find_training_cache
from dkd.weights.on_demand import WeightLoader


@dataclass(frozen=True)
class EarlierStudent:
    """The weights of one checkpoint of an earlier run."""

    run: RunFolder
    tensors: StoredTensors
    origin: Start

    @classmethod
    def open(cls, task: Task[Any], cache: CacheColumns, ranks: Ranks) -> Self:
        """Opens the step that a finished run exported, or else the run's last whole checkpoint. Every rank calls it.

        `cache` is the new run's, on whose scored splits the earlier run must not have trained.
        """
        assert task.recipe.train.start_from
        ranks.on_main(lambda: RunFolder(task.recipe.output).refuse_unusable_start(task.recipe))
        ranks.on_main(lambda: refuse_seen_examples(task, cache))
        run = RunFolder(task.recipe.train.start_from)
        checkpoints = run.checkpoints
        if ranks.on_main((checkpoints.folder / FROZEN).exists):
            checkpoints.refuse_damaged_frozen_weights(ranks)

        for step in ranks.on_main(lambda: _steps_by_preference(run)):
            damaged_path = checkpoints.find_damaged_file(step, ranks, WEIGHTS)
            if not damaged_path:
                log.info(f"The student starts from step {step:,} of {run.path}.")
                return cls(run, checkpoints.tensors(step), Start(run_id=run.identity().id, step=step))
            log.warning(f"{damaged_path} is damaged or missing.")
        raise UserError(f"train.start_from is {run.path}, and no checkpoint of that run is whole.")

    @classmethod
    def reopen(cls, task: Task[Any], origin: Start, ranks: Ranks) -> Self | None:
        """Opens the checkpoint that `open` once chose, or returns None if it is gone. Every rank calls it."""
        assert task.recipe.train.start_from
        run = RunFolder(task.recipe.train.start_from)

        def is_there() -> bool:
            return run.has_begun() and run.identity().id == origin.run_id and origin.step in run.checkpoints.steps()

        if not ranks.on_main(is_there) or run.checkpoints.find_damaged_file(origin.step, ranks, WEIGHTS):
            return None
        return cls(run, run.checkpoints.tensors(origin.step), origin)

    def start(
        self,
        student: StudentModel,
        new_weights: WeightLoader,
        task: Task[Any],
        assets: Assets,
        *,
        is_quiet: bool = False,
    ) -> WeightLoader:
        """Gives a weightless student the earlier buffers, and returns a loader of the weights that it starts from.

        A row that the earlier student did not have, such as a new token's, comes from `new_weights`.
        """
        labelled_ids = {id(parameter) for parameter in task.student_spec.labelled_parameters(student)}
        labelled_names = set()
        for name, parameter in student.named_parameters():
            is_labelled = id(parameter) in labelled_ids
            self._refuse_other_shape(name, tuple(parameter.shape), first_fixed_dimension=1 if is_labelled else 0)
            if is_labelled:
                labelled_names.add(name)
        load_buffers(student, self.tensors)
        if not is_quiet:
            self._warn_of_other_models(task)

        earlier_rows = {}
        if labelled_names:
            earlier_rows = self._match_rows(task.student_spec.row_labels(assets), is_quiet=is_quiet)

        def load_weight(name: str) -> torch.Tensor:
            earlier_weight = self.tensors.whole(name)
            if earlier_weight.is_floating_point():
                earlier_weight = earlier_weight.float()
            if name not in labelled_names:
                return earlier_weight
            weight = new_weights(name).clone()
            weight[list(earlier_rows)] = earlier_weight[list(earlier_rows.values())]
            return weight

        return load_weight

    def _refuse_other_shape(self, name: str, shape: tuple[int, ...], first_fixed_dimension: int) -> None:
        earlier_shape = self.tensors.shapes.get(name)
        if earlier_shape is not None and earlier_shape[first_fixed_dimension:] == shape[first_fixed_dimension:]:
            return
        description = "no such weight" if earlier_shape is None else f"the shape {list(earlier_shape)}"
        raise UserError(
            f"The student's {name} has the shape {list(shape)}, and train.start_from={self.run.path} has "
            f"{description}. Give the student the settings that it has in that run's recipe."
        )

    def _warn_of_other_models(self, task: Task[Any]) -> None:
        """Warns of a student that is built from other files. It may have equal shapes, but another tokenizer."""
        earlier_digests = self.run.identity().student_sources
        for name, source in task.student_spec.sources().items():
            if earlier_digests and not source.is_absent and source.digest not in earlier_digests:
                log.warning(
                    f"The student of {self.run.path} was not built from {name}, so its weights may not suit it."
                )

    def _match_rows(self, labels: list[str], *, is_quiet: bool) -> dict[int, int]:
        """Returns the earlier student's row for each of the new student's rows whose label it has too."""
        earlier_task = self.run.task()
        earlier_cache = find_training_cache(earlier_task, self.run)
        if not earlier_cache:
            raise UserError(
                f"train.start_from needs the cache that {self.run.path} was trained on, to know which tokens or "
                f"answers its weights are for. Restore {cache_folder(earlier_task)}."
            )

        earlier_labels = earlier_task.student_spec.row_labels(earlier_cache.assets)
        rows_by_label = {label: row for row, label in enumerate(earlier_labels)}
        earlier_rows = {row: rows_by_label[label] for row, label in enumerate(labels) if label in rows_by_label}
        if labels != earlier_labels and not is_quiet:
            new_count = len(labels) - len(earlier_rows)
            log.info(f"Of the student's {len(labels):,} tokens or answers, {new_count:,} are new, and start untrained.")
        return earlier_rows


def _steps_by_preference(run: RunFolder) -> list[int]:
    """Returns the steps that have a checkpoint: the one that a finished run exported, and then the latest first."""
    steps = run.checkpoints.steps()[::-1]
    exported = ModelFolder(run.path).exported()
    if exported and run.results():
        steps.sort(key=lambda step: step != exported.step)
    return steps
