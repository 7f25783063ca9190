"""Lets the cache job ask a teacher only about the inputs that no earlier cache has an output for.

An output is known by two things: the column's `teacher_identity`, and the key of its own input. So it is found again
wherever its record has moved to, and whatever else in the corpus has changed.
"""

import hashlib
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from dkd.sdk.data import Record
from dkd.sdk.teacher import Preprocessor, Sample

Input = TypeVar("Input")
Output = TypeVar("Output")

KEY_BYTES = 16


class ReusingPreprocessor(Preprocessor, Generic[Input, Output]):
    """A preprocessor that keeps its teacher's work apart from the cheap work around it.

    For each shard, the job takes the records' `inputs`, reads the `outputs` that earlier caches have for them, calls
    `compute` on the rest, and stores the `samples`. Load the teacher only in `compute`, which may never be called.
    """

    @abstractmethod
    def inputs(self, records: Sequence[Record]) -> Sequence[Sequence[Input]]:
        """Returns what the teacher is to be asked for each record: one input, several or none. It must be cheap."""

    def key(self, teacher_input: Input) -> object:
        """Returns all that decides this input's output, besides the column's `teacher_identity`.

        A key is made of what JSON holds, of bytes and of NumPy arrays. By default it is the input itself.
        """
        return teacher_input

    @abstractmethod
    def compute(self, inputs: Sequence[Input], counts: Counter[str]) -> Sequence[Output]:
        """Runs the teacher, and returns an output for each input. They are in the corpus's order, and all differ.

        What is added to `counts` here covers only these inputs. So count in `samples` whatever can be counted there.
        """

    @abstractmethod
    def samples(
        self, records: Sequence[Record], outputs: Sequence[Sequence[Output]], counts: Counter[str]
    ) -> list[Sample | None]:
        """Returns what `Preprocessor.process` does, given the output for each input of each record.

        Records with equal inputs share one output, so do not change it. A reused output has its stored type.
        """

    @abstractmethod
    def outputs(self, sample: Sample) -> Sequence[Output]:
        """Returns the outputs that a stored sample was made from, one for each input of its record."""

    def cost(self, teacher_input: Input) -> Mapping[str, int]:
        """Returns what one input will take, such as requests and tokens, for a column that `announces_cost`."""
        return {}

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        inputs = self.inputs(records)
        keys = self.hashed_keys(inputs, identity="")
        return self.complete(records, inputs, keys, known_outputs={}, counts=counts)

    def hashed_keys(self, inputs: Sequence[Sequence[Input]], identity: str) -> list[list[bytes]]:
        """Returns the digest of each input's key, under the digest of a teacher's identity."""
        return [[hash_key(identity, self.key(item)) for item in record_inputs] for record_inputs in inputs]

    def complete(
        self,
        records: Sequence[Record],
        inputs: Sequence[Sequence[Input]],
        keys: Sequence[Sequence[bytes]],
        known_outputs: Mapping[bytes, Output],
        counts: Counter[str],
    ) -> list[Sample | None]:
        """Computes the outputs that are not yet known, each once, and returns the records' samples."""
        new_inputs = inputs_by_key(inputs, keys, without=known_outputs)
        output_by_key = dict(known_outputs)
        if new_inputs:
            new_outputs = self.compute(list(new_inputs.values()), counts)
            output_by_key.update(zip(new_inputs, new_outputs, strict=True))

        outputs = [[output_by_key[key] for key in record_keys] for record_keys in keys]
        return self.samples(records, outputs, counts)


def inputs_by_key(
    inputs: Sequence[Sequence[Input]], keys: Sequence[Sequence[bytes]], without: Container[bytes] = ()
) -> dict[bytes, Input]:
    """Returns the records' distinct inputs under their keys, in order, apart from those whose keys are in `without`."""
    distinct_inputs: dict[bytes, Input] = {}
    for record_inputs, record_keys in zip(inputs, keys, strict=True):
        for item, key in zip(record_inputs, record_keys, strict=True):
            if key not in without:
                distinct_inputs.setdefault(key, item)
    return distinct_inputs


def hash_key(identity: str, key: object) -> bytes:
    """Returns the digest by which an output is stored and found. Stored caches hold these, so it must not change."""
    text = identity + _KEY_ENCODER.encode(key)
    return hashlib.blake2b(text.encode(), digest_size=KEY_BYTES).digest()


def _describe_binary(value: Any) -> object:
    """Returns a stand-in that JSON can hold for bytes or an array in a key."""
    if isinstance(value, bytes):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, np.ndarray | np.generic):
        return {"array": [value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]}
    raise TypeError(f"A key cannot hold a {type(value).__name__}.")


# A dictionary's entries stay in their order, since a teacher may read them in that order.
_KEY_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_describe_binary)
