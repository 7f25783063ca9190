"""Sends SIGKILL to a two-rank run at seeded moments, restarts it, and compares its end with an unbroken run's.

It then does the same to the cache job that follows an edit of the corpus.

python -m tests.faults.drill [KILLS [SEED]]
"""

import random
import re
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from mlflow import MlflowClient

from tests.conftest import column, contents
from tests.faults.jobs import TASKS, Job, new_project, run, steps_logged
from tests.tasks.translation.teachers import save_teacher

PHASES = ("caching", "training", "checkpointing", "export")
STEPS = 12
CHECKPOINT_EVERY = 3
MAX_ATTEMPTS = 20
OVERRIDES = [f"train.steps={STEPS}", f"train.checkpoint_every={CHECKPOINT_EVERY}", "train.validate_every=6"]
TASK_OVERRIDES = {
    "translation": ["student.dropout=0.1", "cache.shard_size=32", "decode.beam=1"],
    "vqa": ["student.dropout=0.1", "teacher.fine_tune=true", "teacher.dropout=0.1", "teacher.train.steps=4"],
    "blip": ["student.dropout=0.1"],
    "lm": [],
}


class PhaseSigns(NamedTuple):
    """Tells from a job's files how far it is in a phase."""

    has_begun: Callable[[], bool]
    has_ended: Callable[[], bool]


def phase_signs(folder):
    """Returns the signs of each phase that happens only once, in their order."""
    last_checkpoint = folder / f"run/checkpoints/step-{STEPS:08d}"
    return {
        "caching": PhaseSigns((folder / "cache").exists, (folder / "run").exists),
        "training": PhaseSigns((folder / "run/run.json").exists, last_checkpoint.exists),
        "export": PhaseSigns(last_checkpoint.exists, (folder / "run/results.json").exists),
    }


class Drill:
    """Makes one unbroken run of a task and times its phases. Each `trial` is then compared with that run."""

    def __init__(self, task, root):
        self.project = new_project(task, root / task)
        self.uri = f"sqlite:///{root / 'mlflow.db'}"
        self.overrides = [*OVERRIDES, *TASK_OVERRIDES[task], f"tracking.uri={self.uri}"]
        self.unbroken = self.project.root / "whole"
        self.phase_seconds = {}

        with Job("run", self.arguments(self.unbroken), ranks=2) as job:
            for phase, signs in phase_signs(self.unbroken).items():
                job.until(signs.has_begun)
                start_time = time.monotonic()
                job.until(signs.has_ended)
                self.phase_seconds[phase] = time.monotonic() - start_time
            job.finish().ok()

    def arguments(self, folder):
        locations = [f"cache.dir={folder / 'cache'}", f"output={folder / 'run'}", f"tracking.experiment={folder}"]
        return self.project.arguments(*self.overrides, *locations)

    def trial(self, name, phase, rng):
        """Kills a run within the phase, restarts it and checks its end. Returns the steps logged before the kill."""
        attempts = (self.project.root / f"{name}.{attempt}" for attempt in range(MAX_ATTEMPTS))
        folder = next(folder for folder in attempts if self.start_and_kill(folder, phase, rng))
        steps_before_kill = steps_logged(folder / "run")
        run("run", self.arguments(folder), ranks=2).ok()

        for part in ("model", "checkpoints", "predictions"):
            assert contents(folder / "run" / part) == contents(self.unbroken / "run" / part) != {}, part
        losses = list(zip(column(folder / "run", "step"), column(folder / "run", "loss"), strict=True))
        assert losses == list(enumerate(column(self.unbroken / "run", "loss"), 1))
        self.assert_each_step_is_tracked_once(folder, losses)
        return steps_before_kill

    def start_and_kill(self, folder, phase, rng):
        """Starts a job, and kills it at a random moment. Returns whether the kill came within the phase."""
        shutil.rmtree(folder, ignore_errors=True)
        if phase != "caching":
            shutil.copytree(self.unbroken / "cache", folder / "cache")

        with Job("run" if phase == "caching" else "train", self.arguments(folder), ranks=2) as job:
            if phase == "checkpointing":
                step = rng.randrange(CHECKPOINT_EVERY, STEPS + 1, CHECKPOINT_EVERY)
                scratch = folder / f"run/checkpoints/.step-{step:08d}.partial"
                checkpoint = folder / f"run/checkpoints/step-{step:08d}"
                job.until(lambda: scratch.exists() or checkpoint.exists(), pause=0.0005)
                time.sleep(rng.uniform(0, 0.005))
                has_ended = checkpoint.exists
            else:
                has_begun, has_ended = phase_signs(folder)[phase]
                job.until(has_begun, pause=0.002)
                time.sleep(rng.uniform(0, self.phase_seconds[phase]))
            job.signal(signal.SIGKILL)
        return not has_ended()

    def assert_each_step_is_tracked_once(self, folder, losses):
        client = MlflowClient(self.uri)
        experiment_id = client.get_experiment_by_name(str(folder)).experiment_id
        run_infos = [mlflow_run.info for mlflow_run in client.search_runs([experiment_id])]
        assert {info.status for info in run_infos} == {"FINISHED"}

        (run_id,) = (info.run_id for info in run_infos if info.run_name == "run")
        loss_history = client.get_metric_history(run_id, "loss")
        memory_history = client.get_metric_history(run_id, "peak_memory_mb")
        assert sorted((metric.step, metric.value) for metric in loss_history) == losses
        assert sorted(metric.step for metric in memory_history) == list(range(1, STEPS + 1))


