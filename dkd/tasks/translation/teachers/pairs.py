"""The column of training pairs, real and generated: their text and the student's tokens.

Its assets are what a student starts from.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.cache.format import ASSETS
from dkd.config.recipe import SEEDED
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.models.exports import find_export, place_of
from dkd.sdk.teacher import Assets, Column, Preprocessor, SplitStats
from dkd.tasks.translation import columns
from dkd.tasks.translation.data import overlap
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.corpus import LONGEST_SIDE
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.models.start import refuse_other_student
from dkd.tasks.translation.models.vocabulary import STUDENT_ONLY, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders, text_encoder
from dkd.tasks.translation.teachers.pieces import PieceCounter, bpe_vocabulary
from dkd.tasks.translation.teachers.shared_pieces import translator_of, translators_vocabulary
from dkd.tasks.translation.teachers.tokenizing import Tokenizing
from dkd.tasks.translation.teachers.translations import TranslationsColumn
from dkd.weights.deferred import deferring

EMBEDDING, SIZES, _DUPLICATES = "embedding.npy", "sizes.json", "duplicates.npy"
_PAIRS_AT_A_TIME, _JSON_BYTES_A_TOKEN = 2000, 11


def teacher_models(recipe: TranslationRecipe) -> dict[str, str]:
    """Those that shape the pairs."""
    teacher = recipe.teacher
    has_its_pieces = teacher.model and not (recipe.student.start or recipe.loss.kd or recipe.student.vocabulary_size)
    names = {"teacher.model": teacher.model, "teacher.embedding": teacher.embedding if has_its_pieces else None}
    names["teacher.translator"] = place_of(str(teacher.translator)) if recipe.loss.kd else None
    return {key: name for key, name in names.items() if name is not None and name != SEEDED}


def base_settings(recipe: TranslationRecipe, data: TranslationData) -> dict[str, Any]:
    seeded = recipe.teacher.seeded if recipe.teacher.model == SEEDED else ()
    keys = {"data.train": recipe.data.train, "data.max_tokens": recipe.data.max_tokens}
    return data.settings() | keys | {f"teacher.seeded.{key}": value for key, value in seeded}


@dataclass
class PairsColumn(Column):
    recipe: TranslationRecipe
    data: TranslationData
    cache_folder: Callable[[], Path]

    def __post_init__(self) -> None:
        self.name = columns.pairs_name(self.recipe)
        self.generated = [
            TranslationsColumn(self.recipe, self.data, one) for one in columns.generated_texts(self.recipe)
        ]

    def settings(self) -> dict[str, Any]:
        return base_settings(self.recipe, self.data) | columns.pairs_variant(self.recipe)

    def format_version(self) -> int:
        """In version 1 the student had the teacher's own tokenizer."""
        return 2

    def sources(self, *, required: bool) -> dict[str, Source]:
        found = {
            key: one
            for name in self.recipe.data.real
            for key, one in self.data.sources(name, required=required).items()
        }
        found |= {key: hub.source(name, required=required) for key, name in teacher_models(self.recipe).items()}
        if start := self.recipe.student.start:
            if required:
                refuse_other_student(self.recipe)
            tokenizer = find_export(start) / "tokenizer.json"
            found["the tokenizer of student.start"] = Source(digests.of_file(tokenizer) if tokenizer.exists() else None)
        return found | {column.name: column.content(self.cache_folder()) for column in self.generated}

    def _groups(self) -> list[Iterator[Record]]:
        """The real corpora, and then the generated ones."""
        return [
            *map(self.data.read, self.recipe.data.real),
            *(one.pairs(self.cache_folder()) for one in self.generated),
        ]

    def _lines(self, title: str) -> Iterator[list[str]]:
        chunks = _chunks(chain.from_iterable(self._groups()), title)
        return ([pair[side].strip()[:LONGEST_SIDE] for pair in chunk for side in SIDES] for chunk in chunks)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        self.data.check_evaluated()
        for split in self.recipe.data.real:
            self.data.corpus.log_columns(split)
        folder = assets[self.name]
        width = self._check_text_encoder(folder)
        vocabulary, table = self._vocabulary(folder)
        vocabulary.save(folder)
        if table is not None:
            known = vocabulary.teacher_ids != STUDENT_ONLY
            np.save(folder / EMBEDDING, table[vocabulary.teacher_ids].numpy() * known[:, None])
        duplicates = self._duplicates()
        if self.recipe.data.exclude_duplicates:
            np.save(folder / _DUPLICATES, duplicates)
        kept = {} if self.recipe.data.exclude_duplicates else {"exact duplicates kept": int(duplicates.sum())}
        return {self.recipe.data.train: replace(self._measure(folder, width), counts=kept)}

    def _check_text_encoder(self, folder: Path) -> int:
        """Returns the width of its outputs."""
        recipe = self.recipe
        if not (name := recipe.teacher.model):
            return 0
        text_encoder.refuse_an_unused_decoder(recipe)
        if name == SEEDED:
            lines = (pair[side][:LONGEST_SIDE] for pair in chain.from_iterable(self._groups()) for side in SIDES)
            encoders.seeded_tokenizer(recipe.teacher.seeded, lines).save(str(folder / text_encoder.SEEDED_TOKENIZER))
        with deferring():  # So that no weight is read.
            width, reads = text_encoder.teacher_encoder(recipe, folder).shape()
        if recipe.data.max_tokens > reads:
            raise UserError(f"data.max_tokens is {recipe.data.max_tokens}, and {name} reads {reads}. Lower it.")
        return width

    def _vocabulary(self, folder: Path) -> tuple[Vocabulary, torch.Tensor | None]:
        """With any pretrained embedding that its `teacher_ids` are rows of."""
        recipe, languages = self.recipe, self.data.languages
        if recipe.student.start:
            return Vocabulary.of_export(find_export(recipe.student.start)), None
        if size := columns.own_vocabulary_size(recipe):
            return bpe_vocabulary(self._lines("count words"), size, languages), None
        if recipe.loss.kd:
            translator, trim = translator_of(recipe), recipe.student.trim_vocabulary
            translator.check()
            with deferring():  # So that only the table is read.
                table = translator.load(None).get_decoder().embed_tokens.weight.detach()
            return translators_vocabulary(translator, self._lines("count pieces"), languages, trim=trim), table
        tokenizer = text_encoder.teacher_tokenizer(recipe, folder)
        with deferring():
            table = text_encoder.embedding_table(recipe, tokenizer, text_encoder.teacher_encoder(recipe, folder))
        pieces = PieceCounter(tokenizer)
        for lines in self._lines("count pieces"):
            pieces.count(lines)
        return pieces.vocabulary(languages), table

    def _duplicates(self) -> np.ndarray:
        """For each record, whether it repeats an earlier one of its kind. A teacher may well repeat a real pair."""
        groups, real, found = self._groups(), len(self.recipe.data.real), []
        for kind in (groups[:real], groups[real:]):
            texts = (f"{pair['source']}\n{pair['target']}".encode() for pair in chain.from_iterable(kind))
            hashes = np.fromiter(
                (int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) for text in texts), np.uint64
            )
            found.append(repeats := np.ones(len(hashes), bool))
            repeats[np.unique(hashes, return_index=True)[1]] = False
            Progress.moved()
        return np.concatenate(found)

    def _measure(self, folder: Path, width: int) -> SplitStats:
        """Tokenizes every pair as the shards will have it, to write their sizes and hashes."""
        tokenizing, counts, mark = Tokenizing(self.recipe, folder), Counter[str](), self._marker(folder)
        records, lengths, hashes, sizes = 0, {side: Counter[int]() for side in SIDES}, [], []
        for group in self._groups():
            sizes.append(0)
            for chunk in _chunks(map(mark, group), "measure"):
                kept = list(filter(None, tokenizing.process(chunk, counts)))
                for place, side in enumerate(SIDES):
                    lengths[side].update(sample.lengths[place] for sample in kept)
                hashes.append(overlap.hashes(sample.record for sample in kept))
                records, sizes[-1] = records + len(chunk), sizes[-1] + len(kept)
        data = self.recipe.data
        if not sizes[0]:
            raise UserError(
                f"Every pair of {self.data.corpus.file(data.train, data.source)} has a side that is empty or longer "
                f"than data.max_tokens={data.max_tokens}. Check that its lines end in LF, or raise the limit."
            )
        if self.generated and not sum(sizes[len(data.real) :]):
            raise UserError("The teacher gave no whole translation that fits data.max_tokens. See its counts above.")
        tokenizing.refuse_other_pieces()
        np.save(folder / overlap.HASHES, np.concatenate(hashes))
        (folder / SIZES).write_text(json.dumps({"width": width, "lengths": lengths, "groups": sizes}))
        tokens = sum(length * times for side in lengths.values() for length, times in side.items())
        return SplitStats(records, 1, tokens * _JSON_BYTES_A_TOKEN)

    def _marker(self, folder: Path) -> Callable[[Record], Record]:
        """Marks the duplicates to leave out. It must be given every record, in order."""
        if not self.recipe.data.exclude_duplicates:
            return lambda record: record
        flags = iter(np.load(folder / _DUPLICATES, mmap_mode="r"))
        return lambda record: record | {"is_duplicate": True} if next(flags) else record

    def read(self, split: str) -> Iterator[Record]:
        return map(self._marker(self.cache_folder() / self.name / ASSETS), chain.from_iterable(self._groups()))

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return Tokenizing(self.recipe, assets[self.name])


def _chunks(pairs: Iterator[Record], title: str) -> Iterator[list[Record]]:
    with Progress(title, "pairs") as progress, _on_all_cores():
        while chunk := list(islice(pairs, _PAIRS_AT_A_TIME)):
            yield chunk
            progress.advance(len(chunk))


@contextmanager
def _on_all_cores() -> Iterator[None]:
    """One rank reads the whole corpus while the others wait, and most of that is tokenising."""
    usual, os.environ["TOKENIZERS_PARALLELISM"] = os.environ.get("TOKENIZERS_PARALLELISM", "false"), "true"
    try:
        yield
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = usual
