"""Runs a costly step over a list of sentences as a cache column, so that the ranks share it and it resumes.

A step's column is in `WORK_FOLDER/DIGEST/NAME`. The digest covers the step's settings, models and inputs, so a column
is never stale, and one work folder serves any number of texts and languages.
"""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from dkd.cache.build import build_cache
from dkd.cache.format import MANIFEST
from dkd.cache.stored import open_column
from dkd.codemix import upgrade
from dkd.config.recipe import Cache
from dkd.distributed.ranks import join
from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.progress import format_count, log
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats

BatchFunction = Callable[[Sequence[Any], Counter[str]], list[Any]]
"""Returns a result for each item of a batch, and adds whatever is unusual to the counts."""

BatchRecord = Record
"""One batch of a `BatchColumn`. `read` yields "key" and "items", and the column stores all the entries but "items".

    "key"       a digest of the items, and of all else that decides their results
    "items"     the batch's inputs
    "results"   one result for each item
    "counts"    what the `BatchFunction` counted in the batch, by reason
"""

_SPLIT = "batches"
_KEYS_FILE = "keys.json"
"""An asset that lists the key of each batch, so that another column can look for its own batches here."""


class BatchColumn(Column):
    """A column that holds one result for each item of a list. Items and results must fit in JSON.

    A subclass gives its `name`, `settings`, `sources` and `load`. A sample holds the results of a whole batch of
    items, because a result is far smaller than the padding of a tar member. Each batch is a shard of its own, so a
    stopped job loses at most one batch a rank.
    """

    remedy = "Delete that folder, and run the command again."
    unit: ClassVar[str]
    """What the items are called in the log, in the plural."""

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
        log.info(f"The step {self.name} takes {num_items}, with up to {self.batch_size:,} in a record.")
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

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Saves the batches' keys as an asset, and returns the size of the one split. A record is a whole batch."""
        (assets[self.name] / _KEYS_FILE).write_text(json.dumps(self._batch_keys))
        # A result is about as large as its item.
        payload_bytes = sum(len(json.dumps(batch)) for batch in self._batches())
        return {_SPLIT: SplitStats(records=len(self._batch_keys), members=1, payload_bytes=payload_bytes)}

    def read(self, split: str) -> Iterator[BatchRecord]:
        for key, batch in zip(self._batch_keys, self._batches(), strict=True):
            yield {"key": key, "items": batch}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return _BatchPreprocessor(self, device, self._batches_of_other_columns())

    def _batches(self) -> Iterator[Sequence[Any]]:
        for start in range(0, len(self.items), self.batch_size):
            yield self.items[start : start + self.batch_size]

    @cached_property
    def _batch_keys(self) -> list[str]:
        """A digest for each batch, of its items and of all else that decides their results."""
        source_digests = {name: source.digest for name, source in self.sources(required=True).items()}
        step = [self.settings(), source_digests]
        return [digests.of_values([step, batch])[:32] for batch in self._batches()]

    @property
    def _batches_digest(self) -> str:
        return digests.of_values(self._batch_keys)

    def _batches_of_other_columns(self) -> dict[str, BatchRecord]:
        """Returns, by key, the records of this column's batches that a finished column in the work folder has.

        An edited text gets a new column, but many of its batches are usually the same as before.
        """
        wanted_keys = set(self._batch_keys)
        records = {}
        for folder in sorted(self.work_folder.glob(f"*/{self.name}")):
            with suppress(UserError, OSError, ValueError):  # The batches of a damaged column are computed again.
                column = open_column(folder)
                if not column.is_finished:
                    continue
                stored_keys = json.loads((column.assets / _KEYS_FILE).read_bytes())
                if wanted_keys.isdisjoint(stored_keys):
                    continue
                for record in column.records(_SPLIT):
                    if record["key"] in wanted_keys:
                        wanted_keys.remove(record["key"])
                        records[record["key"]] = record
        return records


class _BatchPreprocessor(Preprocessor):
    """Computes a column's batches, apart from those whose results the work folder already has."""

    def __init__(self, column: BatchColumn, device: torch.device, stored_batches: dict[str, BatchRecord]) -> None:
        self.column = column
        self.device = device
        self.stored_batches = stored_batches
        self.old_pieces = upgrade.OldPieces(column, column.work_folder)

    @cached_property
    def batch_function(self) -> BatchFunction:
        return self.column.load(self.device)

    def process(self, records: Sequence[BatchRecord], counts: Counter[str]) -> list[Sample | None]:
        """Returns a sample for each batch, and adds the batch's counts to `counts`, even if the batch was stored."""
        samples: list[Sample | None] = []
        for record in records:
            key = record["key"]
            # Another column in the work folder may have this batch, or else an earlier release's file may.
            batch = self.stored_batches.get(key) or self.old_pieces.find(record["items"])
            if batch is None:
                batch = self._compute(record["items"])
            counts.update(batch["counts"])
            samples.append(Sample({"key": key, "results": batch["results"], "counts": batch["counts"]}))
        return samples

    def _compute(self, items: Sequence[Any]) -> BatchRecord:
        counts: Counter[str] = Counter()
        results = self.batch_function(items, counts)
        return {"results": results, "counts": counts}
