"""Scores a finished run's export again, on its own test sets or on others."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.cache.joined import CacheColumns, JoinedReader, check_cache, stored_columns
from dkd.cache.placing import folders_of_its_name, is_named_by_dkd, with_cache_folder
from dkd.cache.staging import Staging
from dkd.config.files import public_override
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.reporting.progress import counted, log
from dkd.runs.folder import IDENTITY, PREDICTIONS, RECIPE, REFERENCES, RESULTS, RunFolder
from dkd.sdk.data import Record
from dkd.sdk.models.exports import MODEL
from dkd.sdk.task import Task
from dkd.training.evaluation import Records, evaluate_export
from dkd.training.leakage import overlapping_rows

_EARLIER, _SCRATCH = "earlier", ".evaluation.partial"
_WRITTEN = (PREDICTIONS, REFERENCES, RESULTS)


def rescore(run: Path, overrides: Sequence[str], splits: Sequence[str], out: Path, ranks: Ranks) -> dict[str, Any]:
    if not (run / RECIPE).is_file() or not (run / MODEL).is_dir():
        raise UserError(f"{run} is not a finished run: it needs {RECIPE} and {MODEL}/. Run `dkd train` first.")
    _refuse_other_files(out)
    folder = RunFolder(run)
    task = folder.changed_task(overrides, lambda recipe, key: recipe.affects_evaluation(key))
    with ranks.watchdog.within(task.recipe.timeouts), ExitStack() as held:
        with ranks.together():
            task.metrics_spec.check()
            has_other_data = any(override.startswith("data.") for override in overrides)
            columns = own_cache(task, folder) if not has_other_data and _is_cache_current(task) else None
            columns = columns or _later_cache(task, run / MODEL)
            names = splits or task.data_spec.splits.evaluated
            records = {name: open_split(task, name, columns, ranks.device) for name in names}
        with ranks.together():
            if ranks.is_main:
                is_known = columns is not None and columns.fingerprint == folder.identity().cache_fingerprint
                new = {name: one for name, one in records.items() if isinstance(one, _Streamed) or not is_known}
                _warn_of_overlap(task, folder, new)
                held.enter_context(locked(out, wait=True))
                shutil.rmtree(out / _SCRATCH, ignore_errors=True)
                held.callback(shutil.rmtree, out / _SCRATCH, ignore_errors=True)
        results = {"run": str(run.resolve()), "step": (folder.results() or {}).get("best_step")}
        results |= {"overrides": list(map(public_override, overrides))}
        results |= evaluate_export(task, run / MODEL, records, RunFolder(out / _SCRATCH), ranks)
        ranks.on_main(lambda: _publish(results, out))
    return results


def _refuse_other_files(out: Path) -> None:
    if (out / IDENTITY).exists():
        raise UserError(f"{out} is a run's folder, whose results would be lost. Give --out another folder.")
    with suppress(OSError, ValueError, TypeError):
        if {"scores", "samples"} <= set(json.loads((out / RESULTS).read_bytes())) and (out / REFERENCES).is_dir():
            return
    if taken := [name for name in _WRITTEN if (out / name).exists()]:
        raise UserError(f"{out / taken[-1]} is not from `dkd evaluate`, and would be lost. Give --out another folder.")


def _publish(results: dict[str, Any], out: Path) -> None:
    """An evaluation that is already in `out` moves to `earlier/N/`."""
    RunFolder(out / _SCRATCH).write_results(results)
    if earlier := [name for name in _WRITTEN if (out / name).exists()]:
        place = next(path for path in (out / _EARLIER / str(number) for number in count(1)) if not path.exists())
        place.mkdir(parents=True)
        for name in earlier:
            (out / name).rename(place / name)
        log.info(f"The evaluation before this one is now in {place}.")
    for name in _WRITTEN:
        if (out / _SCRATCH / name).exists():
            (out / _SCRATCH / name).rename(out / name)


def _is_cache_current(task: Task[Any]) -> bool:
    try:
        check_cache(task)
    except UserError:
        if task.recipe.cache.url and not task.data_spec.sizes():
            raise
        return False
    return True


def _later_cache(task: Task[Any], export: Path) -> CacheColumns | None:
    """Returns a cache of the corpus as it is now, such as one that a test set was added to, if the task wants that."""
    candidates = [task]
    if isinstance(task.recipe.cache.dir, Path) and is_named_by_dkd(task):
        candidates += [with_cache_folder(task, folder) for folder in folders_of_its_name(task)]
    for candidate in candidates:
        with suppress(UserError):
            staging = Staging(check_cache(candidate, is_quiet=True), stage=None)
            staging.bring()
            if task.student_spec.can_score_from(staging.columns.assets, export):
                return staging.columns
    return None


def _warn_of_overlap(task: Task[Any], run: RunFolder, records: Mapping[str, Records]) -> None:
    """Training could leave out only the test sets that it knew."""
    trained = run.task()
    splits = [split for split in records if split != trained.data_spec.splits.train]

    def references(split: str) -> Iterator[Record]:
        if isinstance(records[split], _Streamed):
            return task.data_spec.references(split)
        return chain.from_iterable(records[split].chunks(task.student_spec.eval_batch_size, 0, 1))

    if splits and not trained.recipe.cache.url and (cache := own_cache(trained, run)):
        rows = overlapping_rows(trained, cache, chain.from_iterable(map(references, splits)))
        if run.leaves_out_overlap():
            rows = np.setdiff1d(rows, overlapping_rows(trained, cache))
        if len(rows):
            log.warning(
                f"The student was trained on {counted(len(rows), 'examples')} whose text is also in "
                f"{' or '.join(splits)}, so these scores flatter it. List a test set in data.test before training."
            )


def open_split(task: Task[Any], split: str, columns: CacheColumns | None, device: torch.device) -> Records:
    """From the cache if that has it, and otherwise from the corpus."""
    if columns and split in task.data_spec.splits.evaluated:
        return JoinedReader(columns, split, task.student_spec.evaluation_fields(split))
    return _Streamed(task, split, device)


def own_cache(task: Task[Any], run: RunFolder) -> CacheColumns | None:
    """The cache that the run was trained from, if it is still there."""
    if task.recipe.cache.url:
        staging = Staging(check_cache(task, is_quiet=True), stage=None)
        staging.bring()
    columns = staging.columns if task.recipe.cache.url else stored_columns(task)
    return columns if columns and columns.fingerprint == run.identity().cache_fingerprint else None


class _Streamed:
    def __init__(self, task: Task[Any], split: str, device: torch.device) -> None:
        """Reads the split once, so that a fault in it is found before any prediction."""
        self.task, self.split, self.device = task, split, device
        self.length = sum(1 for _ in task.data_spec.read(split))

    def __len__(self) -> int:
        return self.length

    def chunks(self, size: int, first: int, every: int) -> Iterator[list[Record]]:
        stream = self.task.data_spec.read(self.split)
        mine = islice(iter(lambda: list(islice(stream, size)), []), first, None, every)
        return (self.task.data_spec.load_inputs(records, self.device) for records in mine)
