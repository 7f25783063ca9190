"""Makes a reusable column's shards from the outputs that nearby caches have, and has the teacher compute the rest.

Each rank first goes through its shards' records, and looks their keys up in the earlier columns. The ranks then check
every earlier shard that one of them will read. Only after that does the teacher run.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from dkd.cache.earlier import EarlierSplit, NearbyColumns
from dkd.cache.format import BUILD, Shard, journals_in, repeats_journals_in, shard_journal_path, shard_keys_path
from dkd.cache.inspection import is_intact
from dkd.cache.joined import CacheColumns
from dkd.cache.journal import JournalIndex
from dkd.cache.keys import KEY_TYPE, NOWHERE, KeyTable, key_array, key_rows, locations_in
from dkd.cache.paid import NewInputs, PaidWork
from dkd.cache.processing import ShardWork, read_shards
from dkd.cache.shard import record_numbers
from dkd.cache.streaming import ShardStream
from dkd.cache.writer import ColumnWriter, ProcessedShard, ShardSpec
from dkd.distributed.ranks import Ranks
from dkd.distributed.stopping import Stop
from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.progress import Progress, log
from dkd.sdk.data import Record
from dkd.sdk.reuse import ReusingPreprocessor, inputs_by_key
from dkd.sdk.streaming import StreamingPreprocessor
from dkd.sdk.teacher import Column, Preprocessor, Sample

ShardId = tuple[int, int]
"""An earlier shard: the number of its `EarlierSplit`, and its own number in that split."""
_UNREADABLE = (UserError, OSError, ValueError, IndexError)
"""Reading an earlier column raises these if it changes meanwhile. Its outputs are then computed."""


class Reuse:
    """One rank's part in building a reusable column. Every rank calls each public method but `process_shard`."""

    def __init__(
        self, column: Column, built: CacheColumns, writer: ColumnWriter, nearby: NearbyColumns, ranks: Ranks
    ) -> None:
        assert nearby.identity
        self.column = column
        self.built = built
        self.writer = writer
        self.ranks = ranks
        self.identity = nearby.identity
        self.sources = nearby.splits
        self.stores_keys = writer.inputs.teacher_identity == self.identity
        """This is False in a folder that an earlier release began, whose samples may have another form."""

        self.table = KeyTable(np.empty(0, KEY_TYPE))
        self.is_intact: dict[ShardId, bool] = {}
        self.totals: Counter[str] = Counter()
        self.paid_work: PaidWork | None = None
        with ranks.together():
            self.journals = JournalIndex([*journals_in(writer.folder), *nearby.journals])

    # Before the teacher runs

    def restore_keys(self, finished_specs: list[ShardSpec]) -> None:
        """Works out the keys of finished shards that have no file of them, as happens in a repair."""
        if not self.stores_keys:
            return
        folder = self.writer.folder
        specs = self.ranks.on_main(
            lambda: [spec for spec in finished_specs if not shard_keys_path(folder, spec.name).exists()]
        )
        rank_specs = specs[self.ranks.index :: self.ranks.count]

        with self.ranks.together():
            for work in read_shards(self.column, self.built, rank_specs, self.ranks.device):
                kept_numbers = set(record_numbers(folder / work.spec.name))
                numbered_keys = zip(work.read_numbers(), self._keys_of(work), strict=True)
                kept_keys = [keys for number, keys in numbered_keys if number in kept_numbers]
                self.writer.store_keys(work.spec.name, key_rows(kept_keys))
                Progress.moved()

    def find_outputs(self, rank_specs: list[ShardSpec]) -> None:
        """Finds an intact earlier output, where there is one, for each input of this rank's shards."""
        if not self.sources:
            return
        self.sources = self.ranks.on_main(self._sources_with_keys)

        wanted_keys = bytearray()
        total_records = sum(spec.records for spec in rank_specs)
        with self.ranks.together(), Progress("Looking for earlier outputs", "records", total_records) as progress:
            for work in read_shards(self.column, self.built, rank_specs, self.ranks.device):
                wanted_keys += b"".join(chain.from_iterable(self._keys_of(work)))
                progress.advance(work.spec.records)
            self.table = KeyTable(np.frombuffer(wanted_keys, KEY_TYPE))

        # Another earlier column may have what a damaged shard had, so the search is repeated without that shard.
        while not self._check_shards(self._search()):
            self.table.clear()

    def _sources_with_keys(self) -> list[EarlierSplit]:
        for number, source in enumerate(self.sources):
            if source.is_of_other_form:
                path = self.writer.folder / BUILD / f"earlier-{number}.keys.npy"
                source.derive_keys(self.column, self.ranks.device, self.identity, path)
        return self.sources

    def _search(self) -> set[ShardId]:
        """Fills the table from the shards that are not known to be damaged, and returns those that it points to."""
        wanted_shards: set[ShardId] = set()
        for number, source in enumerate(self.sources):
            shards = source.split.shards
            sample_counts = [shard.samples for shard in shards]
            is_usable = [self.is_intact.get((number, index), True) for index in range(len(shards))]
            with suppress(*_UNREADABLE):
                is_wanted = self.table.add_source(number, source.keys(), np.repeat(is_usable, sample_counts))
                for index, wanted_rows in enumerate(np.split(is_wanted, np.cumsum(sample_counts)[:-1])):
                    if wanted_rows.any():
                        wanted_shards.add((number, index))
        return wanted_shards

    def _check_shards(self, wanted_shards: set[ShardId]) -> bool:
        """Checks each shard that some rank wants, on one rank only, and returns whether all are intact."""
        ranks = self.ranks
        unchecked = sorted(wanted_shards.union(*ranks.gather(wanted_shards)) - self.is_intact.keys())
        rank_shards = unchecked[ranks.index :: ranks.count]

        results = {}
        with ranks.together(), Progress("Checking earlier outputs", "shards", len(rank_shards)) as progress:
            for shard_id in rank_shards:
                results[shard_id] = self._check_shard(shard_id)
                progress.advance()
        for rank_results in ranks.gather(results):
            self.is_intact |= rank_results

        damaged = [shard_id for shard_id in unchecked if not self.is_intact[shard_id]]
        for number, index in damaged:
            source = self.sources[number]
            log.warning(f"{source.folder / source.split.shards[index].name} is damaged, and so is not reused.")
        return not damaged

    def _check_shard(self, shard_id: ShardId) -> bool:
        number, index = shard_id
        source = self.sources[number]
        shard: Shard = source.split.shards[index]
        with suppress(OSError):
            return is_intact(source.folder / shard.name, shard.sha256)
        return False

    def plan_paid_work(self, rank_specs: list[ShardSpec]) -> None:
        """Logs what the outputs that are still to be computed will take, if the preprocessor can tell."""
        if not self.column.announces_cost:
            return
        self.paid_work = PaidWork.plan(partial(self._new_inputs, rank_specs), self.ranks)
        if self.paid_work.cost:
            log.info(self.column.describe_cost(self.paid_work.cost))

    def _new_inputs(self, rank_specs: list[ShardSpec]) -> Iterator[NewInputs]:
        for work in read_shards(self.column, self.built, rank_specs, self.ranks.device):
            preprocessor = self._reusing_preprocessor(work)
            inputs = preprocessor.inputs(work.records) if work.records else []
            input_by_key = inputs_by_key(inputs, preprocessor.hashed_keys(inputs, self.identity))
            sources = self.table.find(key_array(input_by_key))["source"]

            new_inputs = {}
            for (key, teacher_input), source in zip(input_by_key.items(), sources, strict=True):
                if source == NOWHERE and key not in self.journals:
                    new_inputs[key] = teacher_input
            yield NewInputs(preprocessor, new_inputs)
            Progress.moved()

    def compute_repeats(self, stop: Stop) -> None:
        """Has a teacher that is paid for answer the inputs that several shards have, where each of them will look."""
        if not self.paid_work:
            return
        with self.ranks.together():
            count = self.paid_work.compute_repeats(self.writer.folder, self.ranks.index, stop)
        self.totals.update(computed=count, reused=-count)  # Every shard will count them as reused.
        with self.ranks.together():
            self.journals.add(repeats_journals_in(self.writer.folder))

    # Making a shard

    def process_shard(self, work: ShardWork, stop: Stop, show_share: Callable[[float], None]) -> ProcessedShard | None:
        """Returns a shard's samples, or None if the job was asked to stop and a journal has what was finished."""
        counts: Counter[str] = Counter()
        preprocessor = self._reusing_preprocessor(work)
        inputs = preprocessor.inputs(work.records) if work.records else []
        keys = preprocessor.hashed_keys(inputs, self.identity)

        all_keys = list(chain.from_iterable(keys))
        known_outputs = self._read_outputs(work.spec, all_keys, preprocessor)
        new_inputs = inputs_by_key(inputs, keys, without=known_outputs)
        computed_count = len(new_inputs)
        if new_inputs and isinstance(preprocessor, StreamingPreprocessor):
            stream = ShardStream(preprocessor, new_inputs, shard_journal_path(self.writer.folder, work.spec.name))
            stream.recover(self.journals)
            computed_count -= len(stream.outputs)
            if not stream.compute_rest(counts, stop, show_share):
                return None
            known_outputs |= stream.outputs
        samples = preprocessor.complete(work.records, inputs, keys, known_outputs, counts) if work.records else []

        self.totals.update(computed=computed_count, reused=len(all_keys) - computed_count)
        kept_keys = [record_keys for record_keys, sample in zip(keys, samples, strict=True) if sample]
        stored_keys = key_rows(kept_keys) if self.stores_keys else None
        held_keys = frozenset(chain.from_iterable(kept_keys))
        return ProcessedShard(work.spec, work.read_numbers(), samples, counts, stored_keys, held_keys)

    def _read_outputs(
        self, spec: ShardSpec, keys: list[bytes], preprocessor: ReusingPreprocessor[Any, Any]
    ) -> dict[bytes, Any]:
        """Returns the earlier output for each of a shard's keys that has one."""
        locations = self._locate(spec, key_array(keys))
        outputs: dict[bytes, Any] = {}
        for number in np.unique(locations["source"]).tolist():
            if number == NOWHERE:
                continue
            source = self.sources[number]
            indices = np.flatnonzero(locations["source"] == number)
            rows = np.unique(locations["row"][indices]).tolist()
            try:
                samples = source.reader().read(rows, source.split.fields)
            except _UNREADABLE:
                continue
            # This comes after the read, so that it shows whose samples were read.
            if not source.stamp.is_current():
                continue

            outputs_of = self._other_forms.get(number, preprocessor.outputs)
            outputs_by_row = {row: outputs_of(sample) for row, sample in zip(rows, samples, strict=True)}
            for index, (_, row, position) in zip(indices.tolist(), locations[indices].tolist(), strict=True):
                outputs.setdefault(keys[index], outputs_by_row[row][position])
            Progress.moved()
        return outputs

    def _locate(self, spec: ShardSpec, keys: np.ndarray) -> np.ndarray:
        """Returns the `LOCATION` of each of a shard's keys.

        An earlier shard of the same name and keys is preferred, so that the new one has its bytes and can be linked.
        The table may point to an equal input in another shard, whose output can differ in its last digit.
        """
        for number, source in enumerate(self.sources):
            names = [shard.name for shard in source.split.shards]
            if spec.name not in names:
                continue
            index = names.index(spec.name)
            first_row = sum(shard.samples for shard in source.split.shards[:index])
            last_row = first_row + source.split.shards[index].samples

            with suppress(*_UNREADABLE):
                shard_keys = _keys_of_rows(source.keys(), first_row, last_row)
                is_same = np.array_equal(shard_keys["key"], keys)
                if is_same and (self.is_intact.get((number, index)) or self._check_shard((number, index))):
                    return locations_in(number, shard_keys)
        return self.table.find(keys)

    @cached_property
    def _other_forms(self) -> dict[int, Callable[[Sample], Sequence[Any]]]:
        """What reads the outputs from a sample, for each source that has another form than today's."""
        readers: dict[int, Callable[[Sample], Sequence[Any]]] = {}
        for number, source in enumerate(self.sources):
            if source.is_of_other_form and source.column:
                earlier_outputs = self.column.earlier_outputs(source.column, self.ranks.device)
                if not earlier_outputs:
                    raise UserError(f"A model changed while {self.writer.folder} was written. Run the command again.")
                readers[number] = earlier_outputs.outputs
        return readers

    def _keys_of(self, work: ShardWork) -> list[list[bytes]]:
        preprocessor = self._reusing_preprocessor(work)
        return preprocessor.hashed_keys(preprocessor.inputs(work.records), self.identity) if work.records else []

    def _reusing_preprocessor(self, work: ShardWork) -> ReusingPreprocessor[Any, Any]:
        if isinstance(work.preprocessor, ReusingPreprocessor):
            return work.preprocessor
        manifests = self.built.manifests
        assets = [manifests[self.built.holder_of(name)].asset_checksums() for name in self.column.needs_assets_of]
        return _WholeRecords(work.preprocessor, context=digests.of_values([work.spec.split, assets]))

    def totals_of_all_ranks(self) -> Counter[str]:
        """Returns how many outputs were "reused" and "computed". Every rank must call it."""
        return sum(self.ranks.gather(self.totals), Counter[str]())


