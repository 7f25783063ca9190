"""A parallel corpus on disk. A split is a file for each language, with a sentence a line, or one table."""

import heapq
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.lines import files_named, read_lines, read_parallel
from dkd.io.rows import suffix
from dkd.reporting.progress import log
from dkd.sdk.data import Record
from dkd.tasks.translation.data.headers import Wanted
from dkd.tasks.translation.data.po import po_pairs
from dkd.tasks.translation.data.tables import table_pairs
from dkd.tasks.translation.data.tmx import tmx_pairs

TABLES = ("tsv", "csv", "jsonl", "json", "parquet", "tmx", "po")
VALIDATION = "val"
LONGEST_SIDE = 100_000
"""In characters. A longer line makes no training pair, and is never tokenized whole, which would take gigabytes."""
_LARGEST_HELD_OUT_SHARE = 0.05
_LINE_BREAK = re.compile(r"\s*\n\s*")


@dataclass(frozen=True)
class Corpus:
    root: Path
    source: str
    target: str
    remedy: str
    """What to do about a missing file."""
    columns: Mapping[Any, str] = field(default_factory=dict)
    train: str = "train"
    max_pairs: int | None = None
    """Of the training split."""
    holdout: int = 0
    """The most training pairs that make up a validation set that has no file."""

    def _named(self, stem: str) -> Path | None:
        return next(iter(files_named(self.root, [stem])), None)

    def _table(self, split: str) -> Path | None:
        """Plain files come first."""
        if self._named(f"{split}.{self.source}") or self._named(f"{split}.{self.target}"):
            return None
        tables = list(filter(None, (self._named(f"{split}.{form}") for form in TABLES)))
        if len(tables) > 1:
            raise UserError(f"{tables[0]} and {tables[1].name} are both the split {split}. Keep one of them.")
        return next(iter(tables), None)

    def is_held_out(self, split: str) -> bool:
        """Whether it is drawn from the training pairs."""
        has_file = any(self._named(f"{split}.{end}") for end in (self.source, self.target, *TABLES))
        return bool(self.holdout) and split == VALIDATION and not has_file

    def find(self, split: str, language: str) -> Path | None:
        split = self.train if self.is_held_out(split) else split
        return self._table(split) or self._named(f"{split}.{language}")

    def file(self, split: str, language: str) -> Path:
        if path := self.find(split, language):
            return path
        split = self.train if self.is_held_out(split) else split
        raise UserError(
            f"{self.root / f'{split}.{language}'} does not exist, compressed or not, and neither does a table such as "
            f"{split}.tsv. {self.remedy}"
        )

    def digest(self, split: str, language: str) -> str:
        """Of the text, so that its format, compression, line ends and decomposed accents make no difference."""
        kind = f"sentences as they are: {split} {language} {self.source} {self.target} {sorted(self.columns.items())}"
        if self.is_held_out(split):
            return digests.of_values(self.lines(split, language))
        return digests.remembered_for(
            [self.file(split, language)], kind, lambda: digests.of_values(self.lines(split, language))
        )

    def lines(self, split: str, language: str) -> Iterator[str]:
        """One side of a whole split, or a file that has no other side."""
        if self.is_held_out(split) or self._table(split):
            pairs = self._held_out if self.is_held_out(split) else self._whole(split)
            return (pair["source" if language == self.source else "target"] for pair in pairs)
        return map(_composed, read_lines(self.file(split, language)))

    def pairs(self, split: str) -> Iterator[Record]:
        if self.is_held_out(split):
            return iter(self._held_out)
        return islice(self._whole(split), self.max_pairs if split == self.train else None)

    def log_columns(self, split: str) -> None:
        """Says which two columns of a table are read."""
        table = self._table(split)
        if table and suffix(table) not in (".tmx", ".po"):
            columns: list[str] = []
            next(table_pairs(table, Wanted(self.source, self.target, self.columns), columns.extend), None)
            if columns:
                log.info(
                    f"{table.name} has {self.source} in the column {columns[0]}, and {self.target} in {columns[1]}."
                )

    def _whole(self, split: str) -> Iterator[Record]:
        if not (table := self._table(split)):
            pairs = read_parallel(self.file(split, self.source), self.file(split, self.target))
        elif suffix(table) == ".tmx":
            pairs = tmx_pairs(table, self.source, self.target)
        elif suffix(table) == ".po":
            pairs = po_pairs(table, self.source, self.target)
        else:
            pairs = table_pairs(table, Wanted(self.source, self.target, self.columns))
        source = None
        for source, target in pairs:
            yield {"source": _composed(source), "target": _composed(target)}
        if source is None:
            raise UserError(f"{table} has no pairs. Check that it is the right file.")

    @cached_property
    def _held_out(self) -> list[Record]:
        """Those with the smallest hashes, so that neither the run's seed nor the file's order can change them."""
        size = min(self.holdout, max(1, int(_LARGEST_HELD_OUT_SHARE * sum(1 for _ in self.pairs(self.train)))))
        whole = (pair for pair in self.pairs(self.train) if pair["source"].strip() and pair["target"].strip())
        drawn = heapq.nsmallest(size, whole, key=lambda pair: digests.of_values([pair]))
        if not drawn:
            raise UserError(f"Every pair of {self.file(self.train, self.source)} has an empty side.")
        return list({(pair["source"], pair["target"]): pair for pair in drawn}.values())


def _composed(text: str) -> str:
    """A table's cell may have several lines, and a file of predictions has one for each sentence."""
    return unicodedata.normalize("NFC", _LINE_BREAK.sub(" ", text) if "\n" in text else text)
