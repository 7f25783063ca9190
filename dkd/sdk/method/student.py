"""A method's student, in the form in which the engine trains, validates and exports it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from dkd.errors import UserError
from dkd.sdk.batching.shapes import Shapes
from dkd.sdk.data import Record
from dkd.sdk.method.data import RECORD_KEY, MethodData
from dkd.sdk.method.hooks import Hooks, Tensors
from dkd.sdk.method.independence import coupled_terms
from dkd.sdk.method.metrics import MethodMetrics
from dkd.sdk.method.mixed_precision import NormsInFp32, cast_inputs_to_weights, has_running_statistics
from dkd.sdk.method.teacher import TEACHER_COLUMN, WIDTHS_FILE
from dkd.sdk.models import hub
from dkd.sdk.models.exports import DESCRIPTION, Export
from dkd.sdk.models.initialization import fixed_seed
from dkd.sdk.predictor import Predictor
from dkd.sdk.scored_models import ModelInfo
from dkd.sdk.student import Batching, ByExamples, ByTokens, CardInfo, Collator, StudentModel, StudentSpec
from dkd.sdk.teacher import Assets, Sample
from dkd.torch_internals import is_batch_norm
from dkd.weights import placement


class MethodBatch(NamedTuple):
    """A training batch, with the two dictionaries that a method's `losses` takes."""

    inputs: Tensors
    teacher_outputs: Tensors
    example_count: int


@dataclass
class MethodStudent(StudentSpec):
    """Builds, batches and loads a method's student."""

    method: Hooks
    data: MethodData

    def build(self, assets: Assets) -> StudentModel:
        widths = json.loads((assets[TEACHER_COLUMN] / WIDTHS_FILE).read_bytes())
        return MethodModel(self.method, self.method.student(widths), list(self.weights()))

    def load_export(self, folder: Path, device: torch.device) -> Predictor:
        Export.read(folder / DESCRIPTION)  # This refuses an export of a newer format.
        network = placement.place(self.method.load(folder), device)
        return _MethodPredictor(self.method, network)

    def batching(self) -> Batching:
        train = self.method.recipe.train
        if train.batch_tokens:
            return ByTokens(train.batch_tokens)
        return ByExamples(train.batch_size, per_sample=1, one_each=True)

    def weights(self) -> dict[str, float]:
        return {term: weight for term, weight in self.method.recipe.loss if weight}

    def repeats(self, assets: Assets) -> np.ndarray | None:
        return self.data.repeats(assets[TEACHER_COLUMN])

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        counts = super().counts(lengths, examples)
        for term in self.method.token_terms:
            counts[term] = int(lengths[:, -1].sum())  # The last length is that of `TokensColumn`.
        return counts

    def models(self) -> list[hub.Model]:
        model_name = self.method.recipe.student.model
        return [hub.Model(model_name, needs_tokenizer=False)] if model_name else []

    def pretrained_name(self) -> str | None:
        return self.method.recipe.student.model

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Accepts any cache, since it holds a scored split's records as the corpus gives them."""
        return True

    def card_info(self) -> CardInfo:
        recipe = self.method.recipe
        return CardInfo(
            title=f"A student of the task {recipe.task}",
            models={"teacher": recipe.teacher.model, "first weights": recipe.student.model},
            corpus=None,
            usage=self.method.usage or f"Load it as `{type(self.method).__name__}.load` does.",
        )


