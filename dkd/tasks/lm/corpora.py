"""Gives each training sample the weight of its corpus. The cache knows each corpus's size, and never its weight."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dkd.api import corpus_repeats
from dkd.tasks.lm.recipe import LmDataConfig

_CORPUS_SIZES = "corpora.json"


def write_corpus_sizes(assets: Path, config: LmDataConfig, sizes: Mapping[str, int]) -> None:
    """Keeps the number of stored samples of each training corpus, if there are several corpora."""
    if len(config.training_corpora) > 1:
        (assets / _CORPUS_SIZES).write_text(json.dumps({name: sizes.get(name, 0) for name in config.training_corpora}))


def repeats_by_sample(assets: Path, config: LmDataConfig) -> np.ndarray | None:
    """Returns how often an epoch has each training sample, or None for once each."""
    weights = config.training_corpora
    if len(weights) == 1:  # A single value stands for every sample.
        return corpus_repeats([weights[config.train]], [1])

    sizes = json.loads((assets / _CORPUS_SIZES).read_bytes())
    return corpus_repeats([weights[name] for name in sizes], list(sizes.values()))
