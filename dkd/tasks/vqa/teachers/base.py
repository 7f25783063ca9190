"""What a VQA teacher is: what it reads, which outputs it gives, and how it is asked."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch

from dkd.images.regions import FeatureKind
from dkd.sdk.data import Record
from dkd.tasks.vqa.recipe import Architecture, VqaRecipe

IMPOSSIBLE = -10_000.0
"""The log-odds of an answer that has no chance. It fits in 16 bits, and its sigmoid is 0."""


class Taught(NamedTuple):
    """For each question, in order."""

    answers: list[str]
    arrays: dict[str, np.ndarray]
    """The teacher's `outputs`."""


@dataclass(frozen=True)
class Setting:
    """What a teacher is loaded for."""

    name: str
    """Its hub name or folder."""
    recipe: VqaRecipe
    device: torch.device
    answers: Sequence[str] = ()
    kind: FeatureKind | None = None
    """Of the records' regions."""


class Teacher(ABC):
    title: ClassVar[str]
    reads: ClassVar[Literal["regions", "pixels"]]
    """A record has `features` and `boxes`. For a teacher that reads pixels, it has the photograph's `path` too."""
    outputs: ClassVar[tuple[str, ...]]
    """Of `cls`, `scores` and `logits`. The last are the log-odds of each answer of the list."""
    student: ClassVar[Architecture | None] = None
    """The architecture whose states and attention can be compared with its own."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def needs_photographs(self) -> bool:
        return self.reads == "pixels"

    @abstractmethod
    def see(self, records: Sequence[Record]) -> Sequence[Any]:
        """Each image, in any form. The work that its questions share is done once."""

    @abstractmethod
    def answer(self, images: Sequence[Any], asked: list[list[str]], counts: Counter[str]) -> Taught:
        """Each image has at least one question."""

    def answer_freely(self, images: Sequence[Any], asked: list[list[str]]) -> list[str]:
        """With no answer list. Only a teacher that reads pixels can."""
        raise NotImplementedError

    def values_a_question(self) -> int:
        """In all its outputs."""
        return len(self.setting.answers)

    def write_assets(self, folder: Path) -> None:
        """What a student starts from. It refuses an answer list or regions that do not fit."""

    def check(self, some_records: Callable[[int], list[Record]]) -> None:
        """Try so many training images, and refuse a teacher whose answers show a mistake."""
