"""Opens the caches of earlier releases, so that the other modules know only today's format.

The upgrade happens in memory. A cache may be read-only, behind a URL or in use by an earlier release, and a run is
bound to its cache's fingerprint, so nothing stored is ever converted. Earlier caches differ in three ways:

- Their fingerprints lack the settings and sources that were added since, and digested models in another way.
  `as_stored` puts what a recipe wants in those terms.
- Translation and `Method` caches were once a single folder, with the training columns and the scored splits together.
  `SingleFolder` is a column that stands in for all that such a folder holds, and is read, finished and repaired as one.
- Today's code may make other assets or samples from the same corpus. `must_keep_assets` and `refuse_changed_lengths`
  keep a repair from mixing the two.

What an earlier release stored wrongly cannot be upgraded. `faults.py` looks for that.
"""

import glob
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.cache.fingerprint import settings_of
from dkd.cache.format import (
    ASSETS,
    MANIFEST,
    REVISION,
    FingerprintInputs,
    Manifest,
    Split,
    index_name,
    shard_index_path,
    stored_inputs,
)
from dkd.cache.inspection import is_intact
from dkd.cache.remote import Remote
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.data import DataSpec, Record
from dkd.sdk.models import hub
from dkd.sdk.stored_column import Fault, StoredColumn
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets, Column, Preprocessor, RecordsColumn, Sample, SplitStats

_VALIDATION_KEY = "data.validation"
_TEST_KEY = "data.test"
_RESTORE_ADVICE = "Restore it from a copy, or set cache.dir to a new folder."


# Fingerprints


def as_stored(wanted: FingerprintInputs, stored: FingerprintInputs, column: Column) -> FingerprintInputs:
    """Returns `wanted` as the release that wrote `stored` would have computed it, so the two can be compared."""
    # A column may have to read its corpus to tell which keys are optional, so it is asked only if one is lacking.
    has_every_key = wanted.settings.keys() <= stored.settings.keys() and wanted.sources.keys() <= stored.sources.keys()
    wanted = _without_later_keys(wanted, stored, set() if has_every_key else column.optional_settings())

    changed_keys = []
    for key, source in wanted.sources.items():
        if key in stored.sources and not source.is_absent and source.digest != stored.sources[key].digest:
            changed_keys.append(key)

    # Revision 0 digested models in another way, so a model that seems to have changed may be the same.
    if changed_keys and stored.revision == 0:
        with hub.earlier_digests():
            earlier_sources = column.sources(required=False)
        for key in changed_keys:
            if key in earlier_sources and earlier_sources[key].digest == stored.sources[key].digest:
                wanted.sources[key] = earlier_sources[key]
    return wanted


def _without_later_keys(
    wanted: FingerprintInputs, stored: FingerprintInputs, optional_keys: Container[str]
) -> FingerprintInputs:
    """Returns `wanted` with the version and revision of `stored`, and without the optional keys that `stored` lacks.

    A source that is not on this machine counts as optional too, since it may not even apply.
    """
    settings = {}
    for key, value in wanted.settings.items():
        if key in stored.settings or key not in optional_keys:
            settings[key] = value

    sources = {}
    for key, source in wanted.sources.items():
        is_optional = source.is_absent or (stored.format_version == 1 and key in optional_keys)
        if key in stored.sources or not is_optional:
            sources[key] = source
    return stored.model_copy(update={"settings": settings, "sources": sources})


# Folders


def find_earlier_folder(task: Task[Any], usual_folder: Path) -> Path | None:
    """Returns the cache that an earlier release made for this recipe, under another name than `usual_folder`.

    A cache's name ends in a digest of its settings, which changed when its task gained a key, or columns. Of several
    such caches, a single folder with the recipe's scored splits is preferred.
    """
    columns = task.teacher_spec.single_folder_columns()
    if not columns:
        return None

    name, _ = task.teacher_spec.cache_name()
    first_match = None
    for folder in sorted(usual_folder.parent.glob(f"{glob.escape(name)}-??????")):
        with suppress(UserError, OSError, KeyError):  # It may be damaged, another task's or another user's.
            # Only a single folder has inputs stored at its root. Any other cache is judged by its first column.
            root_inputs = stored_inputs(folder)
            column = SingleFolder(task.data_spec, columns, root_inputs) if root_inputs else columns[0]
            stored = root_inputs or stored_inputs(folder / column.name)
            if not stored:
                continue

            wanted = FingerprintInputs(settings=settings_of(column, task.recipe.cache), sources={})
            if _without_later_keys(wanted, stored, column.optional_settings()).settings != stored.settings:
                continue
            if isinstance(column, SingleFolder) and column.scored_splits == task.data_spec.splits.evaluated:
                return folder
            first_match = first_match or folder
    return first_match


