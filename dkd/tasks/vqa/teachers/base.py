"""The interface of a VQA teacher: what it reads, which outputs it gives, and how it is asked.

The answer list changes with the gold answers, so a teacher answers in two steps. `read` does the costly work on an
image and a question, which no answer list has a part in. `rank` then fits that `Reading` to a list.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch

from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.recipe import Architecture, VqaRecipe

MAX_LOG_ODDS = 10_000.0
"""The log-odds of a certain answer. An impossible answer has the negative of this value.

It fits in 16 bits, and its sigmoid is exactly 1.
"""
ALL_ARRAYS = ("cls", "scores", "logits")
"""The names under which a cache stores the three fields of a network's `Outputs`."""


class TeacherOutputs(NamedTuple):
    """What a teacher gives for some questions, in their order."""

    answers: list[str]
    arrays: dict[str, np.ndarray]
    """An array for each of the teacher's `array_names`, with a row for each question."""


@dataclass(frozen=True)
class Reading:
    """What a teacher made of one question about one image. The cache stores all of it."""

    notes: dict[str, Any]
    """What the teacher's answer and its logits follow from, in values that JSON holds."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """An array for each of the teacher's `read_array_names`, or none if only the answer is needed."""
    states: np.ndarray | None = None
    """The hidden states from which the teacher can score another answer, of shape [rows, width]."""


@dataclass(frozen=True)
class TeacherContext:
    """Says which teacher to load, and for what data."""

    name: str
    """The teacher's hub name or folder."""
    recipe: VqaRecipe
    device: torch.device
    feature_kind: FeatureKind
    """The kind of the regions in the records."""
    answers: Sequence[str] = ()
    """The answer list. It is empty while the teacher's free answers are collected to make one."""


class Teacher(ABC):
    """A frozen model that answers English questions about images. It loads its weights when it first needs them."""

    description: ClassVar[str]
    """What a message calls this kind of teacher, such as "an LXMERT"."""
    reads: ClassVar[Literal["regions", "pixels"]]
    """What the teacher sees of an image.

    Every record has `features` and `boxes`. If the teacher `needs_photographs`, it also has a `path`.
    """
    array_names: ClassVar[tuple[str, ...]]
    """The names in `ALL_ARRAYS` that this teacher gives. `logits` are the log-odds of each answer of the list."""
    read_array_names: ClassVar[tuple[str, ...]]
    """Those of the `array_names` that `read` gives. The others depend on the answer list."""
    comparable_student: ClassVar[Architecture | None] = None
    """The architecture whose hidden states and attention can be compared with this teacher's."""

    def __init__(self, context: TeacherContext) -> None:
        self.context = context

    @property
    @abstractmethod
    def model(self) -> Any:
        """The stock model, which is loaded on first use."""

    @abstractmethod
    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of one question's array, for each of the `array_names`."""

    def states_width(self) -> int:
        """Returns the width of a reading's `states`, or 0 for a teacher that keeps none."""
        return 0

    def variant(self) -> object:
        """Returns whatever the answer list changes about the model itself. Readings of two variants never mix."""
        return None

    def needs_photographs(self) -> bool:
        """Returns whether the teacher must open each image's photograph, because the cached regions will not do."""
        return self.reads == "pixels"

    @abstractmethod
    def encode_images(self, records: Sequence[ImageRecord]) -> Sequence[Any]:
        """Returns each record's image in the form that `read` takes, so that its questions can share the work."""

    @abstractmethod
    def read(self, images: Sequence[Any], questions_by_image: list[list[str]]) -> list[Reading]:
        """Runs the model on each question about each of the encoded `images`. Every image has at least one."""

    def can_rank(self, reading: Reading) -> bool:
        """Returns whether a reading holds all that `rank` needs. One from an earlier release may not."""
        return True

    def rank(self, readings: Sequence[Reading]) -> list[Reading]:
        """Returns the readings with whatever they lack for this answer list. No image or question is encoded."""
        return list(readings)

    @abstractmethod
    def best_answer(self, reading: Reading) -> str:
        """Returns the teacher's answer, given a ranked reading."""

    @abstractmethod
    def logits(self, reading: Reading) -> np.ndarray:
        """Returns the log-odds of each answer of the list, given a ranked reading that has its arrays."""

    @abstractmethod
    def count_unusual(self, question: str, reading: Reading, counts: Counter[str]) -> None:
        """Adds to `counts` whatever is unusual about a question or its answer, such as unknown tokens."""

    def teaching_arrays(self, reading: Reading) -> dict[str, np.ndarray]:
        """Returns an array for each of the `array_names`, given a ranked reading that has its arrays."""
        return reading.arrays | {"logits": self.logits(reading)}

    def answer(
        self, images: Sequence[Any], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> TeacherOutputs:
        """Takes both steps for each question about each of the encoded `images`, and counts what is unusual."""
        readings = self.rank(self.read(images, questions_by_image))
        for question, reading in zip(chain.from_iterable(questions_by_image), readings, strict=True):
            self.count_unusual(question, reading, counts)

        rows = [self.teaching_arrays(reading) for reading in readings]
        arrays = {name: np.stack([row[name] for row in rows]) for name in self.array_names}
        return TeacherOutputs([self.best_answer(reading) for reading in readings], arrays)

    @abstractmethod
    def answer_freely(self, images: Sequence[Any], questions_by_image: list[list[str]]) -> list[str]:
        """Answers each question as the stock model does. A teacher that reads pixels does so in its own words."""

    def write_assets(self, folder: Path) -> None:
        """Writes what a student starts from, and refuses an answer list or regions that do not fit the teacher."""

    def check(self, read_records: Callable[[int], list[ImageRecord]]) -> None:
        """Tries the teacher on some training images, and refuses it if its answers show a mistake in the recipe.

        `read_records(n)` returns the records of up to n training images.
        """
