"""Word alignments, and the files that hold them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from dkd.codemix import words
from dkd.errors import UserError
from dkd.lines import read_lines
from dkd.progress import counted

Pair = tuple[str, str]
"""An English sentence, and its translation."""
Link = tuple[int, int]
_LINK = re.compile(r"([0-9]+)([-?p])([0-9]+)")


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
        yield json.dumps(
            {"english": words.texts(english), "other": words.texts(other), "links": links}, ensure_ascii=False
        )


def read_alignments(path: Path, pairs: Sequence[Pair]) -> list[str]:
    """What dkd saved, or a Pharaoh file, as links between dkd's tokens."""
    lines, alignments = list(read_lines(path)), []
    if len(lines) != len(pairs):
        found, wanted = counted(len(lines), "lines"), counted(len(pairs), "sentence pairs")
        raise UserError(f"{path} has {found}, for {wanted}. Give each pair one line.")
    convert = _from_saved if path.name.removesuffix(".gz").endswith(".jsonl") else _from_pharaoh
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


def _from_pharaoh(line: str, pair: Pair) -> Links:
    """Other aligners count what stands between spaces, and that may be several of dkd's tokens."""
    english, other = map(_between_spaces, pair)

    def spread(links: Iterable[Link]) -> set[Link]:
        return {(left, right) for i, j in links for left in english[i] for right in other[j]}

    return Links(*map(spread, _within(Links.parse(line), len(english), len(other))))


def _between_spaces(sentence: str) -> list[list[int]]:
    """For each stretch without a space, the numbers of its words, or of its marks if it has only those."""
    stretches, first = [], 0
    for tokens in map(words.tokens, sentence.split()):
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
