"""The folder that `dkd evaluate` writes: its results, predictions and references, and the evaluations before them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.reporting.progress import log
from dkd.runs.folder import IDENTITY_FILE, PREDICTIONS, REFERENCES, RESULTS, RunFolder

EVALUATION = "evaluation"
"""The folder in a run that evaluations go to by default."""
_ARCHIVE_FOLDER = "earlier"
_SCRATCH_FOLDER = ".evaluation.partial"
_OUTPUT_NAMES = (PREDICTIONS, REFERENCES, RESULTS)


@dataclass(frozen=True)
class EvaluationFolder:
    """Reads and writes one evaluation's folder. Only the main rank writes."""

    path: Path

    @property
    def scratch(self) -> RunFolder:
        """Where an evaluation is written until it is whole."""
        return RunFolder(self.path / _SCRATCH_FOLDER)

    def results(self) -> dict[str, Any] | None:
        """Returns the evaluation's results, or None if the folder does not hold an evaluation."""
        try:
            results = json.loads((self.path / RESULTS).read_bytes())
        except (OSError, ValueError):
            return None
        has_scores = isinstance(results, dict) and {"scores", "samples"} <= results.keys()
        return results if has_scores and (self.path / REFERENCES).is_dir() else None

    def earlier(self) -> list["EvaluationFolder"]:
        """Returns the evaluations that this folder held before, from the newest to the oldest."""
        folders = [path for path in (self.path / _ARCHIVE_FOLDER).glob("*") if path.name.isdecimal()]
        folders.sort(key=lambda path: int(path.name), reverse=True)
        return [EvaluationFolder(path) for path in folders]

    def refuse_to_overwrite(self) -> None:
        """Refuses a folder in which an evaluation would replace files that no evaluation wrote."""
        if (self.path / IDENTITY_FILE).exists():
            raise UserError(f"{self.path} is a run's folder, whose results would be lost. Give --out another folder.")

        names = _existing_outputs(self.path)
        if names and not self.results():
            raise UserError(
                f"{self.path / names[-1]} is not from `dkd evaluate`, and would be lost. Give --out another folder."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Makes this job the folder's only writer, with an empty `scratch` that is deleted afterwards."""
        with locked(self.path, wait=True):
            shutil.rmtree(self.scratch.path, ignore_errors=True)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch.path, ignore_errors=True)

    def publish(self, results: dict[str, Any]) -> None:
        """Moves the finished evaluation out of `scratch`. An earlier one moves to `earlier/N/`."""
        self.scratch.write_results(results)

        earlier_names = _existing_outputs(self.path)
        if earlier_names:
            index = 1
            while (self.path / _ARCHIVE_FOLDER / str(index)).exists():
                index += 1
            archive = self.path / _ARCHIVE_FOLDER / str(index)
            archive.mkdir(parents=True)
            for name in earlier_names:
                (self.path / name).rename(archive / name)
            log.info(f"The evaluation before this one is now in {archive}.")

        for name in _existing_outputs(self.scratch.path):
            (self.scratch.path / name).rename(self.path / name)


def _existing_outputs(folder: Path) -> list[str]:
    return [name for name in _OUTPUT_NAMES if (folder / name).exists()]
