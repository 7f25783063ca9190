"""dkd's sides of the comparisons. They are its own commands, watched through the files that they write."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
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
from speed import synthetic
from speed.setting import DROPOUT, LABEL_SMOOTHING, LARGE, Setting, Shape
from speed.turns import Side

_NEVER = 10**6


@dataclass(frozen=True)
class Job:
    """A recipe with its overrides, on so many ranks."""

    setting: Setting
    recipe: str
    overrides: list[str]
    ranks: int = 1

    @cached_property
    def task(self) -> Task[Any]:
        return load_task(self.recipe, self.overrides)

    @property
    def cores(self) -> Sequence[int]:
        return self.setting.cores(self.ranks)

    def command(self, verb: str, *overrides: str) -> list[str]:
        """Returns the command line of `dkd VERB` for this job, with any further overrides."""
        return [sys.executable, "-m", "dkd", verb, self.recipe, *self.overrides, *overrides, f"--ranks={self.ranks}"]

    def run(self, verb: str, *overrides: str) -> None:
        """Runs `dkd VERB` to its end, and ends the benchmark if that fails."""
        command = self.command(verb, *overrides)
        process = subprocess.run(command, cwd=self.setting.folder, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr)

    def reader(self) -> JoinedReader:
        """Returns a reader of all that training reads from the finished cache."""
        cache = check_cache(self.task)
        return JoinedReader(cache, "train", self.task.student_spec.training_fields(cache.stored_fields("train")))

    def bytes_an_example(self) -> float:
        """Returns the size of the training shards, divided by the number of training examples."""
        total_bytes = 0
        for manifest in check_cache(self.task).manifests.values():
            if "train" in manifest.splits:  # A scored split's records have a column of their own.
                total_bytes += sum(shard.bytes for shard in manifest.splits["train"].shards)

        reader = self.reader()
        if isinstance(self.task.student_spec.batching(), ByTokens):
            return total_bytes / len(reader)
        return total_bytes / int(reader.lengths().sum())


def common_overrides(setting: Setting) -> list[str]:
    """Returns the overrides of every task: the setting's precision, and a run that only ever trains."""
    return [
        f"teacher.precision={setting.precision}",
        f"train.precision={setting.precision}",
        f"train.steps={_NEVER}",
        f"train.validate_every={_NEVER}",
        f"train.checkpoint_every={_NEVER}",
        # A side is suspended between its turns, which the watchdog would take for a hang.
        f"timeouts.silence={_NEVER}",
        f"timeouts.stall={_NEVER}",
    ]


def translation(setting: Setting, *overrides: str, shape: Shape = LARGE, ranks: int = 1) -> Job:
    """Returns the job of the translation paper's student, with a shallow teacher that fills its cache quickly."""
    folder = setting.folder
    shape_overrides = [f"student.{key}={value}" for key, value in setting.shape(shape)._asdict().items()]
    task_overrides = [
        f"data.root={folder}",
        "data.test=test",
        f"teacher.model={folder / 'shallow'}",
        "teacher.embedding=null",
        *shape_overrides,
        f"student.dropout={DROPOUT}",
        f"student.label_smoothing={LABEL_SMOOTHING}",
        "student.bidirectional=false",
        f"cache.dir={folder / 'pairs'}",
        f"train.batch_tokens={setting.batch_tokens * ranks}",
    ]
    return Job(setting, "translation/multi30k-en-de", [*common_overrides(setting), *task_overrides, *overrides], ranks)


def with_full_teacher(setting: Setting, *overrides: str, ranks: int = 1) -> Job:
    """Returns the `translation` job with a teacher of the real size, for timing the cache job."""
    teacher_overrides = [
        f"teacher.model={setting.folder / 'clip'}",
        f"cache.dir={setting.folder / 'timed'}",
        f"cache.shard_size={setting.shard_pairs}",
    ]
    return translation(setting, *teacher_overrides, *overrides, ranks=ranks)


def vqa(setting: Setting, *overrides: str, ranks: int = 1) -> Job:
    """Returns the job of the VQA paper's student, in English and German."""
    folder = setting.folder
    task_overrides = [
        f"data.root={folder}",
        "data.train=train.en.jsonl",
        "data.train_translations=train.{language}.jsonl",
        "data.test=[]",
        "data.languages=en,de",
        "data.regions=regions.tsv",
        "data.answers=answers.txt",
        "data.holdout=1e-9",
        f"teacher.model={folder / 'lxmert'}",
        "teacher.fine_tune=false",
        "teacher.check_accuracy=false",
        f"student.text_encoder={folder / 'mbert'}",
        f"student.dropout={DROPOUT}",
        f"cache.dir={folder / 'images'}",
        f"cache.shard_size={setting.shard_images}",
        f"train.batch_size={setting.batch_examples * ranks}",
    ]
    return Job(setting, "vqa/paper", [*common_overrides(setting), *task_overrides, *overrides], ranks)


