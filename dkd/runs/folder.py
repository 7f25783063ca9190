"""A run's folder: which recipe and cache it belongs to, its record of metrics, and its results."""

import gzip
import json
import os
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml
from pydantic import BaseModel

from dkd.cache import notes
from dkd.cache.changes import data_changes, find_cache
from dkd.cache.files import files_under, is_lock_or_scratch
from dkd.cache.layout import resolved_recipe
from dkd.cache.neighbours import link_or_copy
from dkd.config import moved
from dkd.config.files import to_yaml
from dkd.config.recipe import ENDING_KEYS, Recipe
from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io.lines import read_text
from dkd.io.storage import JsonDocument, atomic_write, naming_write_errors, write_text_atomically
from dkd.runs import upgrade
from dkd.runs.checkpoint import CheckpointInfo, Checkpoints
from dkd.runs.metrics_file import LOG, METRICS, MetricsLine, read_metrics
from dkd.runs.model_folder import EXPORTED, ModelFolder
from dkd.sdk.data import Record
from dkd.sdk.models.exports import MODEL
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task

IDENTITY_FILE = "run.json"
RECIPE = "recipe.yaml"
RESULTS = "results.json"
SWEEP = "sweep.json"
CHECKPOINTS = "checkpoints"
PREDICTIONS = "predictions"
TEACHER_PREDICTIONS = f"{PREDICTIONS}/teacher"
REFERENCES = "references"
SAMPLES = "samples"
ANALYSIS = "analysis"

_RESERVED_NAMES = (SWEEP, RECIPE, METRICS, RESULTS, CHECKPOINTS, MODEL, EXPORTED, PREDICTIONS, REFERENCES, SAMPLES)
"""A folder that has any of these, and is no run, is refused, so that dkd overwrites nothing of the user's."""
_STUDENT_PATH_KEYS = ("student.model", "student.config")
_MAX_CHANGES_SHOWN = 5
_REMEDY = "Set output to a new folder, or delete this one."


class Start(BaseModel):
    """The checkpoint of another run that `train.start_from` gave a run."""

    run_id: str
    step: int


class Identity(JsonDocument):
    """The content of `run.json`, which marks a folder as a run."""

    NEWEST_VERSION: ClassVar[int] = 2
    """Version 2 leaves what the run is scored on out of its batches."""

    id: str
    """A random id, by which MLflow knows the run."""
    cache_fingerprint: str
    folder: str | None = None
    """Where the run last trained, which tells a copy from its original."""
    earlier_lengths: list[tuple[int, int]] = []  # noqa: RUF012
    """One pair for each resume that changed the run's length: its step, and the steps that were planned until then."""
    student_sources: list[str] | None = None
    """A digest of each model or file that the student started from. dkd 0.2 did not keep them."""
    checks_overlap: bool = False
    """Whether the run began under a release that looks for overlap in every task. dkd 0.2 did not in a `Method`."""
    start: Start | None = None


