"""A parallel corpus as a task's data."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dkd.errors import UserError
from dkd.io.download import DownloadError, get_corpus
from dkd.io.locks import locked_if_writable
from dkd.task import Assets, DataSpec, Record, Source, Splits
from dkd.tasks.translation.data import overlap, public, sample
from dkd.tasks.translation.data.batch import PAIRS
from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.recipe import TranslationRecipe


class TranslationData(DataSpec):
    def __init__(self, recipe: TranslationRecipe) -> None:
        self.task, self.keys = recipe.task, recipe.data
        keys = self.keys
        self.splits, self.languages = Splits(keys.train, keys.validation, tuple(keys.test)), (keys.source, keys.target)
        self._files = [(split, side) for split in (keys.train, *self.splits.evaluated) for side in self.languages]
        if keys.root:
            self.corpus = Corpus(keys.root, *self.languages, "Check data.root and the names of the splits.")
        else:
            root = Path("data", "sample/translation" if keys.corpus == "sample" else str(keys.corpus)).resolve()
            self.corpus = Corpus(root, *self.languages, "Run `dkd fetch RECIPE`, or set data.root to your copy.")

    def read(self, split: str) -> Iterator[Record]:
        return self.corpus.pairs(split)

    def files(self) -> list[Path]:
        return [self.corpus.file(*file) for file in self._files]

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
        if self._lacks_own_corpus() and self.keys.corpus == "sample":
            with locked_if_writable(self.corpus.root, wait=True):
                sample.write(self.corpus.root)

    def settings(self) -> dict[str, Any]:
        return {"task": self.task, "data.source": self.keys.source, "data.target": self.keys.target}

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        if required:
            self._write_sample()
        is_here = required or any(self.corpus.find(*file) for file in self._files)
        return {f"{split}.{one}": Source(self.corpus.digest(split, one) if is_here else None) for one in self.languages}

    def overlap(self, assets: Assets, training: Iterable[Record], scored: Iterable[Record]) -> np.ndarray:
        if not self.keys.exclude_overlap:
            return super().overlap(assets, training, scored)
        return overlap.overlap(assets[PAIRS], training, scored)
