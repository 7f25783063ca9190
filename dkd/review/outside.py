"""Lets `dkd compare` score the predictions of a system that dkd did not train, against the references of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dkd.errors import UserError
from dkd.review.runs import Run, absolute_path, check_same_task, load_runs
from dkd.runs.folder import IDENTITY_FILE, SWEEP


@dataclass(eq=False)
class OutsideSystem(Run):
    """An outside system's predictions. Its `folder` and `task` are those of the run that supplies the references."""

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


def load_systems(paths: Sequence[Path], overrides: Sequence[str]) -> list[Run]:
    """Returns the systems at these paths, in order. A path that is neither a run nor a sweep is an outside system."""
    if not paths:
        raise UserError("There is nothing to compare. Give the folder of a run or a sweep.")
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")

    dkd_paths = [path for path in paths if (path / IDENTITY_FILE).exists() or (path / SWEEP).exists()]
    # At least one run has to supply the references. If there is none, `load_runs` refuses the first path.
    runs_by_path = {path: load_runs(path, overrides) for path in dkd_paths or paths}
    dkd_runs = [run for runs in runs_by_path.values() for run in runs]
    check_same_task(dkd_runs)
    reference_run = dkd_runs[0]

    systems: list[Run] = []
    for path in paths:
        if path in runs_by_path:
            systems += runs_by_path[path]
        else:
            full_path = absolute_path(path)
            systems.append(OutsideSystem(full_path.name, reference_run.folder, reference_run.task, full_path))
    return systems
