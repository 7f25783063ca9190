"""The one interface between the engine and a task.

A task's cache has one *part* or several. A part turns each *record* of a corpus into a *sample*, which the
engine stores; sample k of every part is about the same thing, and the engine joins them. It plans batches of
the samples' *examples*, and the task's student turns a batch into named loss terms.

Everything here is single-device PyTorch: ranks, ZeRO, checkpoints and tracking are the engine's.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from dkd import digests
from dkd.errors import UserError
from dkd.recipe import Recipe
from dkd.shapes import Shape, Shapes

if TYPE_CHECKING:
    from dkd.analyst import Analyst
    from dkd.workers import Workers

Record = dict[str, Any]
"""One item of a corpus. What is stored must fit in JSON; a record that is read back has its arrays too."""

Batch = Any
"""Tensors, in any nesting of named tuples, lists and dictionaries."""

Assets = Mapping[str, Path]
"""Each part's folder of assets, by the part's name."""

Fields = Mapping[str, Sequence[str]]
"""The parts to read, and which arrays of each."""

Scores = dict[str, Any]
R = TypeVar("R", bound=Recipe)


@dataclass(frozen=True)
class Sample:
    record: Record
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    lengths: tuple[int, ...] = ()
    """Kept in the index, for `Batching`."""
    chosen: tuple[int, ...] = (0,)
    """In a batch: which of the sample's examples are in it."""


@dataclass(frozen=True)
class ByTokens:
    """A sample is one example, and adds the largest of its `lengths` to a batch."""

    tokens: int


@dataclass(frozen=True)
class ByExamples:
    """A sample has as many examples as its `lengths` add up to, and gives a batch at most `per_sample`."""

    examples: int
    per_sample: int


Batching = ByTokens | ByExamples


@dataclass(frozen=True)
class Splits:
    train: str
    validation: str
    tests: tuple[str, ...]

    @property
    def evaluated(self) -> list[str]:
        return list(dict.fromkeys([self.validation, *self.tests]))


@dataclass(frozen=True)
class Source:
    """Something outside the recipe that shapes the cache."""

    digest: str | None
    """Of its content; None where it is not on this machine."""
    name: str | None = None
    """A name that means the same on every machine, if it has one. A path does not."""


@dataclass(frozen=True)
class Survey:
    """What one pass over a split found."""

    records: int
    members: int
    """Files in each sample."""
    payload_bytes: int
    counts: Mapping[str, int] = field(default_factory=dict)
    """Of what never became a record."""


@dataclass(frozen=True)
class Origin:
    """What an export's card says of it."""

    title: str
    models: Mapping[str, str | None]
    """Those that it learned from or started from, by their role."""
    corpus: str | None
    usage: str
    """A block of code, in Markdown."""