class _Change(NamedTuple):
    old: Any
    new: Any


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of one run. Only the main rank writes."""

    path: Path

    # What the run is

    def has_begun(self) -> bool:
        return (self.path / IDENTITY_FILE).exists()

    def identity(self) -> Identity:
        """Returns the content of `run.json`. A copy of a run gets another `id` than the one that is stored."""
        identity = Identity.read(self.path / IDENTITY_FILE)
        identity.id = moved.folder_id(self.path / IDENTITY_FILE, self.path / RECIPE)
        return identity

    def task(self) -> Task[Any]:
        return load_task(str(self.path / RECIPE))

    def recipe(self) -> Recipe:
        return self.task().recipe

    def cache_folder(self) -> Path | None:
        """Returns the folder of the run's cache, or None if there is no run, or its cache is at a URL."""
        if not self.has_begun() or not (self.path / RECIPE).exists():
            return None
        with suppress(UserError):
            location = self.recipe().cache.dir
            return location if isinstance(location, Path) else None

        # The run's task may not be installed here. Its recipe still says where the cache was.
        with suppress(UserError, yaml.YAMLError, KeyError, TypeError):
            return Path(yaml.safe_load(read_text(self.path / RECIPE))["cache"]["dir"]).resolve()
        return None

    def task_with_overrides(self, overrides: Sequence[str], is_used: Callable[[Recipe, str], bool]) -> Task[Any]:
        """Returns the run's task with `overrides`, for a command that does not train.

        It refuses to change a key that the command would ignore. `is_used` says whether the command reads a key.
        """
        task = load_task(str(self.path / RECIPE), overrides)
        if not overrides:
            return task

        for key, change in _changes(self.recipe(), task.recipe).items():
            turns_tracking_off = key == "tracking.uri" and task.recipe.tracking.is_off
            # Tracking may be turned off for any command, whether or not the command uses it.
            if not is_used(task.recipe, key) and not turns_tracking_off:
                raise UserError(
                    f"{key} would have no effect here: {self.path} was trained with {key}={change.old}. "
                    "Leave it out, or train a new run with it."
                )
        return task

    def leaves_out_overlap(self) -> bool:
        """Returns whether the run's batches leave out the training examples that overlap a scored split."""
        if not self.has_begun():
            return True
        identity = self.identity()
        # Today's release sets `checks_overlap` when it begins a run. A run with no recipe has taken no step yet.
        is_from_earlier_release = not identity.checks_overlap and (self.path / RECIPE).exists()
        earlier_task = self.task() if is_from_earlier_release else None
        return not upgrade.trains_on_overlap(identity, earlier_task)

    def is_finished(self, recipe: Recipe) -> bool:
        """Returns whether the run has trained for just as long as the recipe asks, and exported the right step."""
        model = ModelFolder(self.path)
        if not self.results() or not model.path.is_dir() or model.is_damaged():
            return False
        return not self.ending_changes(recipe)

    def ending_changes(self, recipe: Recipe) -> list[str]:
        """Returns the keys by which the recipe would have the run end, or be exported, in another way."""
        return [key for key in _changes(self.recipe(), recipe) if key in ENDING_KEYS]

    # Refusing to mix two runs

    def refuse_other_run(self, recipe: Recipe, fingerprint: str | None = None) -> None:
        """Refuses a folder that this recipe may not resume, on a cache with this `fingerprint` if one is given."""
        if not self.has_begun():
            for name in _RESERVED_NAMES:
                if (self.path / name).exists():
                    raise UserError(f"{self.path} is not a run of dkd's, and has its own {name}. {_REMEDY}")
            return

        changes = self._forbidden_changes(recipe) if (self.path / RECIPE).exists() else {}
        if changes:
            clauses = [f"{key} was {change.old} and is now {change.new}" for key, change in changes.items()]
            summary = "; ".join(clauses[:_MAX_CHANGES_SHOWN])
            # Only a student of the same shape can start from the run's weights.
            is_same_student = not any(key == "task" or key.startswith("student.") for key in changes)
            advice = self._new_run_advice() if is_same_student else _REMEDY
            raise UserError(f"{self.path} holds another recipe's run: {summary}. {advice}")
        if fingerprint is not None and fingerprint != self.identity().cache_fingerprint:
            raise UserError(f"{self.path} holds another recipe's run: its cache had other contents. {_REMEDY}")

    def _forbidden_changes(self, recipe: Recipe) -> dict[str, _Change]:
        """Returns the keys in which the recipe differs from the run's, and that a resume may not change."""
        changes = _changes(self.recipe(), recipe)
        if "data.exclude_overlap" in changes and not self.leaves_out_overlap():
            del changes["data.exclude_overlap"]  # A run of an earlier release keeps its batches, whatever this says.
        knows_student_files = self.identity().student_sources is not None

        forbidden = {}
        for key, change in changes.items():
            # The student's files may move, since `refuse_other_student` compares their content.
            is_move = knows_student_files and key in _STUDENT_PATH_KEYS and change.old and change.new
            if key not in recipe.RESUMABLE and not is_move:
                forbidden[key] = change
        return forbidden

    def refuse_other_student(self, task: Task[Any]) -> None:
        """Refuses a student that starts from other files than the run's did.

        A model that is not on this machine is passed over here, and named when the student is built.
        """
        stored_digests = self.identity().student_sources if self.has_begun() else None
        if not stored_digests:
            return
        for name, source in task.student_spec.sources().items():
            if not source.is_absent and source.digest not in stored_digests:
                raise UserError(
                    f"{self.path} holds another recipe's run: its student started from other files than {name} has "
                    f"now. Restore those. Or else: {_REMEDY}"
                )

    def refuse_unusable_start(self, recipe: Recipe) -> None:
        """Refuses a `train.start_from` that has no weights for this run. A run that has checkpoints needs none."""
        if not recipe.train.start_from or self.checkpoints.steps():
            return
        earlier_run = RunFolder(recipe.train.start_from)
        if not (earlier_run.path / RECIPE).exists() or not earlier_run.checkpoints.steps():
            raise UserError(f"train.start_from is {earlier_run.path}, which is not a run that has checkpoints.")
        earlier_task_name = earlier_run.recipe().task
        if earlier_task_name != recipe.task:
            raise UserError(f"train.start_from is {earlier_run.path}, which is a run of the task {earlier_task_name}.")

    def refuse_other_data(self, task: Task[Any]) -> bool:
        """Refuses a task with another corpus or teacher than the run's.

        It returns True if a cache proves that they are the same, and False if there is no run or cache to tell by.
        """
        if not self.has_begun() or not (self.path / RECIPE).exists():
            return False
        fingerprint = self.identity().cache_fingerprint
        changes = data_changes(task, self.cache_folder(), fingerprint)
        if not changes:
            return changes is not None

        summary = "; ".join(changes[:_MAX_CHANGES_SHOWN])
        own_cache = find_cache(task, self.cache_folder(), fingerprint)
        advice = self._new_run_advice() if own_cache else _REMEDY
        if own_cache:
            command = ["dkd", "train", str(self.path / RECIPE), f"cache.dir={own_cache}", "cache.pinned=true"]
            advice += f"\nTo go on with this run on the earlier data, run: {shlex.join(command)}"
        raise UserError(f"{self.path} was trained on another corpus or teacher: {summary}. {advice}")

    def _new_run_advice(self) -> str:
        """Returns the advice for a recipe that may not resume this run, with the overrides that take its weights."""
        if not self.checkpoints.steps():
            return _REMEDY
        folders = (self.path.with_name(f"{self.path.name}-{number}") for number in count(2))
        new_folder = next(folder for folder in folders if not folder.exists())
        overrides = shlex.join([f"output={new_folder}", f"train.start_from={self.path}"])
        return f"{_REMEDY}\nTo start a new run from its weights, use `dkd run` with these added: {overrides}"

    # Beginning and resuming

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS)

    def latest_checkpoint(self, ranks: Ranks, *, has_frozen_weights: bool) -> CheckpointInfo | None:
        """Returns the newest whole checkpoint, after checking any frozen weights that it needs. Every rank calls it."""
        checkpoint = self.checkpoints.latest(ranks)
        if checkpoint and has_frozen_weights and not upgrade.includes_frozen_weights(checkpoint):
            self.checkpoints.refuse_damaged_frozen_weights(ranks)
        return checkpoint

    def begin(self, task: Task[Any], fingerprint: str, step: int, earlier_length: int | None = None) -> None:
        """Creates the run, or takes its folder back to `step`, since the steps after that will be taken again.

        Args:
            task: The task that is about to be trained.
            fingerprint: The fingerprint of its cache.
            step: The step that training resumes after, or 0.
            earlier_length: The number of steps that was planned until now, if that has changed.
        """
        results = self.results()
        if results:
            upgrade.add_export_record(self.path, results, task.metrics_spec.chosen)

        self._write_identity(task, fingerprint, step, earlier_length)
        (self.path / RESULTS).unlink(missing_ok=True)
        self.checkpoints.quarantine_after(step)
        self._write_recipe(resolved_recipe(task))

        (self.path / METRICS).touch()
        # Cut off the metrics of the steps after `step`, and any half-written last line.
        line_ends = (line.end for line in self.metrics() if line.row["step"] <= step)
        os.truncate(self.path / METRICS, max(line_ends, default=0))

    def _write_recipe(self, recipe: Recipe) -> None:
        """Writes the run's recipe, whose `cache.dir` is written out, and notes the run in that cache."""
        # A later run that starts from this recipe must notice that the data has changed.
        cache = recipe.cache.model_copy(update={"pinned": False})
        write_text_atomically(self.path / RECIPE, to_yaml(recipe.model_copy(update={"cache": cache})))
        if isinstance(cache.dir, Path):
            notes.note_run(cache.dir, self.path.resolve())

    def _write_identity(self, task: Task[Any], fingerprint: str, step: int, earlier_length: int | None) -> None:
        """Creates or updates `run.json`. The arguments are those of `begin`."""
        if self.has_begun():
            identity = self.identity()
        else:
            identity = Identity(
                format_version=Identity.NEWEST_VERSION, id=uuid.uuid4().hex, cache_fingerprint=fingerprint
            )
        identity.folder = str(self.path.resolve())
        if not (self.path / RECIPE).exists():  # The recipe is written next, before the first step.
            identity.checks_overlap = True

        if identity.student_sources is None:
            sources = task.student_spec.sources().values()
            identity.student_sources = [source.digest for source in sources if source.digest] or None

        # A change of length after `step` is forgotten, since the run goes back to before it.
        lengths = {resumed_at: length for resumed_at, length in identity.earlier_lengths if resumed_at <= step}
        if step and earlier_length:
            lengths.setdefault(step, earlier_length)
        identity.earlier_lengths = list(lengths.items())
        identity.write(self.path / IDENTITY_FILE)

    def note_start(self, start: Start) -> None:
        """Records the checkpoint that the run starts from, so that a later job can score that too."""
        identity = self.identity()
        identity.start = start
        identity.write(self.path / IDENTITY_FILE)

    def can_continue_as(self, recipe: Recipe, fingerprint: str) -> bool:
        """Returns whether another run can `take_over` this one.

        This run must be finished, on a cache with this fingerprint, differ from the recipe only in its test set, and
        still have checkpoints.
        """
        if not self.is_finished(recipe) or self.identity().cache_fingerprint != fingerprint:
            return False
        return set(self._forbidden_changes(recipe)) <= {"data.test_name"} and bool(self.checkpoints.steps())

    def take_over(self, earlier: "RunFolder", recipe: Recipe, fingerprint: str) -> None:
        """Makes this a run that has trained as `earlier` did, on another cache, and has yet to be scored.

        `recipe` and the cache's `fingerprint` become this run's. `earlier` may be this very run.
        """
        identity = earlier.identity()
        identity.cache_fingerprint = fingerprint
        # A new folder gets an id of its own, so that MLflow keeps the two runs apart.
        if earlier != self:
            shutil.copytree(earlier.path / CHECKPOINTS, self.path / CHECKPOINTS, copy_function=link_or_copy)
            shutil.copyfile(earlier.path / METRICS, self.path / METRICS)
            identity.id = uuid.uuid4().hex
            identity.folder = str(self.path.resolve())

        (self.path / RESULTS).unlink(missing_ok=True)
        self._write_recipe(recipe)
        identity.write(self.path / IDENTITY_FILE)

    # What training and scoring write

    def written_files(self) -> list[Path]:
        """Returns the files that training has written in the run's folder, without any that the user has added."""
        model = ModelFolder(self.path)
        paths: list[Path] = []
        for entry in self.path.iterdir():
            if entry.name in (*_RESERVED_NAMES, IDENTITY_FILE, LOG) or is_lock_or_scratch(entry):
                paths += files_under(entry)

        # An earlier release kept no list of the export's files.
        exported = model.exported()
        if not exported or not exported.files:
            return paths
        exported_paths = {model.path / name for name in exported.files}
        return [path for path in paths if path in exported_paths or not path.is_relative_to(model.path)]

    def append_metrics(self, row: dict[str, Any], *, durable: bool) -> None:
        """Adds a line to `metrics.jsonl`. If it is `durable`, it is on the disk when this returns."""
        with naming_write_errors(self.path / METRICS), (self.path / METRICS).open("a") as file:
            print(json.dumps(row, allow_nan=False), file=file, flush=True)
            if durable:
                os.fsync(file.fileno())

    def metrics(self, start: int = 0) -> Iterator[MetricsLine]:
        """Yields each line of `metrics.jsonl`, from the byte offset `start` on."""
        return read_metrics(self.path, start)

    def trace_path(self, step: int) -> Path:
        """Returns the path for the profiler's trace of a step."""
        return self.path / "traces" / f"step-{step:08d}.json"

    def write_samples(self, step: int, samples: list[dict[str, str]]) -> None:
        """Writes some of a validation's predictions for a person to read, with a paragraph for each."""
        paragraphs = []
        for sample in samples:
            paragraphs.append("".join(f"{key}: {value}\n" for key, value in sample.items()))
        write_text_atomically(self.path / SAMPLES / f"step-{step:08d}.txt", "\n".join(paragraphs))

    def write_references(self, split: str, records: Sequence[Record]) -> None:
        """Keeps what a split's predictions were scored against, so that runs can be compared without their corpus."""
        content = json.dumps(records, sort_keys=True).encode()
        with atomic_write(self.path / REFERENCES / f"{split}.json.gz") as scratch:
            scratch.write_bytes(gzip.compress(content, mtime=0))

    def references(self, split: str) -> list[Record] | None:
        """Returns the records that `write_references` kept for a split, or None if it kept none."""
        path = self.path / REFERENCES / f"{split}.json.gz"
        return json.loads(read_text(path)) if path.exists() else None

    def forget_teacher_predictions(self) -> None:
        """Deletes the teacher's predictions that an earlier job wrote, which may be for other records."""
        if (self.path / TEACHER_PREDICTIONS).is_dir():
            shutil.rmtree(self.path / TEACHER_PREDICTIONS)

    def write_teacher_rows(self, split: str, rows: Sequence[int]) -> None:
        """Notes that the teacher's predictions cover only these records of a split."""
        write_text_atomically(self.path / TEACHER_PREDICTIONS / f"{split}.rows.json", json.dumps(list(rows)) + "\n")

    def teacher_rows(self, split: str) -> list[int] | None:
        """Returns the positions of the records that the teacher's predictions are for, or None if that is all."""
        path = self.path / TEACHER_PREDICTIONS / f"{split}.rows.json"
        return json.loads(read_text(path)) if path.exists() else None

    def write_results(self, results: dict[str, Any]) -> None:
        write_text_atomically(self.path / RESULTS, json.dumps(results, indent=2, ensure_ascii=False) + "\n")

    def results(self) -> dict[str, Any] | None:
        """Returns the content of `results.json`, or None. That file is written last, so only a finished run has it."""
        path = self.path / RESULTS
        return json.loads(path.read_bytes()) if path.exists() else None


def _changes(old_recipe: Recipe, new_recipe: Recipe) -> dict[str, _Change]:
    """Returns each dotted key in which two recipes differ. A key that one of them lacks counts as None there."""
    old_values = old_recipe.flat()
    new_values = new_recipe.flat()
    changes = {}
    for key in new_values | old_values:
        change = _Change(old_values.get(key), new_values.get(key))
        if change.old != change.new:
            changes[key] = change
    return changes
