"""Finds the training pairs that share a sentence with a validation or test set, by hashes of their two sides."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dkd.sdk.data import Record
from dkd.tasks.translation.data.batch import SIDES

HASHES = "train_hashes.npy"


def hashes(records: Iterable[Record]) -> np.ndarray:
    """pairs × 2. Case and spacing make no difference."""
    sentences = (" ".join(record[side].casefold().split()).encode() for record in records for side in SIDES)
    packed = b"".join(hashlib.blake2b(sentence, digest_size=8).digest() for sentence in sentences)
    return np.frombuffer(packed, "<u8").reshape(-1, len(SIDES))


def overlap(assets: Path, training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
    """A cache of version 1 has no hashes, so its text is read."""
    trained = np.load(assets / HASHES, mmap_mode="r") if (assets / HASHES).exists() else hashes(training)
    held_out = hashes(scored)
    return np.flatnonzero(np.isin(trained[:, 0], held_out[:, 0]) | np.isin(trained[:, 1], held_out[:, 1]))
