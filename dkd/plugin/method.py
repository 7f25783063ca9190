"""What another package writes to add a task. All of this is public, through `dkd.api`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from dkd import recipe
from dkd.recipe import Count, Folder, Name, Section, SplitName

Record = dict[str, Any]
Tensors = dict[str, torch.Tensor]


class Data(Section):
    root: Folder | None = None
    """The folder that holds a CSV, TSV, JSON or JSONL file for each split, named after it."""
    train: SplitName = "train"
    """The split to train on."""
    validation: SplitName = "val"
    """The split that picks the best checkpoint."""
    test: list[SplitName] = []  # noqa: RUF012
    """The splits that are scored at the end."""


class Teacher(Section):
    model: Name
    """A Hugging Face model, by hub name or folder."""
    batch_size: Count = 32
    """Records that the teacher is given at once."""


class Student(Section):
    model: Name | None = None
    """Any Hugging Face model that the student starts from."""


class Train(recipe.Train):
    batch_size: Count = 32
    """Examples in a global batch."""


class Recipe(recipe.Recipe):
    data: Data = Data()  # type: ignore[assignment]
    teacher: Teacher
    student: Student = Student()
    loss: Section
    train: Train

    def affects_evaluation(self, key: str) -> bool:
        """A method's `collate` and `load` may read any of its student's keys."""
        return key.startswith("student.") or super().affects_evaluation(key)


R = TypeVar("R", bound=Recipe)


class Method(ABC, Generic[R]):
    """A way to distil, in single-device PyTorch. Register the subclass as a `dkd.tasks` entry point."""

    recipe_type: ClassVar[type[Recipe]]
    """Each key of its `loss` section is the weight of a term."""
    metric: ClassVar[str]
    """The name of the score, which is 100 × the mean `grade`."""
    version: ClassVar[int] = 1
    """Raise it when `record` or `teach` changes, so that older caches are not used."""
    per_device_terms: ClassVar[tuple[str, ...]] = ()
    """Loss terms that are meant to depend on the other examples of a rank's micro-batch, as in-batch negatives do."""
    usage: ClassVar[str] = ""
    """For the model card, in Markdown: how to use the export in FOLDER."""

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    @abstractmethod
    def record(self, row: Mapping[str, Any]) -> Record:
        """What to keep of a file's row, as JSON values. A `KeyError` or `ValueError` is told with the row's place."""

    @abstractmethod
    def teacher(self) -> torch.nn.Module:
        """Only the cache job asks for it, and moves it to its device."""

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
    def grade(self, record: Record, prediction: Any) -> float:
        """How right a prediction is, from 0 to 1."""

    @abstractmethod
    def save(self, student: Any, folder: Path) -> None:
        """Write the export into an empty folder."""

    @abstractmethod
    def load(self, folder: Path) -> torch.nn.Module:
        """The export, as `predict` takes it."""
