"""A parallel corpus on disk: for each split, one file a language, with a sentence a line."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from dkd import digests
from dkd.errors import UserError
from dkd.lines import read_lines
from dkd.task import Record


@dataclass(frozen=True)
class Corpus:
    root: Path
    source: str
    target: str
    remedy: str
    """What to do about a missing file."""

    def find(self, split: str, language: str) -> Path | None:
        paths = (self.root / f"{split}.{language}{suffix}" for suffix in ("", ".gz"))
        return next((path for path in paths if path.exists()), None)

    def file(self, split: str, language: str) -> Path:
        if path := self.find(split, language):
            return path
        raise UserError(f"{self.root / f'{split}.{language}'} does not exist, gzipped or not. {self.remedy}")

    def digest(self, split: str, language: str) -> str:
        return digests.remembered(self.file(split, language), _of_sentences)

    def pairs(self, split: str) -> Iterator[Record]:
        for source, target in read_parallel(self.file(split, self.source), self.file(split, self.target)):
            yield {"source": _composed(source), "target": _composed(target)}


def read_parallel(first: Path, second: Path) -> Iterator[tuple[str, str]]:
    number = 0
    for number, (left, right) in enumerate(zip_longest(read_lines(first), read_lines(second)), 1):
        if left is None or right is None:
            longer = second if left is None else first
            blank = not any(line.strip() for line in islice(read_lines(longer), number - 1, None))
            sizes = [sum(1 for _ in read_lines(path)) for path in (first, second)]
            remedy = f"Remove the blank lines at the end of {longer.name}" if blank else "Align them line by line"
            raise UserError(f"{first} has {sizes[0]} lines and {second} has {sizes[1]}. {remedy}.")
        yield left, right
    if not number:
        raise UserError(f"{first} and {second} are empty. Give them a sentence a line.")
    if number == 1 and "\r" in f"{left}{right}":
        raise UserError(f"The lines of {first} or {second} end in CR alone. Save both with LF or CRLF.")


def _composed(line: str) -> str:
    return unicodedata.normalize("NFC", line)


def _of_sentences(path: Path) -> str:
    """Of the text, so that compression, a BOM, line ends and decomposed accents make no difference."""
    return digests.of_values(map(_composed, read_lines(path)))
