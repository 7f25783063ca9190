"""Sends SIGKILL to a two-rank run at seeded moments, restarts it, and compares its end with an unbroken run's.

python -m tests.faults.drill [KILLS [SEED]]
"""

import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient

from tests.conftest import column, contents
from tests.faults.jobs import TASKS, Job, new_project, run, steps_logged

PHASES = ("caching", "training", "checkpointing", "export")
STEPS, EVERY = 12, 3
OVERRIDES = [f"train.steps={STEPS}", f"train.checkpoint_every={EVERY}", "train.validate_every=6"]
BY_TASK = {
    "translation": ["student.dropout=0.1", "cache.shard_size=32", "decode.beam=1"],
    "vqa": ["student.dropout=0.1", "teacher.fine_tune=true", "teacher.dropout=0.1", "teacher.train.steps=4"],
    "blip": ["student.dropout=0.1"],
    "lm": [],
}


class Drill:
    def __init__(self, task, root):
        self.project, self.uri = new_project(task, root / task), f"sqlite:///{root / 'mlflow.db'}"
        self.overrides = [*OVERRIDES, *BY_TASK[task], f"tracking.uri={self.uri}"]
        self.whole, self.seconds = self.project.root / "whole", {}
        with Job("run", self.arguments(self.whole), ranks=2) as job:
            for phase, (begun, ended) in self.spans(self.whole).items():
                job.until(begun)
                started = time.monotonic()
                job.until(ended)
                self.seconds[phase] = time.monotonic() - started
            job.finish().ok()

    def arguments(self, folder):
        places = [f"cache.dir={folder / 'cache'}", f"output={folder / 'run'}", f"tracking.experiment={folder}"]
        return self.project.arguments(*self.overrides, *places)

    def spans(self, folder):
        """How to tell that a phase has begun, and that it has ended."""
        last = folder / f"run/checkpoints/step-{STEPS:08d}"
        return {
            "caching": ((folder / "cache").exists, (folder / "run").exists),
            "training": ((folder / "run/run.json").exists, last.exists),
            "export": (last.exists, (folder / "run/results.json").exists),
        }

    def kill(self, folder, phase, chance):
        """Returns whether the kill came within the phase."""
        shutil.rmtree(folder, ignore_errors=True)
        if phase != "caching":
            shutil.copytree(self.whole / "cache", folder / "cache")
        with Job("run" if phase == "caching" else "train", self.arguments(folder), ranks=2) as job:
            if phase == "checkpointing":
                step = chance.randrange(EVERY, STEPS + 1, EVERY)
                scratch, saved = (
                    folder / "run/checkpoints" / f.format(step) for f in (".step-{:08d}.partial", "step-{:08d}")
                )
                job.until(lambda: scratch.exists() or saved.exists(), pause=0.0005)
                time.sleep(chance.uniform(0, 0.005))
                ended = saved.exists
            else:
                begun, ended = self.spans(folder)[phase]
                job.until(begun, pause=0.002)
                time.sleep(chance.uniform(0, self.seconds[phase]))
            job.signal(signal.SIGKILL)
        return not ended()

    def trial(self, name, phase, chance):
        attempts = (self.project.root / f"{name}.{attempt}" for attempt in range(20))
        folder = next(folder for folder in attempts if self.kill(folder, phase, chance))
        logged = steps_logged(folder / "run")
        run("run", self.arguments(folder), ranks=2).ok()
        for part in ("model", "checkpoints", "predictions"):
            assert contents(folder / "run" / part) == contents(self.whole / "run" / part) != {}, part
        losses = list(zip(column(folder / "run", "step"), column(folder / "run", "loss"), strict=True))
        assert losses == list(enumerate(column(self.whole / "run", "loss"), 1))
        client = MlflowClient(self.uri)
        tracked = client.search_runs([client.get_experiment_by_name(str(folder)).experiment_id])
        (info,) = (one.info for one in tracked if one.info.run_name == "run")
        assert {one.info.status for one in tracked} == {"FINISHED"}
        assert sorted((m.step, m.value) for m in client.get_metric_history(info.run_id, "loss")) == losses
        assert sorted(m.step for m in client.get_metric_history(info.run_id, "peak_memory_mb")) == [
            *range(1, STEPS + 1)
        ]
        return logged


def drill(root, kills, seed, tasks=tuple(TASKS)):
    """Returns how many kills came in each task's phases."""
    drills, done = [Drill(task, root) for task in tasks], Counter()
    for number in range(kills):
        which, phase = (number + number // len(PHASES)) % len(tasks), PHASES[number % len(PHASES)]
        logged = drills[which].trial(number, phase, random.Random(f"{seed} {number}"))
        print(f"{number + 1}: {tasks[which]}, killed in {phase} after {logged} steps: the same bytes", flush=True)
        done[tasks[which], phase] += 1
    return done


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        drill(Path(folder), *map(int, [*sys.argv[1:], *["30", "1"][len(sys.argv) - 1 :]]))
