"""Word alignments, and the files that hold them.

Throughout this package, a `source` is the index of an English token, and a `target` that of a token of the translation.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from dkd.codemix.words import token_texts, tokenize
from dkd.errors import UserError
from dkd.io.lines import read_lines
from dkd.reporting.progress import format_count

Pair = tuple[str, str]
"""An English sentence, and its translation."""
Link = tuple[int, int]
"""A source, and the target that it is aligned with. Both count from 0."""

_PHARAOH_LINK = re.compile(r"(?P<source>[0-9]+)(?P<kind>[-?p])(?P<target>[0-9]+)")
_WORD_BETWEEN_ANY_SPACES = re.compile(r"\S+")
_WORD_BETWEEN_ASCII_SPACES = re.compile(r"\S+", re.ASCII)
_MIN_LINES_AS_EVIDENCE = 5
"""If so many lines have an unusual space, and none links a word beyond it, the aligner did not split at that space."""


class Links(NamedTuple):
    """The alignment of one sentence pair."""

    sure: set[Link]
    possible: set[Link]

    @classmethod
    def parse(cls, pharaoh: str) -> Self:
        """Parses a line in Pharaoh format, where `0-1` is a sure link, and `0?1` or `0p1` a possible one."""
        links = cls(sure=set(), possible=set())
        for text in pharaoh.split():
            match = _PHARAOH_LINK.fullmatch(text)
            if not match:
                raise ValueError(f"{text!r} is not a link such as 0-1")
            link = (int(match["source"]), int(match["target"]))
            if match["kind"] == "-":
                links.sure.add(link)
            else:
                links.possible.add(link)
        return links

    def to_pharaoh(self) -> str:
        texts = []
        for source, target in sorted(self.sure | self.possible):
            kind = "-" if (source, target) in self.sure else "?"
            texts.append(f"{source}{kind}{target}")
        return " ".join(texts)


class _SavedAlignment(BaseModel):
    """A line of the alignments that dkd saves. It has the tokens too, so that a file of another text is noticed."""

    english: list[str]
    other: list[str]
    """The tokens of the translation."""
    links: str
    """The links, in Pharaoh format."""


def saved_alignment_line(pair: Pair, alignment: str) -> str:
    """Returns the JSON line that `read_alignments` reads back for this pair."""
    english, translation = pair
    row = {"english": token_texts(english), "other": token_texts(translation), "links": alignment}
    return json.dumps(row, ensure_ascii=False)


def read_alignments(path: Path, pairs: Sequence[Pair]) -> list[str]:
    """Reads alignments that dkd saved, or another aligner's Pharaoh file, as links between dkd's tokens."""
    lines = list(read_lines(path))
    if len(lines) != len(pairs):
        num_lines = format_count(len(lines), "lines")
        num_pairs = format_count(len(pairs), "sentence pairs")
        raise UserError(f"{path} has {num_lines}, for {num_pairs}. Give each pair one line.")

    is_saved_by_dkd = path.name.removesuffix(".gz").endswith(".jsonl")
    # Another aligner counts words between spaces, and needs a pattern for them. dkd's own file counts tokens.
    word_pattern = None if is_saved_by_dkd else _infer_word_pattern(path, lines, pairs)

    alignments = []
    for line_number, (line, pair) in enumerate(zip(lines, pairs, strict=True), 1):
        try:
            links = _parse_pharaoh_line(line, pair, word_pattern) if word_pattern else _parse_saved_line(line, pair)
        except ValueError as error:
            cause = "it is not as dkd saves alignments" if isinstance(error, ValidationError) else error
            raise UserError(f"{path}, line {line_number}: {cause}. Check that it belongs to these two files.") from None
        alignments.append(links.to_pharaoh())
    return alignments


def _parse_saved_line(line: str, pair: Pair) -> Links:
    """Returns the links in a JSON line that dkd saved, or raises `ValueError` if they do not fit the pair."""
    english, translation = pair
    saved = _SavedAlignment.model_validate_json(line)
    if saved.english != token_texts(english) or saved.other != token_texts(translation):
        raise ValueError(f"it aligns other words than those of {english!r}")
    links = Links.parse(saved.links)
    _check_in_range(links, len(saved.english), len(saved.other))
    return links


def _infer_word_pattern(path: Path, lines: Sequence[str], pairs: Sequence[Pair]) -> re.Pattern[str]:
    """Returns the pattern of what the file's aligner took for a word.

    Aligners differ on whether a no-break space, as in French `10 000`, parts two words. An aligner that splits there
    counts more words, so a link beyond the last word between ASCII spaces shows that such an aligner wrote the file.
    """
    ambiguous_line_numbers = []
    for line_number, (line, pair) in enumerate(zip(lines, pairs, strict=True), 1):
        ascii_lengths = [len(_WORD_BETWEEN_ASCII_SPACES.findall(sentence)) for sentence in pair]
        unicode_lengths = [len(_WORD_BETWEEN_ANY_SPACES.findall(sentence)) for sentence in pair]
        if ascii_lengths == unicode_lengths or not line.strip():
            continue
        ambiguous_line_numbers.append(line_number)
        with suppress(ValueError):  # A bad link is reported later, with its line.
            if _first_link_outside(Links.parse(line), *ascii_lengths):
                return _WORD_BETWEEN_ANY_SPACES

    # No link went beyond the last word. Only many such lines show that the aligner split at ASCII spaces alone.
    if 0 < len(ambiguous_line_numbers) < _MIN_LINES_AS_EVIDENCE:
        raise UserError(
            f"{path}, line {ambiguous_line_numbers[0]}: its sentences have a no-break or other unusual space, and "
            "aligners differ on whether that parts words. Replace such spaces with ordinary ones and align again, or "
            "leave out --alignments."
        )
    return _WORD_BETWEEN_ASCII_SPACES


def _parse_pharaoh_line(line: str, pair: Pair, word_pattern: re.Pattern[str]) -> Links:
    """Converts another aligner's links. Its word is whatever stands between spaces, and may be several tokens."""
    english, translation = pair
    sources_of_word = _token_indices_by_word(word_pattern.findall(english))
    targets_of_word = _token_indices_by_word(word_pattern.findall(translation))
    word_links = Links.parse(line)
    _check_in_range(word_links, len(sources_of_word), len(targets_of_word))

    def link_tokens(links: set[Link]) -> set[Link]:
        token_links: set[Link] = set()
        for english_word, translated_word in links:
            token_links.update(product(sources_of_word[english_word], targets_of_word[translated_word]))
        return token_links

    return Links(link_tokens(word_links.sure), link_tokens(word_links.possible))


def _token_indices_by_word(spaced_words: list[str]) -> list[list[int]]:
    """Returns the indices of dkd's tokens in each spaced word, without its punctuation unless it has nothing else."""
    indices_by_word = []
    start = 0
    for spaced_word in spaced_words:
        tokens = tokenize(spaced_word)
        word_indices = [index for index, token in enumerate(tokens, start) if token.is_word]
        all_indices = list(range(start, start + len(tokens)))
        indices_by_word.append(word_indices or all_indices)
        start += len(tokens)
    return indices_by_word


def _check_in_range(links: Links, num_sources: int, num_targets: int) -> None:
    link = _first_link_outside(links, num_sources, num_targets)
    if link:
        raise ValueError(
            f"the link {link[0]}-{link[1]} is outside sentences of {num_sources} and {num_targets} words; "
            "English comes first, and words count from 0"
        )


def _first_link_outside(links: Links, num_sources: int, num_targets: int) -> Link | None:
    """Returns the first link that does not fit `num_sources` English and `num_targets` translated words, or None."""
    for source, target in sorted(links.sure | links.possible):
        if source >= num_sources or target >= num_targets:
            return source, target
    return None
