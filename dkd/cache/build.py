"""The cache job: runs each part's annotator over its records on every rank, and writes what it gives.

Shard k of a split holds the records from k × `cache.shard_size` on, whichever rank writes it.
"""

import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dkd import heap, stopping
from dkd.cache.fingerprint import ingredients
from dkd.cache.format import ASSETS, STARTED, Ingredients, Manifest, Shard, read_manifest, stored_ingredients
from dkd.cache.inspection import is_intact
from dkd.cache.joined import JoinedReader, Parts
from dkd.cache.workshop import Span, Workshop
from dkd.errors import UserError
from dkd.locks import locked
from dkd.progress import Progress, figure, log
from dkd.ranks import Ranks
from dkd.recipe import Cache
from dkd.storage import refuse_full_disk
from dkd.task import Part, Record, Sample, Survey

Annotated = tuple[Span, list[Sample | None], Counter[str]]


def build_parts(parts: Iterable[Part], built: Parts, cache: Cache, ranks: Ranks) -> None:
    """Finish or repair each part that is not yet in `built`, and add it there."""
    for part in parts:
        if part.name not in built.manifests:
            manifest = built.manifests[part.name] = _Job(part, built, cache, ranks).run()
            heap.return_freed_memory()  # Or the next part's teacher would come on top of this one's shards.
            for name, split in manifest.splits.items():
                counts = "".join(f"; {what}: {figure(number)}" for what, number in split.counts.items())
                log.info(f"{part.name} {name}: {split.samples:,} samples{counts}".lstrip())


