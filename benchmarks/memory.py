"""A rank's peak memory through a whole run, and how long a checkpoint holds training up. In fp32, on the CPU.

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
    """`dkd train` on so many ranks, whose memory is watched."""

    def __init__(self, folder: Path, ranks: int, *overrides: str) -> None:
        self.log, self.peaks = folder / "log", dict[int, int]()
        with self.log.open("w") as log:
            self.process = psutil.Popen(_command("train", folder, ranks, *overrides), stdout=log, stderr=log)
        self.is_alone = ranks == 1

    def watch(self, until: Callable[[], bool] = lambda: False) -> int:
        """The largest rank's peak, in bytes."""
        while self.process.poll() is None and not until():
            with suppress(OSError, psutil.Error):
                for rank in [self.process] if self.is_alone else self.process.children():
                    for size in re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{rank.pid}/status").read_text()):
                        self.peaks[rank.pid] = 1024 * int(size)
            time.sleep(0.05)
        if self.process.poll():
            sys.exit(self.log.read_text())
        return max(self.peaks.values())

    def kill(self) -> None:
        processes = [self.process, *self.process.children(recursive=True)]
        for process in processes:
            process.kill()
        psutil.wait_procs(processes[:1])

    def parameters(self) -> int:
        (found,) = re.findall(r"Training ([\d,]+) parameters", self.log.read_text())
        return int(found.replace(",", ""))


def _command(name: str, folder: Path, ranks: int, *overrides: str) -> list[str]:
    settings = [f"data.root={folder / 'data'}", f"cache.dir={folder / 'cache'}", "tracking.uri=none", "loss.nst=0"]
    settings += ["data.max_tokens=24", "train.batch_tokens=96", "train.lr=1e-4", "train.keep_checkpoints=1"]
    return [sys.executable, "-m", "dkd", name, "translation/smoke", *settings, *overrides, f"--ranks={ranks}"]


@contextmanager
def project() -> Iterator[Path]:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    from dkd.tasks.translation.data import sample

    with TemporaryDirectory(dir=".") as name:
        sample.write((folder := Path(name).resolve()) / "data")
        for path in (*folder.glob("data/val.*"), *folder.glob("data/test.*")):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:LINES_TO_SCORE]))
        subprocess.run(_command("cache", folder, 1), check=True, capture_output=True)
        yield folder


def rows(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@app.command()
def peak(layouts: Annotated[str, typer.Option(help="Each as RANKSxSTAGE.")] = "1x0,3x3") -> None:
    """A run starts, validates, saves, exports and is scored. It then resumes, and does all that again."""
    with project() as folder:
        for ranks, stage in (map(int, layout.split("x")) for layout in layouts.split(",")):
            layout = [f"train.zero_stage={stage}", "train.validate_every=3", "train.checkpoint_every=2"]
            tiny = Job(folder, ranks, *TINY, *layout, f"output={folder}/tiny-{ranks}-{stage}", "train.steps=4").watch()
            for name, steps in ("new", 3), ("resumed", 4):
                job = Job(folder, ranks, *MEDIUM, *layout, f"output={folder}/{ranks}-{stage}", f"train.steps={steps}")
                each = (job.watch() - tiny) / job.parameters()
                print(f"{ranks} at ZeRO-{stage}, {name}: {each:.1f} bytes for each of {job.parameters():,}", flush=True)


@app.command()
def checkpoint(ranks: int = 2, stage: int = 2) -> None:
    """By the clock in `metrics.jsonl`, against the steps before the first checkpoint."""
    every, last = 6, 23
    with project() as folder:
        steps = ["train.steps=100", f"train.checkpoint_every={every}", "train.validate_every=100"]
        job = Job(folder, ranks, *MEDIUM, f"train.zero_stage={stage}", *steps, f"output={folder / 'run'}")
        job.watch(lambda: (path := folder / "run/metrics.jsonl").exists() and path.read_text().count("\n") >= last)
        job.kill()
        ends = {row["step"]: row["time"] for row in rows(folder / "run")}
    step = (ends[every] - ends[2]) / (every - 2)
    print(f"A step takes {step:.2f} s.")
    for span in 1, every - 1:  # The second includes what writing in the background takes from later steps.
        delays = (ends[saved + span] - ends[saved] - span * step for saved in range(every, last, every))
        print(f"Step {span} after a checkpoint ends later by (s):", *(f"{delay:.2f}" for delay in delays))


@app.command()
def large() -> None:
    from transformers import AutoModelForSeq2SeqLM

    with project() as folder:
        run = folder / "run"
        settings = [*LARGE, "train.zero_stage=3", "train.steps=3", "train.validate_every=2", f"output={run}"]
        first = Job(folder, 2, *settings)
        memory = first.watch((run / "checkpoints/step-00000002").exists)
        first.kill()
        print(f"{first.parameters():,} parameters. Two ranks took {memory / 1e9:.1f} GB each, and were killed.")
        second = Job(folder, 3, *settings, "train.export_precision=bf16", "train.export=last")
        print(
            f"Three ranks took {second.watch() / 1e9:.1f} GB each.", *re.findall("Resuming.*", second.log.read_text())
        )
        print("Losses:", *(f"{row['loss']:.3f}" for row in rows(run)))
        model, report = AutoModelForSeq2SeqLM.from_pretrained(run / "model", output_loading_info=True)
        files = len(list(run.glob("model/*.safetensors")))
        print(f"transformers loaded {model.num_parameters():,} in {model.dtype} from {files} files, with {report}.")


if __name__ == "__main__":
    app()
