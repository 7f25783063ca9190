"""A task's student: how to build it, collate its batches, compute its loss terms, predict and export."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch

from dkd.io.digests import Source
from dkd.sdk.batching.shapes import Shape, Shapes
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.teacher import Assets, Fields, RecordsColumn, Sample

Batch = Any
"""Tensors, in any nesting of named tuples, lists and dictionaries."""


@dataclass(frozen=True)
class ByTokens:
    """A sample is one example, and adds the largest of its `lengths` to a batch."""

    tokens: int


@dataclass(frozen=True)
class ByExamples:
    """A sample has as many examples as its `lengths` add up to, and gives a batch at most `per_sample`."""

    examples: int
    per_sample: int
    one_each: bool = False
    """Each sample is one example, whatever its `lengths` count."""


Batching = ByTokens | ByExamples


@dataclass(frozen=True)
class CardInfo:
    """What an export's model card says of it."""

    title: str
    models: Mapping[str, str | None]
    """Those that it learned from or started from, by their role."""
    corpus: str | None
    usage: str
    """A block of code, in Markdown."""


class ParameterCount(NamedTuple):
    trained: int
    frozen: int = 0


class Predictor(Protocol):
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        """A prediction for each record, in order. Add to `counts` whatever is unusual."""


class Collator(ABC):
    """Makes a batch, in a process that has none of the student's weights to work with."""

    @abstractmethod
    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> Batch:
        """Only a `PaddingCollator` is given `shapes`."""

    def unused_columns(self, sample: Sample) -> Container[str]:
        """Those that need not be read for this sample, of which only `lengths` and `chosen` are known yet."""
        return ()


class PaddingCollator(Collator):
    """Pads each batch to one of the `shapes`, in a way that changes no loss term."""

    @property
    def measured_columns(self) -> Collection[str]:
        """The columns whose records `measure` needs, besides the samples' `lengths`."""
        return ()

    @abstractmethod
    def measure(self, samples: Sequence[Sample]) -> Shape:
        """The smallest shape that holds their batch."""

    @abstractmethod
    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """shapes × sizes → shapes: the work of a pass over each, in any unit."""


class StudentModel(torch.nn.Module, ABC):
    """A student's state is its parameters and its persistent buffers."""

    predicts_with_16_bit_weights: ClassVar[bool] = False
    """If true, a 16-bit run on a GPU validates with its weights as they are. Otherwise they are widened to fp32."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Each loss term that is on, unweighted and *summed* over the batch.

        It should read no tensor's value on the host: that waits for a GPU, and splits the compiler's graph.
        """

    def passes(self, batch: Batch) -> Sequence[Batch]:
        """Parts of the batch that each give some of the terms, and that a large student takes backward one at a time.

        ZeRO-3 keeps a module's weights and gradients whole between two calls in one pass, so split a batch there.
        Every batch must have the same number.
        """
        return [batch]

    def flops(self, batch: Batch) -> int:
        """The multiplications and additions of the batch's real tokens with weight matrices, forward and backward.

        The loader asks, while the batch is on the CPU. The engine logs them as a share of the device's peak, unless
        this is 0.
        """
        return 0

    def check(self, first_batch: Callable[[], list[Sample]], shares: int) -> None:
        """Refuse, before the first step, a student that cannot train on batches divided into so many shares."""

    def match_checkpoint(self, names: Collection[str]) -> None:
        """Drop any part that a run of an earlier release lacks. Its checkpoint has the weights of these names."""

    @abstractmethod
    def collator(self) -> Collator: ...

    @abstractmethod
    def predictor(self) -> Predictor:
        """Predicts with the current weights, as validation does."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write all that `StudentSpec.load_export` needs."""


class StudentSpec(ABC):
    eval_batch_size: int = 32
    """Records that a predictor is given at once. It is the same for any number of ranks, and so are its batches."""

    @abstractmethod
    def build(self, assets: Assets) -> StudentModel:
        """A new student on the CPU, drawn from torch's generator. It trains from fp32, whatever its weights' type."""

    @abstractmethod
    def load_export(self, folder: Path, device: torch.device) -> Predictor:
        """Put its model on the device with `api.place`, which streams one that is too large."""

    @abstractmethod
    def batching(self) -> Batching: ...

    @abstractmethod
    def weights(self) -> dict[str, float]:
        """The weight of each loss term that is on."""

    def weights_at(self, done: float) -> dict[str, float]:
        """The weights once this share of the steps is done. A term that is left out is not computed."""
        return self.weights()

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """What each term's sum is divided by, given the `lengths` (samples × kinds) of a global batch."""
        return dict.fromkeys(self.weights(), examples)

    def repeats(self, assets: Assets) -> np.ndarray | None:
        """The times that an epoch has each training sample, or all of them. It need not be whole. None is once."""
        return None

    @property
    def final_share(self) -> float:
        """Of the steps, at the end, that have the `final_repeats`."""
        return 0

    def final_repeats(self, assets: Assets) -> np.ndarray | None:
        return None

    def training_fields(self, stored: Fields) -> Fields:
        """Of the arrays that the cache holds for the training split, those that training reads."""
        return stored

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        """Those of the `training_fields` that a step with only these terms reads."""
        return fields

    def evaluation_fields(self, split: str) -> Fields:
        return {RecordsColumn.name_for(split): ()}

    def models(self) -> list[hub.Model]:
        """Those that `dkd fetch` downloads for training."""
        return []

    def sources(self) -> dict[str, Source]:
        """The files and models that the student starts from, by name. A run resumes only with the same content."""
        return {one.name: hub.source(one.name, required=False, tokenizer=one.needs_tokenizer) for one in self.models()}

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Whether `dkd evaluate` should read a cache that is current, though the export was trained on another."""
        return False

    def parameter_count(self) -> ParameterCount | None:
        """About, and without the cache, for `dkd doctor`. By default it takes all of its `models` to be trained."""
        return ParameterCount(total) if (total := sum(hub.count_weights(one.name) for one in self.models())) else None

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int | None:
        """About what a training pass over one of so many `shares` of a batch takes, or None. It has no cache either."""
        return None

    def card_info(self) -> CardInfo:
        return CardInfo("A distilled student", {}, None, "Load it as its task's `load_export` does.")
