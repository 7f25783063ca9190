"""The column of a teacher's translations of one text. It depends on no student, and the pairs are made from it."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dkd.api import (
    DTYPES,
    Assets,
    Column,
    Fault,
    Model,
    Preprocessor,
    Record,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    UserError,
    format_count,
    generate_once_per_text,
    open_column,
    resolve_model,
)
from dkd.tasks.translation.columns import GeneratedText
from dkd.tasks.translation.data.corpus import MAX_SIDE_CHARACTERS, PairRecord
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.translate.ct2_check import SENTENCES_TO_CHECK
from dkd.translate.search import Search
from dkd.translate.sentences import split_sentences
from dkd.translate.seq2seq import Seq2Seq

TranslatedLine = Record
"""A record of this column. Caches store its two keys, so their names must not change.

- `text` is one line of the text.
- `translation` is the teacher's translation, which the preprocessor adds. It is empty if the line makes no pair: the
  line is empty or too long, or its `Translation` is not whole.
"""

_SPLIT = "text"
"""The name of the column's only split."""
_PRECISION = "teacher.precision"
_CHUNK_SIZE = 250
_STORED_BYTES_PER_TEXT_BYTE = 3

_LINES_TO_RETRANSLATE = 16
_MIN_AGREEMENT = 0.25
"""Even in int8, at least this share of a correct conversion's translations equal those of `transformers`."""


