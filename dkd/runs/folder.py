"""A run's folder: whose it is, its record of metrics, and its results."""

import gzip
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from dkd.cache.joined import is_from_same_data
from dkd.cache.layout import resolved_recipe
from dkd.cache.reuse import link_or_copy
from dkd.config import moved
from dkd.config.files import to_yaml
from dkd.config.recipe import ENDING, Recipe
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io.lines import read_text
from dkd.io.storage import Document, atomic, naming, write_text
from dkd.runs import upgrade
from dkd.runs.checkpoint import CheckpointInfo, Checkpoints
from dkd.runs.metrics_file import METRICS, read_metrics
from dkd.runs.model_folder import EXPORTED, ModelFolder
from dkd.sdk.data import Record
from dkd.sdk.models.exports import MODEL
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task

IDENTITY, RECIPE, RESULTS, SWEEP = "run.json", "recipe.yaml", "results.json", "sweep.json"
CHECKPOINTS, PREDICTIONS, REFERENCES = "checkpoints", "predictions", "references"
SAMPLES, ANALYSIS = "samples", "analysis"
_OWN_NAMES = (SWEEP, RECIPE, METRICS, RESULTS, CHECKPOINTS, MODEL, EXPORTED, PREDICTIONS, REFERENCES, SAMPLES)
_STUDENTS_PLACES = ("student.model", "student.config")
_REMEDY = "Set output to a new folder, or delete this one."


