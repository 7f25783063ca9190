"""The interface of a VQA teacher: what it reads, which outputs it gives, and how it is asked."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch

from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models.base import Outputs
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

    @staticmethod
    def from_network(answers: list[str], outputs: Outputs) -> "TeacherOutputs":
        """Pairs the answers with all of a network's outputs, which must be on the CPU."""
        arrays = {name: tensor.numpy() for name, tensor in zip(ALL_ARRAYS, outputs, strict=True)}
        return TeacherOutputs(answers, arrays)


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
    """A frozen model that answers English questions about images."""

    description: ClassVar[str]
    """What a message calls this kind of teacher, such as "an LXMERT"."""
    reads: ClassVar[Literal["regions", "pixels"]]
    """What the teacher sees of an image.

    Every record has `features` and `boxes`. If the teacher `needs_photographs`, it also has a `path`.
    """
    array_names: ClassVar[tuple[str, ...]]
    """The names in `ALL_ARRAYS` that this teacher gives. `logits` are the log-odds of each answer of the list."""
    comparable_student: ClassVar[Architecture | None] = None
    """The architecture whose hidden states and attention can be compared with this teacher's."""

    def __init__(self, context: TeacherContext) -> None:
        self.context = context

    def needs_photographs(self) -> bool:
        """Returns whether the teacher must open each image's photograph, because the cached regions will not do."""
        return self.reads == "pixels"

    @abstractmethod
    def encode_images(self, records: Sequence[ImageRecord]) -> Sequence[Any]:
        """Returns each record's image in the form that `answer` takes, so that its questions can share the work."""

    @abstractmethod
    def answer(
        self, images: Sequence[Any], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> TeacherOutputs:
        """Scores the answer list for each question. Every image has at least one question.

        `images` are what `encode_images` returned. Whatever is unusual, such as unknown tokens, is added to `counts`.
        """

    def answer_freely(self, images: Sequence[Any], questions_by_image: list[list[str]]) -> list[str]:
        """Answers each question in the teacher's own words, with no list. Only a teacher that reads pixels can."""
        raise NotImplementedError

    def values_per_question(self) -> int:
        """Returns how many numbers its arrays hold for one question."""
        return len(self.context.answers)

    def write_assets(self, folder: Path) -> None:
        """Writes what a student starts from, and refuses an answer list or regions that do not fit the teacher."""

    def check(self, read_records: Callable[[int], list[ImageRecord]]) -> None:
        """Tries the teacher on some training images, and refuses it if its answers show a mistake in the recipe.

        `read_records(n)` returns the records of up to n training images.
        """
