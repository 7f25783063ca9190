"""The cache job: runs each column's preprocessor over its records on every rank, and writes what it gives.

Shard k of a split holds the corpus's records from k × `cache.shard_size` on, in every column and on any rank.
"""

import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dkd.cache.examples import LOSS_END, LOSS_START, examples_of
from dkd.cache.fingerprint import Stale, as_stored, fingerprint_inputs, refuse_stale
from dkd.cache.format import ASSETS, REVISION, STARTED, FingerprintInputs, Manifest, Shard, read_manifest, stored_inputs
from dkd.cache.inspection import is_intact, summarize
from dkd.cache.joined import CacheColumns, JoinedReader
from dkd.cache.placing import link_from_a_neighbour
from dkd.cache.reuse import take_shards
from dkd.cache.shard import record_numbers
from dkd.cache.writer import CacheWriter, ShardSpec
from dkd.config.recipe import Cache
from dkd.distributed import heap, stopping
from dkd.distributed.ranks import Ranks, join
from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.storage import discard, refuse_full_disk
from dkd.reporting.progress import Progress, figure, log
from dkd.sdk.data import Record
from dkd.sdk.nn import precision
from dkd.sdk.teacher import Assets, Column, Sample, SplitStats
from dkd.weights import placement

Processed = tuple[ShardSpec, Sequence[int], list[Sample | None], Counter[str]]


def build_cache(columns: Iterable[Column], folder: Path, cache: Cache | None = None) -> dict[str, Any]:
    """Builds, finishes or repairs the columns in `folder`, and returns the summary that `dkd inspect --json` prints.

    Every process of a job makes the same call, and they share the work. A finished shard is never computed again,
    so the call can be killed and repeated. `cache` gives the shards' size and type, and defaults to a recipe's.
    """
    built = CacheColumns(folder.resolve())
    build_columns(columns, built, cache or Cache(), join())
    return summarize(built.folder, built.manifests)


def build_columns(
    columns: Iterable[Column], built: CacheColumns, cache: Cache, ranks: Ranks, *, may_link: bool = False
) -> None:
    """Finish or repair each column that is not yet in `built`, and add it there.

    With `may_link`, a column that a cache beside this one already has is linked.
    """
    if cache.device_map and ranks.device.type == "cuda" and ranks.on_this_node > 1:
        raise UserError(
            "With cache.device_map, one teacher takes all of a node's GPUs. Build the cache with one rank a node, "
            "as `dkd cache RECIPE --ranks 1` does, and then run `dkd train RECIPE`."
        )
    # TF32 keeps as many digits as float16 stores.
    with placement.of_teachers(ranks.device, cache), precision.tf32(ranks.device, enabled=cache.dtype == "float16"):
        for column in columns:
            if column.name not in built.manifests:
                if may_link:
                    ranks.on_main(partial(link_from_a_neighbour, column, built, cache))
                manifest = built.manifests[column.name] = _Job(column, built, cache, ranks).run()
                heap.return_freed_memory()  # Or the next column's teacher would come on top of this one's shards.
                for name, split in manifest.splits.items():
                    counts = "".join(f"; {what}: {figure(number)}" for what, number in split.counts.items())
                    log.info(f"{column.name} {name}: {split.samples:,} samples{counts}".lstrip())
                if not (column.needs or column.is_cheap):
                    ranks.on_main(partial(_log_first_example, built, column.name))


def _log_first_example(built: CacheColumns, name: str) -> None:
    for example in examples_of(built, name, 1):
        legend = f", with {LOSS_START}what is in the loss{LOSS_END} marked" if LOSS_START in example else ""
        log.info(f"The first example{legend}: {example}")