def with_single_folder(task: Task[Any], columns: list[Column], location: Path | Remote) -> list[Column]:
    """Returns the recipe's `columns`, with a `SingleFolder` in place of the columns in the cache's root folder."""
    training_columns = task.teacher_spec.single_folder_columns()
    stored = _inputs_at(location) if training_columns else None
    if not stored:
        return columns
    if not is_single_folder(stored):
        raise UserError(f"{location} is another kind of cache. Check cache.dir.")

    single_folder = SingleFolder(task.data_spec, training_columns, stored)
    other_columns = [column for column in columns if not single_folder.replaces(column)]
    if task.recipe.cache.pinned:
        # A scored split that has been edited is taken from the single folder, unless it has a column of its own.
        held_names = {RecordsColumn.name_for(split) for split in single_folder.scored_splits}
        other_columns = [
            column for column in other_columns if column.name not in held_names or _inputs_at(location / column.name)
        ]
    return [single_folder, *other_columns]


def is_single_folder(stored: FingerprintInputs) -> bool:
    """Returns whether a column is a whole cache of an earlier release. Only those list their scored splits' names."""
    return _VALIDATION_KEY in stored.settings and _TEST_KEY in stored.settings


def _inputs_at(location: Path | Remote) -> FingerprintInputs | None:
    """Returns what the column right at `location` was made from, or None if there is no such column."""
    if isinstance(location, Path):
        return stored_inputs(location)
    manifest = location.find_manifest()
    return manifest.ingredients if manifest else None


@dataclass
class SingleFolder(Column):
    """Stands in for the columns that an earlier release stored together, in the cache's root folder.

    The folder keeps the validation and test sets that it was made with, whatever the recipe's are now.
    """

    data: DataSpec
    training_columns: Sequence[Column]
    """The columns that it holds for the training split. The first reads the corpus, and the others need the first."""
    stored: FingerprintInputs
    """What the folder was made from."""

    def __post_init__(self) -> None:
        splits = [self.stored.settings[_VALIDATION_KEY], *self.stored.settings[_TEST_KEY]]
        self.scored_splits = list(dict.fromkeys(splits))

    def replaces(self, column: Column) -> bool:
        """Returns whether the folder holds what one of today's columns would."""
        if any(column.name == training_column.name for training_column in self.training_columns):
            return True
        return isinstance(column, RecordsColumn) and self._holds_current(column.split)

    def _holds_current(self, split: str) -> bool:
        """Returns whether the folder has this scored split, and the split's files have not changed since."""
        if split not in self.scored_splits:
            return False
        for key, source in self.data.sources(split, required=False).items():
            if key not in self.stored.sources:
                return False
            if not source.is_absent and source.digest != self.stored.sources[key].digest:
                return False
        return True

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for column in self.training_columns:
            settings |= column.settings()
        for key in (_VALIDATION_KEY, _TEST_KEY):
            settings[key] = self.stored.settings[key]
        return settings

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the training split's sources as they are now, and the scored splits' sources as they were stored."""
        scored_sources = {}
        for key, source in self.stored.sources.items():
            # A split's sources are named `SPLIT` or `SPLIT.SOMETHING`.
            if key in self.scored_splits or key.rpartition(".")[0] in self.scored_splits:
                scored_sources[key] = source
        return scored_sources | self.training_columns[0].sources(required=required)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Returns the size of each split. A training sample holds one JSON, and the arrays of all training columns."""
        for split in self.scored_splits:
            if not self._holds_current(split):
                raise UserError(f"The cache cannot be repaired, since its split {split} has changed. {self.remedy}")

        train_split = self.data.splits.train
        column_stats = [column.scan(self._shared_assets(assets))[train_split] for column in self.training_columns]
        array_count = sum(stats.members - 1 for stats in column_stats)  # One member of a sample is its JSON.
        payload_bytes = sum(stats.payload_bytes for stats in column_stats)

        stats_by_split = {train_split: SplitStats(column_stats[0].records, 1 + array_count, payload_bytes)}
        for split in self.scored_splits:
            stats_by_split[split] = RecordsColumn(self.data, split).scan(assets)[split]
        return stats_by_split

    def read(self, split: str) -> Iterator[Record]:
        return self.data.read(split)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        if split in self.scored_splits:
            return RecordsColumn(self.data, split)
        assets = self._shared_assets(assets)
        return _ChainedPreprocessor([column.preprocessor(split, assets, device) for column in self.training_columns])

    def optional_settings(self) -> set[str]:
        return self.training_columns[0].optional_settings()

    def format_version(self) -> int:
        return self.training_columns[0].format_version()

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return self.training_columns[0].find_fault(stored)

    def _shared_assets(self, assets: Assets) -> Assets:
        """Returns assets in which every training column has the root folder's one folder of assets."""
        return {column.name: assets[self.name] for column in self.training_columns}


