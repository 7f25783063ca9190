"""The column of training pairs, real and generated: their text and the student's tokens.

Its assets are what a student starts from: the vocabulary, and any pretrained embedding.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.api import (
    SEEDED,
    Assets,
    Column,
    Export,
    Model,
    Preprocessor,
    Progress,
    Source,
    SplitStats,
    UserError,
    deferred_init,
    open_column,
    resolve_model,
    source_of_file,
)
from dkd.tasks.translation import columns
from dkd.tasks.translation.data import overlap
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.corpus import MAX_SIDE_CHARACTERS, PairRecord
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.models.start import check_start_export
from dkd.tasks.translation.models.vocabulary import STUDENT_ONLY, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders, text_encoder
from dkd.tasks.translation.teachers.pair_sizes import PairSizes
from dkd.tasks.translation.teachers.pieces import PieceCounter, bpe_vocabulary
from dkd.tasks.translation.teachers.shared_pieces import translator_of, translators_vocabulary
from dkd.tasks.translation.teachers.tokenizing import PairTokenizer, text_to_tokenize
from dkd.tasks.translation.teachers.translations import TranslationsColumn

EMBEDDING = "embedding.npy"
"""The asset with a pretrained row for each of the student's tokens. A token that the teacher lacks has zeros."""
_DUPLICATES = "duplicates.npy"
"""The asset that says, for each pair, whether it repeats an earlier one."""
_CHUNK_SIZE = 2000
_JSON_BYTES_PER_TOKEN = 11


def teacher_models(recipe: TranslationRecipe) -> dict[str, str]:
    """Returns the pretrained models that shape the pairs or their assets, by recipe key."""
    teacher = recipe.teacher
    # `teacher.embedding` is used only by a student whose vocabulary is made of the text encoder's pieces.
    has_other_vocabulary = bool(recipe.student.start or recipe.loss.kd or recipe.student.vocabulary_size)

    names = {}
    if teacher.model:
        names["teacher.model"] = teacher.model
    if teacher.model and teacher.embedding and not has_other_vocabulary:
        names["teacher.embedding"] = teacher.embedding
    if recipe.loss.kd:
        names["teacher.translator"] = resolve_model(str(teacher.translator))
    # The seeded teacher has random weights, and no files.
    return {key: name for key, name in names.items() if name != SEEDED}


def base_settings(recipe: TranslationRecipe, data: TranslationData) -> dict[str, Any]:
    """Returns the settings that all variants of the pairs in one cache share."""
    settings = data.settings() | {"data.train": recipe.data.train, "data.max_tokens": recipe.data.max_tokens}
    if recipe.teacher.model == SEEDED:
        settings |= {f"teacher.seeded.{key}": value for key, value in recipe.teacher.seeded}
    return settings


