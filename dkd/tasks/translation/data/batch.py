"""Collates cached sentence pairs into the packed tensors that the student trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import (
    PackedSize,
    Packer,
    Packing,
    PaddingCollator,
    Sample,
    Shapes,
    SparseTargets,
    TargetStore,
    concatenate_padded,
)
from dkd.tasks.translation.data import teacher_targets

SIDES = ("source", "target")
RELEASED_KD_STORE = TargetStore("kd_ids", "kd_probs", "kd_entropy")
"""Names the arrays that hold a pair's next-token distributions in a column of version 1, in the student's ids."""

_GRID_CELL_COST = 0.25
"""A cell of the padded grid costs this fraction of a packed token, since only attention works on the grid."""
_SIZES_PER_PACKING = len(PackedSize._fields)


class Tokens(NamedTuple):
    """Holds sentences that are packed end to end."""

    ids: torch.Tensor
    packing: Packing


class NstTargets(NamedTuple):
    """Holds what NST compares the student's encoder with, for the tokens that line up with the teacher's."""

    token_indices: torch.Tensor
    """The indices of the lined-up tokens among the student's packed source tokens."""
    packing: Packing
    teacher: torch.Tensor
    """The teacher's embeddings as [tokens, width], or its selectivity matrices as [sentences, length, length]."""


class Direction(NamedTuple):
    """Holds a batch for one direction of translation. In the reverse direction, `source` has the pairs' targets."""

    source: Tokens
    """The encoder's input, with each sentence as `<s> … </s>`."""
    inputs: Tokens
    """The decoder's input: the token that names the language, and then the translation's words."""
    labels: torch.Tensor
    """The token that follows each of the decoder's inputs."""
    nst_targets: NstTargets | None
    kd_targets: SparseTargets | None
    """The translation teacher's distribution for each label."""
    context: Any = None
    """Tensors from outside the text, for a student that reads any."""


def teacher_array_name(side: str, store: str) -> str:
    """Returns the name of the array that has the teacher's outputs for one side, in this kind of `cache.store`."""
    return f"{side}_{store}"


def unaligned_key(side: str) -> str:
    """Returns the key of a `PairRecord`'s list of positions whose student token has no output from the teacher."""
    return f"{side}_unaligned"


def teacher_positions_key(side: str) -> str:
    """Returns the key of a `PairRecord`'s list of the teacher's tokens that line up with one of the student's.

    A record lacks the key if all the tokens in its array do.
    """
    return f"{side}_teacher_positions"


