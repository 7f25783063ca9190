"""A method's cache: the training records with the teacher's outputs, their tokens, and the other splits' records."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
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
from dkd.io.rows import read_rows
from dkd.reporting.progress import Progress
from dkd.sdk.data import Record
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.method.data import OWN, MethodData
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.method.named_files import digest_of_files, digest_of_named_files
from dkd.sdk.method.recipe import Teacher
from dkd.sdk.models import hub
from dkd.sdk.models.loading import onto
from dkd.sdk.teacher import Assets, Column, Preprocessor, RecordsColumn, Sample, SplitStats, TeacherSpec
from dkd.weights import placement

TEACHER, WIDTHS = "teacher", "widths.json"
_NAMED_FILES = "the files that the training rows name"
_FIRST_KEYS = frozenset({"batch_size"})
"""Those of dkd's own `teacher.*` keys that every fingerprint has. Never add to them: a later key counts only if set."""


class MethodTeacher(TeacherSpec):
    def __init__(self, method: Hooks, data: MethodData) -> None:
        self.method, self.recipe, self.data = method, method.recipe, data

    def columns(self) -> list[Column]:
        method = self.method
        tokens = [TokensColumn(method, self.data)] if method.token_terms or method.recipe.train.batch_tokens else []
        scored = [RecordsColumn(self.data, split) for split in self.data.splits.evaluated]
        return [TeacherColumn(method, self.data), *scored, *tokens]

    def single_folder_columns(self) -> list[Column]:
        return [TeacherColumn(self.method, self.data)]

    def cache_name(self) -> tuple[str, object]:
        recipe = self.method.recipe
        corpus = recipe.data.root.name if recipe.data.root else recipe.task
        return f"{corpus}-{Path(recipe.teacher.model).name}", TeacherColumn(self.method, self.data).settings()

    def models(self) -> list[hub.Model]:
        return [hub.Model(self.method.recipe.teacher.model, needs_tokenizer=False)]


@dataclass
class TeacherColumn(Column, Preprocessor):
    name = TEACHER

    method: Hooks
    data: MethodData

    def __post_init__(self) -> None:
        self.dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in self.method.output_types.items()}
        if "bfloat16" in self.dtypes.values():
            raise UserError("`output_types` has bfloat16, which NumPy cannot store. Use float16 or float32.")

    def settings(self) -> dict[str, Any]:
        values, defaults = self.method.recipe.teacher.flat(), Teacher(model="any").flat()
        unset = {key for key, value in defaults.items() if values[key] == value} - _FIRST_KEYS
        teacher = {f"teacher.{key}": value for key, value in values.items() if key not in {"model", *unset}}
        types = {"the output types": dict(self.dtypes)} if self.dtypes else {}
        return self.data.settings() | {"data.train": self.data.splits.train} | teacher | types

    def optional_settings(self) -> set[str]:
        """Only a cache can tell which keys the method's own package had when it was made."""
        return self.method.recipe.keys_at_default() | {_NAMED_FILES}

    def format_version(self) -> int:
        """Version 1 did not know the files that its rows name."""
        return 2 if self._named_files() else 1

    def sources(self, *, required: bool) -> dict[str, Source]:
        found = self.data.sources(self.data.splits.train, required=required)
        is_here = all(source.digest for source in found.values())
        if (named := self._named_files() if is_here else None) or not required:  # A cache knows whether it had any.
            found[_NAMED_FILES] = Source(named)
        model = hub.source(self.method.recipe.teacher.model, required=required, tokenizer=False, other_files=True)
        return found | {"teacher.model": model}

    def _named_files(self) -> str | None:
        split = self.data.splits.train
        if type(self.method).input_files is not Hooks.input_files:
            return digest_of_files(path for one in self.read(split) for path in self.method.input_files(one[OWN]) or ())
        rows = (row for row, _ in read_rows(self.data.path(split)))
        # A method's own key may name a folder of images outside data.root.
        values = (value for _, value in self.method.recipe.data)
        places = (Path(one) for one in values if isinstance(one, Path) or (isinstance(one, str) and "/" in one))
        return digest_of_named_files(rows, [place for place in places if place.is_dir()])

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """The teacher's outputs for the first batch stand for all."""
        self.data.check_evaluated()
        split, recipe = self.data.splits.train, self.method.recipe
        sizes = np.fromiter((len(json.dumps(record)) for record in self.read(split)), np.int64)
        outputs = self._outputs(list(islice(self.read(split), recipe.teacher.batch_size)), Counter())
        widths = {name: array.shape[-1] if array.ndim else 1 for name, array in outputs[0].items()}
        (assets[self.name] / WIDTHS).write_text(json.dumps(widths))

        def stored_bytes(name: str, array: np.ndarray) -> int:
            dtype = self.dtypes.get(name, recipe.cache.dtype if array.dtype.kind == "f" else array.dtype)
            return array.size * np.dtype(dtype).itemsize

        each = sum(stored_bytes(*named) for arrays in outputs for named in arrays.items()) // len(outputs)
        return {split: SplitStats(len(sizes), 1 + len(widths), int(sizes.sum()) + len(sizes) * each)}

    def read(self, split: str) -> Iterator[Record]:
        return self.data.read(split)

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return self.data.find_fault(self.data.splits.train, stored)

    @cached_property
    def _teacher(self) -> torch.nn.Module:
        with onto(device := placement.teachers_device()):
            return placement.place(self.method.teacher(), device).eval()

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        size, outputs = self.method.recipe.teacher.batch_size, []
        for start in range(0, len(records), size):
            outputs += self._outputs(records[start : start + size], counts)
            Progress.moved()
        return [Sample(one, arrays, (1,)) for one, arrays in zip(records, outputs, strict=True)]

    def _outputs(self, records: Sequence[Record], counts: Counter[str]) -> list[dict[str, np.ndarray]]:
        teacher = self._teacher
        with torch.inference_mode():
            taught = self.method.teach(teacher, [record[OWN] for record in records], counts)
        if odd := [name for name in taught[0] if not (name.isidentifier() and name == name.lower())]:
            raise UserError(f"`teach` names an output {odd[0]!r}. A shard takes lower-case letters, digits and _.")
        if absent := self.dtypes.keys() - taught[0].keys():
            raise UserError(f"`output_types` has {min(absent)}, which `teach` does not give. Check its name.")
        return [{name: _as_array(value) for name, value in one.items()} for one in taught]


def _as_array(output: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16."""
    return (output.float() if output.dtype == torch.bfloat16 else output).cpu().numpy()


@dataclass
class TokensColumn(Column, Preprocessor):
    """Each training example's number of tokens. It depends on the student, so it is apart from the teacher's work."""

    needs = MappingProxyType({TEACHER: ()})
    is_cheap, remedy = True, RecordsColumn.remedy

    method: Hooks
    data: MethodData

    def __post_init__(self) -> None:
        self.name = f"tokens-{digests.of_values([self.method.recipe.student.flat()])[:6]}"

    def settings(self) -> dict[str, Any]:
        return {}

    def sources(self, *, required: bool) -> dict[str, Source]:
        model = self.method.recipe.student.model
        return {"student.model": hub.source(model, required=required, tokenizer=False)} if model else {}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        return {self.data.splits.train: SplitStats(sum(1 for _ in self.data.read(self.data.splits.train)), 1, 0)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        tokens = [int(self.method.count_tokens(record[OWN])) for record in records]
        if min(tokens, default=1) < 1:
            raise UserError("`count_tokens` gave an example no tokens. Leave such rows out of the training file.")
        return [Sample({}, lengths=(count,)) for count in tokens]
