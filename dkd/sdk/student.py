"""Defines a task's student: how it is built, batched, trained, scored and exported.

A task implements three classes, all in single-device PyTorch:

- `StudentSpec` describes the student before it exists. It builds the model, and says how to batch and weigh the loss.
- `StudentModel` is the `nn.Module` that is trained. Its `forward` returns the loss terms.
- `Collator` turns cached samples into the batch that `forward` takes.

A training step's loss is `sum(weights[term] * sums[term] / counts[term] for term in weights)`. The `sums` come from
`StudentModel.forward`, and are added up over all ranks and micro-batches. The loss weights (`weights`) and the
`counts` come from the spec, and describe the whole global batch. So the loss is the same however the batch is split.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.batching.shapes import Shape, Shapes
from dkd.sdk.curriculum import Curriculum
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.predictor import Predictor
from dkd.sdk.teacher import Assets, Fields, RecordsColumn, Sample

Batch = Any
"""A batch is what a collator returns: tensors, in any nesting of named tuples, lists and dicts."""


@dataclass(frozen=True)
class ByTokens:
    """Groups samples of similar length into global batches of about so many tokens.

    Each sample is one example, and counts as the largest of its `lengths`.
    """

    tokens: int


@dataclass(frozen=True)
class ByExamples:
    """Groups samples into global batches of about so many examples.

    A sample may hold several examples, as an image has several questions. Its `lengths` add up to their number, and
    `Sample.chosen` tells the collator which of them are in the batch.
    """

    examples: int
    per_sample: int
    """A batch takes at most this many examples from any one sample."""
    one_each: bool = False
    """If true, every sample is one example, and its `lengths` may count something else, such as tokens."""


Batching = ByTokens | ByExamples


@dataclass(frozen=True)
class CardInfo:
    """Holds what an export's model card says about the student."""

    title: str
    models: Mapping[str, str | None]
    """The names of the models that the student learned from or started from, by role. None leaves a role out."""
    corpus: str | None
    """The name of the public corpus that the student was trained on, if any."""
    usage: str
    """Markdown that shows how to load and run the export."""


class ParameterCount(NamedTuple):
    """Counts a student's parameters. Frozen parameters need no gradients and no optimizer state."""

    trained: int
    frozen: int = 0


class Collator(ABC):
    """Turns cached samples into a batch. It runs in a loader process, and cannot use the student's weights."""

    @abstractmethod
    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> Batch:
        """Returns one micro-batch, on the CPU. Only a `PaddingCollator` is ever given `shapes`."""

    def unused_columns(self, sample: Sample) -> Container[str]:
        """Returns the names of the cache columns that the loader can skip for this sample.

        It is called before the sample is read, so only `sample.lengths` and `sample.chosen` are set.
        """
        return ()


class PaddingCollator(Collator):
    """Pads every batch to one of a few fixed shapes, so that compiled code and CUDA graphs can be reused.

    A shape is a tuple of the sizes in which batches differ, such as (sequences, tokens). The engine fits the shapes to
    the run's own batches with `measure` and `cost`. When `__call__` is given `shapes`, it pads its batch to
    `shapes.holding(self.measure(samples))`. The padding must change no loss term.
    """

    @property
    def measured_columns(self) -> Collection[str]:
        """The names of the cache columns whose records `measure` reads. The samples' `lengths` are always there."""
        return ()

    @abstractmethod
    def measure(self, samples: Sequence[Sample]) -> Shape:
        """Returns the smallest shape that holds a batch of these samples."""

    @abstractmethod
    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """Returns the work of one pass over a batch of each shape, in any unit. `shapes` has a row for each shape."""


class StudentModel(torch.nn.Module, ABC):
    """Is the module that the engine trains.

    A subclass defines `forward`, `collator`, `predictor` and `export`. Everything else is optional. Checkpoints hold
    the parameters and the persistent buffers, by name, and nothing else.
    """

    predicts_with_16_bit_weights: ClassVar[bool] = False
    """If true, a bf16 or fp16 run on a GPU validates in that type. Otherwise it validates with weights cast to fp32."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns each loss term that is on, by name, as a scalar that is unweighted and *summed* over the batch.

        Avoid reading a tensor's value on the host, as `item` does. That waits for the GPU and breaks a compiled graph.
        """

    @abstractmethod
    def collator(self) -> Collator:
        """Returns the collator that makes this model's batches."""

    @abstractmethod
    def predictor(self) -> Predictor:
        """Returns a predictor that uses the model's current weights. Validation calls it."""

    def final_predictor(self) -> Predictor:
        """Returns a predictor that works as the export's does. Override it if validation uses a cheaper one."""
        return self.predictor()

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Creates `folder`, which does not exist yet, and writes all that `StudentSpec.load_export` needs there."""

    def stored_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns a weight as validation and the export get it. Override it to round a model that ships quantized."""
        return weight

    def check(self, first_batch: Callable[[], list[Sample]], shares: int) -> None:
        """Raises a `UserError`, before the first step, if the model cannot train as the recipe asks.

        `first_batch()` reads the samples of the first global batch. Every global batch will be split into `shares`
        parts, which is the number of ranks times the number of micro-batches.
        """

    def check_scoring(self, some_records: Callable[[], list[Record]]) -> None:
        """Raises, before the first step, any error that scoring would. `some_records()` reads a few of validation's."""

    def passes(self, batch: Batch) -> Sequence[Batch]:
        """Splits a batch into parts that each give some of the loss terms, and each get their own backward pass.

        Only a large student at ZeRO-3 uses it. If one forward pass calls a module twice, ZeRO-3 keeps that module's
        weights and gradients unsharded in between, so split the batch between the two calls. Every batch must give the
        same number of parts.
        """
        return [batch]

    def flops(self, batch: Batch) -> int:
        """Returns the floating-point operations that training on this batch takes, or 0 if they are not counted.

        Count the products of real tokens, without padding, with weight matrices, both forward and backward. The loader
        calls it while the batch is on the CPU, and the engine logs the rate as a share of the device's peak.
        """
        return 0

    def match_checkpoint(self, names: Collection[str]) -> None:
        """Removes any part of a new model that the checkpoint it will resume from lacks.

        `names` are the checkpoint's tensors. Override it only if your model has gained parameters since a release whose
        runs must still resume.
        """


