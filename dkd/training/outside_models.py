"""Scores a hub model, a folder or a converted export on the data of a run or a recipe, and keeps its predictions."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from dkd import __version__
from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.config.files import override_without_secrets
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.progress import log
from dkd.runs.folder import RECIPE, RunFolder
from dkd.sdk.models.origins import digest_of_files
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task
from dkd.training import rescoring
from dkd.training.evaluation import SplitRecords
from dkd.training.evaluation_folder import EVALUATION, EvaluationFolder
from dkd.training.named_models import NamedModel, find_model
from dkd.training.speed import describe_conditions

_MODELS_FOLDER = "models"
_SECTIONS_THAT_NO_PREDICTION_READS = ("output", "seed", "train", "loss", "tracking", "timeouts")


@dataclass(frozen=True)
class ScoringData:
    """The run or the recipe whose data, and whose settings for predicting, a model is scored with."""

    task: Task[Any]
    run: RunFolder | None
    overrides: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, overrides: Sequence[str]) -> Self:
        """Opens a run's folder, a recipe's file or a shipped recipe, with these overrides."""
        folder = Path(name)
        if not folder.is_dir():
            return cls(load_task(name, overrides), None, overrides)
        if not (folder / RECIPE).is_file():
            raise UserError(f"{folder} is not a run. Give --on the `output` folder of one, or a recipe.")
        run = RunFolder(folder)
        return cls(rescoring.task_to_score_with(run, overrides), run, overrides)

    @property
    def folder(self) -> Path:
        return self.run.path if self.run else self.task.recipe.output


def evaluate_model(
    name: str,
    on: str | None,
    overrides: Sequence[str],
    splits: Sequence[str],
    out: Path | None,
    ranks: Ranks,
    *,
    may_download: bool = False,
) -> dict[str, Any]:
    """Scores a model as `rescoring.rescore` scores a run. `on` names the run or the recipe that has the data."""
    model = ranks.on_main(lambda: find_model(name, may_download=may_download))
    data = ScoringData.of(on or _run_with_its_data(model), overrides)
    task = data.task
    output = EvaluationFolder(out) if out else _default_folder(model, data.folder)
    output.refuse_to_overwrite()

    with ranks.watchdog.within(task.recipe.timeouts):
        with ranks.together():
            task.metrics_spec.check()
            cache = rescoring.current_training_cache(task, data.run, overrides) if data.run else None
            if not cache or not _can_read(model, task, cache):
                cache = rescoring.find_newer_cache(task, model.path)
            records = rescoring.open_splits(task, splits, cache, ranks.device)
        return _score(model, data, records, cache, output, ranks)


def _run_with_its_data(model: NamedModel) -> str:
    run = model.nearest_run()
    if not run:
        raise UserError(
            f"{model.name} is not a finished run, and dkd knows of no run that it came from. "
            "Say what to score it on, with --on RUN or --on RECIPE."
        )
    log.info(f"Scoring on the data of {run.path}.")
    return str(run.path)


def find_or_make_evaluation(
    model: NamedModel, data: ScoringData, splits: Sequence[str], other_runs: Sequence[Path], ranks: Ranks
) -> RunFolder:
    """Returns a folder with the model's predictions for these splits, as the run was scored on them.

    The model is run only if neither this run nor one of `other_runs` has those predictions already.
    """
    task = data.task
    task.metrics_spec.check()
    cache = rescoring.find_training_cache(task, data.run) if data.run else None
    if not cache or not _can_read(model, task, cache):
        cache = rescoring.find_newer_cache(task, model.path)
    records = rescoring.open_splits(task, splits, cache, ranks.device)
    _refuse_changed_splits(model, data, records)

    wanted_digests = _prediction_digests(model, task, records, cache, ranks)
    for run in (data.folder, *other_runs):
        stored = _find_stored(_default_folder(model, run), wanted_digests, splits)
        if stored:
            log.info(f"{model.label}: using its predictions in {stored.path}.")
            return RunFolder(stored.path)

    output = _default_folder(model, data.folder)
    output.refuse_to_overwrite()
    log.info(f"{model.label}: predicting {', '.join(splits)}.")
    with ranks.watchdog.within(task.recipe.timeouts):
        _score(model, data, records, cache, output, ranks)
    return RunFolder(output.path)


def _can_read(model: NamedModel, task: Task[Any], cache: CacheColumns) -> bool:
    """Returns whether the cache's records suit the model. They may hold another model's tokens, for one."""
    origin = model.origin
    if origin and origin.has_begun() and origin.identity().cache_fingerprint == cache.fingerprint:
        return True
    try:
        return task.student_spec.can_score_from(cache.assets, model.path)
    except UserError:
        return False


def _refuse_changed_splits(model: NamedModel, data: ScoringData, records: Mapping[str, SplitRecords]) -> None:
    """Refuses, before the model runs, a split that has grown or shrunk since the run was scored on it."""
    for split, reader in records.items():
        references = data.run.references(split) if data.run else None
        if references is not None and len(references) != len(reader):
            raise UserError(
                f"{model.label} would be scored on different data than {data.folder}: {split} has {len(reader):,} "
                f"records now, and had {len(references):,}. Name the earlier corpus with data.root=DIR."
            )


def _score(
    model: NamedModel,
    data: ScoringData,
    records: dict[str, SplitRecords],
    cache: CacheColumns | None,
    output: EvaluationFolder,
    ranks: Ranks,
) -> dict[str, Any]:
    task = data.task
    origin = model.origin
    if origin and origin.has_begun() and origin.recipe().task == task.recipe.task:
        ranks.on_main(lambda: rescoring.warn_of_overlap(task, origin, records, cache))

    description = {
        "model": model.name,
        "run": str(data.run.path.resolve()) if data.run else None,
        "overrides": [override_without_secrets(override) for override in data.overrides],
        "digests": ranks.on_main(lambda: _prediction_digests(model, task, records, cache, ranks)),
    }
    results = rescoring.score_into(output, description, task, model.name, records, cache, ranks)
    log.info(f"The predictions and scores of {model.label} are in {output.path}.")
    return results


# Stored predictions


def _default_folder(model: NamedModel, run: Path) -> EvaluationFolder:
    """Returns the model's folder among a run's evaluations, or in the user's cache if the run cannot be written."""
    models_folder = run / EVALUATION / _MODELS_FOLDER
    existing_folder = next(folder for folder in (models_folder, *models_folder.parents) if folder.exists())
    if not os.access(existing_folder, os.W_OK):
        models_folder = digests.user_cache_folder() / "evaluations" / digests.of_values([str(run.resolve())])[:16]

    if model.label == model.name:
        return EvaluationFolder(models_folder / model.name.replace("/", "--"))
    # Two models at different paths may have one label.
    return EvaluationFolder(models_folder / f"{model.label}-{digests.of_values([model.name])[:6]}")