@dataclass(frozen=True)
class PairCollator(PaddingCollator):
    """Makes a `Direction` for each direction that is trained. Each sample's record is a `corpus.PairRecord`.

    A shape lists a `PackedSize` for the first direction's source and another for its decoder's inputs, and then the
    same two for any second direction.
    """

    start_token_ids: Sequence[int]
    """The decoder's first token in each direction that is trained."""
    is_teacher_token: np.ndarray
    """Says for each student id whether the teacher has that token. Only a cache of version 1 is aligned by this."""
    store: str
    """The recipe's `cache.store`."""
    multiple: int
    """A batch that has no fixed shape is filled up to a multiple of this many tokens."""
    student_ids: np.ndarray | None = None
    """The student's id for each of the translator's, if the cache has distributions in the translator's ids."""

    def __call__(self, samples: Sequence[Sample], shapes: Shapes | None = None) -> list[Direction]:
        sizes = self._packed_sizes(samples, shapes)
        directions = []
        for index, start_token_id in enumerate(self.start_token_ids):
            # Each direction has two sizes: its source's, and that of its decoder's inputs.
            source_size, inputs_size = sizes[2 * index : 2 * index + 2]
            directions.append(self._direction(samples, start_token_id, source_size, inputs_size, is_reverse=index > 0))
        return directions

    def measure(self, samples: Sequence[Sample]) -> tuple[int, ...]:
        """Returns the smallest shape that holds these samples. A second direction swaps the two sides."""
        source_lengths, target_lengths = np.array([sample.lengths for sample in samples]).T
        # The decoder does not read a sentence's last token.
        shape: tuple[int, ...] = (*PackedSize.of(source_lengths), *PackedSize.of(target_lengths - 1))
        if len(self.start_token_ids) == 2:
            shape += (*PackedSize.of(target_lengths), *PackedSize.of(source_lengths - 1))
        return shape

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        """Estimates the work of a batch of each shape, as its packed tokens plus a share of its padded grids' cells."""
        sizes = shapes.reshape(len(shapes), -1, _SIZES_PER_PACKING)
        sequences, max_length, tokens = np.moveaxis(sizes, 2, 0)  # Each is [shapes, packings].
        return (tokens + _GRID_CELL_COST * sequences * max_length).sum(axis=1)

    def _packed_sizes(self, samples: Sequence[Sample], shapes: Shapes | None) -> Sequence[PackedSize | None]:
        """Returns the size to fill each packing up to, in the order of a shape. None asks for no filler."""
        if shapes:
            return _split_shape(shapes.holding(self.measure(samples)))
        if self.multiple == 1:
            return [None] * (2 * len(self.start_token_ids))  # Each direction packs its source and its decoder's inputs.

        sizes = []
        for size in _split_shape(self.measure(samples)):
            filler_tokens = -size.tokens % self.multiple
            sizes.append(size._replace(tokens=size.tokens + filler_tokens))
        return sizes

    def _direction(
        self,
        samples: Sequence[Sample],
        start_token_id: int,
        source_size: PackedSize | None,
        inputs_size: PackedSize | None,
        *,
        is_reverse: bool,
    ) -> Direction:
        """Packs one direction's tensors, with the teachers' targets if the samples have their arrays."""
        source_side, target_side = reversed(SIDES) if is_reverse else SIDES
        sources = [sample.record[f"{source_side}_ids"] for sample in samples]
        targets = [sample.record[f"{target_side}_ids"] for sample in samples]

        source_packer = Packer([len(ids) for ids in sources], source_size)
        source = Tokens(source_packer.pack(sources), source_packer.packing())

        # A target is `<s> … </s>`. The decoder reads it with the start token in place of `<s>` and without `</s>`, and
        # predicts all that follows `<s>`. So both are one token shorter than the target.
        target_packer = Packer([len(ids) - 1 for ids in targets], inputs_size)
        input_ids = target_packer.pack([start_token_id, *ids[1:-1]] for ids in targets)
        labels = target_packer.pack(ids[1:] for ids in targets)

        nst_targets = None
        if teacher_array_name(source_side, self.store) in samples[0].arrays:
            is_aligned = self._is_aligned(samples, source_side, source_packer)
            nst_targets = self._nst_targets(samples, source_side, is_aligned, source_packer.starts(), source_size)

        # The teacher's distributions are cached for the forward direction only.
        kd_targets = None if is_reverse else self._kd_targets(samples, len(labels))

        return Direction(source, Tokens(input_ids, target_packer.packing()), labels, nst_targets, kd_targets)

    def _kd_targets(self, samples: Sequence[Sample], tokens: int) -> SparseTargets | None:
        """Returns the translator's distribution for each of so many labels, if the samples have any."""
        if RELEASED_KD_STORE.ids_name in samples[0].arrays:
            return RELEASED_KD_STORE.read([sample.arrays for sample in samples], tokens).targets
        if teacher_targets.IDS in samples[0].arrays:
            assert self.student_ids is not None
            return teacher_targets.for_student(samples, self.student_ids, tokens)
        return None

    def _is_aligned(self, samples: Sequence[Sample], side: str, packer: Packer) -> np.ndarray:
        """Returns, for each real packed token of this side, whether the teacher has an output for it."""
        key = unaligned_key(side)
        is_aligned = np.ones(packer.lengths.sum(), bool)
        for sample, start in zip(samples, packer.starts().tolist(), strict=True):
            unaligned_positions = sample.record.get(key)
            if unaligned_positions is None:  # A cache of version 1 has no such lists.
                ids = sample.record[f"{side}_ids"]
                is_aligned[start : start + len(ids)] = self.is_teacher_token[ids]
            elif unaligned_positions:
                is_aligned[start:][unaligned_positions] = False
        return is_aligned

    def _nst_targets(
        self, samples: Sequence[Sample], side: str, is_aligned: np.ndarray, starts: np.ndarray, size: PackedSize | None
    ) -> NstTargets:
        """Packs the teacher's outputs for the aligned tokens. `starts` has each sentence's index in `is_aligned`."""
        aligned_lengths = np.add.reduceat(is_aligned, starts)  # This counts each sentence's aligned tokens.
        packing = Packing.of(aligned_lengths, size)
        token_count = len(packing.grid_indices)  # This includes any filler.

        outputs = [self._aligned_output(sample, side) for sample in samples]
        if self.store == "matrices":
            teacher = _symmetric_matrices(outputs, packing.is_token.numpy())
        else:
            teacher = concatenate_padded(outputs, token_count)
        return NstTargets(concatenate_padded([np.flatnonzero(is_aligned)], token_count), packing, teacher)

    def _aligned_output(self, sample: Sample, side: str) -> np.ndarray:
        """Returns the part of the teacher's array that is about the tokens that line up with one of the student's."""
        array = sample.arrays[teacher_array_name(side, self.store)]
        positions = sample.record.get(teacher_positions_key(side))
        return array if positions is None else array.take(positions, axis=0)


def _split_shape(shape: tuple[int, ...]) -> list[PackedSize]:
    """Cuts a shape, which is a flat tuple of sizes, into one `PackedSize` for each packing."""
    starts = range(0, len(shape), _SIZES_PER_PACKING)
    return [PackedSize(*shape[start : start + _SIZES_PER_PACKING]) for start in starts]


def _symmetric_matrices(triangles: list[np.ndarray], is_token: np.ndarray) -> torch.Tensor:
    """Rebuilds [sentences, length, length] from each sentence's flattened upper triangle, with zeros for padding.

    `is_token`, [sentences, length], is false on padding.
    """
    is_upper = np.triu(is_token[:, :, None] & is_token[:, None, :])
    values = np.concatenate(triangles)
    matrices = np.zeros(is_upper.shape, values.dtype)
    matrices[is_upper] = values
    matrices.mT[is_upper] = values  # Writing through the transpose fills the lower triangle.
    return torch.from_numpy(matrices)
