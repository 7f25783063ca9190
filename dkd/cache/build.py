"""The cache job: runs each column's preprocessor over its records on every rank, and writes the samples.

Building, resuming and repairing are the same work: the job writes every shard that is not finished and intact. A
new version of a corpus is that work too, with the outputs that `reuse.py` finds in nearby caches.
"""

import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dkd.cache import upgrade
from dkd.cache.earlier import NearbyColumns, identity_digest
from dkd.cache.fingerprint import StaleCache, fingerprint_inputs, refuse_stale
from dkd.cache.format import ASSETS, REVISION, STARTED, FingerprintInputs, Manifest, Shard, read_manifest, stored_inputs
from dkd.cache.inspection import is_intact, summarize
from dkd.cache.job_log import ColumnWork, log_column, log_first_example, title_of
from dkd.cache.joined import CacheColumns
from dkd.cache.linking import link_from_a_neighbour
from dkd.cache.processing import evenly_spaced_records, plan_shards, process_shard, read_shards
from dkd.cache.reuse import Reuse
from dkd.cache.writer import ColumnWriter, ShardSpec
from dkd.config.recipe import Cache
from dkd.distributed import heap, stopping
from dkd.distributed.ranks import Ranks, join
from dkd.errors import UserError
from dkd.io.locks import locked
from dkd.io.storage import discard_folder, refuse_full_disk
from dkd.reporting.progress import Progress, log
from dkd.sdk.nn import precision
from dkd.sdk.teacher import Column, ParallelScanColumn, SplitStats
from dkd.weights import placement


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
    """Builds, finishes or repairs each column that is not yet in `built`, and adds it there. Every rank calls it.

    With `may_link`, the cache is a version among others. A column that one of those already has is then linked, and a
    finished column is never replaced.
    """
    if cache.device_map and ranks.device.type == "cuda" and ranks.count_on_node > 1:
        raise UserError(
            "With cache.device_map, one teacher takes all of a node's GPUs. Build the cache with one rank a node, "
            "as `dkd cache RECIPE --ranks 1` does, and then run `dkd train RECIPE`."
        )

    use_tf32 = cache.dtype == "float16"  # TF32 keeps as many digits as float16 stores.
    with placement.placing_teachers(ranks.device, cache), precision.tf32(ranks.device, enabled=use_tf32):
        for column in columns:
            if column.name in built.manifests:
                continue
            if may_link and cache.reuse:
                ranks.on_main(partial(link_from_a_neighbour, column, built, cache))

            if column.is_cheap and not may_link:
                ranks.on_main(partial(_discard_if_stale, column, built, cache))

            job = _ColumnJob(column, built, cache, ranks)
            manifest = job.run()
            built.manifests[column.name] = manifest
            heap.return_freed_memory()  # Or the next column's teacher would come on top of this one's shards.

            log_column(column, manifest, job.work)
            if job.work and column.shows_example and not column.needs and not column.is_cheap:
                ranks.on_main(partial(log_first_example, built, column))


def _discard_if_stale(column: Column, built: CacheColumns, cache: Cache) -> None:
    """Deletes the column's folder if it is stale. That is only for a column that is cheap to write again."""
    folder = built.folder / column.name
    stored = stored_inputs(folder)
    if not stored:
        return

    wanted = fingerprint_inputs(column, cache, built.manifests, required=True)
    try:
        refuse_stale(folder, stored, upgrade.as_stored(wanted, stored, column), "It is written again.")
    except StaleCache as error:
        log.info(str(error))
        with locked(folder, wait=True):
            discard_folder(folder)


