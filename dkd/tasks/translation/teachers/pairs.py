"""The column of training pairs: their text and the student's tokens. Its assets are what a student starts from."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from dkd.config.recipe import SEEDED
from dkd.errors import UserError
from dkd.models import hub
from dkd.reporting.progress import Progress
from dkd.task import Assets, Column, Preprocessor, Record, Sample, Source, SplitStats
from dkd.tasks.translation.data import overlap
from dkd.tasks.translation.data.batch import PAIRS, SIDES
from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.models.vocabulary import STUDENT_ONLY, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders
from dkd.tasks.translation.teachers.pieces import PieceCounter

EMBEDDING, SIZES, _SEEDED_TOKENIZER = "embedding.npy", "sizes.json", "seeded_tokenizer.json"
_PAIRS_AT_A_TIME, _JSON_BYTES_A_TOKEN = 2000, 11


def teacher_models(recipe: TranslationRecipe) -> dict[str, str]:
    names = {"teacher.model": recipe.teacher.model, "teacher.embedding": recipe.teacher.embedding}
    return {key: name for key, name in names.items() if name is not None and name != SEEDED}


@dataclass
class PairsColumn(Column, Preprocessor):
    name = PAIRS

    recipe: TranslationRecipe
    data: TranslationData

    def settings(self) -> dict[str, Any]:
        seeded = self.recipe.teacher.seeded if self.recipe.teacher.model == SEEDED else ()
        keys = {"data.train": self.recipe.data.train, "data.max_tokens": self.recipe.data.max_tokens}
        return self.data.settings() | keys | {f"teacher.seeded.{key}": value for key, value in seeded}

    def format_version(self) -> int:
        """In version 1 the student had the teacher's own tokenizer."""
        return 2

    def sources(self, *, required: bool) -> dict[str, Source]:
        files = self.data.sources(self.recipe.data.train, required=required)
        return files | {key: hub.source(name, required=required) for key, name in teacher_models(self.recipe).items()}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        self.data.check_evaluated()
        return {self.recipe.data.train: _write_assets(self.recipe, self.data.corpus, assets[PAIRS])}

    def read(self, split: str) -> Iterator[Record]:
        return self.data.read(split)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        self.vocabulary = Vocabulary.load(assets[PAIRS])
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        encoded = (self.vocabulary.encode([record[side].strip() for record in records]) for side in SIDES)
        samples: list[Sample | None] = []
        for record, source, target in zip(records, *encoded, strict=True):
            if fault := _fault(lengths := (len(source), len(target)), self.recipe.data.max_tokens):
                counts[fault] += 1
            ids = {"source_ids": source, "target_ids": target}
            samples.append(None if fault else Sample(record | ids, {}, lengths))
        return samples


def _write_assets(recipe: TranslationRecipe, corpus: Corpus, assets: Path) -> SplitStats:
    data, name = recipe.data, recipe.teacher.model
    if name == SEEDED:
        lines = (pair[side] for pair in corpus.pairs(data.train) for side in SIDES)
        encoders.seeded_tokenizer(recipe.teacher.seeded, lines).save(str(assets / _SEEDED_TOKENIZER))
    tokenizer, encoder = teacher_tokenizer(recipe, assets), teacher_encoder(recipe, assets)
    if data.max_tokens > encoder.max_tokens():
        raise UserError(f"data.max_tokens is {data.max_tokens}, and {name} reads {encoder.max_tokens()}. Lower it.")
    table = _embedding(recipe, tokenizer, encoder)

    pieces = PieceCounter(tokenizer)
    for chunk in _chunks(corpus, data.train, "count pieces"):
        pieces.count(pair[side].strip() for pair in chunk for side in SIDES)
    vocabulary = pieces.vocabulary([data.source, data.target])
    records, kept, hashes = 0, {side: Counter[int]() for side in SIDES}, []
    for chunk in _chunks(corpus, data.train, "measure"):
        sides = (map(len, vocabulary.encode([pair[side].strip() for pair in chunk])) for side in SIDES)
        measured = zip(chunk, zip(*sides, strict=True), strict=True)
        usable = [(pair, lengths) for pair, lengths in measured if not _fault(lengths, data.max_tokens)]
        for place, side in enumerate(SIDES):
            kept[side].update(lengths[place] for _, lengths in usable)
        hashes.append(overlap.hashes(pair for pair, _ in usable))
        records += len(chunk)
    if not kept["source"]:
        raise UserError(
            f"Every pair of {corpus.file(data.train, data.source)} has a side that is empty or longer than "
            f"data.max_tokens={data.max_tokens}. Check that its lines end in LF, or raise the limit."
        )
    vocabulary.save(assets)
    np.save(assets / overlap.HASHES, np.concatenate(hashes))
    known = vocabulary.teacher_ids != STUDENT_ONLY
    np.save(assets / EMBEDDING, table[vocabulary.teacher_ids].numpy() * known[:, None])
    (assets / SIZES).write_text(json.dumps({"width": encoder.width(), "lengths": kept}))
    tokens = sum(length * times for lengths in kept.values() for length, times in lengths.items())
    return SplitStats(records, 1, tokens * _JSON_BYTES_A_TOKEN)


def _chunks(corpus: Corpus, split: str, title: str) -> Iterator[list[Record]]:
    pairs = corpus.pairs(split)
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


def teacher_tokenizer(recipe: TranslationRecipe, assets: Path) -> Tokenizer:
    if recipe.teacher.model == SEEDED:
        return Tokenizer.from_file(str(assets / _SEEDED_TOKENIZER))
    return encoders.load_tokenizer(recipe.teacher.model)


def teacher_encoder(recipe: TranslationRecipe, assets: Path) -> encoders.Encoder:
    if recipe.teacher.model != SEEDED:
        return encoders.load_encoder(recipe.teacher.model)
    pieces = Tokenizer.from_file(str(assets / _SEEDED_TOKENIZER)).get_vocab_size()
    return encoders.seeded_encoder(recipe.teacher.seeded, pieces, recipe.data.max_tokens)


def _embedding(recipe: TranslationRecipe, tokenizer: Tokenizer, teacher: encoders.Encoder) -> torch.Tensor:
    name = recipe.teacher.embedding
    if name is None or name == recipe.teacher.model:
        return teacher.embedding()
    if encoders.load_tokenizer(name).get_vocab(False) != tokenizer.get_vocab(False):
        raise UserError(
            f"teacher.embedding ({name}) has another vocabulary than teacher.model ({recipe.teacher.model}). "
            "Name a model with the teacher's vocabulary, or set teacher.embedding=null for the teacher's own."
        )
    return encoders.load_encoder(name).embedding()


def _fault(lengths: Sequence[int], max_tokens: int) -> str | None:
    if min(lengths) <= 2:
        return "pairs left out for an empty side"
    return "pairs left out for their length" if max(lengths) > max_tokens else None
