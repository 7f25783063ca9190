"""Lets `dkd compare` take systems beside runs: models, which it runs, their evaluations, and files of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dkd.distributed.ranks import join
from dkd.errors import UserError
from dkd.review.runs import Run, absolute_path, check_same_task, default_splits, load_runs, refuse_unscored_split
from dkd.review.teacher import require_teacher
from dkd.runs.folder import IDENTITY_FILE, SWEEP, RunFolder
from dkd.sdk.data import Record
from dkd.sdk.registry import load_task
from dkd.training.evaluation_folder import EvaluationFolder
from dkd.training.named_models import NamedModel, find_model, looks_like_a_model, run_of_export
from dkd.training.outside_models import ScoringData, find_or_make_evaluation


@dataclass(eq=False)
class OutsideSystem(Run):
    """An outside system's predictions. Its `folder` and `task` are those of the run that supplies the references."""

    kind = "predictions"

    predictions_path: Path
    """A single file, or a folder like a run's `predictions/`."""
    _stands_for_file_name: str | None = field(default=None, init=False)
    """The predictions file that a single file has stood in for, or None if none has been asked for yet."""

    @property
    def path(self) -> Path:
        return self.predictions_path

    @property
    def seed(self) -> None:
        return None

    def costs(self) -> None:
        return None

    def settings_id(self) -> str:
        return str(self.predictions_path)

    def find_predictions(self, file_name: str) -> Path:
        """Returns the file of that name in the system's folder, or else the system's single file.

        A single file stands for whichever name is asked for first, and a second name is refused.
        """
        if self.path.is_dir():
            if not (self.path / file_name).exists():
                raise UserError(
                    f"{self.path} is neither a run nor a sweep, and has no {file_name} of an outside system. "
                    "Add that file, or choose another --split."
                )
            return self.path / file_name

        if self._stands_for_file_name not in (None, file_name):
            raise UserError(
                f"{self.path} is one file, and cannot stand for both {self._stands_for_file_name} and {file_name}. "
                "Give one --split, or a folder with files of those names."
            )
        self._stands_for_file_name = file_name
        return self.path


@dataclass(eq=False)
class EvaluatedModel(Run):
    """A model whose `folder` is an evaluation, as `dkd evaluate` writes one. Its `task` is that of the runs."""

    kind = "model"

    data_run: RunFolder | None
    """The run on whose very data the model was scored, if that is known."""

    @property
    def seed(self) -> None:
        return None

    def folders_of_its_data(self) -> list[RunFolder]:
        return [self.data_run, self.folder] if self.data_run else [self.folder]

    def settings_id(self) -> str:
        return str(self.path)

    def default_splits(self) -> Sequence[str]:
        scored_splits = self._scored_splits()
        return [split for split in super().default_splits() if split in scored_splits] or scored_splits

    def references(self, split: str) -> list[Record]:
        refuse_unscored_split(self.path, split, self._scored_splits())
        records = self.folder.references(split)
        if records is None:
            raise UserError(f"{self.path} lacks the references of {split}. Delete that folder, and try again.")
        return records

    def _scored_splits(self) -> list[str]:
        return list((self.folder.results() or {})["scores"])


def load_systems(
    names: Sequence[str],
    overrides: Sequence[str],
    splits: Sequence[str] = (),
    on: str | None = None,
    *,
    with_teacher: bool = False,
    may_download: bool = False,
) -> list[Run]:
    """Returns the systems with these names, in order, after the teacher if that is asked for.

    A model predicts `splits`, by default the test sets, of the first run. With no run among the names, it predicts
    those of the run or recipe `on`, or else of the run that a model came from. Every name is checked before that.
    """
    if not names:
        raise UserError("There is nothing to compare. Give the folder of a run or a sweep.")

    runs_by_name: dict[str, list[Run]] = {}
    models: dict[str, NamedModel] = {}
    for name in names:
        path = Path(name)
        path = run_of_export(path) or path
        if (path / IDENTITY_FILE).exists() or (path / SWEEP).exists():
            runs_by_name[name] = load_runs(path, overrides)
        elif not path.exists() or looks_like_a_model(path):
            models[name] = find_model(name, may_download=may_download)

    runs = [run for name_runs in runs_by_name.values() for run in name_runs]
    check_same_task(runs)
    if runs and on:
        raise UserError("--on would have no effect here: everything is scored on the data of the runs. Leave it out.")
    data = _choose_data(runs, on, names, models, overrides)
    splits = list(dict.fromkeys(splits or default_splits(data.task)))

    systems_by_name = dict(runs_by_name)
    for name in names:
        if name in models and _has_predictions(Path(name), splits):
            del models[name]  # Its config.json is an outside system's, and lies beside what that system wrote.
        if name not in runs_by_name and name not in models:
            systems_by_name[name] = [_stored_system(absolute_path(Path(name)), data)]

    if models:
        for split in splits:
            refuse_unscored_split(data.folder, split, data.task.data_spec.splits.evaluated)
        if with_teacher and runs:
            require_teacher(runs)

    labels = [model.label for model in models.values()] + [run.name for run in runs]
    for name, model in models.items():
        folder = find_or_make_evaluation(model, data, splits, [run.path for run in runs], join())
        label = model.label if labels.count(model.label) == 1 else name
        systems_by_name[name] = [EvaluatedModel(label, folder, data.task, data.run)]

    systems = [system for name in names for system in systems_by_name[name]]
    return [require_teacher(systems), *systems] if with_teacher else systems


def _choose_data(
    runs: Sequence[Run], on: str | None, names: Sequence[str], models: dict[str, NamedModel], overrides: Sequence[str]
) -> ScoringData:
    """Returns the run or the recipe that supplies the references."""
    if runs:
        return ScoringData(runs[0].task, runs[0].folder, overrides)
    if on and not Path(on).is_dir():
        return ScoringData(load_task(on, overrides), None, overrides)

    folder = Path(on) if on else _run_behind(names, models)
    if not folder:
        raise UserError(
            f"{names[0]} is neither a run nor a sweep, and dkd knows of no run that it came from. "
            "Add the `output` folder of one, or say what to score on with --on RUN or --on RECIPE."
        )
    run = load_runs(folder, overrides)[0]
    return ScoringData(run.task, run.folder, overrides)


def _run_behind(names: Sequence[str], models: dict[str, NamedModel]) -> Path | None:
    """Returns the first run that one of the models came from, or that one of the evaluations was made on."""
    for name in names:
        if name in models:
            run = models[name].nearest_run()
            folder = run.path if run else None
        else:
            folder = (EvaluationFolder(Path(name)).results() or {}).get("run")
        if folder and Path(folder, IDENTITY_FILE).exists():
            return Path(folder)
    return None


def _has_predictions(folder: Path, splits: Sequence[str]) -> bool:
    return folder.is_dir() and any(path.name.startswith(f"{split}.") for path in folder.iterdir() for split in splits)


def _stored_system(path: Path, data: ScoringData) -> Run:
    """Returns the system whose evaluation, or whose bare predictions, are at this path."""
    if EvaluationFolder(path).results():
        return EvaluatedModel(path.name, RunFolder(path), data.task, None)
    if not data.run:
        raise UserError(f"{path} is not a model, and predictions are scored against a run's references. Add a run.")
    return OutsideSystem(path.name, data.run, data.task, path)