class _ColumnJob:
    """Builds one column. Every rank makes one and runs it, and only the main rank changes anything but shards."""

    def __init__(self, column: Column, built: CacheColumns, cache: Cache, ranks: Ranks) -> None:
        self.column = column
        self.built = built
        self.cache = cache
        self.ranks = ranks
        self.folder = built.folder / column.name

        self.inputs = ranks.on_main(lambda: self._current_inputs(required=True))
        self.writer = ColumnWriter(self.folder, self.inputs, column.remedy, column.dtypes)
        self.work: ColumnWork | None = None
        """What `run` did, or None if it found the column finished."""

    def run(self) -> Manifest:
        """Returns the finished column's manifest. Checking takes no lock, so many jobs can start from one cache."""
        is_closed = self.ranks.on_main(self.writer.is_closed)
        if is_closed and not self._find_damaged(self.ranks.on_main(self.writer.receipts)):
            log.debug(f"The cache {self.folder} is finished and intact.")
        else:
            # Only the main rank takes the lock, and the stack holds it until the build ends. `together` makes every
            # rank raise if the main rank is refused.
            with ExitStack() as lock:
                with self.ranks.together():
                    if self.ranks.is_main:
                        self.writer.refuse_other_contents()
                        lock.enter_context(locked(self.folder, wait=True))
                self._build()
        return self.ranks.on_main(lambda: read_manifest(self.folder))

    def _current_inputs(self, *, required: bool) -> FingerprintInputs:
        """Returns what the column would be made from now. With `required`, a missing source is refused.

        If the folder has finished shards, the result is in the terms of the release that wrote them, so that the two
        can be compared.
        """
        wanted = fingerprint_inputs(self.column, self.cache, self.built.manifests, required=required)
        stored = stored_inputs(self.folder)
        if stored:
            return upgrade.as_stored(wanted, stored, self.column)

        unused_keys = self.column.unused_settings(self.ranks.device)
        return FingerprintInputs(
            settings={key: value for key, value in wanted.settings.items() if key not in unused_keys},
            sources=wanted.sources,
            format_version=self.column.format_version(),
            revision=REVISION,
            teacher_identity=identity_digest(self.column, self.ranks.device) if required else None,
        )

    def _find_damaged(self, receipts: list[Shard]) -> set[str]:
        """Returns the names of the shards that do not match their receipts. Each rank checks a share of them."""
        rank_shards = receipts[self.ranks.index :: self.ranks.count]
        damaged_names = set()
        with self.ranks.together(), Progress("Checking the cache", "shards", len(rank_shards)) as progress:
            for shard in rank_shards:
                if not is_intact(self.folder / shard.name, shard.sha256):
                    damaged_names.add(shard.name)
                progress.advance()
        return damaged_names.union(*self.ranks.gather(damaged_names))

    def _build(self) -> None:
        """Writes what the column lacks. The main rank holds the folder's lock, and may have waited for it."""
        ranks = self.ranks
        receipts = ranks.on_main(self.writer.receipts)
        damaged_names = self._find_damaged(receipts)
        for name in sorted(damaged_names):
            log.warning(f"{self.folder / name} is damaged or missing, and will be rebuilt.")
        # The column is checked a second time, since another job may have finished it while this one waited.
        if not damaged_names and ranks.on_main(self.writer.is_closed):
            log.info(f"Another job has finished the cache {self.folder}.")
            return

        start_time = time.monotonic()
        finished_shards = {shard.name: shard for shard in receipts if shard.name not in damaged_names}
        scan_results = self._scan_shares()
        nearby = ranks.on_main(lambda: NearbyColumns.find(self.column, self.built.folder, self.cache, ranks.device))
        self.column.earlier_columns = nearby.finished_sources()
        stats_by_split = ranks.on_main(lambda: self._scan_and_open(finished_shards, scan_results, nearby))
        ranks.wait_for(self.folder / STARTED)

        specs = plan_shards(self.column, self.built, stats_by_split, self.cache.shard_size)
        reuse_totals = self._write_shards(specs, finished_shards, nearby)
        ranks.on_main(lambda: self._close(specs, stats_by_split, nearby))
        self.work = ColumnWork(time.monotonic() - start_time, reuse_totals)

    def _scan_shares(self) -> list[Any]:
        """Returns what each rank found in its share of the records, if the column divides its scan."""
        if not isinstance(self.column, ParallelScanColumn):
            return []
        with self.ranks.together():
            scan_result = self.column.scan_share(self.ranks.index, self.ranks.count)
        return self.ranks.gather(scan_result)

    def _scan_and_open(
        self, finished_shards: dict[str, Shard], scan_results: list[Any], nearby: NearbyColumns
    ) -> dict[str, SplitStats]:
        """Scans the corpus and makes every check. Only after that does anything in the folder change.

        `finished_shards` has the receipts of the intact shards, by name. `scan_results` has what each rank found in its
        share of the records, if the column divides its scan.
        """
        column = self.column
        with TemporaryDirectory() as scratch:
            new_assets = Path(scratch, ASSETS)
            new_assets.mkdir()
            assets = {**self.built.assets, column.name: new_assets}
            if isinstance(column, ParallelScanColumn):
                stats_by_split = column.scan_from_shares(scan_results, assets)
            else:
                stats_by_split = column.scan(assets)
            keeps_assets = bool(finished_shards) and upgrade.must_keep_assets(column, self.folder, self.inputs, assets)

            specs = plan_shards(column, self.built, stats_by_split, self.cache.shard_size)
            # A shard that an earlier version of the column has too will probably be linked, and take no space.
            present_names = finished_shards.keys() | nearby.shard_names
            shard_bytes = sum(spec.estimated_bytes for spec in specs if spec.name not in present_names)
            asset_bytes = sum(path.stat().st_size for path in new_assets.rglob("*"))
            refuse_full_disk(self.folder, shard_bytes + asset_bytes, "cache.dir")

            if not finished_shards:
                first_split = next(iter(stats_by_split))
                sample_records = partial(evenly_spaced_records, column, self.built, first_split)
                column.check(sample_records, assets, self.ranks.device)

            self.writer.open(None if keeps_assets else new_assets, finished_shards.values())
        return stats_by_split

    def _write_shards(
        self, specs: list[ShardSpec], finished_shards: dict[str, Shard], nearby: NearbyColumns
    ) -> Counter[str]:
        """Writes the unfinished shards in rounds, and returns how many outputs were reused and computed.

        Each rank computes one shard while it writes the one before.
        """
        ranks = self.ranks
        column = self.column
        missing_specs = [spec for spec in specs if spec.name not in finished_shards]
        log.debug(f"Writing {len(missing_specs)} of {len(specs)} shards with {ranks}.")
        if finished_shards:
            log.info(f"{title_of(column)}: resuming, with {len(finished_shards):,} of {len(specs):,} shards finished.")

        rank_specs = missing_specs[ranks.index :: ranks.count]
        reuse = Reuse(self.column, self.built, self.writer, nearby, ranks) if self.column.is_reusable else None
        if reuse:
            reuse.restore_keys([spec for spec in specs if spec.name in finished_shards])
            reuse.find_outputs(rank_specs)
            reuse.plan_paid_work(rank_specs)
        shard_work = read_shards(self.column, self.built, rank_specs, ranks.device)
        total_records = sum(spec.records for spec in specs)
        finished_records = sum(shard.records for shard in finished_shards.values())
        total_units = column.count_units(total_records)

        pending_write: Future[None] | None = None
        with (
            stopping.deferring_stop(ranks, lambda: f"The finished shards in {self.folder} are kept.") as stop,
            ThreadPoolExecutor(1) as executor,
            Progress(
                title_of(column), column.unit, total_units, column.count_units(finished_records), summary=False
            ) as progress,
        ):

            def show_share(share: float) -> None:
                """Shows that this rank has finished a share of its shard, and takes the others to be as far."""
                records = finished_records + int(share * round_records)
                progress.advance(column.count_units(records) - progress.done)

            if reuse:
                reuse.compute_repeats(stop)

            # `map` holds no shard's samples, which would stay in memory while the next shard is computed.
            process = partial(reuse.process_shard, stop=stop, show_share=show_share) if reuse else process_shard
            processed_shards = map(process, shard_work)

            # There is one round more than the shards need, in which the last writes end.
            for start in range(0, len(missing_specs) + ranks.count, ranks.count):
                round_records = sum(spec.records for spec in missing_specs[start : start + ranks.count])
                must_stop = stop.is_due()
                with ranks.together():
                    # A rank that has no shard left, or that stops inside one, gets None, and still joins the barrier.
                    shard = None if must_stop else next(processed_shards, None)
                    if pending_write:
                        pending_write.result()
                    pending_write = executor.submit(self.writer.store, shard, nearby.files) if shard else None
                    del shard  # Its memory is then free as soon as it is written.
                if must_stop:
                    break
                if pending_write or not stop.request():  # Otherwise this rank has left its shard unfinished.
                    finished_records += round_records
                    progress.advance(column.count_units(finished_records) - progress.done)

        return reuse.totals_of_all_ranks() if reuse else Counter()

    def _close(self, specs: list[ShardSpec], stats_by_split: dict[str, SplitStats], nearby: NearbyColumns) -> None:
        """Writes the indexes and the manifest, unless the column's sources changed while the job ran."""
        if self._current_inputs(required=False).fingerprint != self.inputs.fingerprint:
            # Any shard may have been made from either version of the sources, so none belongs in a finished column.
            # But if only the corpus changed, each output is still the right one for its key.
            if nearby.identity and nearby.identity == identity_digest(self.column, self.ranks.device):
                self.writer.mark_stale("a corpus that changed while it was read")
            else:
                self.writer.discard_work()
            raise UserError(f"The corpus or a model changed while {self.folder} was written. Run the command again.")

        splits = self.writer.read_splits(specs)
        for name, split in splits.items():
            upgrade.refuse_changed_lengths(self.folder, self.inputs, name, split)
            scan_counts = {reason: count for reason, count in stats_by_split[name].counts.items() if count}
            split.counts = dict(self.column.summarize(split.counts | scan_counts))
        self.writer.close(splits, nearby.files)
