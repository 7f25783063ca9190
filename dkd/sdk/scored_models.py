"""What a task says about the models in the table that ends a run: its teacher, and each model's size and runtime."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.models.model_files import without_second_copy
from dkd.sdk.predictor import Predictor

_PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".bin", ".pt", ".pth", ".npz")
"""The endings of files of weights, in the order in which they count where a folder has several formats."""


@dataclass(frozen=True)
class ModelInfo:
    """A model's size, and what runs it. Give a `Predictor` one as its attribute `info`. None stands for unknown."""

    parameters: int | None = None
    bytes: int | None = None
    """The size of the model's weights on disk."""
    runtime: str | None = None
    """The library that runs the model, with its precision, such as "PyTorch fp32" or "CTranslate2 int8"."""

    @classmethod
    def of(cls, network: torch.nn.Module, name: str | Path | None = None) -> "ModelInfo":
        """Describes a PyTorch model that was loaded from `name`, which is a hub name or a folder."""
        elements_by_dtype: dict[torch.dtype, int] = {}
        for parameter in network.parameters():
            elements_by_dtype[parameter.dtype] = elements_by_dtype.get(parameter.dtype, 0) + parameter.numel()

        runtime = "PyTorch"
        if elements_by_dtype:
            dtype = max(elements_by_dtype, key=elements_by_dtype.__getitem__)
            runtime += " " + _PRECISION_NAMES.get(dtype, str(dtype).removeprefix("torch."))
        return cls(sum(elements_by_dtype.values()), cls.bytes_on_disk(name) if name else None, runtime)

    @staticmethod
    def bytes_on_disk(name: str | Path) -> int | None:
        """Returns the size of the weights of a hub model, a folder or a file. Copies in other formats do not count."""
        path = Path(name)
        if path.is_file():
            return path.stat().st_size
        if not path.is_dir():
            try:
                path = hub.Model(str(name), needs_tokenizer=False).locate()
            except hub.NotDownloaded:
                return None

        # Subfolders count only if the folder itself has no weights, since they often hold converted copies.
        for find in (path.glob, path.rglob):
            for suffix in _WEIGHT_SUFFIXES:
                files = list(find(f"*{suffix}"))
                if files:
                    counted_names = set(without_second_copy([file.name for file in files]))
                    return sum(file.stat().st_size for file in files if file.name in counted_names)
        return None


class ScoredTeacher(ABC):
    """A teacher that can do the student's task, so that the task's metrics can score it.

    The cache job stores its predictions for the scored splits in columns of their own, and times it. The predictions
    have the form of the student's, and must come back from JSON unchanged. Making one must read no file.
    """

    name: str
    """The teacher's name in the table."""
    max_records: int | None = None
    """A bound on the records that it predicts in one split, beside `cache.teacher_records`, for a costly teacher."""
    shares_loaded_teacher: bool = False
    """Whether `load` uses `load_once`, and so may get the teacher of the column before. Otherwise that is freed."""
    is_remote: bool = False
    """Whether it runs on a server. It is then not timed, since its speed says nothing beside the student's."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the recipe keys that shape a prediction, such as the beam's width, with their values."""

    @abstractmethod
    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the teacher's models and files, as `Column.sources` does."""

    @abstractmethod
    def load(self, assets: Mapping[str, Path], device: torch.device) -> Predictor:
        """Loads the teacher. Its predictor is timed, so it must really run the teacher on every record."""

    def fields(self, split: str) -> Mapping[str, Sequence[str]] | None:
        """Returns the columns and arrays of the records that it reads. None gives the student's `evaluation_fields`."""
        return None

    def input_sources(self, split: str, *, required: bool) -> dict[str, Source]:
        """Returns any files that the teacher reads for a split's records, and that no column holds.

        `key` must then cover a record's own files too.
        """
        return {}

    def separate(self, record: Record) -> list[Record]:
        """Returns one or more records that each hold one of this record's examples, such as an image's questions.

        Each is then keyed and predicted by itself, so an edit of one costs none of the others.
        """
        return [record]

    def combine(self, predictions: Sequence[Any]) -> Any:
        """Returns a record's prediction, given those of the several records that `separate` made of it."""
        raise NotImplementedError(f"{type(self).__name__} separates records, so it needs `combine` too.")

    def key(self, record: Record) -> object:
        """Returns the part of a record that decides its prediction. Records with equal keys are predicted once."""
        return record

    def stored_prediction(self, record: Record) -> Any:
        """Returns the teacher's prediction if the record's `fields` hold it already, and otherwise None."""
        return None


@dataclass(frozen=True)
class UnscoredTeacher:
    """A teacher that cannot do the student's task, such as a text encoder that teaches a translator."""

    name: str
    reason: str
    """A whole sentence for the table, such as "It is a text encoder, which cannot translate."."""