class Identity(Document):
    NEWEST_VERSION: ClassVar[int] = 2
    """From version 2, a run's batches leave out what it is scored on."""

    id: str
    cache_fingerprint: str
    folder: str | None = None
    """Where the run last trained, which tells a copy from its original."""
    earlier_lengths: list[tuple[int, int]] = []  # noqa: RUF012
    """For each resume with another length: its step, and the steps that were planned until then."""
    student_sources: list[str] | None = None
    """A digest of each model or file that the student started from. dkd 0.2 did not keep them."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS)

    def latest_checkpoint(self, ranks: Ranks, *, has_frozen_weights: bool) -> CheckpointInfo | None:
        """Returns the newest whole checkpoint, after checking any frozen weights that it needs. Every rank calls it."""
        checkpoint = self.checkpoints.latest(ranks)
        if checkpoint and has_frozen_weights and not upgrade.includes_frozen_weights(checkpoint):
            self.checkpoints.refuse_damaged_frozen_weights(ranks)
        return checkpoint

    def refuse_other_run(self, recipe: Recipe, fingerprint: str | None = None) -> None:
        if not (self.path / IDENTITY).exists():
            for name in _OWN_NAMES:
                if (self.path / name).exists():
                    raise UserError(f"{self.path} is not a run of dkd's, and has its own {name}. {_REMEDY}")
            return
        if (self.path / RECIPE).exists() and (changed := self._changed_keys(recipe)):
            changes = "; ".join(f"{key} was {then} and is now {now}" for key, (then, now) in list(changed.items())[:5])
            raise UserError(f"{self.path} holds another recipe's run: {changes}. {_REMEDY}")
        if fingerprint not in (None, self.identity().cache_fingerprint):
            raise UserError(f"{self.path} holds another recipe's run: its cache had other contents. {_REMEDY}")

    def _changed_keys(self, recipe: Recipe) -> dict[str, tuple[Any, Any]]:
        """Of those that a resume may not change, each with its value then and now."""
        then, now = self.recipe().flat(), recipe.flat()
        values = {key: (then.get(key), now.get(key)) for key in now | then if key not in recipe.RESUMABLE}
        if self.identity().student_sources is not None:  # Their content is compared, wherever it is now.
            values = {key: pair for key, pair in values.items() if not (key in _STUDENTS_PLACES and all(pair))}
        return {key: (old, new) for key, (old, new) in values.items() if old != new}

    def refuse_other_student(self, task: Task[Any]) -> None:
        """A model that is not on this machine is named when the student is built."""
        stored = self.identity().student_sources if (self.path / IDENTITY).exists() else None
        if not stored:
            return
        for name, source in task.student_spec.sources().items():
            if source.digest not in (None, *stored):
                raise UserError(
                    f"{self.path} holds another recipe's run: its student started from other files than {name} has "
                    f"now. Restore those. Or else: {_REMEDY}"
                )

    def refuse_other_data(self, task: Task[Any]) -> bool:
        """Returns whether a cache shows that this run had the task's corpus and teacher."""
        if not ((self.path / IDENTITY).exists() and (self.path / RECIPE).exists()):
            return False
        is_same = is_from_same_data(task, self.recipe(), self.identity().cache_fingerprint)
        if is_same is False:
            raise UserError(
                f"{self.path} holds another recipe's run: its cache was made from another corpus or teacher. {_REMEDY}"
            )
        return bool(is_same)

    def task(self) -> Task[Any]:
        return load_task(str(self.path / RECIPE))

    def changed_task(self, overrides: Sequence[str], is_used: Callable[[Recipe, str], bool]) -> Task[Any]:
        """For a command that does not train. It refuses to change a key that the command would ignore."""
        task = load_task(str(self.path / RECIPE), overrides)
        then, now = (self.recipe() if overrides else task.recipe).flat(), task.recipe.flat()
        for key in now | then:
            is_turned_off = key == "tracking.uri" and task.recipe.tracking.is_off
            if then.get(key) != now.get(key) and not (is_used(task.recipe, key) or is_turned_off):
                raise UserError(
                    f"{key} would have no effect here: {self.path} was trained with {key}={then.get(key)}. "
                    "Leave it out, or train a new run with it."
                )
        return task

    def recipe(self) -> Recipe:
        return self.task().recipe

    def identity(self) -> Identity:
        identity = Identity.read(self.path / IDENTITY)
        identity.id = moved.own_id(self.path / IDENTITY, self.path / RECIPE)
        return identity

    def leaves_out_overlap(self) -> bool:
        """A run that began without that keeps its batches."""
        return not (self.path / IDENTITY).exists() or not upgrade.trains_on_overlap(self.identity())

    def begin(self, task: Task[Any], fingerprint: str, step: int, earlier_length: int | None = None) -> None:
        """Make the folder say what it said at `step`. The steps after it will be taken again.

        `earlier_length` is the number of steps that was planned until now, if that has changed.
        """
        results = self.results()
        if results:
            upgrade.add_export_record(self.path, results, task.metrics_spec.chosen)
        new = Identity(format_version=Identity.NEWEST_VERSION, id=uuid.uuid4().hex, cache_fingerprint=fingerprint)
        identity = self.identity() if (self.path / IDENTITY).exists() else new
        identity.folder = str(self.path.resolve())
        if identity.student_sources is None:
            sources = task.student_spec.sources().values()
            identity.student_sources = [source.digest for source in sources if source.digest] or None
        identity.earlier_lengths = [(at, length) for at, length in identity.earlier_lengths if at <= step]
        if step and earlier_length and step not in dict(identity.earlier_lengths):
            identity.earlier_lengths.append((step, earlier_length))
        identity.write(self.path / IDENTITY)
        (self.path / RESULTS).unlink(missing_ok=True)
        self.checkpoints.quarantine_after(step)
        write_text(self.path / RECIPE, to_yaml(resolved_recipe(task)))
        (self.path / METRICS).touch()
        kept = max((end for row, end in self.metrics() if row["step"] <= step), default=0)
        os.truncate(self.path / METRICS, kept)

    def can_continue_as(self, recipe: Recipe, fingerprint: str) -> bool:
        """Whether this is a finished run of that recipe, but for its test set, on that cache, with its checkpoints."""
        if not (self.is_finished(recipe) and self.identity().cache_fingerprint == fingerprint):
            return False
        return set(self._changed_keys(recipe)) <= {"data.test_name"} and bool(self.checkpoints.steps())

    def take_over(self, earlier: "RunFolder", recipe: Recipe, fingerprint: str) -> None:
        """Become a run that has trained as `earlier` did, on another cache, and has yet to be scored."""
        identity = earlier.identity().model_copy(update={"cache_fingerprint": fingerprint})
        if earlier != self:
            shutil.copytree(earlier.path / CHECKPOINTS, self.path / CHECKPOINTS, copy_function=link_or_copy)
            shutil.copyfile(earlier.path / METRICS, self.path / METRICS)
            identity.id, identity.folder = uuid.uuid4().hex, str(self.path.resolve())
        (self.path / RESULTS).unlink(missing_ok=True)
        write_text(self.path / RECIPE, to_yaml(recipe))
        identity.write(self.path / IDENTITY)

    def append_metrics(self, row: dict[str, Any], *, durable: bool) -> None:
        with naming(self.path / METRICS), (self.path / METRICS).open("a") as file:
            print(json.dumps(row, allow_nan=False), file=file, flush=True)
            if durable:
                os.fsync(file.fileno())

    def metrics(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        return read_metrics(self.path, start)

    def trace(self, step: int) -> Path:
        return self.path / "traces" / f"step-{step:08d}.json"

    def write_samples(self, step: int, samples: list[dict[str, str]]) -> None:
        text = "\n".join("".join(f"{key}: {value}\n" for key, value in sample.items()) for sample in samples)
        write_text(self.path / SAMPLES / f"step-{step:08d}.txt", text)

    def write_references(self, split: str, records: Sequence[Record]) -> None:
        """What the predictions were scored against, so that runs can be compared without their corpus."""
        with atomic(self.path / REFERENCES / f"{split}.json.gz") as scratch:
            scratch.write_bytes(gzip.compress(json.dumps(records, sort_keys=True).encode(), mtime=0))

    def references(self, split: str) -> list[Record] | None:
        path = self.path / REFERENCES / f"{split}.json.gz"
        return json.loads(read_text(path)) if path.exists() else None

    def is_finished(self, recipe: Recipe) -> bool:
        """Whether it has trained for just as long as the recipe asks, and exported the step that it asks for."""
        if not (self.results() and (self.path / MODEL).is_dir()) or ModelFolder(self.path).is_damaged():
            return False
        then, now = self.recipe().flat(), recipe.flat()
        return all(then[key] == now[key] for key in ENDING)

    def results(self) -> dict[str, Any] | None:
        """Written last: only a finished run has them."""
        path = self.path / RESULTS
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_results(self, results: dict[str, Any]) -> None:
        write_text(self.path / RESULTS, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