@dataclass
class PairsColumn(Column):
    """Holds the real pairs, from the user's corpora, and then the generated pairs, from a teacher's translations."""

    title = "Tokenized training set"
    unit = "pairs"

    recipe: TranslationRecipe
    data: TranslationData
    cache_folder: Callable[[], Path]

    def __post_init__(self) -> None:
        self.name = columns.pairs_name(self.recipe)
        self.translations_columns = [
            TranslationsColumn(self.recipe, self.data, text) for text in columns.generated_texts(self.recipe)
        ]

    def settings(self) -> dict[str, Any]:
        return base_settings(self.recipe, self.data) | columns.pairs_variant(self.recipe)

    def format_version(self) -> int:
        """Returns 2. In version 1 the student had the teacher's own tokenizer."""
        return 2

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns what the pairs are made from: the corpora, the models, any earlier tokenizer and translations."""
        sources: dict[str, Source] = {}
        for corpus_name in self.recipe.data.real_corpora:
            sources |= self.data.sources(corpus_name, required=required)
        for key, model_name in teacher_models(self.recipe).items():
            sources[key] = Model(model_name).source(required=required)

        if self.recipe.student.start:
            if required:
                check_start_export(self.recipe)
            tokenizer_file = Export.find(self.recipe.student.start) / "tokenizer.json"
            tokenizer_source = source_of_file(tokenizer_file) if tokenizer_file.exists() else Source.absent()
            sources["the tokenizer of student.start"] = tokenizer_source

        for column in self.translations_columns:
            sources[column.name] = column.as_source(self.cache_folder())
        return sources

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Reads the whole corpus to write the assets: the vocabulary, the embedding, the duplicates and the sizes."""
        self.data.check_evaluated()
        for corpus_name in self.recipe.data.real_corpora:
            self.data.corpus.log_columns(corpus_name)
        folder = assets[self.name]

        encoder_width = self._prepare_text_encoder(folder)

        vocabulary, pretrained_table = self._build_vocabulary(folder)
        vocabulary.save(folder)
        if pretrained_table is not None:
            # `STUDENT_ONLY` is -1 and picks the last row, which the mask then turns into zeros.
            has_row = vocabulary.teacher_ids != STUDENT_ONLY
            np.save(folder / EMBEDDING, pretrained_table[vocabulary.teacher_ids].numpy() * has_row[:, None])

        counts = {}
        is_duplicate = self._find_duplicates()
        if self.recipe.data.exclude_duplicates:
            np.save(folder / _DUPLICATES, is_duplicate)
        else:
            counts["exact duplicates kept"] = int(is_duplicate.sum())

        sizes = self._measure(folder, encoder_width)
        estimated_bytes = sum(sizes.token_count(side) for side in SIDES) * _JSON_BYTES_PER_TOKEN
        stats = SplitStats(records=len(is_duplicate), members=1, payload_bytes=estimated_bytes, counts=counts)
        return {self.recipe.data.train: stats}

    def read(self, split: str) -> Iterator[PairRecord]:
        folder = open_column(self.cache_folder() / self.name).assets
        return chain.from_iterable(self._marked_corpora(folder))

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return PairTokenizer(self.recipe, assets[self.name])

    def _real_corpora(self) -> list[Iterator[PairRecord]]:
        """Returns the pairs of each real corpus. A training split that has only its sources has none."""
        corpora: list[Iterator[PairRecord]] = []
        for corpus_name in self.recipe.data.real_corpora:
            has_pairs = not self.data.corpus.has_only_sources(corpus_name)
            corpora.append(self.data.read(corpus_name) if has_pairs else iter(()))
        return corpora

    def _generated_corpora(self) -> list[Iterator[PairRecord]]:
        return [column.pairs(self.cache_folder()) for column in self.translations_columns]

    def _all_pairs(self) -> Iterator[PairRecord]:
        return chain(*self._real_corpora(), *self._generated_corpora())

    def _marked_corpora(self, folder: Path) -> list[Iterator[PairRecord]]:
        """Returns the corpora, with `is_duplicate` set on the pairs to leave out.

        The corpora share one iterator of flags, so they must be read in order.
        """
        corpora = [*self._real_corpora(), *self._generated_corpora()]
        if not self.recipe.data.exclude_duplicates:
            return corpora

        duplicate_flags = iter(np.load(folder / _DUPLICATES, mmap_mode="r"))

        def mark(pair: PairRecord) -> PairRecord:
            return pair | {"is_duplicate": True} if next(duplicate_flags) else pair

        return [map(mark, corpus) for corpus in corpora]

    def _line_chunks(self, progress_title: str) -> Iterator[list[str]]:
        """Yields the text of both sides of every pair, a chunk of pairs at a time."""
        for pairs in _chunks(self._all_pairs(), progress_title):
            yield [text_to_tokenize(pair, side) for pair in pairs for side in SIDES]

    def _prepare_text_encoder(self, folder: Path) -> int:
        """Checks the text encoder and returns its width, or 0 if the recipe has no text encoder.

        For `teacher.model=seeded`, the BERT with random weights, it first makes a tokenizer from the corpus.
        """
        recipe = self.recipe
        name = recipe.teacher.model
        if not name:
            return 0
        text_encoder.refuse_an_unused_decoder(recipe)

        if name == SEEDED:
            lines = (pair[side][:MAX_SIDE_CHARACTERS] for pair in self._all_pairs() for side in SIDES)
            tokenizer = encoders.seeded_tokenizer(recipe.teacher.seeded, lines)
            tokenizer.save(str(folder / text_encoder.SEEDED_TOKENIZER))

        with deferred_init():  # Only the encoder's shape is needed, so no weight is read.
            encoder = text_encoder.teacher_encoder(recipe, folder)
        if recipe.data.max_tokens > encoder.max_tokens():
            raise UserError(
                f"data.max_tokens is {recipe.data.max_tokens}, and {name} reads {encoder.max_tokens()}. Lower it."
            )
        return encoder.width()

    def _build_vocabulary(self, folder: Path) -> tuple[Vocabulary, torch.Tensor | None]:
        """Returns the student's vocabulary, and any pretrained embedding table that its `teacher_ids` index.

        The first of these that applies is used: the vocabulary of `student.start`, a vocabulary learned by BPE, the
        translator's pieces under `loss.kd`, and the text encoder's pieces. Only the last two come with a table.
        """
        recipe = self.recipe
        languages = self.data.languages

        if recipe.student.start:
            return Vocabulary.from_export(Export.find(recipe.student.start)), None

        bpe_size = columns.bpe_vocabulary_size(recipe)
        if bpe_size:
            return bpe_vocabulary(self._line_chunks("count words"), bpe_size, languages), None

        if recipe.loss.kd:
            translator = translator_of(recipe)
            translator.check()
            with deferred_init():  # Of all the weights, only the table is read.
                table = translator.load(None).get_decoder().embed_tokens.weight.detach()
            chunks = self._line_chunks("count pieces")
            return translators_vocabulary(translator, chunks, languages, trim=recipe.student.trim_vocabulary), table

        tokenizer = text_encoder.teacher_tokenizer(recipe, folder)
        with deferred_init():
            table = text_encoder.embedding_table(recipe, tokenizer, text_encoder.teacher_encoder(recipe, folder))
        piece_counter = PieceCounter(tokenizer)
        for lines in self._line_chunks("count pieces"):
            piece_counter.count(lines)
        return piece_counter.vocabulary(languages), table

    def _find_duplicates(self) -> np.ndarray:
        """Returns, for each pair, whether it repeats an earlier one.

        Real and generated pairs are compared only among themselves, since a teacher may well write a real pair again.
        """
        real_flags = _repeats_earlier_pair(chain.from_iterable(self._real_corpora()))
        generated_flags = _repeats_earlier_pair(chain.from_iterable(self._generated_corpora()))
        return np.concatenate([real_flags, generated_flags])

    def _measure(self, folder: Path, encoder_width: int) -> PairSizes:
        """Tokenizes every pair as the shards will have it, and saves the sizes and the hashes of the kept pairs."""
        tokenizer = PairTokenizer(self.recipe, folder)
        sizes = PairSizes(encoder_width)
        hashes = []

        for corpus in self._marked_corpora(folder):
            corpus_size = 0
            for pairs in _chunks(corpus, "measure"):
                # A pair that is left out gives None. The counts are dropped, since writing the shards tallies them
                # again.
                samples = [sample for sample in tokenizer.process(pairs, Counter()) if sample]
                for side_index, side in enumerate(SIDES):
                    sizes.length_counts[side].update(sample.lengths[side_index] for sample in samples)
                hashes.append(overlap.pair_hashes(sample.record for sample in samples))
                corpus_size += len(samples)
            sizes.corpus_sizes.append(corpus_size)

        self._refuse_empty_corpora(sizes.corpus_sizes)
        tokenizer.refuse_differing_segmentation()

        np.save(folder / overlap.HASHES_FILE, np.concatenate(hashes))
        sizes.save(folder)
        return sizes

    def _refuse_empty_corpora(self, corpus_sizes: list[int]) -> None:
        """Refuses a recipe that keeps no pair of its training split, or none of its generated pairs."""
        data = self.recipe.data
        train_size = corpus_sizes[0]
        if not train_size and not self.data.corpus.has_only_sources(data.train):
            raise UserError(
                f"Every pair of {self.data.corpus.file(data.train, data.source)} has a side that is empty or longer "
                f"than data.max_tokens={data.max_tokens}. Check that its lines end in LF, or raise the limit."
            )

        # `corpus_sizes` lists the real corpora first, and then the generated ones.
        generated_size = sum(corpus_sizes[len(data.real_corpora) :])
        if self.translations_columns and not generated_size:
            raise UserError("The teacher gave no whole translation that fits data.max_tokens. See its counts above.")


