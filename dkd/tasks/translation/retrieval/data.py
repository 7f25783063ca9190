"""A corpus with an image bank: which images the bank has, and which are each sentence's."""

from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import numpy as np

from dkd.errors import UserError
from dkd.images.features import stored_regions
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs
from dkd.images.regions import RegionSource
from dkd.io import digests
from dkd.io.paths import expanded
from dkd.sdk.data import Record
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.recipe import BankConfig, TranslationRecipe
from dkd.tasks.translation.retrieval.files import found_images, letters, read_captions, read_image_lists


class RetrievalData(TranslationData):
    """A record's images are arrays, which the engine keeps out of references and comparisons."""

    def __init__(self, recipe: TranslationRecipe) -> None:
        super().__init__(recipe)
        self.bank, self.is_given = recipe.bank, recipe.student.retrieval == "given"
        self.image_paths = [self._path(name) for name in self.bank.features or [self.bank.images]]
        self._all_splits = [self.splits.train, *self.splits.evaluated]

    def _path(self, name: str, split: str = "") -> Path:
        return self.corpus.root / expanded(name.replace("{split}", split))

    def images(self) -> RegionSource:
        if self.bank.features:
            return stored_regions(self.image_paths, "bottom-up")
        return Photographs(self.image_paths[0], self.bank.extractor)

    def _lists_own_images(self, split: str) -> bool:
        """Whether it does or must. A recipe that names the lists needs those of the scored splits."""
        if split == self.splits.train:
            is_needed = not (self.bank.captions or self.is_given)
        else:
            is_needed = self.bank.own_images != BankConfig().own_images
        return is_needed or self._path(self.bank.own_images, split).exists()

    def _bank_files(self) -> list[Path]:
        own = [self._path(self.bank.own_images, split) for split in filter(self._lists_own_images, self._all_splits)]
        if self.is_given:
            return own + [self._path(self.bank.given, split) for split in self._all_splits]
        return [*own, self._path(self.bank.captions)] if self.bank.captions else own

    def files(self) -> list[Path]:
        corpus, paths = super().files(), [*self.image_paths, *self._bank_files()]
        if self.corpus.is_held_out(self.splits.validation):
            raise UserError("With student.retrieval, validation needs a file of its own. Add one.")
        if missing := [path for path in paths if not path.exists()]:
            raise UserError(f"{missing[0]} does not exist. The image bank needs it: check the keys under `bank`.")
        return corpus + paths

    def check_columns(self) -> None:
        """So that a fault is found before any photograph's features are computed."""
        try:
            self.files()
        except UserError:
            return
        images = [image for image, _ in self.entries()[0]]
        if not self.bank.features:
            found_images(self.images(), images, self.image_paths[0])

    def digest(self) -> str | None:
        """Of the captions, the lists and the sentences, if they are on this machine."""
        sentences = [self.source(split, self.config.source, required=False).digest for split in self._all_splits]
        if not (all(sentences) and all(path.exists() for path in self._bank_files())):
            return None
        return digests.of_values([sentences, [[path.name, digests.remembered(path)] for path in self._bank_files()]])

    def _lists(self, pattern: str, split: str) -> list[list[str]]:
        lines = sum(1 for _ in self.corpus.lines(split, self.config.source))
        lists = read_image_lists(self._path(pattern, split), lines)
        return lists[: self.config.max_pairs] if split == self.splits.train else lists

    def own_images(self, split: str) -> list[list[str]]:
        """Empty where the split does not list them."""
        return self._lists(self.bank.own_images, split) if self._lists_own_images(split) else []

    def given(self, split: str) -> list[list[str]]:
        """Without the own images of the scored splits, and of this one if it is not for training."""
        splits = {*self.splits.evaluated, split} - {self.splits.train}
        own = ImageNames(name for one in splits for names in self.own_images(one) for name in names)
        return [[name for name in names if not own.like(name)] for names in self._lists(self.bank.given, split)]

    def read(self, split: str) -> Iterator[Record]:
        given = self.given(split) if self.is_given else repeat([])
        for record, own, named in zip(super().read(split), self.own_images(split) or repeat([]), given, strict=False):
            yield record | {"own_images": np.array(own, str), "given": np.array(named, str)}

    def references(self, split: str) -> Iterator[Record]:
        return super().read(split)

    def entries(self) -> tuple[list[tuple[str, str]], int]:
        """The bank's images, each with a caption, and how many were left out as a scored sentence's own."""
        entries = sorted(set(self._all_entries()))
        images, own, sentences = ImageNames(image for image, _ in entries), set[str](), set[str]()
        for record in (record for split in self.splits.evaluated for record in self.read(split)):
            own.update(listed := [image for name in record["own_images"] for image in images.like(name)])
            if not listed:
                sentences.add(letters(record["source"]))
        own.update(image for image, caption in entries if caption and letters(caption) in sentences)
        if not (kept := [entry for entry in entries if entry[0] not in own]):
            raise UserError("The bank has no image but those of the validation and test sentences. Add others.")
        return kept, len(own)

    def _all_entries(self) -> Iterator[tuple[str, str]]:
        if self.is_given:
            lists = (names for split in self._all_splits for names in self._lists(self.bank.given, split))
            return ((name, "") for names in lists for name in names)
        if self.bank.captions:
            return read_captions(self._path(self.bank.captions))
        return (
            (str(name), one["source"].strip()) for one in self.read(self.splits.train) for name in one["own_images"]
        )
