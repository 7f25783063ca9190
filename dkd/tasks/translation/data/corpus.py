"""Reads a parallel corpus: its pairs, from tables or from a file for each language, and its monolingual texts."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from dkd.api import CorpusFolder, Holdout, Record, UserError, cached_digest, digest, log, read_line_pairs, read_lines
from dkd.tasks.translation.data.documents import document_sentences
from dkd.tasks.translation.data.files import CorpusFiles, Form
from dkd.tasks.translation.data.headers import ColumnChooser, NoPairColumns
from dkd.tasks.translation.data.tables import PairTable, has_one_column, read_pair_tables, text_cells

PairRecord = Record
"""A sentence pair. Caches store these keys, so their names must not change. SIDE is `source` or `target`.

| Key                      | Value                                                     | Set by            |
|--------------------------|-----------------------------------------------------------|-------------------|
| `source`, `target`       | The two sentences. A split of sources has no `target`.    | `Corpus`          |
| `is_duplicate`           | True on a repeat that is to be left out, and else absent. | `PairsColumn`     |
| `SIDE_ids`               | The student's token ids, from `<s>` to `</s>`.            | `PairTokenizer`   |
| `SIDE_unaligned`         | The positions in those ids that have no teacher output.   | `TextTeacher`     |
| `SIDE_teacher_positions` | The teacher's tokens that line up, unless all do.         | `TextTeacher`     |
| `kd_is_skipped`          | True if the translator's rows do not fit the target.      | `ForcedTeacher`   |
| `number`                 | The pair's index in its split, from 0.                    | `needs_numbers`   |
| `own_images`             | The names of the images that the sentence describes.      | `RetrievalData`   |
| `given`                  | The names of the images that come with the sentence.      | `RetrievalData`   |
| the fields of `Hits`     | The arrays of what the sentence retrieved.                | `RetrievedColumn` |
"""

VALIDATION = "val"
MAX_SIDE_CHARACTERS = 100_000
"""The most characters in a side of a training pair. Tokenizing a longer line whole would take gigabytes."""
_LINE_BREAK = re.compile(r"\s*\n\s*")


@dataclass(frozen=True)
class Corpus:
    """Reads the sentence pairs of each split. Each `PairRecord` has just its `source` and any `target`."""

    files: CorpusFiles
    columns: Mapping[Any, str] = field(default_factory=dict)
    """The user's own names or numbers for a table's `source` and `target` columns."""
    max_pairs: int | None = None
    """The most pairs to read from the training split."""
    holdout: int | Literal["auto"] = 0
    """The most training pairs to hold out for validation if `val` has no file. With 0, none are held out."""
    max_sentence_bytes: int = MAX_SIDE_CHARACTERS
    """A longer sentence of a document is read as several."""
    may_lack_targets: Collection[str] = ()
    """The splits that may have only their sources, since a teacher translates them."""
    _is_table_of_sources: dict[Path, bool] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def in_folder(cls, root: Path, source: str, target: str, columns: Mapping[Any, str] | None = None) -> "Corpus":
        """Returns the corpus in a folder, for a program that has no recipe."""
        return cls(CorpusFiles(CorpusFolder(root), (source, target)), columns or {})

    @property
    def source(self) -> str:
        return self.files.languages[0]

    @property
    def target(self) -> str:
        return self.files.languages[1]

    @property
    def train(self) -> str:
        return self.files.root_folder.train

    @property
    def root(self) -> Path:
        """The folder that the recipe names. A data set on the Hub has none."""
        root = self.files.root_folder.root
        assert root is not None
        return root

    def is_held_out(self, split: str) -> bool:
        """Returns whether the split is drawn from the training pairs, for lack of a file of its own."""
        return self.holdout != 0 and split == VALIDATION and self.files.lacks(split)

    def has_only_sources(self, split: str) -> bool:
        """Returns whether a split that may lack its targets does: it has no file for them, or a table of one column.

        A table with more columns must have pairs. A misspelt title is then refused, and does not cost the targets.
        """
        if split not in self.may_lack_targets:
            return False
        name = self._stored_in(split)
        form, paths = self.files.find(name, self.source)
        if form is not Form.TABLES:
            return self.files.lacks_partner(name)

        table = paths[0]
        if table not in self._is_table_of_sources:
            self._is_table_of_sources[table] = not self._has_pairs(table) and has_one_column(table)
        return self._is_table_of_sources[table]

    def find(self, split: str, language: str) -> list[Path]:
        """Returns the files that hold one language of a split, or none if they are not on this machine."""
        return self.files.find(self._stored_in(split), language).paths

    def paths(self, split: str, language: str) -> list[Path]:
        """Returns the files that hold one language of a split, and refuses a split that is missing."""
        return self.files.require(self._stored_in(split), language).paths

    def file(self, split: str, language: str) -> str:
        """Returns those files for a message: the path of the first, and how many more there are."""
        path, *others = self.paths(split, language)
        return f"{path} (and {len(others):,} more)" if others else str(path)

    def _stored_in(self, split: str) -> str:
        return self.train if self.is_held_out(split) else split

    def digest(self, split: str, language: str) -> str:
        """Returns the digest of one side's text. Its format, compression, line ends and files' bounds do not count."""

        def compute() -> str:
            return digest(self.lines(split, language))

        if self.is_held_out(split):
            # Held-out pairs have no file of their own, under which their digest could be cached.
            return compute()
        # `kind` tells this digest from others that are cached for the same files.
        kind = f"sentences as they are: {split} {language} {self.source} {self.target} {sorted(self.columns.items())}"
        if split in self.files.monolingual:
            kind += f" in at most {self.max_sentence_bytes} bytes"
        return cached_digest(self.paths(split, language), kind, compute)

    def lines(self, split: str, language: str) -> Iterator[str]:
        """Streams all the sentences of a split or a monolingual text in one language, whatever `max_pairs` is."""
        side = "source" if language == self.source else "target"
        if self.is_held_out(split):
            return (pair[side] for pair in self._held_out_pairs)

        form, paths = self.files.require(split, language)
        if form is Form.LINES:
            return map(_clean_sentence, chain.from_iterable(map(read_lines, paths)))
        if form is Form.DOCUMENTS:
            return self._sentences((read_lines(path, split_at_cr=True) for path in paths), language)
        if side == "source" and self.has_only_sources(split):
            cells = chain.from_iterable(text_cells(path, language, is_only_column=True) for path in paths)
            return map(_clean_sentence, cells)
        if split in self.files.monolingual and not self._has_pairs(paths[0]):
            cells = chain.from_iterable(text_cells(path, language) for path in paths)
            return self._sentences((cell.split("\n") for cell in cells), language)
        return (pair[side] for pair in self._read_pairs(split))

    def _sentences(self, documents: Iterable[Iterable[str]], language: str) -> Iterator[str]:
        for lines in documents:
            yield from document_sentences(lines, language, self.max_sentence_bytes)

    def _has_pairs(self, table: Path) -> bool:
        try:
            next(PairTable(table, self._chooser).pairs(), None)
        except NoPairColumns:
            return False
        return True

    def pairs(self, split: str) -> Iterator[PairRecord]:
        """Streams a split's pairs. The training split's include any pairs that are held out for validation."""
        if self.is_held_out(split):
            return iter(self._held_out_pairs)
        limit = self.max_pairs if split == self.train else None
        if self.has_only_sources(split):
            return islice(self._read_sources(split), limit)
        return islice(self._read_pairs(split), limit)

    def log_columns(self, split: str) -> None:
        """Tells the user which files a split has if there are several, and which two columns of a table are read."""
        form, paths = self.files.require(split, self.source)
        root = self.files.folder.path
        name = os.path.relpath(paths[0], root)
        if len(paths) > 1:
            log.info(f"The split {split} has {len(paths):,} files, from {name} to {paths[-1].name}.")
        if self.has_only_sources(split):
            log.info(f"{name} has no translations into {self.target}, so the student learns from the teacher's.")
            return
        if form is not Form.TABLES:
            return

        table = PairTable(paths[0], self._chooser)
        next(table.pairs(), None)  # The columns are chosen when the first row is read.
        if table.column_labels:
            source_label, target_label = table.column_labels
            log.info(f"{name} has {self.source} in the column {source_label}, and {self.target} in {target_label}.")

    @property
    def _chooser(self) -> ColumnChooser:
        return ColumnChooser(self.source, self.target, self.columns)

    def _read_pairs(self, split: str) -> Iterator[PairRecord]:
        """Streams all of a split's pairs from whichever kind of files it has."""
        form, paths = self.files.require(split, self.source)
        if form is Form.TABLES:
            pairs = read_pair_tables(paths, self._chooser)
        else:
            pairs = chain.from_iterable(read_line_pairs(*partners) for partners in self.files.aligned(split))

        for source, target in pairs:
            yield {"source": _clean_sentence(source), "target": _clean_sentence(target)}

    def _read_sources(self, split: str) -> Iterator[PairRecord]:
        """Streams a split that `has_only_sources`, and refuses one with no text."""
        has_text = False
        for line in self.lines(split, self.source):
            has_text = has_text or bool(line.strip())
            yield {"source": line}
        if not has_text:
            raise UserError(f"{self.file(split, self.source)} has no text. Check that it is the right file.")

    @cached_property
    def _held_out_pairs(self) -> list[PairRecord]:
        """The validation pairs that are drawn from the training split, without empty sides or repeats."""
        holdout = Holdout.of(self.holdout)
        # A first pass counts the pairs, because only a limited share of them may be held out.
        pair_count = sum(1 for _ in self.pairs(self.train))
        complete_pairs = (pair for pair in self.pairs(self.train) if all(map(str.strip, pair.values())))

        distinct_pairs = {tuple(pair.values()): pair for pair in holdout.select(complete_pairs, pair_count)}
        if not distinct_pairs:
            raise UserError(f"Every pair of {self.file(self.train, self.source)} has an empty side.")
        return list(distinct_pairs.values())


def _clean_sentence(text: str) -> str:
    """Composes accents and joins a cell's lines, since a file of predictions has one line for each sentence."""
    if "\n" in text:
        text = _LINE_BREAK.sub(" ", text)
    return unicodedata.normalize("NFC", text)
