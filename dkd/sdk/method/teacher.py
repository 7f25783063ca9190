"""A method's own columns: the training records with the teacher's outputs, and their numbers of tokens."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.history import EarlierOutputs
from dkd.sdk.method.data import RECORD_KEY, MethodData
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.method.named_files import FileFinder, digest_of_files, digest_of_named_files
from dkd.sdk.method.recipe import Teacher
from dkd.sdk.method.teaching import FILES_KEY, Arrays, StoredTeacherOutputs, TeacherRunner
from dkd.sdk.models import hub
from dkd.sdk.stored_column import Fault, StoredColumn
from dkd.sdk.teacher import Assets, Column, Preprocessor, RecordsColumn, Sample, SplitStats

TEACHER_COLUMN = "teacher"
WIDTHS_FILE = "widths.json"
"""The asset that maps each of the teacher's outputs to the size of its last dimension."""
_NAMED_FILES = "the files that the training rows name"
_ALWAYS_FINGERPRINTED = frozenset({"batch_size"})
"""The keys of dkd's own `teacher` section that are in a fingerprint even at their defaults.

Never add to them, or existing caches would become stale. A key that is added later counts only where it is set.
"""
_KEYS_THAT_SHAPE_NO_OUTPUT = frozenset(
    {"data.train", "data.validation", "data.test", "teacher.batch_size", "cache.dtype", "cache.shard_size"}
)
"""These are in a stored column's settings, but a record's outputs are the same whatever they are."""