def lm(setting: Setting, *overrides: str, ranks: int = 1) -> Job:
    """Returns the job of a language model that starts as its teacher."""
    folder = setting.folder / "chats"
    batch_tokens = setting.batch_tokens // 2  # Half a translator's batch fits with no activation checkpointing.
    task_overrides = [
        f"data.root={folder}",
        "data.corpus=null",
        "data.test=[]",
        f"data.max_tokens={synthetic.LONGEST_CHAT}",
        f"teacher.model={folder / 'model'}",
        f"teacher.batch_tokens={batch_tokens}",
        f"cache.dir={folder / 'cache'}",
        "cache.shard_size=64",
        "student.layers=[]",
        "loss.ce=1",
        f"train.batch_tokens={batch_tokens * ranks}",
        f"train.lr={1e-2 if setting.is_tiny else 1e-4}",
    ]
    return Job(setting, "lm/smoke", [*common_overrides(setting), *task_overrides, *overrides], ranks)


def caching(name: str, job: Job) -> Side:
    """Returns the side of a translation or VQA cache job. Its work is the tokens or questions that the teacher read."""
    setting = job.setting
    shard_size = job.task.recipe.cache.shard_size
    if job.task.recipe.task == "vqa":
        shard_work = sum_by_shard([synthetic.QUESTIONS_AN_IMAGE] * setting.images, shard_size)
        return cache_side(name, job, "teacher-*/train-*.tar", shard_work, must_end=True)

    shard_work = []
    for language in synthetic.LANGUAGES:  # The source's column is built first, and then the target's.
        lengths = [len(synthetic.token_ids(text)) for text in synthetic.sentences(setting.folder, language)]
        shard_work += sum_by_shard(lengths, shard_size)
    return cache_side(name, job, "*_*/train-*.tar", shard_work, must_end=False)


def sum_by_shard(record_work: Sequence[int], shard_size: int) -> list[float]:
    """Returns the work in each shard, given that in each record."""
    return [sum(record_work[start : start + shard_size]) for start in range(0, len(record_work), shard_size)]


def cache_side(name: str, job: Job, shard_pattern: str, shard_work: list[float], *, must_end: bool) -> Side:
    """Returns a side that runs `dkd cache`. Its pieces are the shards that match the pattern."""
    folder = cache_folder(job.task)

    def finished_pieces() -> list[float]:
        num_shards = len(list(folder.glob(shard_pattern)))
        return shard_work[:num_shards]

    log = job.setting.folder / f"{name}.log"
    return Side(name, job.command("cache"), log, finished_pieces, job.ranks, job.cores, must_end=must_end)


class Training:
    """A side that runs `dkd train`. A piece is a logged line, and its work is the real target tokens or examples.

    A traced run is profiled in its second step, which is part of the warm-up.
    """

    def __init__(
        self, name: str, job: Job, steps_a_line: int, is_tracked: bool = True, is_traced: bool = False
    ) -> None:
        self.name = name
        self.job = job
        self.is_traced = is_traced
        self.run = job.setting.folder / name
        self.plan = TrainingPlan(job.task, job.reader(), overlapping_rows(job.task, check_cache(job.task)))

        self.rows: list[dict[str, Any]] = []  # The lines of `metrics.jsonl` that have been read.
        self._row_work: list[float] = []
        self._metrics_offset = 0

        # Each side has a store of its own, since a suspended job may hold the lock of a shared one.
        store = f"sqlite:///{self.run}.db" if is_tracked else "none"
        overrides = [f"output={self.run}", f"train.log_every={steps_a_line}", f"tracking.uri={store}"]
        if is_traced:
            overrides.append("train.profile_steps=2")
        command = job.command("train", *overrides)
        self.side = Side(name, command, Path(f"{self.run}.log"), self._finished_pieces, 2, job.cores)

    def logged_in_each_turn(self, key: str) -> list[float]:
        """Returns a metric from each turn's last line. The first line's clock ran on while the job was suspended."""
        return [self.rows[turn_end - 1][key] for turn_end in self.side.turn_ends]

    def time_in(self, *operations: str) -> float:
        """Returns the share of the traced step that these operations took."""
        trace_path = next(self.run.glob("traces/*.json"))
        trace = json.loads(trace_path.read_bytes())["traceEvents"]
        events = [event for event in trace if event.get("cat") in ("cpu_op", "user_annotation")]

        step_start = min(event["ts"] for event in events)
        step_end = max(event["ts"] + event["dur"] for event in events)
        return sum(event["dur"] for event in events if event["name"] in operations) / (step_end - step_start)

    def _finished_pieces(self) -> list[float]:
        if not (self.run / METRICS).exists():
            return []
        for row, offset in read_metrics(self.run, self._metrics_offset):
            previous_step = self.rows[-1]["step"] if self.rows else 0
            steps = range(previous_step + 1, row["step"] + 1)
            self._row_work.append(sum(self._work_of_step(step) for step in steps))
            self.rows.append(row)
            self._metrics_offset = offset
        return list(self._row_work)

    def _work_of_step(self, step: int) -> int:
        """Returns the step's real target tokens, or its examples where the task counts no tokens."""
        batch = self.plan.batch(step)
        lengths = self.plan.lengths[batch.rows].astype(int)
        counts = self.job.task.student_spec.counts(lengths, batch.examples)
        return counts.get("ce", counts.get("kl", batch.examples))
