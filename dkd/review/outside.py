"""The predictions of systems that dkd did not train, scored against the references of a run that it did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dkd.errors import UserError
from dkd.review.runs import Run, absolute, of_one_task, runs_in
from dkd.runs.folder import IDENTITY, SWEEP


@dataclass
class Outside(Run):
    """Its `folder` and `task` are that run's."""

    given: Path
    """One file, or a folder like a run's `predictions/`."""
    _asked: list[str] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.given

    @property
    def seed(self) -> None:
        return None

    def method(self) -> str:
        return str(self.given)

    def predictions(self, name: str) -> Path:
        if self.given.is_dir():
            if not (self.given / name).exists():
                raise UserError(
                    f"{self.given} is neither a run nor a sweep, and has no {name} of an outside system. "
                    "Add that file, or choose another --split."
                )
            return self.given / name
        self._asked.append(name)
        if name != self._asked[0]:
            raise UserError(
                f"{self.given} is one file, and cannot stand for both {self._asked[0]} and {name}. "
                "Give one --split, or a folder with files of those names."
            )
        return self.given


def systems(paths: Sequence[Path], overrides: Sequence[str]) -> list[Run]:
    """In the order given. Whatever is neither a run nor a sweep is an outside system's."""
    if not paths:
        raise UserError("There is nothing to compare. Give the folder of a run or a sweep.")
    if missing := next((path for path in paths if not path.exists()), None):
        raise UserError(f"{missing} does not exist. Check the path.")
    own = [path for path in paths if (path / IDENTITY).exists() or (path / SWEEP).exists()]
    loaded = {path: runs_in(path, overrides) for path in own or paths}  # With no run, it refuses the first path.
    first = of_one_task([run for runs in loaded.values() for run in runs])[0]
    found: list[Run] = []
    for path in paths:
        whole = absolute(path)
        found += loaded.get(path) or [Outside(whole.name, first.folder, first.task, whole)]
    return found