def _keys_of_rows(stored_keys: np.ndarray, first_row: int, last_row: int) -> np.ndarray:
    """Returns the keys of the samples from `first_row` up to `last_row`. It reads only those from a mapped file."""
    # `np.searchsorted` would first copy the whole field.
    rows = stored_keys["row"]
    return stored_keys[bisect_left(rows, first_row) : bisect_left(rows, last_row)]


@dataclass(frozen=True)
class _WholeRecords(ReusingPreprocessor[Record, Sample | None]):
    """Lets a plain preprocessor's work be reused: its input is a whole record, and its output a whole sample."""

    preprocessor: Preprocessor
    context: str
    """A digest of the split's name and of the assets, since the preprocessor was made for those."""

    def inputs(self, records: Sequence[Record]) -> list[list[Record]]:
        return [[record] for record in records]

    def key(self, teacher_input: Record) -> object:
        return [self.context, teacher_input]

    def compute(self, inputs: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return self.preprocessor.process(inputs, counts)

    def samples(
        self, records: Sequence[Record], outputs: Sequence[Sequence[Sample | None]], counts: Counter[str]
    ) -> list[Sample | None]:
        return [record_outputs[0] for record_outputs in outputs]

    def outputs(self, sample: Sample) -> list[Sample | None]:
        return [sample]
