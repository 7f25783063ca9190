"""The column of a teacher's translations of one text. It depends on no student, and the pairs are made from it."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dkd.api import (
    DTYPES,
    Assets,
    Column,
    EarlierOutputs,
    Fault,
    Model,
    Preprocessor,
    Record,
    ReusingPreprocessor,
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
from dkd.tasks.translation.teachers import released
from dkd.translate.ct2_check import SENTENCES_TO_CHECK
from dkd.translate.search import Search
from dkd.translate.sentences import split_sentences
from dkd.translate.seq2seq import Seq2Seq

TranslatedLine = Record
"""A record of this column. Caches store its keys, so their names must not change.

- `text` is one line of the text.
- `translation` is the teacher's translation, which the preprocessor adds. It is empty if the line makes no pair: the
  line is empty or too long, or its `Translation` is not whole.
- `counts` tallies what was unusual in the teacher's work on the line, by label. Most lines do not have it.

A line's *output* is its record without `text`.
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

    unit = "lines"
    is_reusable = True

    recipe: TranslationRecipe
    data: TranslationData
    generated_text: GeneratedText

    def __post_init__(self) -> None:
        self.name = self.generated_text.column_name(self.recipe)
        kind = "back-translations" if self.generated_text.is_backward else "translations"
        self.title = f"The teacher's {kind} of {self.generated_text.text}"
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

    def teacher_identity(self, device: torch.device) -> object:
        """Returns what shapes a line's translation. The text that the line is in is no part of it."""
        model_digest = Model(self.model.name).source(required=True).digest
        return ["translations by line", model_digest, self._search_settings(), self._number_type(device)]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        if not released.has_settings(stored, self._search_settings()):
            return None

        teacher = self.recipe.teacher
        quantize = stored.settings.get("teacher.quantize")
        if stored.predates_fault_checks and device.type != "cpu":
            # dkd 0.2 did not record the device, so its column serves the same recipe here. A GPU then ran in fp32.
            is_same_type = quantize == teacher.quantize and teacher.precision == "fp32"
        else:
            stored_type = stored.settings.get(_PRECISION) or quantize or "fp32"
            is_same_type = stored_type == self._number_type(device)

        if not (is_same_type and released.was_made_with(stored, "the translator", self.model.name)):
            return None
        return released.StoredTranslations(stored, self.model, partial(self._is_from_misconverted_marian, stored))

    def _search_settings(self) -> dict[str, Any]:
        settings = self.settings()
        return {key: settings[key] for key in ("direction", "teacher.prefix", "teacher.beam")}

    def _number_type(self, device: torch.device) -> str:
        """Returns what the teacher computes in: `teacher.quantize` on a CPU, and `teacher.precision` on a GPU."""
        teacher = self.recipe.teacher
        if device.type == "cpu":
            return teacher.quantize or "fp32"
        return teacher.precision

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
        # The pairs depend on this column's bytes, so a repair of version 1 must not add counts to its records.
        stores_counts = not released.is_released_folder(assets[self.name])
        return _TranslatingTeacher(self.model, partial(self._load_search, device), stores_counts)

    def _load_search(self, device: torch.device) -> Search:
        """Loads the teacher. A CTranslate2 conversion is checked against `transformers` on the text's first lines.

        Those lines are the same on every rank, so all ranks choose the same runtime.
        """
        teacher = self.recipe.teacher
        if device.type != "cpu":
            return self.model.search(device, teacher.beam, dtype=DTYPES[teacher.precision])

        # CTranslate2 is the faster even in fp32, but only transformers can follow a device map.
        quantization: str | None = teacher.quantize
        if not quantization and not self.recipe.cache.device_map:
            quantization = "float32"

        lines = (record["text"] for record in self.read(_SPLIT) if _is_usable(record["text"]))
        examples = list(islice(lines, SENTENCES_TO_CHECK))
        return self.model.search(device, teacher.beam, quantization, examples=examples)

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


def _is_usable(line: str) -> bool:
    return 0 < len(line) <= MAX_SIDE_CHARACTERS


@dataclass
class _TranslatingTeacher(ReusingPreprocessor[str, Record]):
    """Adds a `translation` to each record. A translation that may lack some text is stored as empty."""

    model: Seq2Seq
    load_search: Callable[[], Search]
    stores_counts: bool
    search: Search | None = None

    def inputs(self, records: Sequence[TranslatedLine]) -> list[list[str]]:
        return [[record["text"]] if _is_usable(record["text"]) else [] for record in records]

    def compute(self, inputs: Sequence[str], counts: Counter[str]) -> list[Record]:
        self.search = self.search or self.load_search()
        output_by_line = generate_once_per_text(inputs, partial(self._translate, self.search), _CHUNK_SIZE)
        return [output_by_line[line] for line in inputs]

    def _translate(self, search: Search, lines: list[str]) -> list[Record]:
        outputs = []
        for translation in self.model.translate(search, lines, Counter()):
            text = unicodedata.normalize("NFC", translation.text) if translation.is_whole else ""
            output: Record = {"translation": text}
            if translation.counts:
                output["counts"] = dict(translation.counts)
            outputs.append(output)
        return outputs

    def samples(
        self, records: Sequence[TranslatedLine], outputs: Sequence[Sequence[Record]], counts: Counter[str]
    ) -> list[Sample | None]:
        """Tallies the teacher's faults, and the lines that make no pair."""
        samples: list[Sample | None] = []
        for record, line_outputs in zip(records, outputs, strict=True):
            line = record | (line_outputs[0] if line_outputs else {"translation": ""})
            counts["lines that make no pair"] += not line["translation"]
            counts.update(line.get("counts"))
            if not self.stores_counts:
                line.pop("counts", None)
            samples.append(Sample(line))
        return samples

    def outputs(self, sample: Sample) -> list[Record]:
        return [{key: sample.record[key] for key in ("translation", "counts") if key in sample.record}]
