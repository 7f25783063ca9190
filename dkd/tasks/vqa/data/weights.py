"""Turns the weights of `data.corpora` into how often an epoch has each training image.

The cache holds only how many questions each corpus has about each image, so any weights can use one cache.
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from dkd.api import format_count, log, open_column, read_json
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.reader import MAIN_CORPUS
from dkd.tasks.vqa.recipe import TRAIN, VqaDataConfig

_CORPUS_COUNTS = "corpus_counts.json"
"""This asset maps each corpus's name to its number of questions about each training image, in the cache's order."""


def write_corpus_counts(corpus: Corpus, region_assets: Path, folder: Path) -> None:
    """Writes what `image_repeats` reads into a folder of assets, if the recipe has several corpora."""
    if not corpus.data.other_corpora:
        return

    counts: dict[str, list[int]] = {name: [] for name in (MAIN_CORPUS, *corpus.data.other_corpora)}
    for record in open_column(region_assets.parent).records(TRAIN):
        image_counts = Counter(question.corpus for question in corpus.splits[TRAIN][record["image"]])
        for name, corpus_counts in counts.items():
            corpus_counts.append(image_counts[name])
    (folder / _CORPUS_COUNTS).write_text(json.dumps(counts))


def image_repeats(data: VqaDataConfig, folder: Path) -> np.ndarray | None:
    """Returns how often an epoch has each training image, or None for once each.

    An image comes with all its questions. So if several corpora ask about it, it gets the mean of its questions'
    weights, which keeps the number of examples in an epoch.
    """
    weight_by_corpus = data.corpus_weights(MAIN_CORPUS)
    if set(weight_by_corpus.values()) == {1}:
        return None
    if not data.other_corpora:
        return np.array(weight_by_corpus[MAIN_CORPUS])

    stored_counts = read_json(folder / _CORPUS_COUNTS)
    weights = np.array([weight_by_corpus[name] for name in stored_counts])[:, None]  # [corpora, 1]
    counts = np.array(list(stored_counts.values()))  # [corpora, images]

    lowest = np.where(counts > 0, weights, np.inf).min(axis=0)
    highest = np.where(counts > 0, weights, 0).max(axis=0)
    is_mixed = lowest < highest
    if is_mixed.any():
        log.warning(
            f"Corpora of different weights ask about {format_count(int(is_mixed.sum()), 'images')}. Each such image "
            "comes as often as the mean of its questions' weights says."
        )
    means = (weights * counts).sum(axis=0) / counts.sum(axis=0)
    return np.where(is_mixed, means, highest)
