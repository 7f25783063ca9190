"""A method's student, as the engine trains, asks and exports it."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from dkd.errors import UserError
from dkd.sdk.batching.shapes import Shapes
from dkd.sdk.data import Record
from dkd.sdk.method.data import OWN
from dkd.sdk.method.hooks import Hooks, Tensors
from dkd.sdk.method.independence import coupled_terms
from dkd.sdk.method.metrics import MethodMetrics
from dkd.sdk.method.teacher import TEACHER, WIDTHS
from dkd.sdk.models import hub
from dkd.sdk.models.exports import DESCRIPTION, Export
from dkd.sdk.models.pretrained import seeded
from dkd.sdk.student import Batching, ByExamples, ByTokens, CardInfo, Collator, Predictor, StudentModel, StudentSpec
from dkd.sdk.teacher import Assets, Sample
from dkd.torch_internals import is_batch_norm, tree_map_only
from dkd.weights import placement

_ONE_TYPE_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase),
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm),
)
"""These refuse an input that is not of their weights' type."""


@dataclass
class MethodStudent(StudentSpec):
    method: Hooks

    def build(self, assets: Assets) -> StudentModel:
        widths = json.loads((assets[TEACHER] / WIDTHS).read_bytes())
        return MethodModel(self.method, self.method.student(widths), list(self.weights()))

    def load_export(self, folder: Path, device: torch.device) -> Predictor:
        Export.read(folder / DESCRIPTION)  # It refuses a newer format.
        return _MethodPredictor(self.method, placement.place(self.method.load(folder), device))

    def batching(self) -> Batching:
        train = self.method.recipe.train
        return ByTokens(train.batch_tokens) if train.batch_tokens else ByExamples(train.batch_size, 1, one_each=True)

    def weights(self) -> dict[str, float]:
        return {term: weight for term, weight in self.method.recipe.loss if weight}

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        return super().counts(lengths, examples) | dict.fromkeys(self.method.token_terms, int(lengths[:, -1].sum()))

    def models(self) -> list[hub.Model]:
        name = self.method.recipe.student.model
        return [hub.Model(name, needs_tokenizer=False)] if name else []

    def card_info(self) -> CardInfo:
        recipe = self.method.recipe
        models = {"teacher": recipe.teacher.model, "first weights": recipe.student.model}
        usage = self.method.usage or f"Load it as `{type(self.method).__name__}.load` does."
        return CardInfo(f"A student of the task {recipe.task}", models, None, usage)


class MethodModel(StudentModel):
    def __init__(self, method: Hooks, module: torch.nn.Module, terms: Sequence[str]) -> None:
        super().__init__()
        self.method, self.network, self.terms = method, module, terms
        self.has_statistics = any(getattr(layer, "track_running_stats", False) for layer in module.modules())
        if any(buffer.is_floating_point() for buffer in module.buffers()):
            for layer in module.modules():
                if isinstance(layer, _ONE_TYPE_LAYERS):
                    layer.register_forward_pre_hook(_cast_to_weights, with_kwargs=True)

    def forward(self, batch: tuple[Tensors, Tensors, int]) -> Tensors:
        return {term: values.float().sum() for term, values in self._losses(batch).items()}

    def _losses(self, batch: tuple[Tensors, Tensors, int]) -> Tensors:
        inputs, taught, examples = batch
        with _StatisticsInFp32() if self.has_statistics else nullcontext():
            losses = self.method.losses(self.network, inputs, taught)
        for term in self.terms:
            if term not in losses or losses[term].shape != (examples,):
                raise UserError(f"`losses` must give the term {term}, with one value for each example and no mean.")
        return {term: losses[term] for term in self.terms}

    def check(self, first_batch: Callable[[], list[Sample]], shares: int) -> None:
        samples, buffers = first_batch(), [(buffer, buffer.clone()) for buffer in self.buffers()]
        self.eval()
        with seeded(0):
            records = [sample.record for sample in samples[:2]]
            MethodMetrics(self.method).statistics(records, self.predictor().predict(records, Counter()))
        if shares > 1:
            self._refuse_dependence_on_the_layout(samples, shares)
        for buffer, before in buffers:
            buffer.data = before

    def _refuse_dependence_on_the_layout(self, samples: list[Sample], shares: int) -> None:
        if any(is_batch_norm(layer) for layer in self.modules()) and len(samples) <= 2 * shares:
            raise UserError(
                f"A batch of {len(samples)} examples is too small for batch norm on {shares} ranks and micro-batches, "
                "which each need at least two. Use fewer, or raise train.batch_size."
            )
        coupled = coupled_terms(samples, self.collator(), self._losses)
        if terms := [term for term in coupled if term not in self.method.per_device_terms]:
            raise UserError(
                f"An example's value of the loss term {terms[0]} depends on the others in its batch, as with in-batch "
                "negatives or padding that is not masked. So it would change with the ranks and train.accumulation. "
                "Train on one rank with train.accumulation=1, or list it in the method's `per_device_terms`."
            )

    def collator(self) -> Collator:
        return _MethodCollator(self.method)

    def predictor(self) -> Predictor:
        return _MethodPredictor(self.method, self.network)

    def export(self, folder: Path) -> None:
        folder.mkdir()
        self.method.save(self.network, folder)
        Export(task=self.method.recipe.task).write(folder / DESCRIPTION)


class _StatisticsInFp32(TorchFunctionMode):
    """In a 16-bit run a norm's weights have 16 bits and its running statistics 32. PyTorch's kernels need one type."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (nn.functional.batch_norm, nn.functional.instance_norm):
            return function(*args, **kwargs or {})
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs or {}))
        return function(*wide_args, **wide_kwargs).to(args[0].dtype)


def _cast_to_weights(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A buffer stays in fp32 in a 16-bit run, and so does what is added to it, such as a table of positions."""
    weight = next(layer.parameters(), None)

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(weight.dtype) if is_float and weight is not None else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


@dataclass(frozen=True)
class _MethodCollator(Collator):
    method: Hooks

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> tuple[Tensors, Tensors, int]:
        taught = {}
        for name in samples[0].arrays:
            each = [torch.from_numpy(sample.arrays[name]) for sample in samples]
            each = [one.float() for one in each] if any(one.is_floating_point() for one in each) else each
            taught[name] = pad_sequence(each, batch_first=True) if each[0].ndim else torch.stack(each)
        return dict(self.method.collate([sample.record[OWN] for sample in samples])), taught, len(samples)


@dataclass(frozen=True)
class _MethodPredictor:
    method: Hooks
    network: torch.nn.Module

    @torch.inference_mode()
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        device, batch = next(self.network.parameters()).device, self.method.collate([one[OWN] for one in records])
        return self.method.predict(self.network.eval(), {name: value.to(device) for name, value in batch.items()})
