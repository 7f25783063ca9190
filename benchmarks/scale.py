"""A model of large jobs, from the bytes, operations and loader time that it measures on generated data.

python benchmarks/scale.py
"""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from speed import made_up, ours, passes
from speed.setting import Setting, hardware

from dkd.cache.joined import check_cache
from dkd.distributed import heap
from dkd.sdk.student import ByExamples, ByTokens
from dkd.training.plan import BatchPlan

H100, LINK = 989e12, 50e9
"""Assumed: a GPU's dense bf16 operations a second, and the bytes a second that it can send."""
PAIRS, IMAGES, QUESTIONS, LANGUAGES = 100_000_000, 82_783, 248_349, 11
_REPEATS = 5


@dataclass(frozen=True)
class Measured:
    """For one example, but for `trained`."""

    operations: float
    bytes_read: float
    loader_seconds: float
    trained: int
    part_bytes: dict[str, float]
    """Of a sample."""
    lengths: np.ndarray


def measure(job: ours.Job, steps: int) -> Measured:
    """A loader's work as on a GPU, padding included. The first step, which cuts the batches, is not timed."""
    job.run("cache")
    loader, parts = passes.steps_of(job.task), check_cache(job.task)
    loader.read(1)
    numbers, times = range(2, steps + 2), []
    for _ in range(_REPEATS):
        started, before = time.perf_counter(), psutil.Process().io_counters().read_chars
        figures = [(step.examples, step.flops) for step in map(loader.read, numbers)]
        times.append(time.perf_counter() - started)
    bytes_read = psutil.Process().io_counters().read_chars - before
    examples, operations = map(sum, zip(*figures, strict=True))
    return Measured(
        operations / examples,
        bytes_read / examples,
        median(times) / examples,
        sum(weight.numel() for weight in loader.student.parameters() if weight.requires_grad),
        {name: parts.reader(name, "train").index["size"].mean() for name in parts.manifests},
        np.array(loader.reader.lengths()),
    )


def plan_seconds(lengths: np.ndarray, shard_size: int, batching: ByTokens | ByExamples) -> float:
    """Of a step, in a loader worker: each cuts all the global batches, whichever it reads."""
    plan = BatchPlan(lengths, [shard_size] * (len(lengths) // shard_size), batching, window=64, seed=1)
    started, steps = time.perf_counter(), min(40, plan.steps_in(1))
    for step in range(1, steps + 1):
        plan.batch(step)
    return (time.perf_counter() - started) / steps


def model(name: str, one: Measured, cache_bytes: float, share: float, batch: float, planning: float) -> None:
    rate = share * H100 / one.operations
    print(f"\n{name}: {one.operations / 1e9:.1f} GFLOP, {one.bytes_read / 1e3:.1f} kB read and ", end="")
    print(f"{one.loader_seconds * 1e6:.0f} µs of a loader an example; {one.trained / 1e6:.0f} million trained weights")
    print(f"cache {cache_bytes / 1e9:,.0f} GB; {batch:,.0f} examples a step, planned in {planning * 1e3:.0f} ms")
    for gpus in (8, 64, 512):
        sent = (2 * 4 + 2) * one.trained * (gpus - 1) / gpus  # An fp32 all-reduce sends twice. The all-gather is bf16.
        computing, sending = batch / gpus / rate, sent / LINK
        step = max(computing, sending * 0.8) + sending * 0.2  # The shortest: with the all-reduce overlapped.
        loaders = batch / gpus * one.loader_seconds / (step - planning) if step > planning else float("inf")
        print(
            f"{gpus:4} GPUs: a step computes for {computing * 1e3:.1f} ms and sends {sent / 1e6:.0f} MB a GPU in "
            f"{sending * 1e3:.1f} ms; reads {batch * one.bytes_read / step / 1e9:.1f} GB/s in all, "
            f"with {loaders:.1f} loaders a GPU"
        )


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    heap.keep_freed_memory()  # As a loader does.
    setting = replace(Setting.of(folder, "cpu", shards=1, is_tiny=False), pairs=4000, batch_tokens=8192)
    made_up.write_translation(setting)
    made_up.write_vqa(setting)
    print(f"A model, for H100s. Measured on {hardware('cpu')}.")
    tokens = 1 << 19
    for store in ("embeddings", "matrices"):
        one = measure(ours.translation(setting, f"cache.store={store}", f"cache.dir={folder / store}"), steps=9)
        planning = plan_seconds(np.tile(one.lengths, (500, 1)), 1000, ByTokens(tokens))
        batch = tokens / one.lengths.max(axis=1).mean()
        model(f"100 million pairs, as {store}", one, PAIRS * one.part_bytes[""], 0.25, batch, planning)

    one, batch = measure(ours.vqa(setting), steps=9), 8192
    an_image = one.part_bytes.pop("regions")
    a_question = (
        sum(one.part_bytes.values()) + (LANGUAGES - 2) * one.part_bytes["text.de"]
    ) / made_up.QUESTIONS_AN_IMAGE
    planning = plan_seconds(np.full((IMAGES // 128 * 128, LANGUAGES), QUESTIONS // IMAGES), 128, ByExamples(batch, 4))
    model("2.7 million VQA examples", one, IMAGES * an_image + QUESTIONS * a_question, 0.4, batch, planning)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
