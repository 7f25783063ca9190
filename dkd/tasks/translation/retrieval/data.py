"""The user's files: the bank's images and captions, and the lists of each sentence's images."""

import unicodedata
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import numpy as np
import regex

from dkd.errors import UserError
from dkd.images.features import stored_regions
from dkd.images.names import ImageNames, image_name
from dkd.images.photographs import Photographs
from dkd.images.regions import RegionSource
from dkd.io import digests
from dkd.io.lines import read_lines
from dkd.io.paths import expanded
from dkd.io.rows import column_name, columns_of, read_table
from dkd.task import Record
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.recipe import TranslationRecipe

_COLUMNS = {"image": ("image", "image_name", "filename"), "caption": ("caption", "text", "comment")}


def words(text: str) -> list[str]:
    return regex.findall(r"\p{Han}|[\p{L}\p{M}\p{N}]+", text.casefold())


def letters(text: str) -> str:
    """What a sentence has in common with its tokenised or lower-cased copy."""
    return "".join(words(text))


def read_image_lists(path: Path, sentences: int) -> list[list[str]]:
    """A line for each sentence, with tabs between its images. An empty line is a sentence with none."""
    lists = [[image_name(name) for name in line.split("\t") if name.strip()] for line in read_lines(path)]
    if len(lists) < sentences or any(lists[sentences:]):
        raise UserError(f"{path} has {len(lists):,} lines for {sentences:,} sentences. Give each sentence one line.")
    return lists[:sentences]


def found_images(source: RegionSource, names: list[str], where: object) -> ImageNames:
    """The `names`, once it is sure that `source` has them all."""
    wanted = ImageNames(names)
    found = {record["image"] for record in source.find(wanted)}
    if missing := sorted({name for name in names if wanted.key(name) not in found}):
        raise UserError(f"{where} lacks {len(missing):,} of the images that are named, such as {missing[0]}. Add them.")
    return wanted


class RetrievalData(TranslationData):
    """A record's images are arrays, which the engine keeps out of references and comparisons."""

    def __init__(self, recipe: TranslationRecipe) -> None:
        super().__init__(recipe)
        self.bank, self.is_given = recipe.bank, recipe.student.retrieval == "given"
        self.image_paths = [self.path(name) for name in self.bank.features or [self.bank.images]]

    def path(self, name: str, split: str = "") -> Path:
        return self.corpus.root / expanded(name.replace("{split}", split))

    def images(self) -> RegionSource:
        if self.bank.features:
            return stored_regions(self.image_paths, "bottom-up")
        return Photographs(self.image_paths[0], self.bank.extractor)

    def list_files(self) -> list[Path]:
        """Those that shape the bank. A scored split need not list its own images."""
        train, scored, bank = self.splits.train, self.splits.evaluated, self.bank
        own = [path for split in scored if (path := self.path(bank.own_images, split)).exists()]
        if self.is_given:
            return own + [self.path(bank.given, split) for split in (train, *scored)]
        return [*own, self.path(bank.captions or bank.own_images, train)]

    def files(self) -> list[Path]:
        corpus, paths = super().files(), [*self.image_paths, *self.list_files()]
        if self.corpus.is_held_out(self.splits.validation):
            raise UserError("With student.retrieval, validation needs a file of its own. Add one.")
        if missing := [path for path in paths if not path.exists()]:
            raise UserError(f"{missing[0]} does not exist. The image bank needs it: check the keys under `bank`.")
        return corpus + paths

    def digest(self) -> str:
        """Of the lists, and of the sentences that decide which images the bank has."""
        splits = [self.splits.train, *self.splits.evaluated]
        sentences = [self.source(split, self.keys.source, required=False).digest for split in splits]
        return digests.of_values([sentences, [[path.name, digests.remembered(path)] for path in self.list_files()]])

    def lists(self, pattern: str, split: str) -> list[list[str]]:
        return read_image_lists(self.path(pattern, split), sum(1 for _ in self.corpus.lines(split, self.keys.source)))

    def own_images(self, split: str) -> list[list[str]] | None:
        return self.lists(self.bank.own_images, split) if self.path(self.bank.own_images, split).exists() else None

    def read(self, split: str) -> Iterator[Record]:
        given = self.lists(self.bank.given, split) if self.is_given else repeat([])
        for record, own, named in zip(super().read(split), self.own_images(split) or repeat([]), given, strict=False):
            yield record | {"own_images": np.array(own, str), "given": np.array(named, str)}

    def references(self, split: str) -> Iterator[Record]:
        return super().read(split)

    def entries(self) -> tuple[list[tuple[str, str]], int]:
        """The bank's images, each with a caption, and how many were left out as a scored sentence's own."""
        entries, own, sentences = sorted(set(self._all_entries())), list[str](), set[str]()
        for split in self.splits.evaluated:
            if lists := self.own_images(split):
                own += [name for names in lists for name in names]
            else:
                sentences |= {letters(record["source"]) for record in self.references(split)} - {""}
        scored = ImageNames([*own, *(image for image, caption in entries if letters(caption) in sentences)])
        left_out = {image for image, _ in entries if scored.like(image)}
        if not (kept := [entry for entry in entries if entry[0] not in left_out]):
            raise UserError("The bank has no image but those of the validation and test sentences. Add others.")
        return kept, len(left_out)

    def _all_entries(self) -> Iterator[tuple[str, str]]:
        train, bank = self.splits.train, self.bank
        if self.is_given:
            lists = (names for split in (train, *self.splits.evaluated) for names in self.lists(bank.given, split))
            yield from ((name, "") for names in lists for name in names)
        elif bank.captions:
            yield from read_captions(self.path(bank.captions))
        else:
            pairs = zip(self.lists(bank.own_images, train), self.corpus.lines(train, self.keys.source), strict=True)
            yield from ((name, line.strip()) for names, line in pairs for name in names)


def read_captions(path: Path) -> Iterator[tuple[str, str]]:
    for row, place in read_table(path, "caption"):
        cells = {column_name(key): value for key, value in row.items()}
        found = [next((cells[name] for name in names if name in cells), None) for names in _COLUMNS.values()]
        if not (isinstance(found[0], str | int) and isinstance(found[1], str)):
            raise UserError(
                f"{place} needs an `image` and a `caption` as text. Its columns: {', '.join(columns_of(row))}."
            )
        yield image_name(str(found[0])), " ".join(unicodedata.normalize("NFC", found[1]).split())