def drill(root, kills=30, seed=1, tasks=tuple(TASKS)):
    """Runs so many trials, and returns how many there were of each task and phase."""
    drills = {task: Drill(task, root) for task in tasks}
    trial_counts = Counter()
    for index in range(kills):
        round_index, phase_index = divmod(index, len(PHASES))
        phase = PHASES[phase_index]
        task = tasks[
            (index + round_index) % len(tasks)
        ]  # Each round shifts the tasks, so every task meets every phase.

        steps = drills[task].trial(index, phase, random.Random(f"{seed} {index}"))
        print(f"{index + 1}: {task}, killed in {phase} after {steps} steps: the same bytes", flush=True)
        trial_counts[task, phase] += 1
    return trial_counts


class IncrementalDrill:
    """Builds a translator's cache, whose teacher's outputs can be reused. Each trial extends its own copy of that."""

    def __init__(self, root):
        self.root = root
        self.project = new_project("translation", root / "first")
        lines = self.project.lines("train.en") + self.project.lines("train.de")
        save_teacher(root / "teacher", "bert", lines)
        self.overrides = [f"teacher.model={root / 'teacher'}", "data.max_tokens=70", "cache.shard_size=16"]
        run("cache", self.project.arguments(*self.overrides), ranks=2).ok()

    def edited_corpus(self, word):
        """Returns a copy of the corpus whose pairs have moved, and in which 12 source sentences end in this word."""
        corpus = shutil.copytree(self.project.data, self.root / word)
        sources = self.project.lines("train.en")
        for index in range(0, len(sources), 50):
            sources[index] += f" {word}" * (1 + index // 200)
        for language, lines in (("en", sources), ("de", self.project.lines("train.de"))):
            (corpus / f"train.{language}").write_text("".join(f"{line}\n" for line in lines[5:] + lines[:5]))
        return corpus

    def copy_of_cache(self, name):
        """Returns a copy of the first cache, in a parent folder of its own, so that trials share no outputs."""
        cache = self.root / name / "cache"
        shutil.rmtree(cache, ignore_errors=True)
        return shutil.copytree(self.project.cache, cache)

    def job(self, corpus, cache, ranks=2):
        arguments = self.project.arguments(*self.overrides, f"data.root={corpus}", f"cache.dir={cache}")
        return Job("cache", [*arguments, "--json"], ranks)

    def extend(self, corpus, cache):
        """Runs the cache job to its end, and returns its outcome."""
        with self.job(corpus, cache) as job:
            return job.finish().ok()

    def assert_first_version_is_unchanged(self, cache):
        first_version = {name: data for name, data in contents(cache).items() if not name.startswith("version-")}
        assert first_version == contents(self.project.cache)

    def kill(self, corpus, cache, rng):
        """Kills a job once it has a shard that `rng` picks. Returns whether its version was still unfinished."""
        column_name = rng.choice(["pairs", "source_embeddings", "source_embeddings", "target_embeddings"])
        shard_pattern = f"version-*/{column_name}/train-{rng.randrange(30):06d}.tar"
        with self.job(corpus, cache) as job:
            job.until(lambda: any(cache.glob(shard_pattern)), pause=0.002)
            time.sleep(rng.uniform(0, 0.01))
            job.signal(signal.SIGKILL)
        return not any(cache.glob("version-*/target_embeddings/manifest.json"))


def version_of(outcome):
    """Returns the folder that a cache job with `--json` has built."""
    return Path(outcome.json["cache"])


def computed_count(outcome):
    """Returns the number of inputs that a cache job gave its teacher."""
    return sum(int(count) for count in re.findall(r": reused [\d,]+, computed (\d+)", outcome.err))


def incremental_drill(root, kills=10, seed=1):
    """Kills the cache job that follows an edit so many times, and returns how many trials there were."""
    incremental = IncrementalDrill(root / "incremental")
    corpus = incremental.edited_corpus("dog")
    unbroken = incremental.extend(corpus, incremental.copy_of_cache("whole"))
    assert computed_count(unbroken) == 12

    trial_count = 0
    for index in range(kills):
        rng = random.Random(f"{seed} {index}")
        attempts = (incremental.copy_of_cache(f"trial-{index}") for _ in range(MAX_ATTEMPTS))
        cache = next(cache for cache in attempts if incremental.kill(corpus, cache, rng))
        restarted = incremental.extend(corpus, cache)

        assert list(cache.glob("version-*")) == [version_of(restarted)]
        assert contents(version_of(restarted)) == contents(version_of(unbroken))
        assert computed_count(restarted) <= 12
        incremental.assert_first_version_is_unchanged(cache)
        print(f"{index + 1}: killed in an incremental build: the same bytes", flush=True)
        trial_count += 1
    return trial_count


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        drill(Path(folder), *map(int, sys.argv[1:]))
        incremental_drill(Path(folder), *map(int, sys.argv[1:]))
