"""The functions and attributes that the author of a `Method` writes."""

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
    """A score of the whole corpus, such as F1, Spearman's correlation or BLEU.

    It comes in two parts, so that `dkd compare` can resample the examples and reduce each resample.
    """

    statistics: Callable[[Record, Any], Sequence[float]]
    """A function that turns one record and its prediction into a few numbers."""
    reduce: Callable[[np.ndarray], float]
    """A function that turns an array of those numbers, [examples, values], into the score."""
    higher_is_better: bool = True


class Hooks(ABC):
    """Declares what a `Method` must define, and what it may."""

    recipe: Recipe
    metric: ClassVar[str]
    """The score that picks the best checkpoint. It is one of `corpus_metrics`, or a name for 100 × the mean `grade`."""
    corpus_metrics: ClassVar[Mapping[str, Metric]] = MappingProxyType({})
    """Corpus-level scores such as F1, which are not a mean of per-example grades, by name."""
    required_columns: ClassVar[tuple[str, ...]] = ()
    """The columns that `record` needs. A file that lacks some is refused before any work, and all of them are named."""
    version: ClassVar[int] = 1
    """A number to raise when `record`, `teach`, `teacher_predictions` or `count_tokens` changes what it returns."""
    output_types: ClassVar[Mapping[str, torch.dtype]] = MappingProxyType({})
    """The stored type of any of `teach`'s outputs. By default floats get `cache.dtype`, and other types are kept."""
    token_terms: ClassVar[tuple[str, ...]] = ()
    """Loss terms that are a mean over the global batch's tokens. For these, `losses` returns each example's sum."""
    per_device_terms: ClassVar[tuple[str, ...]] = ()
    """Loss terms that are meant to depend on the other examples of a rank's micro-batch, as in-batch negatives do."""
    usage: ClassVar[str] = ""
    """Markdown for the model card, which shows how to use the export in FOLDER."""

    @abstractmethod
    def record(self, row: Mapping[str, Any]) -> Record:
        """Returns what to keep of a file's row, as JSON values.

        dkd reports a `KeyError` or a `ValueError` to the user, with the row's file and line.
        """

    @abstractmethod
    def teacher(self) -> torch.nn.Module:
        """Loads the teacher. Only the cache job calls this.

        `api.load_model` loads a model straight onto the job's device, and dkd moves any other module there.
        """

    @abstractmethod
    def teach(self, teacher: Any, records: Sequence[Record], counts: Counter[str]) -> list[Tensors]:
        """Runs the teacher, and returns the named outputs to cache for each record.

        Add whatever is cut or unknown to `counts`, which the cache job prints.
        """

    @abstractmethod
    def student(self, widths: Mapping[str, int]) -> torch.nn.Module:
        """Builds a new student. `widths` has the size of each cached output's last dimension."""

    @abstractmethod
    def collate(self, records: Sequence[Record]) -> Tensors:
        """Makes a batch for the student. dkd moves it to the device."""

    @abstractmethod
    def losses(self, student: Any, batch: Tensors, taught: Tensors) -> Tensors:
        """Returns each loss term, unweighted, with one value for each example. The student may be in 16 bits.

        `taught` has the teacher's outputs, stacked, and padded with zeros where their lengths differ. Floats are in
        fp32, and integers and booleans are as `teach` returned them.
        """

    @abstractmethod
    def predict(self, student: Any, batch: Tensors) -> list[Any]:
        """Returns the student's prediction for each example, as a JSON value."""

    @abstractmethod
    def save(self, student: Any, folder: Path) -> None:
        """Writes the export into an empty folder."""

    @abstractmethod
    def load(self, folder: Path) -> torch.nn.Module:
        """Loads what `save` wrote, as a student that `predict` can take."""

    def grade(self, record: Record, prediction: Any) -> float:
        """Returns how right a prediction is, from 0 to 1. It is not needed if `metric` is one of `corpus_metrics`."""
        raise UserError(f"The method has no `grade`, and {self.metric} is not in its `corpus_metrics`. Add either.")

    def teacher_predictions(self, teacher: Any, records: Sequence[Record]) -> list[Any]:
        """Returns the teacher's prediction for each record, in the form that `predict` gives the student's.

        With this, the table that ends a run has the teacher's scores and speed. Only the cache job calls it.
        """
        raise NotImplementedError

    def with_answer(self, record: Record, prediction: Any) -> Record | None:
        """Returns a copy of a record that lacks its gold answer, with this prediction as the answer.

        It returns None for a record that has its answer. dkd also calls it with None, only to learn which is the case.
        A split in which no record has an answer is scored against the `teacher_predictions`.
        """
        return None

    def count_tokens(self, record: Record) -> int:
        """Returns an example's number of tokens. `token_terms` and `train.batch_tokens` need it."""
        raise UserError("`token_terms` and train.batch_tokens need the method's `count_tokens`. Add it.")

    def example_key(self, record: Record) -> Any:
        """Returns what identifies an example, as a JSON value. By default that is the whole record.

        A training example is left out if a validation or test example has the same key, and the run says how many were.
        Return only the input, such as the text, to catch copies that differ in their labels too. An example whose key
        is None is always kept.
        """
        return record

    def input_files(self, record: Record) -> Iterable[Path] | None:
        """Returns the files that `teach` reads for a record, so that a change to them makes the cache stale.

        If a method does not define this, dkd looks for the files that the training rows name.
        """
        return None
