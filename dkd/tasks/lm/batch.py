"""Collates cached samples into a batch: the model's rows, and the teacher's targets for their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dkd.api import Collator, PaddingCollator, Sample, Shapes, SparseTargets
from dkd.tasks.lm.recipe import LmLoss
from dkd.tasks.lm.rows import NO_LABEL, BatchSize, Rows, input_length, make_rows
from dkd.tasks.lm.target_format import TARGET_STORE

_EMPTY_CELL_COST = 0.001
"""A GPU's attention starts work on sequences × max_length cells. An empty cell costs this fraction of a token."""


class Batch(NamedTuple):
    """Holds one micro-batch, as `LmStudent.forward` takes it."""

    rows: Rows
    teacher: SparseTargets | None = None
    """The teacher's distribution for each label, if `loss.kl` is on."""
    tail_mass: torch.Tensor | None = None
    """The teacher's mass outside its top k for each label, if `loss.tail` is `bucket`."""


@dataclass(frozen=True)
class UnpackedCollator(Collator):
    """Gives each sequence a padded row. It takes no fixed shapes, which would multiply the padding."""

    loss: LmLoss
    new_ids: torch.Tensor | None = None
    """The student's id for each of the cache's, if its vocabulary is trimmed."""

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> Batch:
        rows = make_rows([sample.record for sample in samples], is_packed=False)
        return _renumbered(_add_targets(rows, samples, self.loss), self.new_ids)


@dataclass(frozen=True)
class PackingCollator(PaddingCollator):
    """Packs all the sequences into one row. Its shapes are `BatchSize`s."""

    loss: LmLoss
    flops_per_token: int
    flops_per_label: int
    new_ids: torch.Tensor | None = None

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> Batch:
        size = BatchSize(*shapes.holding(self.measure(samples))) if shapes else None
        rows = make_rows([sample.record for sample in samples], is_packed=True, size=size)
        return _renumbered(_add_targets(rows, samples, self.loss), self.new_ids)

    def measure(self, samples: Sequence[Sample]) -> BatchSize:
        # A sample's `lengths` are its numbers of tokens and of labels.
        lengths = [input_length(sample.lengths[0]) for sample in samples]
        return BatchSize.of(lengths, labels=sum(sample.lengths[1] for sample in samples))

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """Returns the FLOPs of a pass over each shape. `shapes` is [shapes, 4], with a `BatchSize` in each row."""
        sequences, max_length, tokens, labels = shapes.T.astype(float)
        tokens = tokens + _EMPTY_CELL_COST * sequences * max_length
        return self.flops_per_token * tokens + self.flops_per_label * labels


def _add_targets(rows: Rows, samples: Sequence[Sample], loss: LmLoss) -> Batch:
    """Returns the batch of these rows, with the teacher's cached targets for their labels if `loss.kl` is on."""
    if not loss.kl:
        return Batch(rows)
    arrays = [sample.arrays for sample in samples]
    teacher, tail_mass = TARGET_STORE.read(arrays, len(rows.labels), tail=loss.tail, temperature=loss.temperature)
    return Batch(rows, teacher, tail_mass)


def _renumbered(batch: Batch, new_ids: torch.Tensor | None) -> Batch:
    """Returns a batch in a trimmed vocabulary. A token that is gone leaves its probability to its first piece."""
    if new_ids is None:
        return batch
    rows = batch.rows
    labels = torch.where(rows.labels == NO_LABEL, NO_LABEL, new_ids[rows.labels.clamp(min=0)])
    batch = batch._replace(rows=rows._replace(input_ids=new_ids[rows.input_ids], labels=labels))
    if batch.teacher is None:
        return batch

    ids, probs, entropy = batch.teacher
    is_sparse = ids.shape[1] > 0
    if is_sparse:
        return batch._replace(teacher=SparseTargets(new_ids[ids], probs, entropy))
    probs = probs.new_zeros(len(probs), int(new_ids.max()) + 1).index_add_(1, new_ids[: probs.shape[1]], probs)
    return batch._replace(teacher=SparseTargets(ids, probs, torch.special.entr(probs).sum(dim=1)))