class _Job:
    def __init__(self, column: Column, earlier: CacheColumns, cache: Cache, ranks: Ranks) -> None:
        self.column, self.earlier, self.cache, self.ranks = column, earlier, cache, ranks
        self.folder = earlier.folder / column.name
        if column.is_cheap:
            ranks.on_main(self._discard_if_stale)
        wanted = ranks.on_main(lambda: self._inputs(required=True))
        self.writer = CacheWriter(self.folder, wanted, column.remedy, column.dtypes)

    def _discard_if_stale(self) -> None:
        try:
            if stored := stored_inputs(self.folder):
                refuse_stale(self.folder, stored, self._inputs(required=True), "It is written again.")
        except Stale as stale:
            log.info(str(stale))
            with locked(self.folder, wait=True):
                discard(self.folder)

    def _inputs(self, *, required: bool) -> FingerprintInputs:
        wanted = fingerprint_inputs(self.column, self.cache, self.earlier.manifests, required=required)
        if stored := stored_inputs(self.folder):
            return as_stored(wanted, stored, self.column)
        unused = self.column.unused_settings(self.ranks.device)
        settings = {key: value for key, value in wanted.settings.items() if key not in unused}
        version = self.column.format_version()
        return FingerprintInputs(settings=settings, sources=wanted.sources, format_version=version, revision=REVISION)

    def run(self) -> Manifest:
        """Checking takes no lock, so that many jobs can start from one finished cache."""
        ranks, writer = self.ranks, self.writer
        if ranks.on_main(writer.is_closed) and not self._damaged(ranks.on_main(writer.receipts)):
            log.info(f"The cache {self.folder} is finished and intact.")
        else:
            self._repair()
        return ranks.on_main(lambda: read_manifest(self.folder))

    def _repair(self) -> None:
        ranks, writer = self.ranks, self.writer
        with ExitStack() as held:
            with ranks.together():
                if ranks.is_main:
                    writer.refuse_other_contents()
                    held.enter_context(locked(self.folder, wait=True))
            receipts = ranks.on_main(writer.receipts)
            damaged = self._damaged(receipts)
            for name in sorted(damaged):
                log.warning(f"{self.folder / name} is damaged or missing, and will be rebuilt.")
            if not damaged and ranks.on_main(writer.is_closed):
                log.info(f"Another job has finished the cache {self.folder}.")
            else:
                finished = {shard.name: shard for shard in receipts if shard.name not in damaged}
                with ranks.together():
                    share = self.column.scan_share(ranks.index, ranks.count)
                shares = ranks.gather(share)
                stats_by_split = ranks.on_main(lambda: self._start(finished, shares))
                finished = finished or ranks.on_main(self._reuse)
                ranks.wait_for(self.folder / STARTED)
                self._write(self._divide(stats_by_split), finished)
                ranks.on_main(lambda: self._finish(stats_by_split))

    def _damaged(self, receipts: list[Shard]) -> set[str]:
        mine = receipts[self.ranks.index :: self.ranks.count]
        damaged = set()
        with self.ranks.together(), Progress("check", "shards", len(mine)) as progress:
            for shard in mine:
                if not is_intact(self.folder / shard.name, shard.sha256):
                    damaged.add(shard.name)
                progress.advance()
        return damaged.union(*self.ranks.gather(damaged))

    def _start(self, finished: dict[str, Shard], shares: list[Any]) -> dict[str, SplitStats]:
        """Read the whole corpus and see that there is room, before anything in the folder changes."""
        with TemporaryDirectory() as scratch:
            assets = Path(scratch, ASSETS)
            assets.mkdir()
            with_own = {**self.earlier.assets, self.column.name: assets}
            stats_by_split = self.column.scan_from_shares(shares, with_own)
            keeps_assets = bool(finished) and self._must_keep_assets()
            if keeps_assets and not self.column.can_finish_earlier_folder(with_own):
                raise self._cannot_repair()
            needed = sum(spec.estimated_bytes for spec in self._divide(stats_by_split) if spec.name not in finished)
            refuse_full_disk(self.folder, needed + sum(path.stat().st_size for path in assets.rglob("*")), "cache.dir")
            if not finished:
                self.column.check(partial(self._some_records, next(iter(stats_by_split))), with_own, self.ranks.device)
            self.writer.open(None if keeps_assets else assets, finished.values())
        return stats_by_split

    def _cannot_repair(self) -> UserError:
        return UserError(
            f"{self.folder} is from an earlier release, which made other samples of this corpus than dkd does now. So "
            "it cannot be finished or repaired. Restore it from a copy, or set cache.dir to a new folder."
        )

    def _reuse(self) -> dict[str, Shard]:
        self.writer.add_receipts(shards := take_shards(self.column, self.writer.inputs, self.earlier))
        return {shard.name: shard for shard in shards}

    def _must_keep_assets(self) -> bool:
        """The finished shards of an older format fit only the tokenizer or the answer list that they were made with."""
        if self.writer.inputs.format_version >= self.column.format_version():
            return False
        if not self.writer.has_whole_assets():
            raise UserError(
                f"{self.folder / ASSETS} is damaged, and this dkd makes other assets than the one that wrote it. "
                "Restore it from a copy, or set cache.dir to a new folder."
            )
        return True

    def _some_records(self, split: str, most: int) -> list[Record]:
        """Spread evenly over the split."""
        reader = JoinedReader(self.earlier, split, self.column.needs)
        return reader.records(np.linspace(0, len(reader) - 1, min(most, len(reader)), dtype=int).tolist())

    def _divide(self, stats_by_split: dict[str, SplitStats]) -> list[ShardSpec]:
        specs, most = [], self.cache.shard_size
        for split, stats in stats_by_split.items():
            # Each tar member has a header block, and is padded by half a block on average.
            each = stats.payload_bytes / stats.records + stats.members * 1.5 * tarfile.BLOCKSIZE
            sizes = [min(most, stats.records - first) for first in range(0, stats.records, most)]
            if self.column.needs:  # The column that it reads may have left records out.
                sizes = JoinedReader(self.earlier, split, self.column.needs).shard_samples
            for number, (first, records) in enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)):
                specs.append(ShardSpec(split, number, first, records, round(records * each) + tarfile.RECORDSIZE))
        return specs

    def _write(self, specs: list[ShardSpec], finished: dict[str, Shard]) -> None:
        """Each round, every rank processes one shard while its previous one goes to disk."""
        ranks, missing = self.ranks, [spec for spec in specs if spec.name not in finished]
        log.info(f"Writing {len(missing)} of {len(specs)} shards with {ranks}.")
        mine = self._process(missing[ranks.index :: ranks.count])
        total, done = sum(spec.records for spec in specs), sum(shard.records for shard in finished.values())
        writing: Future[None] | None = None
        with (
            stopping.deferred(ranks, lambda: f"The finished shards in {self.folder} are kept.") as stop,
            ThreadPoolExecutor(1) as executor,
            Progress(self.column.name or "cache", "records", total, done) as progress,
        ):
            for start in range(0, len(missing) + ranks.count, ranks.count):  # One more, to see the last writes end.
                stops = stop.is_due()
                with ranks.together():
                    processed = None if stops else next(mine, None)
                    if writing:
                        writing.result()
                    writing = executor.submit(self.writer.store, *processed) if processed else None
                    del processed  # So that its memory is free as soon as it is written.
                if stops:
                    break
                progress.advance(sum(spec.records for spec in missing[start : start + ranks.count]))

    def _process(self, specs: list[ShardSpec]) -> Iterator[Processed]:
        assets = {**self.earlier.assets, self.column.name: self.folder / ASSETS}
        for split, grouped in groupby(specs, key=lambda spec: spec.split):
            preprocessor, group = self.column.preprocessor(split, assets, self.ranks.device), list(grouped)
            for spec, (numbers, records) in zip(group, self._records(split, group, assets), strict=True):
                counts: Counter[str] = Counter()
                yield spec, numbers, preprocessor.process(records, counts) if records else [], counts

    def _records(
        self, split: str, specs: Iterable[ShardSpec], assets: Assets
    ) -> Iterator[tuple[Sequence[int], list[Record]]]:
        """Each shard's records, after their numbers in the corpus."""
        if self.column.needs:
            reader = JoinedReader(self.earlier, split, self.column.needs)
            first = self.earlier.folder / self.earlier.holder_of(next(iter(self.column.needs)))
            for spec in specs:
                numbers = record_numbers(first / spec.name)
                records = reader.records(range(spec.first, spec.first + spec.records))
                if self.column.needs_numbers:
                    records = [record | {"number": number} for record, number in zip(records, numbers, strict=True)]
                yield numbers, records
        else:
            stream, position = self.column.read_scanned(split, assets), 0
            for spec in specs:
                for _ in islice(stream, spec.first - position):  # Late in a large corpus, this takes long.
                    Progress.moved()
                position = spec.first + spec.records
                yield range(spec.first, position), list(islice(stream, spec.records))

    def _finish(self, stats_by_split: dict[str, SplitStats]) -> None:
        if self._inputs(required=False).fingerprint != self.writer.inputs.fingerprint:
            self.writer.void_receipts()
            raise UserError(f"The corpus or a model changed while {self.folder} was written. Run the command again.")
        splits = self.writer.splits(self._divide(stats_by_split))
        for name, split in splits.items():
            if self.writer.inputs.revision < REVISION and self.writer.has_changed_lengths(name, split):
                raise self._cannot_repair()  # The columns that were made from it would no longer line up.
            scanned = {what: number for what, number in stats_by_split[name].counts.items() if number}
            split.counts = dict(self.column.summarize(split.counts | scanned))
        self.writer.close(splits)
