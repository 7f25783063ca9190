"""The batch plan's time and memory to its first batch, at the start of a run and late in its tenth epoch.

python benchmarks/plan_at_scale.py [EXAMPLES]
"""

import sys
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dkd.cache.format import index_type
from dkd.sdk.student import Batching, ByExamples, ByTokens
from dkd.training.plan import BatchPlan


def write_index(path: Path, lengths: np.ndarray) -> None:
    index = np.lib.format.open_memmap(path, "w+", index_type(lengths.shape[1], fields=2), (len(lengths),))
    index["lengths"] = lengths
    index.flush()


def first_batch(index: Path, shard_size: int, batching: Batching, *, late: bool) -> None:
    lengths = np.load(index, mmap_mode="r")["lengths"]
    shards = [min(shard_size, len(lengths) - first) for first in range(0, len(lengths), shard_size)]
    plan = BatchPlan(lengths, shards, batching, window=64, seed=1)
    last = plan.steps_in(10)
    plan.batch(last - 5 if late else 1)


def measure(name: str, index: Path, examples: int, shard_size: int, batching: Batching) -> None:
    for late in (False, True):
        started = time.perf_counter()
        first_batch(index, shard_size, batching, late=late)
        seconds = time.perf_counter() - started
        tracemalloc.start()  # In a pass of its own, because it slows Python down.
        first_batch(index, shard_size, batching, late=late)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"{name}, {examples:,} examples, {'resume' if late else 'start'}: {seconds:.2f} s; bytes an example: "
            f"{index.stat().st_size / examples:.1f} of mapped index and {peak / examples:.1f} at the plan's peak"
        )


if __name__ == "__main__":
    count, random = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000, np.random.default_rng(0)
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "index.npy")
        write_index(file, random.integers(5, 60, (count, 2), np.uint32))
        measure("sentence pairs", file, count, 1000, ByTokens(4096))
        write_index(file, np.full((count // 10, 2), 5, np.uint32))
        measure("images with 5 questions in 2 languages", file, count, 128, ByExamples(32, 4))