class StudentSpec(Curriculum):
    """Describes a task's student to the engine.

    A subclass defines `build`, `batching`, `weights` and `load_export`. Everything else is optional. The base class,
    `Curriculum`, matters only if the loss weights or the mix of data should change during a run.
    """

    eval_batch_size: int = 32
    """A predictor is given this many records at a time. The batches are the same for any number of ranks."""

    @abstractmethod
    def build(self, assets: Assets) -> StudentModel:
        """Returns a new student on the CPU.

        `assets` has the folder of each cache column's files, such as a vocabulary. Draw random weights from torch's
        global generator, which the engine has seeded. Weights of any float type are cast to fp32 before training.
        """

    @abstractmethod
    def batching(self) -> Batching:
        """Returns how samples are grouped into global batches: `ByTokens` or `ByExamples`."""

    @abstractmethod
    def weights(self) -> dict[str, float]:
        """Returns the loss weight of each term that is on, under the name that `StudentModel.forward` gives it."""

    @abstractmethod
    def load_export(self, folder: Path, device: torch.device) -> Predictor:
        """Loads what `StudentModel.export` wrote, as its users will. A run's final scores come from this predictor.

        Move the model to the device with `api.place`, which also handles a model that is too large for it.
        """

    def load_any(self, name: str, device: torch.device) -> Predictor:
        """Loads a model that `dkd evaluate` or `dkd compare` is given: a hub name, or the path of a folder or a file.

        By default it takes only what `load_export` does. Raise a `UserError` for a model that cannot do the task.
        """
        if not Path(name).is_dir():
            raise UserError(f"{name} is not a folder, and this task scores only its own exports.")
        return self.load_export(Path(name), device)

    # The loss

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """Returns the number that each loss term's sum is divided by. By default a term is a mean over examples.

        Both arguments describe the global batch. `lengths` has a row for each sample, with its `Sample.lengths`. For a
        mean over tokens, return the sum of the column that counts them.
        """
        return dict.fromkeys(self.weights(), examples)

    # What is read from the cache

    def training_fields(self, stored: Fields) -> Fields:
        """Returns the columns and arrays that training reads, out of the training split's `stored` fields."""
        return stored

    def evaluation_fields(self, split: str) -> Fields:
        """Returns the columns and arrays that make up the records of a scored split, as a predictor gets them."""
        return {RecordsColumn.name_for(split): ()}

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Returns whether `dkd evaluate` may score the export from a newer cache than it was trained on.

        `export` may also be the folder of a model that no run made. If not, the split is read from the corpus, and the
        table has no scores of the teacher. Check that the cache's `assets`, such as its tokenizer, fit the model.
        """
        return False

    # What the student starts from

    def models(self) -> list[hub.Model]:
        """Returns the pretrained models that `build` loads, so that `dkd fetch` downloads them."""
        return []

    def pretrained_name(self) -> str | None:
        """Returns the name of the pretrained model that the student starts from, or None if it starts at random.

        With a name, the table that ends a run also scores the student as `build` returns it.
        """
        return None

    def sources(self) -> dict[str, Source]:
        """Returns the files and models that the student starts from, by name. By default they are its `models`.

        A run resumes only if their content is unchanged.
        """
        sources = {}
        for model in self.models():
            sources[model.name] = model.source(required=False)
        return sources

    def row_labels(self, assets: Assets) -> list[str]:
        """Returns what each row of the `labelled_parameters` stands for, such as a token or a class.

        Define both if those rows depend on the corpus. `train.start_from` then matches an earlier run's rows by label.
        """
        return []

    def labelled_parameters(self, student: Any) -> list[torch.Tensor]:
        """Returns the parameters of a student from `build` that have a row for each of the `row_labels`."""
        return []

    # Estimates of memory. `dkd doctor` and `dkd run` ask for them before there is a cache.

    def parameter_count(self) -> ParameterCount | None:
        """Returns roughly how many parameters the student has, or None if that is unknown.

        By default it counts all the parameters of its `models` as trainable.
        """
        total = sum(hub.count_weights(model.name) for model in self.models())
        return ParameterCount(trained=total) if total else None

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int | None:
        """Returns roughly how many bytes of activations one micro-batch takes, or None if that is unknown.

        A micro-batch is one of `shares` equal parts of a global batch. With this estimate, a student that clearly
        cannot fit is refused before the teacher runs. Without it, there is only a warning.
        """
        return None

    # The export

    def card_info(self) -> CardInfo:
        """Returns what the export's model card says about the student."""
        return CardInfo("A distilled student", {}, None, "Load it as its task's `load_export` does.")
