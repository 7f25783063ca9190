"""Turns sentences and cached samples into tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.sdk.batching.packed import PackedSize, Packing
from dkd.sdk.batching.shapes import Shape, Shapes, extended, joined
from dkd.sdk.student import PaddingCollator
from dkd.sdk.targets.sparse import SparseTargets
from dkd.sdk.teacher import Sample

SIDES = ("source", "target")
DISTRIBUTIONS = ("kd_ids", "kd_probs", "kd_entropy")
"""The arrays that hold a pair's `SparseTargets`."""
_COST_OF_A_GRID_PLACE = 0.25  # Against a packed row's. Only attention works on the grid.
Size = PackedSize | None


class Tokens(NamedTuple):
    ids: torch.Tensor
    """Sentences end to end."""
    packing: Packing


class NstTargets(NamedTuple):
    """What NST compares, for the tokens that line up with the teacher's."""

    at: torch.Tensor
    """Which of the student's those are."""
    packing: Packing
    teacher: torch.Tensor
    """Embeddings as tokens × width, or matrices as sentences × tokens × tokens."""


class Direction(NamedTuple):
    source: Tokens
    """As `<s> … </s>`."""
    inputs: Tokens
    """The decoder's: the token that names the language, and the target's words."""
    labels: torch.Tensor
    """The token after each of those."""
    nst_targets: NstTargets | None
    kd_targets: SparseTargets | None
    """The translator's distribution for each label."""
    context: Any = None
    """Tensors from outside the text, for a student that reads any."""


def field_name(side: str, store: str) -> str:
    return f"{side}_{store}"


def unaligned_key(side: str) -> str:
    """Of a record's list of the student's tokens that have no output of the teacher's."""
    return f"{side}_unaligned"


@dataclass(frozen=True)
class PairCollator(PaddingCollator):
    """A shape is the `PackedSize` of each direction's source, and then of its decoder's inputs."""

    starts: Sequence[int]
    """The decoder's first token in each direction that is trained."""
    is_shared: np.ndarray
    """For each student id, whether the teacher has that token. Only a cache of version 1 lines up by this."""
    store: str
    multiple: int
    """Of the rows of a batch that has no fixed shape."""

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> list[Direction]:
        sizes = self._sizes(samples, shapes)
        each = zip(self.starts, (SIDES, SIDES[::-1]), sizes[::2], sizes[1::2], strict=False)
        return [self._direction(samples, *direction) for direction in each]

    def measure(self, samples: Sequence[Sample]) -> Shape:
        source, target = np.array([sample.lengths for sample in samples]).T
        each = (source, target - 1, target, source - 1)[: 2 * len(self.starts)]
        return tuple(size for lengths in each for size in PackedSize.of(lengths))

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        sentences, length, rows = (shapes[:, first::3] for first in range(3))
        return (rows + _COST_OF_A_GRID_PLACE * sentences * length).sum(axis=1)

    def _sizes(self, samples: Sequence[Sample], shapes: Shapes | None) -> Sequence[Size]:
        if not shapes and self.multiple == 1:
            return [None] * 2 * len(self.starts)
        shape = shapes.holding(self.measure(samples)) if shapes else self.measure(samples)
        sizes = [PackedSize(*shape[start : start + 3]) for start in range(0, len(shape), 3)]
        return sizes if shapes else [size._replace(tokens=size.tokens + -size.tokens % self.multiple) for size in sizes]

    def _direction(self, samples: Sequence[Sample], start: int, sides: Sequence[str], *sizes: Size) -> Direction:
        sources, targets = ([sample.record[f"{side}_ids"] for sample in samples] for side in sides)
        source = pack(sources, sizes[0])
        inputs = pack([[start, *target[1:-1]] for target in targets], sizes[1])
        labels = torch.from_numpy(extended(_end_to_end(target[1:] for target in targets), len(inputs.ids)))
        is_taught = sides[0] == "source" and DISTRIBUTIONS[0] in samples[0].arrays
        kd_targets = _kd_targets(samples, len(labels)) if is_taught else None
        if (field := field_name(sides[0], self.store)) not in samples[0].arrays:
            return Direction(source, inputs, labels, None, kd_targets)
        is_shared = self._shared_tokens(source, [sample.record.get(unaligned_key(sides[0])) for sample in samples])
        nst_targets = self._nst_targets(source, is_shared, [sample.arrays[field] for sample in samples], sizes[0])
        return Direction(source, inputs, labels, nst_targets, kd_targets)

    def _shared_tokens(self, source: Tokens, unaligned: list[list[int] | None]) -> np.ndarray:
        ids = source.ids[: source.packing.real].numpy()
        is_shared, bounds = np.ones(len(ids), bool), [*source.packing.firsts[: len(unaligned)].tolist(), len(ids)]
        for (start, end), places in zip(pairwise(bounds), unaligned, strict=True):
            if places is None:
                is_shared[start:end] = self.is_shared[ids[start:end]]
            elif places:
                is_shared[start:end][places] = False
        return is_shared

    def _nst_targets(self, source: Tokens, is_shared: np.ndarray, arrays: list[np.ndarray], size: Size) -> NstTargets:
        packing = Packing.of(np.add.reduceat(is_shared, source.packing.firsts[: len(arrays)].numpy()), size)
        rows, is_token = len(packing.places), packing.is_token.numpy()
        teacher = _from_triangles(arrays, is_token) if self.store == "matrices" else joined(arrays, rows)
        at = extended(np.flatnonzero(is_shared), rows)
        return NstTargets(torch.from_numpy(at), packing, torch.from_numpy(teacher))


def _kd_targets(samples: Sequence[Sample], rows: int) -> SparseTargets:
    ids, probs, entropy = (joined([sample.arrays[name] for sample in samples], rows) for name in DISTRIBUTIONS)
    return SparseTargets(torch.from_numpy(ids).long(), torch.from_numpy(probs), torch.from_numpy(entropy))


def pack(sentences: Sequence[Sequence[int]], size: PackedSize | None = None) -> Tokens:
    """Filler rows hold 0."""
    packing = Packing.of([len(sentence) for sentence in sentences], size)
    return Tokens(torch.from_numpy(extended(_end_to_end(sentences), len(packing.places))), packing)


def _end_to_end(sentences: Iterable[Sequence[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(sentences), np.int64)


def _from_triangles(triangles: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    upper = np.triu(mask[:, :, None] & mask[:, None, :])
    matrices = np.zeros(upper.shape, triangles[0].dtype)
    matrices[upper] = matrices.mT[upper] = np.concatenate(triangles)
    return matrices
