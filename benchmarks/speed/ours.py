"""dkd's sides: its own commands, watched through the files that they write."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dkd.cache.joined import JoinedReader, check_cache
from dkd.cache.layout import cache_folder
from dkd.runs.metrics_file import METRICS, read_metrics
from dkd.sdk.registry import load_task
from dkd.sdk.student import ByTokens
from dkd.sdk.task import Task
from dkd.training.curriculum import TrainingPlan
from dkd.training.leakage import overlapping_rows
from speed import made_up
from speed.setting import DROPOUT, LARGE, SMOOTHING, Setting, Shape
from speed.turns import Side

FOR_EVER = [f"train.{key}={10**6}" for key in ("steps", "validate_every", "checkpoint_every")]
FOR_EVER += [f"timeouts.{key}={10**6}" for key in ("silence", "stall")]  # A side is suspended between its turns.


@dataclass(frozen=True)
class Job:
    setting: Setting
    recipe: str
    overrides: list[str]
    ranks: int = 1

    @cached_property
    def task(self) -> Task[Any]:
        return load_task(self.recipe, self.overrides)

    def command(self, verb: str, *more: str) -> list[str]:
        return [sys.executable, "-m", "dkd", verb, self.recipe, *self.overrides, *more, f"--ranks={self.ranks}"]

    @property
    def cores(self) -> Sequence[int]:
        return self.setting.cores(self.ranks)

    def run(self, verb: str, *more: str) -> None:
        done = subprocess.run(self.command(verb, *more), cwd=self.setting.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)

    def reader(self) -> JoinedReader:
        parts = check_cache(self.task)
        return JoinedReader(parts, "train", self.task.student_spec.training_fields(parts.stored("train")))

    def bytes_an_example(self) -> float:
        """Of the training shards."""
        manifests, reader = check_cache(self.task).manifests.values(), self.reader()
        examples = (
            len(reader) if isinstance(self.task.student_spec.batching(), ByTokens) else int(reader.lengths().sum())
        )
        return sum(shard.bytes for one in manifests for shard in one.splits["train"].shards) / examples


def translation(setting: Setting, *overrides: str, shape: Shape = LARGE, ranks: int = 1) -> Job:
    folder = setting.folder
    own = [
        *(f"teacher.model={folder / 'shallow'}", "teacher.embedding=null", "data.test=test"),
        *(f"student.{key}={value}" for key, value in setting.shape(shape)._asdict().items()),
        *(f"student.label_smoothing={SMOOTHING}", "student.bidirectional=false"),
        *(f"cache.dir={folder / 'pairs'}", f"train.batch_tokens={setting.batch_tokens * ranks}"),
    ]
    return Job(setting, "translation/multi30k-en-de", [*_common(setting), *own, *overrides], ranks)


def with_full_teacher(setting: Setting, *overrides: str, ranks: int = 1) -> Job:
    own = [f"teacher.model={setting.folder / 'clip'}", f"cache.dir={setting.folder / 'timed'}"]
    return translation(setting, *own, f"cache.shard_size={setting.shard_pairs}", *overrides, ranks=ranks)


def vqa(setting: Setting, *overrides: str, ranks: int = 1) -> Job:
    folder = setting.folder
    own = [
        *(f"teacher.model={folder / 'lxmert'}", "teacher.fine_tune=false", f"student.text_encoder={folder / 'mbert'}"),
        "teacher.check_accuracy=false",
        *("data.train=train.en.jsonl", "data.train_translations=train.{language}.jsonl", "data.test=[]"),
        *("data.languages=en,de", "data.regions=regions.tsv", "data.answers=answers.txt", "data.holdout=1e-9"),
        *(f"cache.dir={folder / 'images'}", f"cache.shard_size={setting.shard_images}"),
        f"train.batch_size={setting.batch_examples * ranks}",
    ]
    return Job(setting, "vqa/paper", [*_common(setting), *own, *overrides], ranks)


def lm(setting: Setting, *overrides: str, ranks: int = 1) -> Job:
    """The student starts as its teacher. Its batch is half a translator's, which fits with no checkpointing."""
    folder = setting.folder / "chats"
    own = [
        *(f"data.root={folder}", "data.corpus=null", "data.test=[]", f"data.max_tokens={made_up.LONGEST_CHAT}"),
        *(f"teacher.model={folder / 'model'}", f"teacher.batch_tokens={setting.batch_tokens // 2}"),
        *(f"cache.dir={folder / 'cache'}", "cache.shard_size=64", "student.layers=[]", "loss.ce=1"),
        *(f"train.batch_tokens={setting.batch_tokens // 2 * ranks}", f"train.lr={1e-2 if setting.is_tiny else 1e-4}"),
        *(f"teacher.precision={setting.precision}", f"train.precision={setting.precision}"),
    ]
    return Job(setting, "lm/smoke", [*own, *FOR_EVER, *overrides], ranks)


