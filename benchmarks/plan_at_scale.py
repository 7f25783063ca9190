"""Measures the batch plan's time and memory up to its first batch, at the start of a run and late in its tenth epoch.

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
    """Writes a column's index in which only the `lengths`, which are [samples, kinds], are filled in."""
    index = np.lib.format.open_memmap(path, "w+", index_type(lengths.shape[1], 2), (len(lengths),))
    index["lengths"] = lengths
    index.flush()


def plan_first_batch(index_path: Path, shard_size: int, batching: Batching, *, resumes: bool) -> None:
    """Does what a job must do before its first step. A job that resumes is near the end of the tenth epoch."""
    lengths = np.load(index_path, mmap_mode="r")["lengths"]
    shard_sizes = [min(shard_size, len(lengths) - start) for start in range(0, len(lengths), shard_size)]
    plan = BatchPlan(lengths, shard_sizes, batching, window=64, seed=1)
    last_step = plan.steps_in(10)
    plan.batch(last_step - 5 if resumes else 1)


def measure(name: str, index_path: Path, num_examples: int, shard_size: int, batching: Batching) -> None:
    for resumes in (False, True):
        start_time = time.perf_counter()
        plan_first_batch(index_path, shard_size, batching, resumes=resumes)
        seconds = time.perf_counter() - start_time

        tracemalloc.start()  # This has a pass of its own, because it slows Python down.
        plan_first_batch(index_path, shard_size, batching, resumes=resumes)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()

        index_bytes = index_path.stat().st_size
        print(
            f"{name}, {num_examples:,} examples, {'resume' if resumes else 'start'}: {seconds:.2f} s; "
            f"bytes an example: {index_bytes / num_examples:.1f} of mapped index and "
            f"{peak_bytes / num_examples:.1f} at the plan's peak"
        )


def main() -> None:
    num_examples = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as scratch:
        index_path = Path(scratch, "index.npy")

        write_index(index_path, rng.integers(5, 60, (num_examples, 2), np.uint32))
        measure("sentence pairs", index_path, num_examples, 1000, ByTokens(4096))

        write_index(index_path, np.full((num_examples // 10, 2), 5, np.uint32))
        measure("images with 5 questions in 2 languages", index_path, num_examples, 128, ByExamples(32, 4))


if __name__ == "__main__":
    main()
