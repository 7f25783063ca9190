"""Runs a method's teacher on the records that no earlier cache has outputs for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.reporting.progress import Progress
from dkd.sdk.data import Record
from dkd.sdk.history import EarlierOutputs
from dkd.sdk.method.data import RECORD_KEY
from dkd.sdk.method.hooks import Hooks, Tensors
from dkd.sdk.models.loading import onto
from dkd.sdk.reuse import ReusingPreprocessor
from dkd.sdk.stored_column import StoredColumn
from dkd.sdk.teacher import Sample
from dkd.weights import placement

FILES_KEY = "files"
"""Under this key, a record that is on its way to the teacher has the paths of the files that it names."""

Arrays = dict[str, np.ndarray]
"""What `teach` returned for one record."""


@dataclass
class TeacherRunner(ReusingPreprocessor[Record, Arrays]):
    """Calls the method's `teach`. That may read all of a record and of its files, so those are an output's key."""

    method: Hooks

    def inputs(self, records: Sequence[Record]) -> list[list[Record]]:
        return [[record] for record in records]

    def key(self, teacher_input: Record) -> object:
        file_digests = [digests.cached_file_digest(path) for path in teacher_input.get(FILES_KEY, ())]
        return [teacher_input[RECORD_KEY], file_digests]

    def compute(self, inputs: Sequence[Record], counts: Counter[str]) -> list[Arrays]:
        batch_size = self.method.recipe.teacher.batch_size
        outputs = []
        for start in range(0, len(inputs), batch_size):
            outputs += self._teach(inputs[start : start + batch_size], counts)
            Progress.moved()
        return outputs

    def samples(
        self, records: Sequence[Record], outputs: Sequence[Sequence[Arrays]], counts: Counter[str]
    ) -> list[Sample | None]:
        # Each sample is one example. `TokensColumn` stores its number of tokens, if that is needed.
        return [
            Sample({RECORD_KEY: record[RECORD_KEY]}, arrays, lengths=(1,))
            for record, (arrays,) in zip(records, outputs, strict=True)
        ]

    def outputs(self, sample: Sample) -> list[Arrays]:
        return [sample.arrays]

    @cached_property
    def _teacher(self) -> torch.nn.Module:
        return load_teacher(self.method)

    def _teach(self, records: Sequence[Record], counts: Counter[str]) -> list[Arrays]:
        """Calls `teach`, checks the names of its outputs, and returns each record's outputs as NumPy arrays."""
        teacher = self._teacher  # It must load outside inference mode.
        with torch.inference_mode():
            teacher_outputs = self.method.teach(teacher, [record[RECORD_KEY] for record in records], counts)

        output_names = teacher_outputs[0].keys()
        for name in output_names:
            if not name.isidentifier() or name != name.lower():
                raise UserError(f"`teach` names an output {name!r}. A shard takes lower-case letters, digits and _.")
        unknown_names = self.method.output_types.keys() - output_names
        if unknown_names:
            raise UserError(f"`output_types` has {min(unknown_names)}, which `teach` does not give. Check its name.")

        return [_to_numpy(tensors) for tensors in teacher_outputs]


def load_teacher(method: Hooks) -> torch.nn.Module:
    """Loads a method's teacher onto the cache job's device, once for its outputs and its predictions."""
    device = placement.teacher_device()

    def load() -> torch.nn.Module:
        with onto(device):
            return placement.place(method.teacher(), device).eval()

    return placement.load_once(("the teacher of a method", id(method)), load)


def _to_numpy(tensors: Tensors) -> Arrays:
    arrays = {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.float()  # NumPy has no bfloat16.
        arrays[name] = tensor.cpu().numpy()
    return arrays


@dataclass
class StoredTeacherOutputs(EarlierOutputs):
    """Reads the outputs of a column whose records name no files, by the records that it stores."""

    stored: StoredColumn

    def keys(self, split: str) -> Iterator[list[object]]:
        if split != self.stored.settings["data.train"]:  # Format 1 had the scored splits in the same folder.
            return
        for record in self.stored.records(split):
            yield [[record[RECORD_KEY], []]]

    def outputs(self, sample: Sample) -> list[Arrays]:
        return [sample.arrays]