class Annotator(ABC):
    @abstractmethod
    def annotate(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        """A sample for each record. Whatever is cut, unknown or left out (None) is added to `counts`.

        Only a part that is alone in its cache may leave a record out.
        """


class Copier(Annotator):
    """Keeps every record as it is, as an evaluation split needs."""

    def annotate(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [Sample(record) for record in records]


class Part(ABC):
    """A folder of the cache, with a fingerprint of its own."""

    name: str = ""
    """Of the folder, inside the cache's. A part that is alone needs none."""
    needs: Fields = MappingProxyType({})
    """Earlier parts. If there are any, their joined samples are this part's records."""
    runs_teacher: bool = False
    remedy: str = "Set cache.dir to a new folder, or delete this one, and run `dkd cache RECIPE`."
    """For a folder that holds something else."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The recipe keys that shape the part, with their values."""

    def optional_settings(self) -> set[str]:
        """Keys of `settings` at their defaults, and of `sources`, that a cache from before they existed may lack."""
        return set()

    def format_version(self) -> int:
        """Of a new folder. It rises where the same settings and sources now give other contents than they once did."""
        return 1

    @abstractmethod
    def sources(self, *, required: bool) -> dict[str, Source]:
        """The files and models that shape the part. If `required`, an absent one is an error."""

    @abstractmethod
    def survey(self, assets: Assets) -> dict[str, Survey]:
        """Check and measure each split, and write this part's assets."""

    def check(self, some_records: Callable[[int], list[Record]], assets: Assets, device: torch.device) -> None:
        """For a part that needs others: refuse what so many training records already show, before its long work."""
        return

    def read(self, split: str) -> Iterator[Record]:
        """For a part that needs no other: stream a split, always in the same order."""
        raise NotImplementedError

    @abstractmethod
    def annotator(self, split: str, assets: Assets, device: torch.device) -> Annotator: ...

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """What is printed and kept of a split's counts."""
        return counts


class Predictor(ABC):
    @abstractmethod
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        """A prediction for each record, in order. Whatever is unusual is added to `counts`."""


class Collator(ABC):
    """Makes a batch, in a process that has none of the student's weights to work with."""

    @abstractmethod
    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> Batch:
        """Only a `PaddingCollator` is given `shapes`."""

    def unused_parts(self, sample: Sample) -> Container[str]:
        """Those that need not be read for this sample, of which only `lengths` and `chosen` are known yet."""
        return ()


class PaddingCollator(Collator):
    """Pads each batch to one of the `shapes`, in a way that changes no loss term."""

    @property
    def measured_parts(self) -> Collection[str]:
        """The parts whose records `measure` needs, besides the samples' `lengths`."""
        return ()

    @abstractmethod
    def measure(self, samples: Sequence[Sample]) -> Shape:
        """The smallest shape that holds their batch."""

    @abstractmethod
    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """shapes × sizes → shapes: the work of a pass over each, in any unit."""


class Student(torch.nn.Module, ABC):
    """A student's state is its parameters and its persistent buffers."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Each loss term that is on, unweighted and *summed* over the batch.

        It should read no tensor's value on the host: that waits for a GPU, and splits the compiler's graph.
        """

    def operations(self, batch: Batch) -> int:
        """The multiplications and additions of the batch's real tokens with weight matrices, forward and backward.

        The loader asks, while the batch is on the CPU. The engine logs them as a share of the device's peak, unless
        this is 0.
        """
        return 0

    def check(self, first_batch: Callable[[], list[Sample]], shares: int) -> None:
        """Refuse, before the first step, a student that cannot train on batches divided into so many shares."""
        return

    @abstractmethod
    def collator(self) -> Collator: ...

    @abstractmethod
    def predictor(self) -> Predictor:
        """Predicts with the current weights, as validation does."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write all that `Task.load_export` needs."""


class Task(ABC, Generic[R]):
    recipe_type: ClassVar[type[Recipe]]
    metric: ClassVar[str]
    """The validation score that picks the best checkpoint, unless `train.metric` names another."""
    records_at_a_time: ClassVar[int]
    """How many a predictor is given at once. It is the same for any number of ranks, and so are its batches."""

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    # The corpus.

    @abstractmethod
    def fetch(self) -> None:
        """Download every model and file that the recipe needs. With a cache at a URL, only the student's."""

    @abstractmethod
    def inputs(self) -> list[Path]:
        """Where this machine has all that `fetch` gets. It refuses what is missing."""

    def check_columns(self) -> None:
        """Refuse at once a file that lacks a column. Here and in `corpus_sizes`, an absent file is no error."""
        return

    def corpus_sizes(self) -> dict[str, int]:
        """Read every file, and count each split's records. Empty where the corpus is not on this machine."""
        return {}

    def prepare(self, workers: "Workers") -> None:
        """Make any part of the corpus that has to be computed. Every rank calls it, before the cache is built."""
        return

    @abstractmethod
    def splits(self) -> Splits: ...

    @abstractmethod
    def read(self, split: str) -> Iterator[Record]:
        """Stream a split from the corpus. After `complete`, it is as `evaluation_fields` would give it."""

    def complete(self, records: list[Record], device: torch.device) -> list[Record]:
        """Any costly work of `read`, which only the rank that needs these records does."""
        return records

    def references(self, split: str) -> Iterator[Record]:
        """As much of `read` as scoring predictions needs."""
        return self.read(split)

    # The cache.

    @abstractmethod
    def parts(self) -> list[Part]:
        """The parts that this recipe reads, each after those that it needs."""

    @abstractmethod
    def cache_name(self) -> tuple[str, object]:
        """A readable name, and the settings that tell this cache from others of that name."""

    def cache_folder(self) -> Path:
        cache, (name, settings) = self.recipe.cache, self.cache_name()
        suffix = digests.of_values([cache.dtype, cache.shard_size, settings])[:6]
        return cache.dir if isinstance(cache.dir, Path) else Path("caches", f"{name}-{suffix}").resolve()

    def resolved_recipe(self) -> R:
        """With the places of its cache and its store written out."""
        cache = self.recipe.cache.model_copy(update={"dir": self.recipe.cache.url or self.cache_folder()})
        return self.recipe.model_copy(update={"cache": cache, "tracking": self.recipe.tracking.resolved()})

    def check_data(self, assets: Assets) -> None:
        """Refuse what the parts that need no teacher already show, before the teacher's long work."""
        return

    def teacher_training(self) -> "Task[Any] | None":
        """The task whose export is the teacher, where that has to be trained first."""
        return None

    # Training.

    @abstractmethod
    def weights(self) -> dict[str, float]:
        """The weight of each loss term that is on."""

    def weights_at(self, done: float) -> dict[str, float]:
        """The weights once this share of the steps is done. A term that is left out is not computed."""
        return self.weights()

    @abstractmethod
    def training_fields(self, stored: Fields) -> Fields:
        """Refuses a loss term whose array is not stored."""

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        """Those of the `training_fields` that a step with only these terms reads."""
        return fields

    def overlap(self, assets: Assets, training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        """The numbers of the training samples that would give away one of the scored records."""
        return np.empty(0, np.int64)

    @abstractmethod
    def batching(self) -> Batching: ...

    @abstractmethod
    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """What each term's sum is divided by, given the lengths (samples × kinds) of a global batch."""

    @abstractmethod
    def student(self, assets: Assets) -> Student:
        """A new student, in fp32 on the CPU, drawn from torch's generator."""

    # Evaluation.

    def validation_scores(self) -> list[str]:
        """The dotted names of the scores that may pick a checkpoint or rank a sweep; higher is better."""
        return [self.metric]

    @property
    def chosen_metric(self) -> str:
        return self.recipe.train.metric or self.metric

    def refuse_unknown_metric(self) -> None:
        if self.chosen_metric not in (known := self.validation_scores()):
            raise UserError(f"train.metric is {self.chosen_metric}. Choose a validation score: {', '.join(known)}.")

    def check_scores(self, records: Iterable[Record] | None = None) -> None:
        """Refuse if the validation `records` could not be scored here. Without them, go by the recipe and corpus."""
        return

    @abstractmethod
    def evaluation_fields(self) -> Fields: ...

    @abstractmethod
    def load_export(self, folder: Path, device: torch.device) -> Predictor: ...

    @abstractmethod
    def score(self, records: Sequence[Record], predictions: Sequence[Any]) -> Scores:
        """Here and below, records come without their arrays."""

    @abstractmethod
    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Any]) -> None: ...

    @abstractmethod
    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        """One prediction beside its input and the right answer, for a person to read."""

    @abstractmethod
    def origin(self) -> Origin: ...

    @abstractmethod
    def analyst(self) -> "Analyst": ...
