"""A parallel corpus on disk. A split is one table, or a plain file for each language with a sentence a line."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from dkd.api import (
    CorpusFolder,
    Holdout,
    Record,
    UserError,
    cached_digest,
    digest,
    file_format,
    log,
    read_line_pairs,
    read_lines,
)
from dkd.tasks.translation.data.headers import ColumnChooser
from dkd.tasks.translation.data.localization import po_pairs, tmx_pairs
from dkd.tasks.translation.data.tables import PairTable

PairRecord = Record
"""A sentence pair. Caches store these keys, so their names must not change. SIDE is `source` or `target`.

| Key                    | Value                                                     | Set by                |
|------------------------|-----------------------------------------------------------|-----------------------|
| `source`, `target`     | The two sentences. Every pair has these.                  | `Corpus`              |
| `is_duplicate`         | True on a repeat that is to be left out, and else absent. | `PairsColumn`         |
| `SIDE_ids`             | The student's token ids, from `<s>` to `</s>`.            | `PairTokenizer`       |
| `SIDE_unaligned`       | The positions in those ids that have no teacher output.   | `TextTeacher`         |
| `number`               | The pair's index in its split, from 0.                    | `needs_numbers`       |
| `own_images`           | The names of the images that the sentence describes.      | `RetrievalData`       |
| `given`                | The names of the images that come with the sentence.      | `RetrievalData`       |
| the fields of `Hits`   | The arrays of what the sentence retrieved.                | `RetrievedColumn`     |
"""

VALIDATION = "val"
MAX_SIDE_CHARACTERS = 100_000
"""The most characters in a side of a training pair. Tokenizing a longer line whole would take gigabytes."""
_MAX_HELD_OUT_SHARE = 0.05
_LOCALIZATION_READERS = {".tmx": tmx_pairs, ".po": po_pairs}
_LINE_BREAK = re.compile(r"\s*\n\s*")


@dataclass(frozen=True)
class Corpus:
    """Finds and reads the sentence pairs of each split. Each `PairRecord` has just its `source` and `target`."""

    root: Path
    source: str
    target: str
    remedy: str
    """What a message tells the user to do about a missing file."""
    columns: Mapping[Any, str] = field(default_factory=dict)
    """The user's own names or numbers for a table's `source` and `target` columns."""
    train: str = "train"
    max_pairs: int | None = None
    """The most pairs to read from the training split."""
    holdout: int = 0
    """The most training pairs to hold out for validation if `val` has no file. With 0, none are held out."""

    @property
    def _folder(self) -> CorpusFolder:
        return CorpusFolder(self.root, self.remedy)

    def _has_plain_file(self, split: str) -> bool:
        return any(self._folder.find_file(f"{split}.{language}") for language in (self.source, self.target))

    def _find_table(self, split: str) -> Path | None:
        """Returns the split's table, or None if there is none or the split has a plain file, which is preferred."""
        return None if self._has_plain_file(split) else self._folder.find_table(split)

    def has_files(self, split: str) -> bool:
        """Returns whether the split has a table, or a plain file in either language."""
        return self._has_plain_file(split) or self._folder.has_table(split)

    def is_held_out(self, split: str) -> bool:
        """Returns whether the split is drawn from the training pairs, for lack of a file of its own."""
        return self.holdout > 0 and split == VALIDATION and not self.has_files(split)

    def find(self, split: str, language: str) -> Path | None:
        """Returns the file that holds one language of a split, or None if it is missing."""
        if self.is_held_out(split):
            split = self.train
        return self._find_table(split) or self._folder.find_file(f"{split}.{language}")

    def file(self, split: str, language: str) -> Path:
        """Returns the file that holds one language of a split, and refuses one that is missing."""
        path = self.find(split, language)
        if path:
            return path

        if self.is_held_out(split):
            split = self.train
        plain_path = self.root / f"{split}.{language}"
        raise UserError(
            f"{plain_path} does not exist, compressed or not, and neither does a table such as {split}.tsv. "
            f"{self.remedy}"
        )

    def digest(self, split: str, language: str) -> str:
        """Returns the digest of one side's text. Format, compression, line ends and decomposed accents do not count."""

        def compute() -> str:
            return digest(self.lines(split, language))

        if self.is_held_out(split):
            # Held-out pairs have no file of their own, under which their digest could be cached.
            return compute()
        # `kind` tells this digest from others that are cached for the same file.
        kind = f"sentences as they are: {split} {language} {self.source} {self.target} {sorted(self.columns.items())}"
        return cached_digest([self.file(split, language)], kind, compute)

    def lines(self, split: str, language: str) -> Iterator[str]:
        """Streams a split's sentences in one language, all of them, whatever `max_pairs` is.

        A plain file is read by itself, so this also works for a monolingual text.
        """
        side = "source" if language == self.source else "target"
        if self.is_held_out(split):
            return (pair[side] for pair in self._held_out_pairs)
        if self._find_table(split):
            return (pair[side] for pair in self._read_pairs(split))
        return map(_clean_sentence, read_lines(self.file(split, language)))

    def pairs(self, split: str) -> Iterator[PairRecord]:
        """Streams a split's pairs. The training split's include any pairs that are held out for validation."""
        if self.is_held_out(split):
            return iter(self._held_out_pairs)
        limit = self.max_pairs if split == self.train else None
        return islice(self._read_pairs(split), limit)

    def log_columns(self, split: str) -> None:
        """Tells the user which two columns of a split's table are read."""
        path = self._find_table(split)
        if path is None or file_format(path) in _LOCALIZATION_READERS:
            return

        table = self._pair_table(path)
        next(table.pairs(), None)  # The columns are chosen when the first row is read.
        if table.column_labels:
            source_label, target_label = table.column_labels
            log.info(
                f"{path.name} has {self.source} in the column {source_label}, and {self.target} in {target_label}."
            )

    def _pair_table(self, path: Path) -> PairTable:
        return PairTable(path, ColumnChooser(self.source, self.target, self.columns))

    def _read_pairs(self, split: str) -> Iterator[PairRecord]:
        """Streams all of a split's pairs from whichever kind of file it has, and refuses a table that has none."""
        table = self._find_table(split)
        if table is None:
            pairs = read_line_pairs(self.file(split, self.source), self.file(split, self.target))
        elif file_format(table) in _LOCALIZATION_READERS:
            read = _LOCALIZATION_READERS[file_format(table)]
            pairs = read(table, self.source, self.target)
        else:
            pairs = self._pair_table(table).pairs()

        is_empty = True
        for source, target in pairs:
            is_empty = False
            yield {"source": _clean_sentence(source), "target": _clean_sentence(target)}
        if is_empty:
            raise UserError(f"{table} has no pairs. Check that it is the right file.")

    @cached_property
    def _held_out_pairs(self) -> list[PairRecord]:
        """The validation pairs that are drawn from the training split, without empty sides or repeats."""
        holdout = Holdout("hash", count=self.holdout, max_share=_MAX_HELD_OUT_SHARE)
        # A first pass counts the pairs, because only a limited share of them may be held out.
        pair_count = sum(1 for _ in self.pairs(self.train))
        complete_pairs = (pair for pair in self.pairs(self.train) if pair["source"].strip() and pair["target"].strip())

        distinct_pairs = {(pair["source"], pair["target"]): pair for pair in holdout.select(complete_pairs, pair_count)}
        if not distinct_pairs:
            raise UserError(f"Every pair of {self.file(self.train, self.source)} has an empty side.")
        return list(distinct_pairs.values())


def _clean_sentence(text: str) -> str:
    """Composes accents and joins a cell's lines, since a file of predictions has one line for each sentence."""
    if "\n" in text:
        text = _LINE_BREAK.sub(" ", text)
    return unicodedata.normalize("NFC", text)
