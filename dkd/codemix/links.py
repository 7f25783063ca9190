"""Word alignments, and the files that hold them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from dkd.codemix import words
from dkd.errors import UserError
from dkd.io.lines import read_lines
from dkd.reporting.progress import counted

Pair = tuple[str, str]
"""An English sentence, and its translation."""
Link = tuple[int, int]
_LINK = re.compile(r"([0-9]+)([-?p])([0-9]+)")
_BETWEEN_SPACES, _BETWEEN_ASCII_SPACES = re.compile(r"\S+"), re.compile(r"\S+", re.ASCII)
_LINES_THAT_SHOW_IT = 5
"""If so many lines have an unusual space, and none links a word beyond it, the aligner did not count it."""


class Links(NamedTuple):
    """Each joins an English token to one of the translation, counted from 0."""

    sure: set[Link]
    possible: set[Link]

    @classmethod
    def agreed(cls, forward: set[Link], backward: set[Link]) -> Self:
        return cls(forward & backward, forward ^ backward)

    @classmethod
    def parse(cls, pharaoh: str) -> Self:
        links = cls(set(), set())
        for text in pharaoh.split():
            if not (match := _LINK.fullmatch(text)):
                raise ValueError(f"{text!r} is not a link such as 0-1")
            (links.sure if match[2] == "-" else links.possible).add((int(match[1]), int(match[3])))
        return links

    def pharaoh(self) -> str:
        return " ".join(f"{i}{'-' if (i, j) in self.sure else '?'}{j}" for i, j in sorted(self.sure | self.possible))


class _Saved(BaseModel):
    english: list[str]
    other: list[str]
    links: str


def saved_lines(pairs: Sequence[Pair], alignments: Sequence[str]) -> Iterator[str]:
    for (english, other), links in zip(pairs, alignments, strict=True):
        row = {"english": words.texts(english), "other": words.texts(other), "links": links}
        yield json.dumps(row, ensure_ascii=False)


def read_alignments(path: Path, pairs: Sequence[Pair]) -> list[str]:
    """What dkd saved, or a Pharaoh file, as links between dkd's tokens."""
    lines, alignments = list(read_lines(path)), []
    if len(lines) != len(pairs):
        found, wanted = counted(len(lines), "lines"), counted(len(pairs), "sentence pairs")
        raise UserError(f"{path} has {found}, for {wanted}. Give each pair one line.")
    is_saved = path.name.removesuffix(".gz").endswith(".jsonl")
    convert = _from_saved if is_saved else partial(_from_pharaoh, word=_aligners_word(path, lines, pairs))
    for number, (line, pair) in enumerate(zip(lines, pairs, strict=True), 1):
        try:
            alignments.append(convert(line, pair).pharaoh())
        except ValueError as error:
            cause = "it is not as dkd saves alignments" if isinstance(error, ValidationError) else error
            raise UserError(f"{path}, line {number}: {cause}. Check that it belongs to these two files.") from None
    return alignments


def _from_saved(line: str, pair: Pair) -> Links:
    saved = _Saved.model_validate_json(line)
    if (saved.english, saved.other) != tuple(map(words.texts, pair)):
        raise ValueError(f"it aligns other words than those of {pair[0]!r}")
    return _within(Links.parse(saved.links), len(saved.english), len(saved.other))


def _aligners_word(path: Path, lines: Sequence[str], pairs: Sequence[Pair]) -> re.Pattern[str]:
    """Aligners differ on whether a no-break space, as in French `10 000`, parts two words. Their links show it."""
    unsure = []
    for number, (line, pair) in enumerate(zip(lines, pairs, strict=True), 1):
        fewer, more = ([len(word.findall(text)) for text in pair] for word in (_BETWEEN_ASCII_SPACES, _BETWEEN_SPACES))
        if fewer != more and line.strip():
            unsure.append(number)
            with suppress(ValueError):  # A bad link is reported with its line later.
                if any(i >= fewer[0] or j >= fewer[1] for i, j in set.union(*Links.parse(line))):
                    return _BETWEEN_SPACES
    if 0 < len(unsure) < _LINES_THAT_SHOW_IT:
        raise UserError(
            f"{path}, line {unsure[0]}: its sentences have a no-break or other unusual space, and aligners differ on "
            "whether that parts words. Replace such spaces with ordinary ones and align again, or leave out "
            "--alignments."
        )
    return _BETWEEN_ASCII_SPACES


def _from_pharaoh(line: str, pair: Pair, word: re.Pattern[str]) -> Links:
    """Other aligners count what stands between spaces, and that may be several of dkd's tokens."""
    english, other = (_between_spaces(word.findall(sentence)) for sentence in pair)

    def spread(links: Iterable[Link]) -> set[Link]:
        return {(left, right) for i, j in links for left in english[i] for right in other[j]}

    return Links(*map(spread, _within(Links.parse(line), len(english), len(other))))


def _between_spaces(texts: list[str]) -> list[list[int]]:
    """For each stretch without a space, the numbers of its words, or of its marks if it has only those."""
    stretches, first = [], 0
    for tokens in map(words.tokens, texts):
        numbers = range(first, first := first + len(tokens))
        stretches.append([n for n, token in zip(numbers, tokens, strict=True) if token.is_word] or list(numbers))
    return stretches


def _within(links: Links, english: int, other: int) -> Links:
    for i, j in sorted(links.sure | links.possible):
        if i >= english or j >= other:
            raise ValueError(
                f"the link {i}-{j} is outside sentences of {english} and {other} words; "
                "English comes first, and words count from 0"
            )
    return links
