"""Measures a rank's peak memory through a whole run, and how long a checkpoint holds training up, in fp32 on the CPU.

python benchmarks/memory.py peak           # bytes a parameter, with 100 million; 5 minutes
python benchmarks/memory.py checkpoint     # seconds a checkpoint, for the same student
python benchmarks/memory.py large          # 500 million: two ranks, a kill, three ranks, and the export; needs 20 GB

Memory is the kernel's high-water mark of a process's resident pages, those of mapped files included.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import typer

TINY = ["student.width=32", "student.layers=1", "student.feed_forward=64"]
MEDIUM = ["student.width=768", "student.layers=6", "student.feed_forward=3072", "student.heads=12"]
LARGE = ["student.width=1536", "student.layers=8", "student.feed_forward=5632", "student.heads=12"]
LINES_TO_SCORE = 6

app = typer.Typer()


class Job:
    """Starts `dkd train` on so many ranks, and watches their memory."""

    def __init__(self, folder: Path, ranks: int, *overrides: str) -> None:
        self.ranks = ranks
        self.log = folder / "log"
        self.peak_bytes_by_pid: dict[int, int] = {}
        with self.log.open("w") as log:
            self.process = psutil.Popen(_command("train", folder, ranks, *overrides), stdout=log, stderr=log)

    def watch(self, until: Callable[[], bool] = lambda: False) -> int:
        """Waits for the job's end or for `until`, and returns the largest peak of any rank, in bytes."""
        while self.process.poll() is None and not until():
            with suppress(OSError, psutil.Error):  # A rank may end while it is being read.
                self._read_peaks()
            time.sleep(0.05)
        if self.process.poll():
            sys.exit(self.log.read_text())
        return max(self.peak_bytes_by_pid.values())

    def _read_peaks(self) -> None:
        rank_processes = [self.process] if self.ranks == 1 else self.process.children()
        for process in rank_processes:
            status = Path(f"/proc/{process.pid}/status").read_text()
            match = re.search(r"VmHWM:\s+(\d+)", status)
            if match:
                self.peak_bytes_by_pid[process.pid] = 1024 * int(match[1])

    def kill(self) -> None:
        for process in [self.process, *self.process.children(recursive=True)]:
            process.kill()
        psutil.wait_procs([self.process])

    def num_parameters(self) -> int:
        """Returns the student's size, as the job has logged it."""
        (count,) = re.findall(r"Training ([\d,]+) parameters", self.log.read_text())
        return int(count.replace(",", ""))


def _command(verb: str, folder: Path, ranks: int, *overrides: str) -> list[str]:
    """Returns a command whose batches are so small that activations take next to no memory."""
    shared_overrides = [
        f"data.root={folder / 'data'}",
        "data.max_tokens=24",
        f"cache.dir={folder / 'cache'}",
        "tracking.uri=none",
        "loss.nst=0",
        "train.batch_tokens=96",
        "train.lr=1e-4",
        "train.keep_checkpoints=1",
    ]
    return [sys.executable, "-m", "dkd", verb, "translation/smoke", *shared_overrides, *overrides, f"--ranks={ranks}"]


@contextmanager
def cached_project() -> Iterator[Path]:
    """Yields a temporary folder that has the sample corpus, with very short scored splits, and its cache."""
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    from dkd.tasks.translation.data import sample

    with TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch).resolve()
        sample.write(folder / "data")
        for path in [*folder.glob("data/val.*"), *folder.glob("data/test.*")]:
            lines = path.read_text().splitlines(keepends=True)
            path.write_text("".join(lines[:LINES_TO_SCORE]))
        subprocess.run(_command("cache", folder, 1), check=True, capture_output=True)
        yield folder


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@app.command()
def peak(layouts: Annotated[str, typer.Option(help="The layouts to measure, as RANKSxSTAGE.")] = "1x0,3x3") -> None:
    """Measure a run that starts, validates, saves, exports and is scored, and then resumes and does all that again."""
    with cached_project() as folder:
        for layout in layouts.split(","):
            ranks, stage = map(int, layout.split("x"))
            overrides = [f"train.zero_stage={stage}", "train.validate_every=3", "train.checkpoint_every=2"]
            tiny_job = Job(folder, ranks, *TINY, *overrides, f"output={folder}/tiny-{layout}", "train.steps=4")
            overhead_bytes = tiny_job.watch()

            for name, steps in {"new": 3, "resumed": 4}.items():
                job = Job(folder, ranks, *MEDIUM, *overrides, f"output={folder}/{layout}", f"train.steps={steps}")
                student_bytes = job.watch() - overhead_bytes
                num_parameters = job.num_parameters()
                summary = f"{student_bytes / num_parameters:.1f} bytes for each of {num_parameters:,}"
                print(f"{ranks} at ZeRO-{stage}, {name}: {summary}", flush=True)


@app.command()
def checkpoint(ranks: int = 2, stage: int = 2) -> None:
    """Time the steps after each checkpoint against those before the first, by the clock in `metrics.jsonl`."""
    interval = 6
    last_step = 23
    with cached_project() as folder:
        run = folder / "run"

        def has_reached_last_step() -> bool:
            path = run / "metrics.jsonl"
            return path.exists() and path.read_text().count("\n") >= last_step

        schedule = ["train.steps=100", f"train.checkpoint_every={interval}", "train.validate_every=100"]
        job = Job(folder, ranks, *MEDIUM, f"train.zero_stage={stage}", *schedule, f"output={run}")
        job.watch(until=has_reached_last_step)
        job.kill()
        end_times = {row["step"]: row["time"] for row in read_metrics(run)}

    step_seconds = (end_times[interval] - end_times[2]) / (interval - 2)
    print(f"A step takes {step_seconds:.2f} s.")
    # The longer span includes what writing in the background takes from later steps.
    for span in (1, interval - 1):
        delays = []
        for saved_step in range(interval, last_step, interval):
            seconds = end_times[saved_step + span] - end_times[saved_step]
            delays.append(f"{seconds - span * step_seconds:.2f}")
        print(f"Step {span} after a checkpoint ends later by (s):", *delays)


@app.command()
def large() -> None:
    """Kill a large student's run on two ranks, finish it on three, and load its export with transformers."""
    from transformers import AutoModelForSeq2SeqLM

    with cached_project() as folder:
        run = folder / "run"
        overrides = [*LARGE, "train.zero_stage=3", "train.steps=3", "train.validate_every=2", f"output={run}"]

        first_job = Job(folder, 2, *overrides)
        gigabytes = first_job.watch(until=(run / "checkpoints/step-00000002").exists) / 1e9
        first_job.kill()
        print(f"{first_job.num_parameters():,} parameters. Two ranks took {gigabytes:.1f} GB each, and were killed.")

        second_job = Job(folder, 3, *overrides, "train.export_precision=bf16", "train.export=last")
        gigabytes = second_job.watch() / 1e9
        print(f"Three ranks took {gigabytes:.1f} GB each.", *re.findall("Resuming.*", second_job.log.read_text()))
        print("Losses:", *(f"{row['loss']:.3f}" for row in read_metrics(run)))

        model, report = AutoModelForSeq2SeqLM.from_pretrained(run / "model", output_loading_info=True)
        num_files = len(list(run.glob("model/*.safetensors")))
        print(f"transformers loaded {model.num_parameters():,} in {model.dtype} from {num_files} files, with {report}.")


if __name__ == "__main__":
    app()
