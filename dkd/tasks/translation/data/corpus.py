"""A parallel corpus on disk: for each split, one file a language, with a sentence a line."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.lines import read_lines, read_parallel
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


def _composed(line: str) -> str:
    return unicodedata.normalize("NFC", line)


def _of_sentences(path: Path) -> str:
    """Of the text, so that compression, a BOM, line ends and decomposed accents make no difference."""
    return digests.of_values(map(_composed, read_lines(path)))
