"""Scores a finished run's export again, on its own test sets or on others. This is the work of `dkd evaluate RUN`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.cache.joined import CacheColumns, JoinedReader, check_cache, current_columns, stored_columns
from dkd.cache.layout import cache_folder, with_cache_folder, with_pinned_cache
from dkd.cache.staging import Staging
from dkd.cache.versions import related_caches
from dkd.config.files import override_without_secrets
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.reporting.progress import format_count, log
from dkd.runs.folder import RECIPE, RunFolder
from dkd.sdk.data import Record
from dkd.sdk.models.exports import MODEL
from dkd.sdk.task import Task
from dkd.training.evaluation import SplitRecords
from dkd.training.evaluation_folder import EVALUATION, EvaluationFolder
from dkd.training.final_scores import score_model
from dkd.training.leakage import overlapping_rows
from dkd.training.named_models import is_run


def rescore(
    run: Path, overrides: Sequence[str], splits: Sequence[str], out: Path | None, ranks: Ranks
) -> dict[str, Any]:
    """Scores the run's export, writes the results and predictions to `out`, and returns the results.

    `overrides` change the run's recipe for this evaluation only. With no `splits`, the recipe's are scored.
    """
    if not is_run(run):
        raise UserError(f"{run} is not a finished run: it needs {RECIPE} and {MODEL}/. Run `dkd train` first.")
    output = EvaluationFolder(out or run / EVALUATION)
    output.refuse_to_overwrite()

    export = run / MODEL
    folder = RunFolder(run)
    task = task_to_score_with(folder, overrides)
    with ranks.watchdog.within(task.recipe.timeouts):
        with ranks.together():
            task.metrics_spec.check()
            cache = current_training_cache(task, folder, overrides) or find_newer_cache(task, export)
            records = open_splits(task, splits, cache, ranks.device)
        ranks.on_main(lambda: warn_of_overlap(task, folder, records, cache))

        description = {
            "run": str(run.resolve()),
            "step": (folder.results() or {}).get("best_step"),
            "overrides": [override_without_secrets(override) for override in overrides],
        }
        return score_into(output, description, task, export, records, cache, ranks)


def task_to_score_with(run: RunFolder, overrides: Sequence[str]) -> Task[Any]:
    """Returns the run's task with these overrides, and refuses one that scoring would ignore."""
    return run.task_with_overrides(overrides, lambda recipe, key: recipe.affects_evaluation(key))


def score_into(
    output: EvaluationFolder,
    description: dict[str, Any],
    task: Task[Any],
    model: Path | str,
    records: dict[str, SplitRecords],
    cache: CacheColumns | None,
    ranks: Ranks,
) -> dict[str, Any]:
    """Calls `score_model`, and publishes and returns its results after the entries of `description`."""
    with ExitStack() as cleanup:
        with ranks.together():
            if ranks.is_main:
                cleanup.enter_context(output.writing())

        results = description | score_model(task, model, records, output.scratch, ranks, cache)
        ranks.on_main(lambda: output.publish(results))
    return results


def open_splits(
    task: Task[Any], splits: Sequence[str], cache: CacheColumns | None, device: torch.device
) -> dict[str, SplitRecords]:
    """Returns a reader of each of these splits, or with none, of each split that the recipe scores."""
    return {split: open_split(task, split, cache, device) for split in splits or task.data_spec.splits.evaluated}


def open_split(task: Task[Any], split: str, cache: CacheColumns | None, device: torch.device) -> SplitRecords:
    """Returns a reader of the split's records: from the cache if that has them, and otherwise from the corpus."""
    if cache and split in task.data_spec.splits.evaluated:
        return JoinedReader(cache, split, task.student_spec.evaluation_fields(split))
    return _CorpusRecords(task, split, device)


def find_training_cache(task: Task[Any], run: RunFolder) -> CacheColumns | None:
    """Returns the cache that the run was trained from, if it is still there."""
    if task.recipe.cache.url:
        cache: CacheColumns | None = _open_current_cache(task)
    else:
        cache = stored_columns(with_pinned_cache(task, cache_folder(task)))
    if cache and cache.fingerprint == run.identity().cache_fingerprint:
        return cache
    return None