@dataclass
class TranslationsColumn(Column):
    """Holds a `TranslatedLine` for each line of a text."""

    is_reusable = True

    recipe: TranslationRecipe
    data: TranslationData
    generated_text: GeneratedText

    def __post_init__(self) -> None:
        self.name = self.generated_text.column_name(self.recipe)
        settings = self.settings()
        source, target = settings["direction"]
        self.model = Seq2Seq(resolve_model(self.generated_text.model), source, target, settings["teacher.prefix"])

    def settings(self) -> dict[str, Any]:
        return self.generated_text.settings(self.recipe) | {_PRECISION: self.recipe.teacher.precision}

    def optional_settings(self) -> set[str]:
        """Lets a stored column lack `teacher.precision`, since a column that is built on a CPU leaves it out."""
        return {_PRECISION}

    def unused_settings(self, device: torch.device) -> set[str]:
        """Returns the settings that have no effect on this device. On a CPU, `teacher.quantize` sets the precision."""
        return {_PRECISION} if device.type == "cpu" else set()

    def format_version(self) -> int:
        """Returns 2. Version 1 gave the teacher each line whole, and did not check its conversion."""
        return 2

    def sources(self, *, required: bool) -> dict[str, Source]:
        text_name = self.generated_text.text
        language = self.model.source
        return {
            f"{text_name}.{language}": self.data.source(text_name, language, required=required),
            "the translator": Model(self.model.name).source(required=required),
        }

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Measures the text to translate. It first checks the teacher and the pairs, to fail before any slow work."""
        self.model.check()
        self.data.check_pairs()

        line_count = 0
        text_bytes = 0
        for record in self.read(_SPLIT):
            line_count += 1
            text_bytes += len(record["text"].encode())
        if not text_bytes:
            file = self.data.corpus.file(self.generated_text.text, self.model.source)
            raise UserError(f"{file} has no text to translate.")
        return {_SPLIT: SplitStats(line_count, members=1, payload_bytes=_STORED_BYTES_PER_TEXT_BYTE * text_bytes)}

    def read(self, split: str) -> Iterator[TranslatedLine]:
        lines = self.data.corpus.lines(self.generated_text.text, self.model.source)
        return ({"text": line.strip()} for line in islice(lines, self.generated_text.max_lines))

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        """Loads the teacher: on a CPU as `teacher.quantize` says, and on a GPU in `teacher.precision`."""
        teacher = self.recipe.teacher
        if device.type != "cpu":
            search = self.model.search(device, teacher.beam, dtype=DTYPES[teacher.precision])
            return _TranslatingTeacher(self.model, search)

        # CTranslate2 is the faster even in fp32, but only transformers can follow a device map.
        quantization: str | None = teacher.quantize
        if not quantization and not self.recipe.cache.device_map:
            quantization = "float32"

        # The first lines serve to check that the CTranslate2 conversion translates as `transformers` does.
        texts = (record["text"] for record in self.read(_SPLIT) if record["text"])
        examples = list(islice(texts, SENTENCES_TO_CHECK))
        search = self.model.search(device, teacher.beam, quantization, examples=examples)
        return _TranslatingTeacher(self.model, search)

    def as_source(self, cache_folder: Path) -> Source:
        """Returns this column's entry in the `sources` of a column that is made from it.

        The entry covers the stored bytes, and not the settings, because another processor may translate otherwise.
        """
        stored = open_column(cache_folder / self.name)
        return Source(stored.content_digest) if stored.is_finished else Source.absent()

    def pairs(self, cache_folder: Path) -> Iterator[PairRecord]:
        """Yields a training pair, in the recipe's direction, for each stored line that has a translation."""
        for record in open_column(cache_folder / self.name).records(_SPLIT):
            if not record["translation"]:
                continue
            if self.generated_text.is_backward:
                yield {"target": record["text"], "source": record["translation"]}
            else:
                yield {"source": record["text"], "target": record["translation"]}

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """Looks for the two faults of version 1: a wrong conversion of a Marian, and lines that were not split."""
        if self._is_from_misconverted_marian(stored):
            return Fault(f"Its translations are not those of {self.model.name}, which was converted wrongly.")

        translated_lines = (record["text"] for record in stored.records(_SPLIT) if record["translation"])
        unsplit_count = sum(self._sentence_count(line) > 1 for line in translated_lines)
        if unsplit_count:
            return Fault(
                f"The teacher was given {format_count(unsplit_count, 'lines')} of several sentences whole, and "
                "may have dropped some of their text. A new cache.dir gets each sentence translated.",
                is_grave=False,
            )
        return None

    def _is_from_misconverted_marian(self, stored: StoredColumn) -> bool:
        """Returns whether the teacher is a Marian that translates the first lines otherwise under `transformers`."""
        # Some lines have no translation, so more are read than will be compared.
        first_records = islice(stored.records(_SPLIT), 10 * _LINES_TO_RETRANSLATE)
        records = [record for record in first_records if record["translation"]][:_LINES_TO_RETRANSLATE]
        # Version 1 translated a line of several sentences whole, so such a line may differ for that reason alone.
        records = [record for record in records if self._sentence_count(record["text"]) == 1]

        is_downloaded = Model(self.model.name).source(required=False).digest is not None
        if not (records and is_downloaded and self.model.config.model_type == "marian"):
            return False

        search = self.model.search(torch.device("cpu"), self.recipe.teacher.beam)
        translations = self.model.translate(search, [record["text"] for record in records], Counter())
        agreeing_count = sum(
            unicodedata.normalize("NFC", translation.text) == record["translation"]
            for translation, record in zip(translations, records, strict=True)
        )
        return agreeing_count < _MIN_AGREEMENT * len(records)

    def _sentence_count(self, line: str) -> int:
        return len(split_sentences(line, self.model.source))


@dataclass(frozen=True)
class _TranslatingTeacher(Preprocessor):
    """Adds a `translation` to each record. A translation that may lack some text is stored as empty."""

    model: Seq2Seq
    search: Search

    def process(self, records: Sequence[TranslatedLine], counts: Counter[str]) -> list[Sample | None]:
        """Translates each distinct line once. `counts` tallies the teacher's faults, and lines that make no pair."""

        def translate(lines: list[str]) -> list[str]:
            translations = self.model.translate(self.search, lines, counts)
            return [unicodedata.normalize("NFC", text) if is_whole else "" for text, is_whole in translations]

        usable_lines = [record["text"] for record in records if 0 < len(record["text"]) <= MAX_SIDE_CHARACTERS]
        translation_by_line = generate_once_per_text(usable_lines, translate, _CHUNK_SIZE)

        samples: list[Sample | None] = []
        for record in records:
            translation = translation_by_line.get(record["text"], "")
            counts["lines that make no pair"] += not translation
            samples.append(Sample(record | {"translation": translation}))
        return samples
