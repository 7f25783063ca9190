"""A parallel corpus as a task's data."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.io.download import DownloadError, get_corpus
from dkd.io.locks import locked_if_writable
from dkd.sdk.data import DataSpec, Record, Splits
from dkd.sdk.teacher import Assets
from dkd.tasks.translation.columns import pairs_name
from dkd.tasks.translation.data import overlap, picture_sample, public, sample
from dkd.tasks.translation.data.corpus import VALIDATION, Corpus
from dkd.tasks.translation.recipe import TranslationRecipe

_SAMPLES = {"sample": sample.write, "sample-pictures": picture_sample.write}


class TranslationData(DataSpec):
    def __init__(self, recipe: TranslationRecipe) -> None:
        self.task, self.keys = recipe.task, recipe.data
        keys = self.keys
        self.splits, self.languages = Splits(keys.train, keys.validation, tuple(keys.test)), (keys.source, keys.target)
        self._files = [(split, side) for split in (*keys.real, *self.splits.evaluated) for side in self.languages]
        if recipe.generates:
            self._files += [(name, keys.source) for name in keys.monolingual]
            self._files += [(name, keys.target) for name in keys.back_translate]
        if keys.root:
            root, remedy = keys.root, "Check data.root and the names of the splits."
        else:
            root = Path("data", "sample/translation" if keys.corpus == "sample" else str(keys.corpus)).resolve()
            remedy = "Run `dkd fetch RECIPE`, or set data.root to your copy."
        holdout = keys.holdout if keys.root and keys.validation == VALIDATION else 0
        self.corpus = Corpus(root, *self.languages, remedy, keys.columns, keys.train, keys.max_pairs, holdout)
        self.pairs_column = pairs_name(recipe)

    def read(self, split: str) -> Iterator[Record]:
        return self.corpus.pairs(split)

    def files(self) -> list[Path]:
        return [self.corpus.file(*file) for file in self._files]

    def check_columns(self) -> None:
        for split in (*self.keys.real, *self.splits.evaluated):
            if not self.corpus.is_held_out(split) and all(self.corpus.find(split, side) for side in self.languages):
                next(self.read(split), None)

    def check_pairs(self) -> None:
        """Read every file of pairs, so that a fault in one is found before the teacher's work."""
        self.check_evaluated()
        deque(chain.from_iterable(map(self.read, self.keys.real)), maxlen=0)

    def fetch(self) -> None:
        name = self.keys.corpus
        self._write_sample()
        if self._lacks_own_corpus() and name in public.CORPORA:
            try:
                get_corpus(name, public.CORPORA[name], self.corpus.root)
            except DownloadError as error:
                raise UserError(
                    f"{error}\nIf you have a copy of {name}, add data.root=DIR (with make: "
                    'ARGS="data.root=DIR"). To try dkd with no download, run `dkd run translation/smoke`.'
                ) from None
        self.files()

    def _lacks_own_corpus(self) -> bool:
        return self.keys.root is None and not all(self.corpus.find(*file) for file in self._files)

    def _write_sample(self) -> None:
        """It needs no network, so whichever stage comes first may write it."""
        if self._lacks_own_corpus() and self.keys.corpus in _SAMPLES:
            with locked_if_writable(self.corpus.root, wait=True):
                _SAMPLES[self.keys.corpus](self.corpus.root)

    def settings(self) -> dict[str, Any]:
        return {"task": self.task, "data.source": self.keys.source, "data.target": self.keys.target}

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        return {f"{split}.{language}": self.source(split, language, required=required) for language in self.languages}

    def source(self, split: str, language: str, *, required: bool) -> Source:
        if required:
            self._write_sample()
        is_here = required or any(self.corpus.find(*file) for file in self._files)
        return Source(self.corpus.digest(split, language) if is_here else None)

    def is_drawn_from_training(self, split: str) -> bool:
        return self.corpus.is_held_out(split) and self.corpus.find(self.keys.train, self.keys.source) is not None

    def overlap(self, assets: Assets, training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        """It also keeps the pairs that are held out for validation out of the batches."""
        if not self.keys.exclude_overlap:
            if self.is_drawn_from_training(self.keys.validation):
                raise UserError("With data.exclude_overlap=false, validation needs a file of its own. Add one.")
            return super().overlap(assets, training, scored)
        return overlap.overlap(assets[self.pairs_column], training, scored)
