"""Turns sentences and cached samples into tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from dkd.packed import Packing
from dkd.task import Sample
from dkd.tasks.translation.vocabulary import PAD

SIDES = ("source", "target")


class Tokens(NamedTuple):
    ids: torch.Tensor
    """Sentences end to end."""
    packing: Packing


class Lesson(NamedTuple):
    """What NST compares, for the tokens that the teacher has too."""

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
    """The token after each of those, with none for the filler."""
    lesson: Lesson | None


def field_name(side: str, store: str) -> str:
    return f"{side}_{store}"


@dataclass(frozen=True)
class Collator:
    starts: Sequence[int]
    """The decoder's first token in each direction that is trained."""
    is_shared: np.ndarray
    """For each student id, whether the teacher has that token."""
    store: str
    multiple: int
    """Of a batch's rows."""

    def __call__(self, samples: Sequence[Sample]) -> list[Direction]:
        pairs = zip(self.starts, (SIDES, SIDES[::-1]), strict=False)
        return [self._direction(samples, start, *sides) for start, sides in pairs]

    def _direction(self, samples: Sequence[Sample], start: int, x: str, y: str) -> Direction:
        sources, targets = ([sample.record[f"{side}_ids"] for sample in samples] for side in (x, y))
        source = pack(sources, self.multiple)
        inputs = pack([[start, *target[1:-1]] for target in targets], self.multiple)
        labels = torch.from_numpy(_end_to_end(target[1:] for target in targets))
        if (field := field_name(x, self.store)) not in samples[0].arrays:
            return Direction(source, inputs, labels, None)
        is_shared = self.is_shared[source.ids[: source.packing.real].numpy()]
        arrays = [sample.arrays[field] for sample in samples]
        packing = Packing.of(np.add.reduceat(is_shared, source.packing.firsts.numpy()))
        teacher = _from_triangles(arrays, packing.mask.numpy()) if self.store == "matrices" else np.concatenate(arrays)
        lesson = Lesson(torch.from_numpy(np.flatnonzero(is_shared)), packing, torch.from_numpy(teacher))
        return Direction(source, inputs, labels, lesson)


def pack(sentences: Sequence[Sequence[int]], multiple: int = 1) -> Tokens:
    packing = Packing.of([len(sentence) for sentence in sentences], multiple)
    return Tokens(torch.from_numpy(_end_to_end([*sentences, [PAD] * len(packing.filler)])), packing)


def _end_to_end(sentences: Iterable[Sequence[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(sentences), np.int64)


def _from_triangles(triangles: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    upper = np.triu(mask[:, :, None] & mask[:, None, :])
    matrices = np.zeros(upper.shape, triangles[0].dtype)
    matrices[upper] = matrices.mT[upper] = np.concatenate(triangles)
    return matrices


def pad(sentences: Sequence[Sequence[int] | np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and a mask that is true on real tokens."""
    lengths = np.array([len(sentence) for sentence in sentences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, PAD, dtype=np.int64)
    ids[mask] = np.concatenate(sentences)
    return torch.from_numpy(ids), torch.from_numpy(mask)


def by_length(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Groups of sentences of like length, each within `batch_tokens` when padded, or a sentence alone."""
    longest_first = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    start = 0
    while start < len(lengths):
        size = max(1, batch_tokens // lengths[longest_first[start]])
        yield longest_first[start : start + size]
        start += size
