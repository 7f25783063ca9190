"""A method's student, as the engine trains, asks and exports it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from dkd.errors import UserError
from dkd.exports import DESCRIPTION, Export
from dkd.plugin.files import OWN
from dkd.plugin.method import Method, Tensors
from dkd.task import Predictor, Record, Sample, Student


class Learner(Student):
    def __init__(self, method: Method[Any], module: torch.nn.Module, terms: Sequence[str]) -> None:
        super().__init__()
        if kept := [name for name, one in module.named_modules() if getattr(one, "track_running_stats", False)]:
            raise UserError(
                f"The student's {kept[0]} keeps running statistics, which depend on the ranks and are in no "
                "checkpoint. Use a layer norm or a group norm."
            )
        self.method, self.network, self.terms = method, module, terms

    def forward(self, batch: tuple[Tensors, Tensors, int]) -> Tensors:
        inputs, taught, examples = batch
        losses = self.method.losses(self.network, inputs, taught)
        for term in self.terms:
            if term not in losses or losses[term].shape != (examples,):
                raise UserError(f"`losses` must give the term {term}, with one value for each example and no mean.")
        return {term: losses[term].float().sum() for term in self.terms}

    def collator(self) -> Callable[[Sequence[Sample]], tuple[Tensors, Tensors, int]]:
        return partial(_collate, self.method)

    def predictor(self) -> Predictor:
        return Asked(self.method, self.network)

    def export(self, folder: Path) -> None:
        folder.mkdir()
        self.method.save(self.network, folder)
        Export(task=self.method.recipe.task).write(folder / DESCRIPTION)


def _collate(method: Method[Any], samples: Sequence[Sample]) -> tuple[Tensors, Tensors, int]:
    taught = {}
    for name in samples[0].arrays:
        each = [torch.from_numpy(sample.arrays[name]).float() for sample in samples]
        taught[name] = pad_sequence(each, batch_first=True) if each[0].ndim else torch.stack(each)
    return dict(method.collate([sample.record[OWN] for sample in samples])), taught, len(samples)


@dataclass(frozen=True)
class Asked(Predictor):
    method: Method[Any]
    network: torch.nn.Module

    @torch.inference_mode()
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        device, batch = next(self.network.parameters()).device, self.method.collate([one[OWN] for one in records])
        return self.method.predict(self.network.eval(), {name: value.to(device) for name, value in batch.items()})
