"""A corpus with an image bank: which images the bank has, and which are each sentence's."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from dkd.api import Source, UserError, digest, expand_user, source_of_file
from dkd.images.features import stored_regions
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs
from dkd.images.regions import RegionSource
from dkd.tasks.translation.data.corpus import PairRecord
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.recipe import BankConfig, TranslationRecipe
from dkd.tasks.translation.retrieval.files import BankEntry, match_key, read_captions, read_image_lists, require_images


class RetrievalData(TranslationData):
    """Adds each sentence's `own_images` and `given` images to a parallel corpus.

    A sentence's *own* images are those that it describes. Its *given* images are those that a user's list supplies for
    `student.retrieval=given`. A `PairRecord` holds both as arrays of names, since the engine keeps arrays out of
    references and comparisons.
    """

    def __init__(self, recipe: TranslationRecipe) -> None:
        super().__init__(recipe)
        self.bank = recipe.bank
        self.uses_given_images = recipe.student.retrieval == "given"
        self.image_paths = [self._path(name) for name in self.bank.features or [self.bank.images]]
        self._all_splits = [self.splits.train, *self.splits.evaluated]

    def _path(self, name: str, split: str = "") -> Path:
        return self.corpus.root / expand_user(name.replace("{split}", split))

    def images(self) -> RegionSource:
        """Returns the source of the bank's regions: stored features, or else photographs."""
        if self.bank.features:
            return stored_regions(self.image_paths, "bottom-up")
        return Photographs(self.image_paths[0], self.bank.extractor)

    def _lists_own_images(self, split: str) -> bool:
        """Returns whether a split has a file of its sentences' own images, or is required to have one.

        The training split needs the file if the bank is made of its images. The scored splits need theirs if the
        recipe sets `bank.own_images`.
        """
        if split == self.splits.train:
            is_needed = not (self.bank.captions or self.uses_given_images)
        else:
            is_needed = self.bank.own_images != BankConfig().own_images
        return is_needed or self._path(self.bank.own_images, split).exists()

    def _bank_files(self) -> list[Path]:
        """Returns the lists of images, and any file of captions."""
        paths = [self._path(self.bank.own_images, split) for split in self._all_splits if self._lists_own_images(split)]
        if self.uses_given_images:
            paths += [self._path(self.bank.given, split) for split in self._all_splits]
        elif self.bank.captions:
            paths.append(self._path(self.bank.captions))
        return paths

    def files(self) -> list[Path]:
        corpus_paths = super().files()
        bank_paths = [*self.image_paths, *self._bank_files()]
        if self.corpus.is_held_out(self.splits.validation):
            raise UserError("With student.retrieval, validation needs a file of its own. Add one.")
        for path in bank_paths:
            if not path.exists():
                raise UserError(f"{path} does not exist. The image bank needs it: check the keys under `bank`.")
        return corpus_paths + bank_paths

    def check_columns(self) -> None:
        """Reads the captions and the lists, so that a fault is found before any photograph's features are computed."""
        try:
            self.refuse_missing_files()
        except UserError:  # A missing file is reported later, by whatever needs it.
            return

        entries, _ = self.entries()
        if not self.bank.features:
            require_images(self.images(), [entry.image for entry in entries], self.image_paths[0])

    def bank_text_source(self) -> Source:
        """Returns one source for the captions, the lists and the sentences. It is absent if any file is not here."""
        sentence_digests = [self.source(split, self.config.source, required=False).digest for split in self._all_splits]
        bank_files = self._bank_files()
        if not all(sentence_digests) or not all(path.exists() for path in bank_files):
            return Source.absent()
        file_digests = [[path.name, source_of_file(path).digest] for path in bank_files]
        return Source(digest([sentence_digests, file_digests]))

    def _read_lists(self, pattern: str, split: str) -> list[list[str]]:
        """Returns the images that a split's file lists for each of its sentences."""
        num_sentences = sum(1 for _ in self.corpus.lines(split, self.config.source))
        lists = read_image_lists(self._path(pattern, split), num_sentences)
        return lists[: self.config.max_pairs] if split == self.splits.train else lists

    def own_images(self, split: str) -> list[list[str]]:
        """Returns the images that each sentence describes, or an empty list if the split does not list them."""
        return self._read_lists(self.bank.own_images, split) if self._lists_own_images(split) else []

    def given(self, split: str) -> list[list[str]]:
        """Returns each sentence's given images, without any that is the own image of a sentence outside training."""
        hidden_names: list[str] = []
        # The scored splits' own images are hidden, and so are this split's images unless it is the training split.
        for hidden_split in {*self.splits.evaluated, split} - {self.splits.train}:
            hidden_names += chain.from_iterable(self.own_images(hidden_split))
        hidden = ImageNames(hidden_names)

        lists = []
        for names in self._read_lists(self.bank.given, split):
            lists.append([name for name in names if not hidden.like(name)])
        return lists

    def read(self, split: str) -> Iterator[PairRecord]:
        """Streams a split's pairs, each with the names of its `own_images` and `given` images, which may be none."""
        given_lists = self.given(split) if self.uses_given_images else repeat([])
        records = super().read(split)
        own_lists: Iterable[list[str]] = self.own_images(split) or repeat([])
        for record, own_images, given_images in zip(records, own_lists, given_lists, strict=False):
            yield record | {"own_images": np.array(own_images, str), "given": np.array(given_images, str)}

    def references(self, split: str) -> Iterator[PairRecord]:
        """Streams a split's pairs without their images, which scoring does not need."""
        return super().read(split)

    def entries(self) -> tuple[list[BankEntry], int]:
        """Returns the bank's entries, and how many images were left out because they are a scored sentence's own.

        If a scored sentence lists no image of the bank, the images with that sentence as a caption count as its own.
        """
        entries = sorted(set(self._all_entries()))
        bank_images = ImageNames(entry.image for entry in entries)

        scored_images: set[str] = set()
        unlisted_sentences = set()
        for split in self.splits.evaluated:
            for record in self.read(split):
                own_images = list(chain.from_iterable(bank_images.like(name) for name in record["own_images"]))
                scored_images.update(own_images)
                if not own_images:
                    unlisted_sentences.add(match_key(record["source"]))
        # The scored sentences that list no image of the bank are now known, and are looked up among the captions.
        for entry in entries:
            if entry.caption and match_key(entry.caption) in unlisted_sentences:
                scored_images.add(entry.image)

        entries = [entry for entry in entries if entry.image not in scored_images]
        if not entries:
            raise UserError("The bank has no image but those of the validation and test sentences. Add others.")
        return entries, len(scored_images)

    def _all_entries(self) -> Iterator[BankEntry]:
        """Yields the given images, or the file's captions, or else each training sentence as its images' caption."""
        if self.uses_given_images:
            for split in self._all_splits:
                for name in chain.from_iterable(self._read_lists(self.bank.given, split)):
                    yield BankEntry(name, caption="")
        elif self.bank.captions:
            yield from read_captions(self._path(self.bank.captions))
        else:
            for record in self.read(self.splits.train):
                for name in record["own_images"]:
                    yield BankEntry(str(name), record["source"].strip())
