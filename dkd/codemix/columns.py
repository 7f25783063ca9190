"""Runs a costly step over a list of sentences as a cache column, so that the ranks share it and it resumes.

A step's column is in `WORK_FOLDER/DIGEST/NAME`. The digest covers the step's settings, models and inputs, so a column
is never stale, and one work folder serves any number of texts and languages. The cache job takes the result of each
item that another column in the work folder has.
"""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dkd.cache.build import build_cache
from dkd.cache.format import MANIFEST
from dkd.cache.stored import open_column
from dkd.codemix import upgrade
from dkd.config.recipe import Cache
from dkd.distributed.ranks import join
from dkd.io import digests
from dkd.reporting.progress import format_count, log
from dkd.sdk.data import Record
from dkd.sdk.reuse import ReusingPreprocessor
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats

BatchFunction = Callable[[Sequence[Any], Sequence[Counter[str]]], list[Any]]
"""Returns a result for each item of a batch. It is given counts for each item, and adds whatever is unusual to them."""

BatchRecord = Record
"""One batch of a `BatchColumn`. `read` yields "items", and the column stores the other entries.

    "items"        the batch's inputs
    "results"      one result for each item
    "item_counts"  what the `BatchFunction` counted for each item, by reason
    "counts"       the sum of those
"""

_SPLIT = "batches"


class BatchColumn(Column):
    """A column that holds one result for each item of a list. Items and results must fit in JSON.

    A subclass gives its `name`, `title`, `unit`, `settings`, `sources` and `load`. A sample holds a whole batch of
    results, because a result is far smaller than the padding of a tar member. Each batch is a shard of its own, so a
    stopped job loses at most one batch a rank.
    """

    is_reusable = True
    remedy = "Delete that folder, and run the command again."
    shows_example = False

    def __init__(self, items: Sequence[Any], batch_size: int, work_folder: Path) -> None:
        self.items = items
        self.batch_size = batch_size
        self.work_folder = work_folder

    @abstractmethod
    def load(self, device: torch.device) -> BatchFunction:
        """Loads the step's model. It is called only on a rank that has a batch to compute."""

    def compute(self, counts: Counter[str] | None = None) -> list[Any]:
        """Builds or finishes the column, and returns the result of each item as JSON gives it back.

        Every rank makes this call, and gets all the results. What the batches counted is added to `counts`.
        """
        if not self.items:
            return []
        ranks = join()
        with ranks.together():  # A node may lack the model whose digest names the folder.
            cache_folder = self.work_folder / self._batches_digest[:16]

        num_items = format_count(len(self.items), self.unit)
        log.debug(f"The step {self.name} takes {num_items}, with up to {self.batch_size:,} in a record.")
        # With float16, the job would let a GPU multiply in TF32, which could change an alignment.
        build_cache([self], cache_folder, Cache(shard_size=1, dtype="float32"))

        folder = cache_folder / self.name
        ranks.wait_for(folder / MANIFEST)
        results = []
        for record in open_column(folder).records(_SPLIT):
            results += record["results"]
            if counts is not None:
                counts.update(record["counts"])
        return results

    def count_units(self, records: int) -> int:
        return min(records * self.batch_size, len(self.items))

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Returns the size of the one split. A record is a whole batch."""
        # A result is about as large as its item.
        batch_bytes = [len(json.dumps(batch)) for batch in self._batches()]
        return {_SPLIT: SplitStats(records=len(batch_bytes), members=1, payload_bytes=sum(batch_bytes))}

    def read(self, split: str) -> Iterator[BatchRecord]:
        return ({"items": batch} for batch in self._batches())

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return _BatchPreprocessor(self, device)

    def _batches(self) -> Iterator[Sequence[Any]]:
        for start in range(0, len(self.items), self.batch_size):
            yield self.items[start : start + self.batch_size]

    @property
    def _batches_digest(self) -> str:
        """A digest of the batches' items, and of all else that decides their results."""
        source_digests = {name: source.digest for name, source in self.sources(required=True).items()}
        step = [self.settings(), source_digests]
        return digests.of_values(digests.of_values([step, batch])[:32] for batch in self._batches())


class _Input(NamedTuple):
    batch: Sequence[Any]
    position: int

    @property
    def item(self) -> Any:
        return self.batch[self.position]


class _Output(NamedTuple):
    result: Any
    counts: Mapping[str, int]


class _BatchPreprocessor(ReusingPreprocessor[_Input, _Output]):
    """Computes the items of a batch whose results the work folder does not have yet."""

    def __init__(self, column: BatchColumn, device: torch.device) -> None:
        self.column = column
        self.device = device
        self.old_pieces = upgrade.OldPieces(column, column.work_folder)

    @cached_property
    def batch_function(self) -> BatchFunction:
        return self.column.load(self.device)

    def inputs(self, records: Sequence[BatchRecord]) -> list[list[_Input]]:
        batches = [record["items"] for record in records]
        return [[_Input(batch, position) for position in range(len(batch))] for batch in batches]

    def key(self, teacher_input: _Input) -> object:
        return teacher_input.item

    def compute(self, inputs: Sequence[_Input], counts: Counter[str]) -> list[_Output]:
        # A shard has one batch. An earlier release's file has the results of all of it, or of none.
        old_outputs = self.old_pieces.find(inputs[0].batch)
        if old_outputs:
            return [_Output(*old_outputs[new_input.position]) for new_input in inputs]

        item_counts = [Counter[str]() for _ in inputs]
        results = self.batch_function([new_input.item for new_input in inputs], item_counts)
        # The unary plus drops the counts that are 0.
        return [_Output(result, +result_counts) for result, result_counts in zip(results, item_counts, strict=True)]

    def samples(
        self, records: Sequence[BatchRecord], outputs: Sequence[Sequence[_Output]], counts: Counter[str]
    ) -> list[Sample | None]:
        samples: list[Sample | None] = []
        for batch_outputs in outputs:
            batch_counts: Counter[str] = Counter()
            for output in batch_outputs:
                batch_counts.update(output.counts)
            counts.update(batch_counts)

            results = [output.result for output in batch_outputs]
            item_counts = [output.counts for output in batch_outputs]
            samples.append(Sample({"results": results, "item_counts": item_counts, "counts": batch_counts}))
        return samples

    def outputs(self, sample: Sample) -> list[_Output]:
        return list(map(_Output, sample.record["results"], sample.record["item_counts"]))