@dataclass(frozen=True)
class _ChainedPreprocessor(Preprocessor):
    """Adds what each later preprocessor returns to the samples of the first."""

    preprocessors: list[Preprocessor]

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        samples = self.preprocessors[0].process(records, counts)
        kept_samples = [sample for sample in samples if sample]
        if not kept_samples:
            return samples

        for preprocessor in self.preprocessors[1:]:
            additions = preprocessor.process([sample.record for sample in kept_samples], counts)
            # Only the first preprocessor may leave a record out. If a later one returns None, the strict zip fails.
            for sample, addition in zip(kept_samples, filter(None, additions), strict=True):
                sample.record.update(addition.record)
                sample.arrays.update(addition.arrays)
        return samples


# Repairs


def must_keep_assets(column: Column, folder: Path, stored: FingerprintInputs, scanned_assets: Assets) -> bool:
    """Returns whether a folder with finished shards must keep its stored assets, and not take the newly scanned assets.

    The shards of an earlier format version fit only the tokenizer or the answer list that they were made with. Such a
    folder is refused if its stored assets are damaged, or if today's records would not line up with its shards.
    """
    if stored.format_version >= column.format_version():
        return False
    if not _has_whole_assets(folder):
        raise UserError(
            f"{folder / ASSETS} is damaged, and this dkd makes other assets than the one that wrote it. "
            + _RESTORE_ADVICE
        )
    if not column.can_finish_earlier_folder(scanned_assets):
        raise _cannot_repair_error(folder)
    return True


def _has_whole_assets(folder: Path) -> bool:
    """Returns whether the assets match the manifest. An unfinished column has none, so its assets need only exist."""
    if not (folder / MANIFEST).exists():
        return (folder / ASSETS).is_dir()
    checksums = Manifest.read(folder / MANIFEST).asset_checksums()
    return all(is_intact(folder / name, sha256) for name, sha256 in checksums.items())


def refuse_changed_lengths(folder: Path, stored: FingerprintInputs, split_name: str, split: Split) -> None:
    """Refuses to finish a repair that gave an earlier revision's samples other lengths than its index has.

    The columns that were made from this one would no longer line up with it.
    """
    if stored.revision >= REVISION:
        return
    try:
        earlier_index = np.load(folder / index_name(split_name), mmap_mode="r")
    except (OSError, ValueError, EOFError):  # Without a readable earlier index, there is nothing to compare with.
        return

    for shard_number, shard in enumerate(split.shards):
        new_index_path = shard_index_path(folder, shard.name)
        # Only a shard that the repair wrote again has new rows of the index.
        if new_index_path.exists():
            earlier_lengths = earlier_index["lengths"][earlier_index["shard"] == shard_number]
            if not np.array_equal(np.load(new_index_path)["lengths"], earlier_lengths):
                raise _cannot_repair_error(folder)


def _cannot_repair_error(folder: Path) -> UserError:
    return UserError(
        f"{folder} is from an earlier release, which made other samples of this corpus than dkd does now. So "
        f"it cannot be finished or repaired. {_RESTORE_ADVICE}"
    )