class MethodModel(StudentModel):
    """Wraps the module that a method's `student` returns, so that its forward pass gives the summed loss terms."""

    def __init__(self, method: Hooks, network: torch.nn.Module, terms: Sequence[str]) -> None:
        super().__init__()
        self.method = method
        self.network = network
        self.terms = terms
        self.has_running_statistics = has_running_statistics(network)
        cast_inputs_to_weights(network)

    def forward(self, batch: MethodBatch) -> Tensors:
        return {term: values.float().sum() for term, values in self._example_losses(batch).items()}

    def _example_losses(self, batch: MethodBatch) -> Tensors:
        """Returns each term that is on, with one value for each example."""
        with NormsInFp32() if self.has_running_statistics else nullcontext():
            losses = self.method.losses(self.network, batch.inputs, batch.teacher_outputs)

        for term in self.terms:
            if term not in losses or losses[term].shape != (batch.example_count,):
                raise UserError(f"`losses` must give the term {term}, with one value for each example and no mean.")
        return {term: losses[term] for term in self.terms}

    def check(self, first_batch: Callable[[], list[Sample]], shares: int) -> None:
        """Tries the method's losses on the first batch, if that is split, so that a mistake shows before training.

        `first_batch()` reads that batch's samples. `shares` is the number of ranks times the number of micro-batches.
        """
        if shares > 1:
            with self._trial():
                self._refuse_dependence_on_the_layout(first_batch(), shares)

    def check_scoring(self, some_records: Callable[[], list[Record]]) -> None:
        """Tries `predict`, `grade` and the corpus metrics. A training record would not do, as it needs no answer."""
        records = some_records()
        with self._trial(), fixed_seed(0):
            predictions = self.predictor().predict(records, Counter())
            MethodMetrics(self.method).statistics(records, predictions)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Puts the buffers back after the block, since the hooks may change them and a trial must leave no trace."""
        saved_buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]
        self.eval()
        yield
        for buffer, saved_value in saved_buffers:
            buffer.data = saved_value

    def _refuse_dependence_on_the_layout(self, samples: list[Sample], shares: int) -> None:
        """Refuses a method that would fail, or have another loss, when a batch is split into `shares` parts."""
        has_batch_norm = any(is_batch_norm(layer) for layer in self.modules())
        if has_batch_norm and len(samples) <= 2 * shares:
            raise UserError(
                f"A batch of {len(samples)} examples is too small for batch norm on {shares} ranks and micro-batches, "
                "which each need at least two. Use fewer, or raise train.batch_size."
            )

        for term in coupled_terms(samples, self.collator(), self._example_losses):
            if term not in self.method.per_device_terms:
                raise UserError(
                    f"An example's value of the loss term {term} depends on the others in its batch, as with in-batch "
                    "negatives or padding that is not masked. So it would change with the ranks and "
                    "train.accumulation. Train on one rank with train.accumulation=1, or list it in the method's "
                    "`per_device_terms`."
                )

    def collator(self) -> Collator:
        return _MethodCollator(self.method)

    def predictor(self) -> Predictor:
        return _MethodPredictor(self.method, self.network)

    def export(self, folder: Path) -> None:
        folder.mkdir()
        self.method.save(self.network, folder)
        Export(task=self.method.recipe.task).save(folder)


@dataclass(frozen=True)
class _MethodCollator(Collator):
    method: Hooks

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> MethodBatch:
        teacher_outputs = {}
        for name in samples[0].arrays:
            teacher_outputs[name] = _stack_padded([sample.arrays[name] for sample in samples])
        inputs = self.method.collate([sample.record[RECORD_KEY] for sample in samples])
        return MethodBatch(dict(inputs), teacher_outputs, len(samples))


def _stack_padded(arrays: Sequence[np.ndarray]) -> torch.Tensor:
    """Stacks one output of each example, with floats in fp32, and with zeros after the shorter ones."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if any(tensor.is_floating_point() for tensor in tensors):
        tensors = [tensor.float() for tensor in tensors]
    # A scalar has no length to pad.
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return pad_sequence(tensors, batch_first=True)


@dataclass(frozen=True)
class _MethodPredictor:
    method: Hooks
    network: torch.nn.Module

    @property
    def info(self) -> ModelInfo:
        return ModelInfo.of(self.network)

    @torch.inference_mode()
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        device = next(self.network.parameters()).device
        batch = self.method.collate([record[RECORD_KEY] for record in records])
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        return self.method.predict(self.network.eval(), batch)