def _find_stored(
    folder: EvaluationFolder, wanted_digests: Mapping[str, str], splits: Sequence[str]
) -> EvaluationFolder | None:
    """Returns the newest evaluation in the folder that has each split's wanted digest."""
    if not wanted_digests.keys() >= set(splits):
        return None
    for candidate in (folder, *folder.earlier()):
        stored_digests = (candidate.results() or {}).get("digests", {})
        if wanted_digests.items() <= stored_digests.items():
            return candidate
    return None


def _prediction_digests(
    model: NamedModel, task: Task[Any], records: Mapping[str, SplitRecords], cache: CacheColumns | None, ranks: Ranks
) -> dict[str, str]:
    """Returns a digest of all that shapes the model's predictions and speed, for each split where that is known."""
    recipe = task.recipe
    settings = {}
    for key, value in recipe.flat().items():
        if recipe.affects_evaluation(key) or key.partition(".")[0] not in _SECTIONS_THAT_NO_PREDICTION_READS:
            settings[key] = value
    machine = describe_conditions(ranks.device, torch.get_num_threads(), task.student_spec.eval_batch_size)
    shared = [__version__, digest_of_files(model.path), settings, machine]

    digests_by_split = {}
    for split, reader in records.items():
        if cache and isinstance(reader, JoinedReader):
            digests_by_split[split] = digests.of_values([*shared, split, cache.fingerprint])
        elif split in task.data_spec.splits.evaluated:  # The files of another split are not among the corpus's.
            with suppress(UserError, OSError):
                digests_by_split[split] = digests.of_values([*shared, split, _digest_of_corpus(task)])
    return digests_by_split


def _digest_of_corpus(task: Task[Any]) -> str:
    """Returns a digest that changes when any file of the corpus does. It reads none, since they may be many images."""
    file_identities = []
    for root in task.data_spec.files():
        for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
            status = path.stat()
            file_identities.append([str(path), status.st_size, status.st_ctime_ns])
    return digests.of_values(file_identities)