def _repeats_earlier_pair(pairs: Iterable[PairRecord]) -> np.ndarray:
    """Returns, for each pair, whether an earlier one has the same text. It holds only an 8-byte hash of each."""
    hashes = np.fromiter(map(_hash_of_pair, pairs), np.uint64)
    _, first_indices = np.unique(hashes, return_index=True)

    is_repeat = np.ones(len(hashes), bool)
    is_repeat[first_indices] = False
    Progress.moved()
    return is_repeat


def _hash_of_pair(pair: PairRecord) -> int:
    text = f"{pair['source']}\n{pair['target']}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _chunks(pairs: Iterator[PairRecord], progress_title: str) -> Iterator[list[PairRecord]]:
    """Yields lists of pairs to tokenize, and shows the progress."""
    with Progress(progress_title, "pairs") as progress, _tokenizing_on_all_cores():
        while True:
            chunk = list(islice(pairs, _CHUNK_SIZE))
            if not chunk:
                return
            yield chunk
            progress.advance(len(chunk))


@contextmanager
def _tokenizing_on_all_cores() -> Iterator[None]:
    """Lets tokenizers use every core inside the block. One rank reads the whole corpus while the others wait."""
    previous_value = os.environ.get("TOKENIZERS_PARALLELISM", "false")
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    try:
        yield
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = previous_value