class _Job:
    def __init__(self, part: Part, earlier: Parts, cache: Cache, ranks: Ranks) -> None:
        self.part, self.earlier, self.cache, self.ranks = part, earlier, cache, ranks
        self.folder = earlier.folder / part.name
        self.shop = Workshop(self.folder, ranks.on_main(lambda: self._ingredients(required=True)), part.remedy)

    def _ingredients(self, *, required: bool) -> Ingredients:
        wanted = ingredients(self.part, self.cache, self.earlier.manifests, required=required)
        if stored := stored_ingredients(self.folder):
            return wanted.as_known_to(stored, self.part.optional_settings())
        return wanted.model_copy(update={"format_version": self.part.format_version()})

    def run(self) -> Manifest:
        """Checking takes no lock, so that many jobs can start from one finished cache."""
        ranks, shop = self.ranks, self.shop
        if ranks.on_main(shop.is_closed) and not self._damaged(ranks.on_main(shop.receipts)):
            log.info(f"The cache {self.folder} is finished and intact.")
        else:
            self._mend()
        return ranks.on_main(lambda: read_manifest(self.folder))

    def _mend(self) -> None:
        ranks, shop = self.ranks, self.shop
        with ExitStack() as held:
            with ranks.together():
                if ranks.is_main:
                    shop.refuse_other_contents()
                    held.enter_context(locked(self.folder, wait=True))
            receipts = ranks.on_main(shop.receipts)
            damaged = self._damaged(receipts)
            for name in sorted(damaged):
                log.warning(f"{self.folder / name} is damaged or missing, and will be rebuilt.")
            if not damaged and ranks.on_main(shop.is_closed):
                log.info(f"Another job has finished the cache {self.folder}.")
            else:
                finished = {shard.name: shard for shard in receipts if shard.name not in damaged}
                surveys = ranks.on_main(lambda: self._start(finished))
                ranks.wait_for(self.folder / STARTED)
                self._write(self._divide(surveys), finished)
                ranks.on_main(lambda: self._finish(surveys))

    def _damaged(self, receipts: list[Shard]) -> set[str]:
        mine = receipts[self.ranks.index :: self.ranks.count]
        damaged = set()
        with self.ranks.together(), Progress("check", "shards", len(mine)) as progress:
            for shard in mine:
                if not is_intact(self.folder / shard.name, shard.sha256):
                    damaged.add(shard.name)
                progress.advance()
        return damaged.union(*self.ranks.gather(damaged))

    def _start(self, finished: dict[str, Shard]) -> dict[str, Survey]:
        """Read the whole corpus and see that there is room, before anything in the folder changes."""
        with TemporaryDirectory() as scratch:
            assets = Path(scratch, ASSETS)
            assets.mkdir()
            with_own = {**self.earlier.assets, self.part.name: assets}
            surveys, keeps_assets = self.part.survey(with_own), bool(finished) and self._must_keep_assets()
            needed = sum(span.estimated_bytes for span in self._divide(surveys) if span.name not in finished)
            refuse_full_disk(self.folder, needed + sum(path.stat().st_size for path in assets.rglob("*")), "cache.dir")
            if not finished:
                self.part.check(partial(self._some_records, next(iter(surveys))), with_own, self.ranks.device)
            self.shop.open(None if keeps_assets else assets, finished.values())
        return surveys

    def _must_keep_assets(self) -> bool:
        """The finished shards of an older format fit only the tokenizer or the answer list that they were made with."""
        if self.shop.ingredients.format_version >= self.part.format_version():
            return False
        if not self.shop.has_whole_assets():
            raise UserError(
                f"{self.folder / ASSETS} is damaged, and this dkd makes other assets than the one that wrote it. "
                "Restore it from a copy, or set cache.dir to a new folder."
            )
        return True

    def _some_records(self, split: str, most: int) -> list[Record]:
        """Spread evenly over the split."""
        reader = JoinedReader(self.earlier, split, self.part.needs)
        return reader.records(np.linspace(0, len(reader) - 1, min(most, len(reader)), dtype=int).tolist())

    def _divide(self, surveys: dict[str, Survey]) -> list[Span]:
        spans = []
        for split, survey in surveys.items():
            # Each tar member has a header block, and is padded by half a block on average.
            each = survey.payload_bytes / survey.records + survey.members * 1.5 * tarfile.BLOCKSIZE
            for number, first in enumerate(range(0, survey.records, self.cache.shard_size)):
                records = min(self.cache.shard_size, survey.records - first)
                spans.append(Span(split, number, first, records, round(records * each) + tarfile.RECORDSIZE))
        return spans

    def _write(self, spans: list[Span], finished: dict[str, Shard]) -> None:
        """Each round, every rank annotates one shard while its previous one goes to disk."""
        ranks, missing = self.ranks, [span for span in spans if span.name not in finished]
        log.info(f"Writing {len(missing)} of {len(spans)} shards with {ranks}.")
        mine = self._annotate(missing[ranks.index :: ranks.count])
        total, done = sum(span.records for span in spans), sum(shard.records for shard in finished.values())
        writing: Future[None] | None = None
        with (
            stopping.deferred(ranks, lambda: f"The finished shards in {self.folder} are kept.") as stop,
            ThreadPoolExecutor(1) as writer,
            Progress(self.part.name or "cache", "records", total, done) as progress,
        ):
            for start in range(0, len(missing) + ranks.count, ranks.count):  # One more, to see the last writes end.
                stops = stop.is_due()
                with ranks.together():
                    annotated = None if stops else next(mine, None)
                    if writing:
                        writing.result()
                    writing = writer.submit(self.shop.store, *annotated) if annotated else None
                    del annotated  # So that its memory is free as soon as it is written.
                if stops:
                    break
                progress.advance(sum(span.records for span in missing[start : start + ranks.count]))

    def _annotate(self, spans: list[Span]) -> Iterator[Annotated]:
        assets = {**self.earlier.assets, self.part.name: self.folder / ASSETS}
        for split, group in groupby(spans, key=lambda span: span.split):
            annotator = self.part.annotator(split, assets, self.ranks.device)
            for span, records in self._records(split, group):
                counts: Counter[str] = Counter()
                yield span, annotator.annotate(records, counts), counts

    def _records(self, split: str, spans: Iterable[Span]) -> Iterator[tuple[Span, list[Record]]]:
        if self.part.needs:
            reader = JoinedReader(self.earlier, split, self.part.needs)
            for span in spans:
                yield span, reader.records(range(span.first, span.first + span.records))
        else:
            stream, position = self.part.read(split), 0
            for span in spans:
                for _ in islice(stream, span.first - position):  # Late in a large corpus, this takes long.
                    Progress.moved()
                position = span.first + span.records
                yield span, list(islice(stream, span.records))

    def _finish(self, surveys: dict[str, Survey]) -> None:
        if self._ingredients(required=False).fingerprint != self.shop.ingredients.fingerprint:
            self.shop.void_receipts()
            raise UserError(f"The corpus or a model changed while {self.folder} was written. Run the command again.")
        splits = self.shop.splits(self._divide(surveys))
        for name, split in splits.items():
            surveyed = {what: number for what, number in surveys[name].counts.items() if number}
            split.counts = dict(self.part.summarize(split.counts | surveyed))
        self.shop.close(splits)
