"""Finds the training pairs that share a sentence with a scored pair, whatever its case and spacing.

A cache stores the hashes of its training pairs, so that a run on millions of them starts without reading their text.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dkd.api import OverlapKeys
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.data.documents import document_sentences

HASHES_FILE = "train_hashes.npy"


def pair_keys(pair: PairRecord) -> OverlapKeys:
    """Returns a key for each side. A source matches only a source, and a target only a target."""
    return OverlapKeys([(side, _sentence_hash(pair[side])) for side in SIDES])


def with_each_sentence(
    scored: Iterable[PairRecord], languages: tuple[str, str], max_bytes: int
) -> Iterator[PairRecord]:
    """Yields, for each side of a scored pair and for each sentence in it, a pair that has that text on both sides.

    A document gives a scored paragraph away one sentence at a time, and a pair whose sides are swapped gives it away in
    the reverse direction. `max_bytes` is the length at which a document's sentences are cut.
    """
    for pair in scored:
        for side, language in zip(SIDES, languages, strict=True):
            for text in (pair[side], *document_sentences([pair[side]], language, max_bytes)):
                yield dict.fromkeys(SIDES, text)


def pair_hashes(pairs: Iterable[PairRecord]) -> np.ndarray:
    """Returns the same keys as `pair_keys` in the form that a cache stores: uint64 of shape [pairs, 2]."""
    packed = b"".join(_sentence_hash(pair[side]) for pair in pairs for side in SIDES)
    return np.frombuffer(packed, "<u8").reshape(-1, len(SIDES))


def find_stored_overlap(hashes_file: Path, scored: Iterable[PairRecord]) -> np.ndarray:
    """Returns the indices of the training pairs that share their source or their target with a `scored` pair.

    `hashes_file` has the training pairs' `pair_hashes`. The result equals that of `find_overlap` with `pair_keys`.
    """
    training_hashes = np.load(hashes_file, mmap_mode="r")  # [training_pairs, 2]
    scored_hashes = pair_hashes(scored)  # [scored_pairs, 2]
    has_scored_source = np.isin(training_hashes[:, 0], scored_hashes[:, 0])
    has_scored_target = np.isin(training_hashes[:, 1], scored_hashes[:, 1])
    return np.flatnonzero(has_scored_source | has_scored_target)


def _sentence_hash(sentence: str) -> bytes:
    normalized = " ".join(sentence.casefold().split())
    return hashlib.blake2b(normalized.encode(), digest_size=8).digest()