def _common(setting: Setting) -> list[str]:
    return [
        *(f"data.root={setting.folder}", f"student.dropout={DROPOUT}"),
        *(f"teacher.precision={setting.precision}", f"train.precision={setting.precision}"),
        *FOR_EVER,
    ]


def caching(name: str, job: Job) -> Side:
    """Its work is the tokens or questions that the teacher has read."""
    setting, folder = job.setting, cache_folder(job.task)
    if is_vqa := job.task.recipe.task == "vqa":
        pattern, columns = "teacher-*/train-*.tar", [[made_up.QUESTIONS_AN_IMAGE] * setting.images]
    else:
        sides = (made_up.sentences(setting.folder, language) for language in made_up.LANGUAGES)
        pattern, columns = "*_*/train-*.tar", [[len(made_up.ids(text)) for text in side] for side in sides]
    size = job.task.recipe.cache.shard_size
    work = [sum(sizes[start : start + size]) for sizes in columns for start in range(0, len(sizes), size)]

    def done() -> list[float]:
        return list(work[: len(list(folder.glob(pattern)))])

    return Side(name, job.command("cache"), setting.folder / f"{name}.log", done, job.ranks, job.cores, must_end=is_vqa)


@dataclass
class Training:
    """Its work is the real target tokens or the examples of each logged line."""

    name: str
    job: Job
    steps_a_line: int
    is_tracked: bool = True
    is_traced: bool = False
    """In its second step, which is part of the warm-up."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    _work: list[float] = field(default_factory=list)
    _offset: int = 0

    def __post_init__(self) -> None:
        task, self.run = self.job.task, self.job.setting.folder / self.name
        self.plan = TrainingPlan(task, self.job.reader(), overlapping_rows(task, check_cache(task)))
        # A store of its own, since a suspended job may hold one's lock.
        store = f"tracking.uri=sqlite:///{self.run}.db" if self.is_tracked else "tracking.uri=none"
        trace = ["train.profile_steps=2"] if self.is_traced else []
        command = self.job.command("train", f"output={self.run}", f"train.log_every={self.steps_a_line}", store, *trace)
        self.side = Side(self.name, command, Path(f"{self.run}.log"), self._done, 2, self.job.cores)

    def unbroken(self, key: str) -> list[float]:
        """From each turn's last line: the clock of its first ran on while the job was suspended."""
        return [self.rows[end - 1][key] for end in self.side.turn_ends]

    def time_in(self, *operations: str) -> float:
        """Their share of the traced step."""
        trace = json.loads(next(self.run.glob("traces/*.json")).read_bytes())["traceEvents"]
        events = [event for event in trace if event.get("cat") in ("cpu_op", "user_annotation")]
        whole = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
        return sum(event["dur"] for event in events if event["name"] in operations) / whole

    def _done(self) -> list[float]:
        for row, self._offset in read_metrics(self.run, self._offset) if (self.run / METRICS).exists() else ():  # noqa: B020
            self._work.append(
                sum(map(self._real, range(self.rows[-1]["step"] + 1 if self.rows else 1, row["step"] + 1)))
            )
            self.rows.append(row)
        return list(self._work)

    def _real(self, step: int) -> int:
        picks = self.plan.batch(step)
        counts = self.job.task.student_spec.counts(self.plan.lengths[picks.rows].astype(int), picks.examples)
        return counts.get("ce", counts.get("kl", picks.examples))
