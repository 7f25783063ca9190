"""Where a recipe's cache is, and which columns it has there.

Translation and `Method` caches were once a single folder, with the training columns and the other splits together.
Such a folder is read, finished and repaired as one column, which stands in for those that it holds.
"""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dkd.cache.fingerprint import settings_of
from dkd.cache.format import FingerprintInputs, stored_inputs
from dkd.cache.remote import Remote
from dkd.config.recipe import Recipe
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.data import DataSpec, Record
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.task import Task
from dkd.sdk.teacher import Assets, Column, Preprocessor, RecordsColumn, Sample, SplitStats

_SCORED_KEYS = ("data.validation", "data.test")


def cache_folder(task: Task[Any]) -> Path:
    """A cache keeps the name that it was given, though its task has since gained a key, or columns."""
    spec = task.teacher_spec
    folder, columns = spec.folder(), spec.single_folder_columns()
    if task.recipe.cache.dir or folder.exists() or not columns:
        return folder
    found = {}
    for other in sorted(folder.parent.glob(f"{glob.escape(spec.cache_name()[0])}-??????")):
        with suppress(UserError, OSError, KeyError):  # It may be damaged, another task's or another user's.
            single = stored_inputs(other)
            column = SingleFolder(task.data_spec, columns, single) if single else columns[0]
            stored = single or stored_inputs(other / column.name)
            wanted = FingerprintInputs(settings=settings_of(column, task.recipe.cache), sources={})
            if stored and wanted.as_known_to(stored, column.optional_settings()).settings == stored.settings:
                found[other] = isinstance(column, SingleFolder) and column.scored == task.data_spec.splits.evaluated
    return max(found, key=found.__getitem__, default=folder)


def resolved_recipe(task: Task[Any]) -> Recipe:
    """With the places of its cache and its store written out."""
    cache = task.recipe.cache.model_copy(update={"dir": task.recipe.cache.url or cache_folder(task)})
    return task.recipe.model_copy(update={"cache": cache, "tracking": task.recipe.tracking.resolved()})


def columns_of(task: Task[Any]) -> list[Column]:
    columns, together = task.teacher_spec.columns(), task.teacher_spec.single_folder_columns()
    url = task.recipe.cache.url
    remote = Remote(url).find_manifest() if url and together else None
    stored = remote.ingredients if remote else together and not url and stored_inputs(cache_folder(task))
    if not stored:
        return columns
    if not stored.settings.keys() >= set(_SCORED_KEYS):
        raise UserError(f"{(url and Remote(url)) or cache_folder(task)} is another kind of cache. Check cache.dir.")
    single, names = SingleFolder(task.data_spec, together, stored), {column.name for column in together}
    held = [c for c in columns if c.name in names or (isinstance(c, RecordsColumn) and single.holds(c.split))]
    return [single, *(column for column in columns if column not in held)]


@dataclass
class SingleFolder(Column):
    """It keeps the validation and test sets that it was made with, whatever the recipe's are now."""

    data: DataSpec
    columns: Sequence[Column]
    stored: FingerprintInputs

    def __post_init__(self) -> None:
        validation, tests = (self.stored.settings[key] for key in _SCORED_KEYS)
        self.scored = list(dict.fromkeys([validation, *tests]))

    def holds(self, split: str) -> bool:
        if split not in self.scored:
            return False
        now, then = self.data.sources(split, required=False), self.stored.sources
        return all(key in then and now[key].digest in (None, then[key].digest) for key in now)

    def settings(self) -> dict[str, Any]:
        own = {key: value for column in self.columns for key, value in column.settings().items()}
        return own | {key: self.stored.settings[key] for key in _SCORED_KEYS}

    def optional_settings(self) -> set[str]:
        return self.columns[0].optional_settings()

    def format_version(self) -> int:
        return self.columns[0].format_version()

    def sources(self, *, required: bool) -> dict[str, Source]:
        of_scored = {k: v for k, v in self.stored.sources.items() if {k, k.rpartition(".")[0]} & set(self.scored)}
        return of_scored | self.columns[0].sources(required=required)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        if changed := [split for split in self.scored if not self.holds(split)]:
            raise UserError(f"The cache cannot be repaired, since its split {changed[0]} has changed. {self.remedy}")
        train = self.data.splits.train
        each = [column.scan(self._shared(assets))[train] for column in self.columns]
        members, payload = 1 + sum(one.members - 1 for one in each), sum(one.payload_bytes for one in each)
        scored = {split: RecordsColumn(self.data, split).scan(assets)[split] for split in self.scored}
        return {train: SplitStats(each[0].records, members, payload), **scored}

    def read(self, split: str) -> Iterator[Record]:
        return self.data.read(split)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        if split in self.scored:
            return RecordsColumn(self.data, split)
        return _Chain([column.preprocessor(split, self._shared(assets), device) for column in self.columns])

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return self.columns[0].find_fault(stored)

    def _shared(self, assets: Assets) -> Assets:
        return {column.name: assets[self.name] for column in self.columns}


@dataclass(frozen=True)
class _Chain(Preprocessor):
    steps: list[Preprocessor]

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        samples = self.steps[0].process(records, counts)
        kept = list(filter(None, samples))
        for step in self.steps[1:] if kept else ():
            processed = step.process([one.record for one in kept], counts)
            for sample, more in zip(kept, filter(None, processed), strict=True):
                sample.record.update(more.record)
                sample.arrays.update(more.arrays)
        return samples
