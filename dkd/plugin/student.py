"""A method's student, as the engine trains, asks and exports it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from dkd.errors import UserError
from dkd.exports import DESCRIPTION, Export
from dkd.plugin.files import OWN
from dkd.plugin.method import Method, Tensors
from dkd.shapes import Shapes
from dkd.task import Collator, Predictor, Record, Sample, Student

_ONE_TYPE_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase),
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm),
)
"""These refuse an input that is not of their weights' type."""


class Learner(Student):
    def __init__(self, method: Method[Any], module: torch.nn.Module, terms: Sequence[str]) -> None:
        super().__init__()
        if kept := [name for name, one in module.named_modules() if getattr(one, "track_running_stats", False)]:
            raise UserError(
                f"The student's {kept[0]} keeps running statistics, which depend on the ranks and are in no "
                "checkpoint. Use a layer norm or a group norm."
            )
        self.method, self.network, self.terms = method, module, terms
        if any(buffer.is_floating_point() for buffer in module.buffers()):
            for layer in module.modules():
                if isinstance(layer, _ONE_TYPE_LAYERS):
                    layer.register_forward_pre_hook(_cast_to_weights, with_kwargs=True)

    def forward(self, batch: tuple[Tensors, Tensors, int]) -> Tensors:
        inputs, taught, examples = batch
        losses = self.method.losses(self.network, inputs, taught)
        for term in self.terms:
            if term not in losses or losses[term].shape != (examples,):
                raise UserError(f"`losses` must give the term {term}, with one value for each example and no mean.")
        return {term: losses[term].float().sum() for term in self.terms}

    def collator(self) -> Collator:
        return _MethodCollator(self.method)

    def predictor(self) -> Predictor:
        return Asked(self.method, self.network)

    def export(self, folder: Path) -> None:
        folder.mkdir()
        self.method.save(self.network, folder)
        Export(task=self.method.recipe.task).write(folder / DESCRIPTION)


def _cast_to_weights(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A buffer stays in fp32 in a 16-bit run, and so does what is added to it, such as a table of positions."""
    weight = next(layer.parameters(), None)

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(weight.dtype) if is_float and weight is not None else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


@dataclass(frozen=True)
class _MethodCollator(Collator):
    method: Method[Any]

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> tuple[Tensors, Tensors, int]:
        taught = {}
        for name in samples[0].arrays:
            each = [torch.from_numpy(sample.arrays[name]).float() for sample in samples]
            taught[name] = pad_sequence(each, batch_first=True) if each[0].ndim else torch.stack(each)
        return dict(self.method.collate([sample.record[OWN] for sample in samples])), taught, len(samples)


@dataclass(frozen=True)
class Asked(Predictor):
    method: Method[Any]
    network: torch.nn.Module

    @torch.inference_mode()
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        device, batch = next(self.network.parameters()).device, self.method.collate([one[OWN] for one in records])
        return self.method.predict(self.network.eval(), {name: value.to(device) for name, value in batch.items()})
