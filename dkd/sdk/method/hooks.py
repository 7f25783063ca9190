"""What the author of a `Method` writes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch

from dkd.errors import UserError
from dkd.sdk.data import Record
from dkd.sdk.method.recipe import Recipe

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Metric:
    """A score of the whole corpus, such as F1, Spearman's correlation or BLEU."""

    statistics: Callable[[Record, Any], Sequence[float]]
    """Some numbers for one record and its prediction."""
    reduce: Callable[[np.ndarray], float]
    """The score, from those numbers as examples × values."""
    higher_is_better: bool = True


class Hooks(ABC):
    recipe: Recipe
    metric: ClassVar[str]
    """The score that picks the best checkpoint: one of `corpus_metrics`, or else a name for 100 × the mean `grade`."""
    corpus_metrics: ClassVar[Mapping[str, Metric]] = MappingProxyType({})
    version: ClassVar[int] = 1
    """Raise it when `record`, `teach` or `count_tokens` changes, so that older caches are not used."""
    output_types: ClassVar[Mapping[str, torch.dtype]] = MappingProxyType({})
    """The stored type of any of `teach`'s outputs. By default floats get `cache.dtype`, and the rest keep theirs."""
    token_terms: ClassVar[tuple[str, ...]] = ()
    """Loss terms that are a mean over the global batch's tokens. `losses` gives each example's sum."""
    per_device_terms: ClassVar[tuple[str, ...]] = ()
    """Loss terms that are meant to depend on the other examples of a rank's micro-batch, as in-batch negatives do."""
    usage: ClassVar[str] = ""
    """For the model card, in Markdown: how to use the export in FOLDER."""

    @abstractmethod
    def record(self, row: Mapping[str, Any]) -> Record:
        """What to keep of a file's row, as JSON values. A `KeyError` or `ValueError` is told with the row's place."""

    @abstractmethod
    def teacher(self) -> torch.nn.Module:
        """Only the cache job asks for it. `api.load_model` loads it onto its device, and dkd moves any other there."""

    @abstractmethod
    def teach(self, teacher: Any, records: Sequence[Record], counts: Counter[str]) -> list[Tensors]:
        """The outputs to cache for each record. Add to `counts` whatever is cut or unknown."""

    @abstractmethod
    def student(self, widths: Mapping[str, int]) -> torch.nn.Module:
        """A new student, given the size of each cached output's last dimension."""

    @abstractmethod
    def collate(self, records: Sequence[Record]) -> Tensors:
        """A batch for the student. dkd moves it to the device."""

    @abstractmethod
    def losses(self, student: Any, batch: Tensors, taught: Tensors) -> Tensors:
        """Each term, unweighted, with a value for each example. The student may be in 16 bits.

        `taught` has the teacher's outputs, stacked, and padded with zeros where their lengths differ. Floats are in
        fp32, and integers and booleans are as `teach` gave them.
        """

    @abstractmethod
    def predict(self, student: Any, batch: Tensors) -> list[Any]:
        """A JSON value for each example."""

    @abstractmethod
    def save(self, student: Any, folder: Path) -> None:
        """Write the export into an empty folder."""

    @abstractmethod
    def load(self, folder: Path) -> torch.nn.Module:
        """The export, as `predict` takes it."""

    def grade(self, record: Record, prediction: Any) -> float:
        """How right a prediction is, from 0 to 1. A method whose `metric` is in `corpus_metrics` needs none."""
        raise UserError(f"The method has no `grade`, and {self.metric} is not in its `corpus_metrics`. Add either.")

    def count_tokens(self, record: Record) -> int:
        """The tokens of an example, for `token_terms` and `train.batch_tokens`."""
        raise UserError("`token_terms` and train.batch_tokens need the method's `count_tokens`. Add it.")

    def input_files(self, record: Record) -> Iterable[Path] | None:
        """The files that `teach` reads for a record. By default they are found by the names in its row."""
        return None
