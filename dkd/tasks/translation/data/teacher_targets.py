"""Stores a translator's next-token distributions in its own ids, and maps them to a student's tokens.

The stored form depends on no student, so it serves any vocabulary. A pair has three arrays, with a row for each token:

    kd_teacher_ids    [tokens, top_k + samples]  the top k tokens, and then those drawn from the tail
    kd_teacher_probs  [tokens, top_k + samples]  their probabilities. The drawn tokens share the tail's mass equally.
    kd_tail_entropy   [tokens, samples]          each drawn token's share of the tail's entropy

Where every token is kept, the probabilities are [tokens, teacher_vocab_size], and the other two have no columns.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.special import entr

from dkd.api import Sample, SparseTargets, concatenate_padded, sparsify

IDS = "kd_teacher_ids"
PROBS = "kd_teacher_probs"
TAIL_ENTROPY = "kd_tail_entropy"
ARRAY_NAMES = (IDS, PROBS, TAIL_ENTROPY)
IS_SKIPPED = "kd_is_skipped"
"""A pair's record has this key if the teacher's rows do not line up with the student's labels."""
STUDENT_IDS_FILE = "student_ids.npy"
"""The asset with the student's id for each of the translator's outputs, or `NOT_SHARED`."""
NOT_SHARED = -1
"""This stands for the student's id of a piece that only the translator has."""

_TINY = torch.finfo(torch.float32).tiny


def is_dense(vocab_size: int, top_k: int | None, samples: int) -> bool:
    """Returns whether every token's probability is kept."""
    return top_k is None or top_k + samples >= vocab_size


def zeros(tokens: int, vocab_size: int, top_k: int | None, samples: int) -> dict[str, np.ndarray]:
    """Returns arrays of zeros with the shapes that `encode` gives for this many tokens."""
    if top_k is None or is_dense(vocab_size, top_k, samples):
        widths = {IDS: 0, PROBS: vocab_size, TAIL_ENTROPY: 0}
    else:
        widths = {IDS: top_k + samples, PROBS: top_k + samples, TAIL_ENTROPY: samples}
    return {name: np.zeros((tokens, width), np.int32 if name == IDS else np.float32) for name, width in widths.items()}


def encode(log_probs: torch.Tensor, top_k: int | None, samples: int, seed: int) -> dict[str, np.ndarray]:
    """Returns the arrays that store the teacher's `log_probs`, which are [tokens, teacher_vocab_size]."""
    tokens, vocab_size = log_probs.shape
    if is_dense(vocab_size, top_k, samples):
        return zeros(tokens, vocab_size, top_k, samples) | {PROBS: log_probs.exp().cpu().numpy()}

    targets = sparsify(log_probs, top_k, samples, seed)
    surprisals = -log_probs.gather(1, targets.ids[:, top_k:]).clamp(min=np.log(_TINY))  # [tokens, samples]
    return from_sparse(targets, surprisals)


def from_sparse(targets: SparseTargets, surprisals: torch.Tensor) -> dict[str, np.ndarray]:
    """Returns the arrays for targets in the teacher's ids.

    The drawn tokens share the tail's entropy in proportion to their `surprisals`, −log p, [tokens, samples].
    """
    top_k = targets.probs.shape[1] - surprisals.shape[1]
    tail_entropy = (targets.entropy - entr(targets.probs[:, :top_k]).sum(dim=1)).clamp(min=0)
    shares = surprisals / surprisals.sum(dim=1, keepdim=True).clamp(min=_TINY)
    tensors = {IDS: targets.ids.int(), PROBS: targets.probs, TAIL_ENTROPY: tail_entropy[:, None] * shares}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def shared_mass(arrays: Mapping[str, np.ndarray], student_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's stored probability on the pieces that the student has, and on those that it lacks."""
    ids = arrays[IDS]
    is_shared = (student_ids[ids] if ids.shape[1] else student_ids) != NOT_SHARED
    probs = arrays[PROBS].astype(np.float32)
    return (probs * is_shared).sum(axis=1), (probs * ~is_shared).sum(axis=1)


def for_student(samples: Sequence[Sample], student_ids: np.ndarray, tokens: int) -> SparseTargets:
    """Returns the samples' distributions in the student's ids, with rows of zeros after them up to so many `tokens`.

    Each is renormalized over the pieces that the student has too. With Z for their mass, and p for the teacher's:

        probs = p / Z
        entropy = −Σ p · log p / Z + log Z

    A token with none of those pieces among its entries gets a row of zeros, which adds nothing to the loss.
    """
    teacher_ids, probs, tail_entropy = (_join(samples, name, tokens) for name in ARRAY_NAMES)
    if teacher_ids.shape[1]:
        ids = torch.from_numpy(student_ids[teacher_ids.numpy()]).long()  # [tokens, entries]
    else:
        shared_teacher_ids = np.flatnonzero(student_ids != NOT_SHARED)
        ids = torch.from_numpy(student_ids[shared_teacher_ids]).long().repeat(tokens, 1)
        probs = probs[:, shared_teacher_ids]

    probs = probs.float()
    top_k = probs.shape[1] - tail_entropy.shape[1]
    entropy_terms = torch.cat([entr(probs[:, :top_k]), tail_entropy.float()], dim=1)  # [tokens, entries]

    is_shared = ids != NOT_SHARED
    probs = probs * is_shared
    mass = probs.sum(dim=1)  # [tokens]
    mass = mass.where(mass > _TINY, 1)
    entropy = (entropy_terms * is_shared).sum(dim=1) / mass + mass.log()
    return SparseTargets(ids.clamp(min=0), probs / mass[:, None], entropy)


def _join(samples: Sequence[Sample], name: str, tokens: int) -> torch.Tensor:
    """Joins one array of all the samples. A skipped pair gets a row of zeros for each of the student's labels."""
    arrays = []
    for sample in samples:
        array = sample.arrays[name]
        if IS_SKIPPED in sample.record:
            label_count = len(sample.record["target_ids"]) - 1  # No <s> is predicted.
            array = np.zeros((label_count, array.shape[1]), array.dtype)
        arrays.append(array)
    return concatenate_padded(arrays, tokens)
