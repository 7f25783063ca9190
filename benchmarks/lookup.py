"""Measures how long the cache job takes to find what it can reuse, and in how much memory. It needs no data.

python benchmarks/lookup.py [--examples 1000000] [--group 1]

It caches a corpus with a teacher that costs nothing. It then shuffles and edits the corpus, and times the second job
from its first look at the corpus's keys until it knows where every output is, with every earlier shard checked.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch
import typer
from speed.setting import hardware

from dkd import api
from dkd.cache.keys import NOWHERE
from dkd.cache.reuse import Reuse
from dkd.cache.writer import ShardSpec

_SHARD_SIZE = 1000


@dataclass
class Lengths(api.Column, api.ReusingPreprocessor[str, int]):
    """Stores the length of each row's text. A sample holds `group` rows."""

    name = "lengths"
    is_reusable = True

    corpus: Path
    examples: int
    group: int

    def settings(self) -> dict[str, Any]:
        return {}

    def sources(self, *, required: bool) -> dict[str, api.Source]:
        return {"train": api.source_of_file(self.corpus)}

    def teacher_identity(self, device: torch.device) -> object:
        return self.name

    def scan(self, assets: api.Assets) -> dict[str, api.SplitStats]:
        return {"train": api.SplitStats(self.examples // self.group, members=1, payload_bytes=4 * self.examples)}

    def read(self, split: str) -> Iterator[api.Record]:
        texts = (row["text"] for row, _ in api.read_table(self.corpus))
        for _ in range(self.examples // self.group):
            yield {"texts": list(islice(texts, self.group))}

    def preprocessor(self, split: str, assets: api.Assets, device: torch.device) -> api.Preprocessor:
        return self

    def inputs(self, records: Sequence[api.Record]) -> list[list[str]]:
        return [record["texts"] for record in records]

    def compute(self, inputs: Sequence[str], counts: Counter[str]) -> list[int]:
        return [len(text) for text in inputs]

    def samples(
        self, records: Sequence[api.Record], outputs: Sequence[Sequence[int]], counts: Counter[str]
    ) -> list[api.Sample | None]:
        return [api.Sample({"outputs": record_outputs}) for record_outputs in outputs]

    def outputs(self, sample: api.Sample) -> list[int]:
        return list(sample.record["outputs"])


def write_corpus(path: Path, numbers: np.ndarray) -> None:
    with path.open("w") as file:
        for number in numbers:
            text = f"Request {number} asks for a table for two, near the window, on an evening of next week."
            print(json.dumps({"text": text}), file=file)


def build(column: Lengths, folder: Path) -> None:
    api.build_cache([column], folder, api.BaseCache(shard_size=max(1, _SHARD_SIZE // column.group)))


class _Measured(Exception):
    """Ends the second job once its search is over. It carries the figures."""


def measure_lookup(column: Lengths, folder: Path) -> dict[str, float]:
    """Starts the second job, and returns its search's time and memory for each example, and the share that it found."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    find_outputs = Reuse.find_outputs

    def measured(reuse: Reuse, specs: list[ShardSpec]) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of the resident memory.
        memory_before = _peak_memory()
        start_time = time.perf_counter()
        find_outputs(reuse, specs)
        raise _Measured(
            {
                "seconds": round(time.perf_counter() - start_time, 1),
                "bytes_an_example": round((_peak_memory() - memory_before) / column.examples, 1),
                "share_found": float(np.mean(reuse.table.locations["source"] != NOWHERE)),
            }
        )

    with mock.patch.object(Reuse, "find_outputs", measured):
        try:
            build(column, folder)
        except _Measured as result:
            return dict(result.args[0])
    raise SystemExit("The job did not look for earlier outputs.")


def _peak_memory() -> int:
    """Returns this process's peak resident memory in bytes, with the pages of the files that it has mapped."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def main(
    examples: int = 1_000_000,
    group: Annotated[int, typer.Option(help="Store so many examples in a sample, which builds far sooner.")] = 1,
) -> None:
    # Each job has a process of its own, so that the first one's freed memory does not hide the second one's.
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        column = Lengths(Path(scratch, "train.jsonl"), examples, group)
        numbers = np.arange(examples)
        write_corpus(column.corpus, numbers)
        pool.submit(build, column, Path(scratch, "first")).result()

        # One row in fifty is replaced, which is as if 1% were edited, 1% deleted and 1% added.
        numbers[::50] += examples
        write_corpus(column.corpus, np.random.default_rng(1).permutation(numbers))
        figures = pool.submit(measure_lookup, column, Path(scratch, "second")).result()
    print(json.dumps({"examples": examples, **figures, "hardware": hardware("cpu")}))


if __name__ == "__main__":
    typer.run(main)