@dataclass
class TeacherColumn(Column):
    """Stores each training record with the outputs that `teach` returns for it."""

    title = "The teacher's outputs"
    unit = "examples"
    name = TEACHER_COLUMN
    is_reusable = True

    method: Hooks
    data: MethodData

    def __post_init__(self) -> None:
        self.dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in self.method.output_types.items()}
        if "bfloat16" in self.dtypes.values():
            raise UserError("`output_types` has bfloat16, which NumPy cannot store. Use float16 or float32.")

    def settings(self) -> dict[str, Any]:
        settings = self.data.settings() | {"data.train": self.data.splits.train}

        # `model` has no default, so a placeholder is needed to build the section and read its other defaults.
        built_in_defaults = Teacher(model="any").flat()
        for key, value in self.method.recipe.teacher.flat().items():
            if key == "model":
                continue  # The model counts by its content, in `sources`.
            is_at_default = key in built_in_defaults and value == built_in_defaults[key]
            if key in _ALWAYS_FINGERPRINTED or not is_at_default:
                settings[f"teacher.{key}"] = value

        if self.dtypes:
            settings["the output types"] = dict(self.dtypes)
        return settings

    def output_settings(self) -> dict[str, Any]:
        """Returns those of the `settings` that shape what the teacher gives for a record."""
        return _shaping_outputs(self.settings())

    def optional_settings(self) -> set[str]:
        """Returns the keys that a stored column may lack.

        The method's package may have gained a key after the cache was made, so every key at its default is among them.
        So is the digest of the files that the rows name, which version 1 of the column did not have.
        """
        return self.method.recipe.keys_at_default() | {_NAMED_FILES}

    def format_version(self) -> int:
        """Returns 2 if the rows name files, since version 1 left those files out of the fingerprint."""
        return 2 if self.digest_of_input_files(self.data.splits.train) else 1

    def sources(self, *, required: bool) -> dict[str, Source]:
        sources = self.data.sources(self.data.splits.train, required=required)

        has_corpus = all(source.digest for source in sources.values())
        files_digest = self.digest_of_input_files(self.data.splits.train) if has_corpus else None
        # A source with no digest is taken from the cache's manifest, which knows whether the rows named any files.
        if files_digest or not required:
            sources[_NAMED_FILES] = Source(files_digest)

        sources["teacher.model"] = self.teacher_source(required=required)
        return sources

    def teacher_source(self, *, required: bool) -> Source:
        return hub.source(self.method.recipe.teacher.model, required=required, tokenizer=False, other_files=True)

    def teacher_identity(self, device: torch.device) -> object:
        return [self.name, self.output_settings(), self.teacher_source(required=True).digest]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        """Accepts a column of the same teacher from before keys were stored, or before the method gained a setting."""
        # Format 1 had the column in the cache's root folder. No column holds the files that its rows named.
        if stored.name not in (self.name, "") or _NAMED_FILES in stored.sources:
            return None

        stored_settings = _shaping_outputs(stored.settings)
        settings = self.output_settings()
        for key in self.optional_settings() - stored_settings.keys():
            settings.pop(key, None)
        if settings != stored_settings or "teacher.model" not in stored.sources:
            return None

        teacher_digests = hub.digests_across_releases(lambda: self.teacher_source(required=True).digest)
        return StoredTeacherOutputs(stored) if stored.sources["teacher.model"].digest in teacher_digests else None

    def digest_of_input_files(self, split: str) -> str | None:
        """Returns a digest of the files that the teacher reads for a split's rows, or None if there are none."""
        if self._declares_its_files:
            records = self.data.read(split)
            return digest_of_files(path for record in records for path in self._declared_files(record))
        rows = (row for row, _ in self.data.rows(split))
        return digest_of_named_files(rows, self._data_folders())

    @property
    def _declares_its_files(self) -> bool:
        return type(self.method).input_files is not Hooks.input_files

    def _declared_files(self, record: Record) -> list[Path]:
        return [Path(path) for path in self.method.input_files(record[RECORD_KEY]) or ()]

    def _data_folders(self) -> list[Path]:
        """Returns the corpus's folder, and any other that a `data.*` key of the method's own names, as for images."""
        folders = []
        for _, value in self.method.recipe.data:
            is_path = isinstance(value, Path) or (isinstance(value, str) and "/" in value)
            if is_path and Path(value).is_dir():
                folders.append(Path(value))
        # A Hub data set's folder is not among the recipe's values.
        if self.data.folder.path and self.data.folder.path not in folders:
            folders.append(self.data.folder.path)
        return folders

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Counts the training records, and learns the widths and sizes of the teacher's outputs from a few."""
        self.data.check_evaluated()
        self.data.save_corpus_sizes(assets[self.name])
        split = self.data.splits.train
        record_sizes = np.fromiter((len(json.dumps(record)) for record in self.data.read(split)), np.int64)

        outputs = self._some_outputs()
        # An output's width is the size of its last dimension. A scalar counts as 1.
        widths = {name: array.shape[-1] if array.ndim else 1 for name, array in outputs[0].items()}
        (assets[self.name] / WIDTHS_FILE).write_text(json.dumps(widths))

        output_bytes_per_record = sum(self._stored_bytes(arrays) for arrays in outputs) // len(outputs)
        payload_bytes = int(record_sizes.sum()) + len(record_sizes) * output_bytes_per_record
        # A sample's members are its JSON record, and one array for each output.
        return {split: SplitStats(records=len(record_sizes), members=1 + len(widths), payload_bytes=payload_bytes)}

    def _some_outputs(self) -> list[Arrays]:
        """Returns one batch of the teacher's outputs. The teacher runs only if no earlier column has any."""
        batch_size = self.method.recipe.teacher.batch_size
        for stored in self.earlier_columns:
            split = stored.settings["data.train"]
            names = stored.splits[split]
            with suppress(UserError):  # The first shard is damaged.
                records = islice(stored.records(split, names), batch_size)
                return [{name: record[name] for name in names} for record in records]

        first_batch = list(islice(self.data.read(self.data.splits.train), batch_size))
        return self._runner.compute(first_batch, Counter())

    def _stored_bytes(self, arrays: Arrays) -> int:
        """Returns the bytes that one record's outputs take in a shard, once each is cast to its stored type."""
        total = 0
        for name, array in arrays.items():
            default_dtype = self.method.recipe.cache.dtype if array.dtype.kind == "f" else array.dtype
            dtype = np.dtype(self.dtypes.get(name, default_dtype))
            total += array.size * dtype.itemsize
        return total

    def read(self, split: str) -> Iterator[Record]:
        """Streams the records, each with the files that the teacher may read for it."""
        if self._declares_its_files:
            for record in self.data.read(split):
                yield record | {FILES_KEY: [path for path in self._declared_files(record) if path.is_file()]}
            return

        finder = FileFinder(self._data_folders())
        for (row, _), record in zip(self.data.rows(split), self.data.read(split), strict=True):
            # The method's `record` may turn a cell into a path, or a path into something else.
            named_files = finder.files_named_in([row, record[RECORD_KEY]])
            yield record | {FILES_KEY: list(dict.fromkeys(path for path, _ in named_files))}

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return self.data.find_fault(self.data.splits.train, stored)

    @cached_property
    def _runner(self) -> TeacherRunner:
        return TeacherRunner(self.method)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self._runner


def _shaping_outputs(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _KEYS_THAT_SHAPE_NO_OUTPUT}


@dataclass
class TokensColumn(Column, Preprocessor):
    """Stores each training example's number of tokens.

    That number depends on the student. It has a separate column, so a new student does not rerun the teacher.
    """

    title = "Token counts"
    unit = "examples"
    needs = MappingProxyType({TEACHER_COLUMN: ()})
    is_cheap = True
    remedy = RecordsColumn.remedy

    method: Hooks
    data: MethodData

    def __post_init__(self) -> None:
        student_digest = digests.of_values([self.method.recipe.student.flat()])
        self.name = f"tokens-{student_digest[:6]}"

    def settings(self) -> dict[str, Any]:
        return {}

    def sources(self, *, required: bool) -> dict[str, Source]:
        model_name = self.method.recipe.student.model
        if not model_name:
            return {}
        return {"student.model": hub.source(model_name, required=required, tokenizer=False)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        split = self.data.splits.train
        record_count = sum(1 for _ in self.data.read(split))
        return {split: SplitStats(records=record_count, members=1, payload_bytes=0)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        token_counts = [int(self.method.count_tokens(record[RECORD_KEY])) for record in records]
        if any(count < 1 for count in token_counts):
            raise UserError("`count_tokens` gave an example no tokens. Leave such rows out of the training file.")
        return [Sample({}, lengths=(count,)) for count in token_counts]