class _CorpusRecords:
    """Reads a split straight from the corpus, and computes its inputs as they are needed."""

    def __init__(self, task: Task[Any], split: str, device: torch.device) -> None:
        self.data_spec = task.data_spec
        self.split = split
        self.device = device
        # Counting reads the whole split, so a fault in it is found before any prediction.
        self.length = sum(1 for _ in self.data_spec.read(split))

    def __len__(self) -> int:
        return self.length

    def chunks(self, size: int, first_chunk: int, step: int) -> Iterator[list[Record]]:
        """Cuts the split into chunks of `size` records, and yields the chunks `[first_chunk::step]` with inputs."""
        for records in islice(self._all_chunks(size), first_chunk, None, step):
            yield self.data_spec.load_inputs(records, self.device)

    def _all_chunks(self, size: int) -> Iterator[list[Record]]:
        records = self.data_spec.read(self.split)
        while True:
            chunk = list(islice(records, size))
            if not chunk:
                return
            yield chunk


# Choosing a cache


def current_training_cache(task: Task[Any], run: RunFolder, overrides: Sequence[str]) -> CacheColumns | None:
    """Returns the run's own cache if its scored splits are as the corpus has them now."""
    overrides_data = any(override.startswith("data.") for override in overrides)
    if not overrides_data and (_is_cache_current(task) or _are_scored_splits_current(task)):
        return find_training_cache(task, run)
    return None


def _is_cache_current(task: Task[Any]) -> bool:
    """Returns whether the recipe's cache is built, and still matches its corpus and its teacher."""
    try:
        check_cache(task)
    except UserError:
        # With a remote cache and no corpus on this machine, there is nothing to fall back on.
        if task.recipe.cache.url and not task.data_spec.sizes():
            raise
        return False
    return True


def _are_scored_splits_current(task: Task[Any]) -> bool:
    """Returns whether the columns that scoring reads are current, as they are after an edit to the training split."""
    if task.recipe.cache.url:
        return False
    needed_names: set[str] = set()
    for split in task.data_spec.splits.evaluated:
        needed_names.update(task.student_spec.evaluation_fields(split))
    with suppress(UserError):
        return needed_names <= current_columns(task).manifests.keys()
    return False


def find_newer_cache(task: Task[Any], model: Path) -> CacheColumns | None:
    """Returns a cache of the corpus as it is now, such as one that a test set was added to, if the task accepts it.

    It tries the recipe's own cache first, and then the related caches, such as its later versions.
    """
    candidates = [task]
    if not task.recipe.cache.url:
        candidates = [with_cache_folder(task, folder) for folder in related_caches(task)]

    for candidate in candidates:
        with suppress(UserError):
            cache = _open_current_cache(candidate)
            if task.student_spec.can_score_from(cache.assets, model):
                return cache
    return None


def _open_current_cache(task: Task[Any]) -> CacheColumns:
    """Checks the recipe's cache and returns it. If it is remote, its indexes and assets are downloaded first."""
    staging = Staging(check_cache(task, is_quiet=True), stage=None)
    staging.copy_to_node()
    return staging.columns


# Overlap with the training data


def _splits_unknown_to_training(
    records: Mapping[str, SplitRecords], cache: CacheColumns | None, run: RunFolder
) -> Mapping[str, SplitRecords]:
    """Returns the splits that are not read from the cache that the run was trained from."""
    if cache is None or cache.fingerprint != run.identity().cache_fingerprint:
        return records
    return {split: reader for split, reader in records.items() if isinstance(reader, _CorpusRecords)}


def warn_of_overlap(
    task: Task[Any], run: RunFolder, records: Mapping[str, SplitRecords], scored_cache: CacheColumns | None
) -> None:
    """Warns if the student was trained on text that is in `records`, which maps a split's name to its reader.

    Training left out only the overlap with the splits that it knew of. The check needs the run's cache on this machine,
    and is skipped without it. `scored_cache` is the cache that the records are read from, if any.
    """
    records = _splits_unknown_to_training(records, scored_cache, run)
    training_task = run.task()
    splits = [split for split in records if split != training_task.data_spec.splits.train]
    if not splits or training_task.recipe.cache.url:
        return
    cache = find_training_cache(training_task, run)
    if not cache:
        return

    def scored_records() -> Iterator[Record]:
        for split in splits:
            if isinstance(records[split], _CorpusRecords):
                yield from task.data_spec.references(split)
            else:
                for chunk in records[split].chunks(task.student_spec.eval_batch_size, 0, 1):  # Every chunk is read.
                    yield from chunk

    leaked_rows = overlapping_rows(training_task, cache, scored_records())
    if run.leaves_out_overlap():
        # The rows that overlap the run's own scored splits were left out, so the student never saw them.
        leaked_rows = np.setdiff1d(leaked_rows, overlapping_rows(training_task, cache))
    if len(leaked_rows):
        log.warning(
            f"The student was trained on {format_count(len(leaked_rows), 'examples')} whose text is also in "
            f"{' or '.join(splits)}, so these scores flatter it. List a test set in data.test before training."
        )
