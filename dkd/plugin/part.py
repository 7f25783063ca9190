"""A method's cache: its records, with the teacher's outputs for those of the training split."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd import digests, hub
from dkd.errors import UserError
from dkd.plugin.files import OWN, Files
from dkd.plugin.method import Data, Method, Teacher
from dkd.plugin.named_files import digest_of_named_files
from dkd.progress import Progress
from dkd.recipe import flatten
from dkd.rows import read_rows
from dkd.task import Annotator, Assets, Copier, Part, Record, Sample, Source, Splits, Survey

WIDTHS, _NAMED_FILES = "widths.json", "the files that the training rows name"
_FIRST_KEYS = frozenset({"data.train", "data.validation", "data.test", "teacher.batch_size"})
"""Those of dkd's own keys that every fingerprint has. Never add to them: a later key counts only where it is set."""


@dataclass
class Taught(Part):
    runs_teacher = True

    method: Method[Any]
    splits: Splits

    def settings(self) -> dict[str, Any]:
        values = self.method.recipe.flat()
        defaults = flatten({"data": Data().flat(), "teacher": Teacher(model="any").flat()})
        unset = {key for key, value in defaults.items() if values.get(key) == value} - _FIRST_KEYS
        ignored = {"data.root", "teacher.model", *unset}
        keys = [key for key in values if key.startswith(("data.", "teacher.")) and key not in ignored]
        return {key: values[key] for key in ["task", *keys]} | {"the task's version": self.method.version}

    def optional_settings(self) -> set[str]:
        """Only a cache can tell which keys the method's own package had when it was made."""
        return self.method.recipe.keys_at_default() | {_NAMED_FILES}

    def format_version(self) -> int:
        """Version 1 did not know the files that its rows name."""
        return 2 if self._named_files() else 1

    def _named_files(self) -> str | None:
        files, data = Files(self.method), self.method.recipe.data
        if not files.found(self.splits.train):
            return None
        # A method's own key may name a folder of images outside data.root.
        places = (Path(value) for _, value in data if isinstance(value, Path) or (type(value) is str and "/" in value))
        rows = (row for row, _ in read_rows(files.path(self.splits.train)))
        return digest_of_named_files(rows, [place for place in places if place.is_dir()])

    def sources(self, *, required: bool) -> dict[str, Source]:
        files, splits = Files(self.method), [self.splits.train, *self.splits.evaluated]
        is_here = required or any(map(files.found, splits))
        found = {split: Source(digests.remembered(files.path(split)) if is_here else None) for split in splits}
        if (named := self._named_files()) or not required:  # Only a cache can tell whether absent ones had a part.
            found[_NAMED_FILES] = Source(named)
        return found | {
            "teacher.model": hub.source(self.method.recipe.teacher.model, required=required, tokenizer=False)
        }

    def survey(self, assets: Assets) -> dict[str, Survey]:
        """The teacher's outputs for the first records stand for all."""
        sizes = {split: self._size(split) for split in (self.splits.train, *self.splits.evaluated)}
        first = list(islice(self.read(self.splits.train), self.method.recipe.teacher.batch_size))
        outputs = _Teacher(self.method, torch.device("cpu")).outputs(first, Counter())
        widths = {name: array.shape[-1] if array.ndim else 1 for name, array in outputs[0].items()}
        (assets[self.name] / WIDTHS).write_text(json.dumps(widths))
        a_float, arrays = (
            np.dtype(self.method.recipe.cache.dtype).itemsize,
            (a for one in outputs for a in one.values()),
        )
        each = sum(one.size * a_float if one.dtype.kind == "f" else one.nbytes for one in arrays) // len(outputs)
        records, text = sizes[self.splits.train]
        surveys = {split: Survey(number, 1, size) for split, (number, size) in sizes.items()}
        return surveys | {self.splits.train: Survey(records, 1 + len(widths), text + records * each)}

    def _size(self, split: str) -> tuple[int, int]:
        """Its records, and their bytes."""
        sizes = np.fromiter((len(json.dumps(record)) for record in self.read(split)), np.int32)
        return len(sizes), int(sizes.sum())

    def read(self, split: str) -> Iterator[Record]:
        return Files(self.method).records(split)

    def annotator(self, split: str, assets: Assets, device: torch.device) -> Annotator:
        return _Teacher(self.method, device) if split == self.splits.train else Copier()


def _as_array(output: torch.Tensor) -> np.ndarray:
    """The cache narrows floats to `cache.dtype`, and keeps any other kind exactly."""
    return (output.float() if output.is_floating_point() else output).cpu().numpy()


class _Teacher(Annotator):
    def __init__(self, method: Method[Any], device: torch.device) -> None:
        self.method, self.teacher = method, method.teacher().to(device).eval()

    @torch.inference_mode()
    def outputs(self, records: Sequence[Record], counts: Counter[str]) -> list[dict[str, np.ndarray]]:
        taught = self.method.teach(self.teacher, [record[OWN] for record in records], counts)
        if odd := [name for name in taught[0] if not (name.isidentifier() and name == name.lower())]:
            raise UserError(f"`teach` names an output {odd[0]!r}. A shard takes lower-case letters, digits and _.")
        return [{name: _as_array(value) for name, value in one.items()} for one in taught]

    def annotate(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        size, outputs = self.method.recipe.teacher.batch_size, []
        for start in range(0, len(records), size):
            outputs += self.outputs(records[start : start + size], counts)
            Progress.moved()
        return [Sample(one, arrays, (1,)) for one, arrays in zip(records, outputs, strict=True)]
