"""Finds the two languages' columns in a table's header. A header that could mean two things is refused."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import regex

from dkd.config import languages
from dkd.errors import UserError
from dkd.io.rows import column_name

_SOURCE_TITLES = ("source", "src", "source_text", "input", "original")
_TARGET_TITLES = ("target", "tgt", "trg", "target_text", "translation", "output")
_ROW_NUMBER_TITLES = ("id", "no", "nr")
"""They are also the codes of Indonesian, Norwegian and Southern Ndebele."""
_TITLE = re.compile(r"[^\s.!?。]+(?:\s+[^\s.!?。]+){0,3}")
"""At most four words, and no sentence."""
_MOST_WORDS = 4
_WORD = regex.compile(r"\p{Lu}?\p{Ll}+|\p{Lu}+(?!\p{Ll})|\p{Lo}+")
_WORDS_OF_TITLES = {*_ROW_NUMBER_TITLES, *_SOURCE_TITLES, *_TARGET_TITLES, "text", "sentence", "translated"} - {"no"}
_REMEDY = "set data.columns.source and data.columns.target to the columns' names or numbers"


class Wanted(NamedTuple):
    source: str
    target: str
    columns: Mapping[Any, str]
    """The user's own names or numbers, by role."""

    def among(self, titles: Sequence[str], place: object) -> tuple[int, int] | None:
        """Returns the indices of the two columns, by their languages or else by their roles."""
        if self.columns:
            candidates = [_titled(titles, [column_name(self.columns[role])]) for role in ("source", "target")]
        else:
            candidates = [_in_language(titles, self.source), _in_language(titles, self.target)]
            if not all(candidates):
                candidates = [_titled(titles, _SOURCE_TITLES), _titled(titles, _TARGET_TITLES)]
        if not all(candidates):
            return None

        for indices in candidates:
            if len(indices) > 1:
                rivals = " and ".join(repr(titles[index]) for index in indices)
                raise UserError(f"{place}: the columns {rivals} could hold the same side. Rename one, or {_REMEDY}.")
        (source,), (target,) = candidates
        if source == target:
            return None

        has_other_text = any(title.strip() and not _language_of(title) for title in titles)
        for index in (source, target):
            if not self.columns and has_other_text and _is_row_number_title(titles[index]):
                raise UserError(
                    f"{place}: the column {titles[index]!r} could hold a language, or number the rows. Give the "
                    f"language's column its full name, or {_REMEDY}."
                )
        return source, target

    def may_be_header(self, cells: Sequence[str]) -> bool:
        """Whether a first row has a title in it, in which case it is not taken for a pair."""
        titles = [cell for cell in cells if cell.strip()]
        if any(_in_language([title], language) for title in titles for language in (self.source, self.target)):
            return True
        return all(map(self.may_be_title, titles))

    def may_be_title(self, cell: str) -> bool:
        """Whether a cell is short, and names a language or a role, as `translation.de`, `deText` or `src_text` do."""
        words = [word.lower() for word in _WORD.findall(cell)]
        if len(words) > _MOST_WORDS or cell.rstrip().endswith((".", "!", "?")):
            return _is_row_number_title(cell.strip(" ."))
        usual_words = {self.source.lower(), self.target.lower(), *_WORDS_OF_TITLES}
        return bool(usual_words.intersection(words) or _language_of(cell))

    def refuse(self, place: object, titles: Sequence[str]) -> UserError:
        wanted = " and ".join(self.columns.values() or (self.source, self.target))
        shown = ", ".join(repr(title[:30]) for title in titles[:10])
        return UserError(
            f"{place} has no columns for {wanted}. It has: {shown}. Check data.source and data.target, put a row "
            f"with their codes at the top, or {_REMEDY}."
        )


def _is_row_number_title(title: str) -> bool:
    return column_name(title) in _ROW_NUMBER_TITLES


def _titled(titles: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [index for index, title in enumerate(titles) if column_name(title) in wanted]


def _in_language(titles: Sequence[str], language: str) -> list[int]:
    codes = {index: _language_of(title) or title for index, title in enumerate(titles)}
    plain_codes = {index: code for index, code in codes.items() if not _is_row_number_title(titles[index])}
    for offered in (plain_codes, codes):
        if best := languages.among(language, list(offered.values())):
            return [index for index, code in offered.items() if code == best]
    return []


def _language_of(title: str) -> str | None:
    """Reads a code, or a language's name in any language: `de`, `German words`, `Text (German)` or `Deutsch`."""
    if code := languages.code_of(title):
        return code
    if not _TITLE.fullmatch(title.strip()):
        return None
    words = re.findall(r"[^\W_]+", title)
    named = (languages.named(" ".join(words[start:])) for start in range(len(words)))
    return languages.named(title) or next(filter(None, named), None)
