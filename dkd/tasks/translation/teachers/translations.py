"""The column of a teacher's translations of one text. It depends on no student, and the pairs are made from it."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dkd.cache.format import MANIFEST, read_manifest
from dkd.cache.reader import SplitReader
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.reporting.progress import Progress, counted
from dkd.sdk.data import Record
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.models import hub
from dkd.sdk.models.exports import place_of
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.tasks.translation.columns import Generated
from dkd.tasks.translation.data.corpus import LONGEST_SIDE
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.translate.ct2_check import SENTENCES_TO_CHECK
from dkd.translate.sentences import split_sentences
from dkd.translate.seq2seq import Search, Seq2Seq

_SPLIT, _AT_A_TIME = "text", 250
_LINES_TO_REPEAT = 16
_SHARE_OF_A_SOUND_CONVERSION = 0.25
_PRECISION = "teacher.precision"


@dataclass
class TranslationsColumn(Column):
    is_reusable = True

    recipe: TranslationRecipe
    data: TranslationData
    text: Generated

    def __post_init__(self) -> None:
        self.name, settings = self.text.name(self.recipe), self.settings()
        source, target = settings["direction"]
        self.model = Seq2Seq(place_of(self.text.model), source, target, settings["teacher.prefix"])

    def settings(self) -> dict[str, Any]:
        return self.text.settings(self.recipe) | {_PRECISION: self.recipe.teacher.precision}

    def optional_settings(self) -> set[str]:
        return {_PRECISION}

    def unused_settings(self, device: torch.device) -> set[str]:
        return {_PRECISION} if device.type == "cpu" else set()

    def sources(self, *, required: bool) -> dict[str, Source]:
        text = self.data.source(self.text.text, self.model.source, required=required)
        return {
            f"{self.text.text}.{self.model.source}": text,
            "the translator": hub.source(self.model.name, required=required),
        }

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        self.model.check()
        self.data.check_pairs()
        lines = size = 0
        for record in self.read(_SPLIT):
            lines, size = lines + 1, size + len(record["text"].encode())
        if not size:
            raise UserError(f"{self.data.corpus.file(self.text.text, self.model.source)} has no text to translate.")
        return {_SPLIT: SplitStats(lines, 1, 3 * size)}

    def read(self, split: str) -> Iterator[Record]:
        lines = self.data.corpus.lines(self.text.text, self.model.source)
        return ({"text": line.strip()} for line in islice(lines, self.text.lines))

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        """A CPU follows `teacher.quantize`, and a GPU `teacher.precision`."""
        teacher = self.recipe.teacher
        if device.type == "cpu":
            unquantized = None if self.recipe.cache.device_map else "float32"
            quantization = teacher.quantize or unquantized
            search = self.model.search(device, teacher.beam, quantization, examples=self._first_lines())
        else:
            search = self.model.search(device, teacher.beam, dtype=DTYPES[teacher.precision])
        return _Translating(self.model, search)

    def _first_lines(self) -> list[str]:
        return list(islice(filter(None, (record["text"] for record in self.read(_SPLIT))), SENTENCES_TO_CHECK))

    def format_version(self) -> int:
        """Version 1 gave the teacher each line whole, and did not check its conversion."""
        return 2

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        pairs = [record for record in islice(stored.records(_SPLIT), 10 * _LINES_TO_REPEAT) if record["translation"]]
        if self._differs_from_stock_marian(pairs[:_LINES_TO_REPEAT]):
            return Fault(f"Its translations are not those of {self.model.name}, which was converted wrongly.")

        lines = (record["text"] for record in stored.records(_SPLIT) if record["translation"])
        if several := sum(len(split_sentences(line, self.model.source)) > 1 for line in lines):
            return Fault(
                f"The teacher was given {counted(several, 'lines')} of several sentences whole, and may have dropped "
                "some of their text. A new cache.dir gets each sentence translated.",
                is_grave=False,
            )
        return None

    def _differs_from_stock_marian(self, records: list[Record]) -> bool:
        """In int8, most translations of a sound conversion are still just those of `transformers`."""
        is_here = hub.source(self.model.name, required=False).digest is not None
        records = [record for record in records if len(split_sentences(record["text"], self.model.source)) == 1]
        if not (records and is_here and self.model.config.model_type == "marian"):
            return False
        search = self.model.search(torch.device("cpu"), self.recipe.teacher.beam)
        again = self.model.translate(search, [record["text"] for record in records], Counter())
        pairs = zip(again, records, strict=True)
        same = sum(unicodedata.normalize("NFC", new.text) == record["translation"] for new, record in pairs)
        return same < _SHARE_OF_A_SOUND_CONVERSION * len(records)

    def content(self, cache: Path) -> Source:
        """Another processor may translate otherwise, so what is made from the translations depends on their bytes."""
        if not (cache / self.name / MANIFEST).exists():
            return Source(None)
        return Source(digests.of_values(shard.sha256 for shard in read_manifest(cache / self.name).shards()))

    def pairs(self, cache: Path) -> Iterator[Record]:
        reader = SplitReader(cache / self.name, _SPLIT, read_manifest(cache / self.name).splits[_SPLIT])
        keys = ("target", "source") if self.text.is_backward else ("source", "target")
        for start in range(0, len(reader.index), _AT_A_TIME):
            for sample in reader.read(range(start, min(start + _AT_A_TIME, len(reader.index)))):
                if sample.record["translation"]:
                    yield {keys[0]: sample.record["text"], keys[1]: sample.record["translation"]}


@dataclass(frozen=True)
class _Translating(Preprocessor):
    """A translation that is not whole is stored as empty, and makes no pair."""

    model: Seq2Seq
    search: Search

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        distinct = {record["text"] for record in records if 0 < len(record["text"]) <= LONGEST_SIDE}
        texts = sorted(distinct, key=lambda text: (len(text), text))
        found: dict[str, str] = {}
        for start in range(0, len(texts), _AT_A_TIME):
            some = texts[start : start + _AT_A_TIME]
            translated = zip(some, self.model.translate(self.search, some, counts), strict=True)
            found |= {text: unicodedata.normalize("NFC", one.text) for text, one in translated if one.is_whole}
            Progress.moved()
        counts["lines that make no pair"] += sum(not found.get(record["text"]) for record in records)
        return [Sample(record | {"translation": found.get(record["text"], "")}) for record in records]
