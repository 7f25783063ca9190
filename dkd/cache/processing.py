"""Divides a column's records into shards, and runs its preprocessor over them. Nothing here knows of ranks.

Shard k of a split holds the corpus's records from k × `cache.shard_size` on, in every column and on any rank.
"""

import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch

from dkd.cache.format import ASSETS
from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.cache.shard import record_numbers
from dkd.cache.writer import ProcessedShard, ShardSpec
from dkd.reporting.progress import Progress
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets, Column, ParallelScanColumn, Preprocessor, SplitStats

_TAR_BYTES_PER_MEMBER = 1.5 * tarfile.BLOCKSIZE
"""Each member of a tar file has a header block, and is padded by half a block on average."""


class _ShardRecords(NamedTuple):
    read_numbers: Callable[[], Sequence[int]]
    """Returns the index of each record in the corpus. That may parse a whole shard, so it waits until it is needed."""
    records: list[Record]


class ShardWork(NamedTuple):
    """One shard's records, and what turns them into samples."""

    spec: ShardSpec
    read_numbers: Callable[[], Sequence[int]]
    """Returns the index of each record in the corpus. That may parse a whole shard, so it waits until it is needed."""
    records: list[Record]
    preprocessor: Preprocessor


def plan_shards(
    column: Column, built: CacheColumns, stats_by_split: dict[str, SplitStats], shard_size: int
) -> list[ShardSpec]:
    """Returns the column's shards, split by split. `built` has the columns that it needs."""
    specs = []
    for split, stats in stats_by_split.items():
        if column.needs:  # The column that it reads may have left records out.
            record_counts = JoinedReader(built, split, column.needs).shard_samples
        else:
            record_counts = [min(shard_size, stats.records - start) for start in range(0, stats.records, shard_size)]
        bytes_per_record = stats.payload_bytes / stats.records + stats.members * _TAR_BYTES_PER_MEMBER

        start = 0
        for shard_number, record_count in enumerate(record_counts):
            # A tar file's end is padded by up to about `RECORDSIZE` bytes.
            estimated_bytes = round(record_count * bytes_per_record) + tarfile.RECORDSIZE
            specs.append(ShardSpec(split, shard_number, start, record_count, estimated_bytes))
            start += record_count
    return specs


def evenly_spaced_records(column: Column, built: CacheColumns, split: str, limit: int) -> list[Record]:
    """Returns up to `limit` records from the columns that `column` needs, spread evenly over the split."""
    reader = JoinedReader(built, split, column.needs)
    rows = np.linspace(0, len(reader) - 1, min(limit, len(reader)), dtype=int)
    return reader.records(rows.tolist())


def read_shards(
    column: Column, built: CacheColumns, specs: list[ShardSpec], device: torch.device
) -> Iterator[ShardWork]:
    """Yields the records of each shard in `specs`, which must be in order, with their split's preprocessor."""
    assets = {**built.assets, column.name: built.folder / column.name / ASSETS}
    for split, group in groupby(specs, key=lambda spec: spec.split):
        split_specs = list(group)
        preprocessor = column.preprocessor(split, assets, device)
        if column.needs:
            shard_inputs = _read_from_columns(column, built, split, split_specs)
        else:
            shard_inputs = _read_from_corpus(column, assets, split, split_specs)

        for spec, inputs in zip(split_specs, shard_inputs, strict=True):
            yield ShardWork(spec, inputs.read_numbers, inputs.records, preprocessor)


def process_shard(work: ShardWork) -> ProcessedShard:
    """Computes all of a shard's samples."""
    counts: Counter[str] = Counter()
    samples = work.preprocessor.process(work.records, counts) if work.records else []
    return ProcessedShard(work.spec, work.read_numbers(), samples, counts)


def _read_from_columns(
    column: Column, built: CacheColumns, split: str, specs: list[ShardSpec]
) -> Iterator[_ShardRecords]:
    """Yields each shard's records, joined from the columns that `column` needs.

    If the column `needs_numbers`, each record also gets its index in the corpus, under "number".
    """
    reader = JoinedReader(built, split, column.needs)
    # All the needed columns hold the same records, so the first one's shards can give the indices.
    first_needed_name = next(iter(column.needs))
    needed_folder = built.folder / built.holder_of(first_needed_name)

    for spec in specs:
        read_numbers = cache(partial(record_numbers, needed_folder / spec.name))
        records = reader.records(spec.rows)
        if column.needs_numbers:
            records = [record | {"number": index} for record, index in zip(records, read_numbers(), strict=True)]
        yield _ShardRecords(read_numbers, records)


def _read_from_corpus(column: Column, assets: Assets, split: str, specs: list[ShardSpec]) -> Iterator[_ShardRecords]:
    """Yields each shard's records in one pass over the corpus, so `specs` must be in order."""
    stream = column.read_scanned(split, assets) if isinstance(column, ParallelScanColumn) else column.read(split)
    position = 0
    for spec in specs:
        # Skipping the records of other shards takes long in a large corpus, and must not look like a stall.
        for _ in islice(stream, spec.start - position):
            Progress.moved()
        position = spec.rows.stop
        yield _ShardRecords(partial(list, spec.rows), list(islice(stream, spec.records)))
