"""Finds the two languages' columns in a table's header. A header that could mean two things is refused."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from dkd.api import LanguageCode, UserError, normalize_column

_SOURCE_TITLES = ("source", "src", "source_text", "input", "original")
_TARGET_TITLES = ("target", "tgt", "trg", "target_text", "translation", "output")
_TEXT_TITLES = ("text", "sentence")
_ROW_NUMBER_TITLES = ("id", "no", "nr")
"""These are also the codes of Indonesian, Norwegian and Southern Ndebele."""
_TITLE_WORDS = {"id", "nr", "text", "sentence", "translated", *_SOURCE_TITLES, *_TARGET_TITLES}
"""Any of these words makes a short cell look like a title. `no` is not among them, since it is ordinary English."""
_MAX_TITLE_WORDS = 4
_SHORT_PHRASE = re.compile(r"[^\s.!?。]+(?:\s+[^\s.!?。]+){0,3}")
"""This matches at most four words that are no sentence."""
_CAMEL_CASE_WORD = regex.compile(r"\p{Lu}?\p{Ll}+|\p{Lu}+(?!\p{Ll})|\p{Lo}+")
_REMEDY = "set data.columns.source and data.columns.target to the columns' names or numbers"


class NoPairColumns(UserError):
    """A table lacks a column for one of the two languages."""


class ColumnIndices(NamedTuple):
    source: int
    target: int


@dataclass(frozen=True)
class ColumnChooser:
    """Chooses the columns that hold a recipe's source and target language."""

    source: str
    target: str
    user_columns: Mapping[Any, str]
    """The user's own names or numbers for the `source` and the `target` column. It is empty if they gave none."""

    def by_number(self, column_count: int) -> ColumnIndices | None:
        """Returns the columns that the user gave by number from 1, if a table with this many columns has both."""
        choices = [self.user_columns.get(role, "") for role in ("source", "target")]
        if not all(choice.isdecimal() and 1 <= int(choice) <= column_count for choice in choices):
            return None
        return ColumnIndices(int(choices[0]) - 1, int(choices[1]) - 1)

    def by_title(self, titles: Sequence[str], location: str) -> ColumnIndices | None:
        """Finds the two columns by the user's titles, or else by language, or else by titles like `src` and `tgt`.

        It returns None unless it finds two different columns, and refuses a side that several titles fit. `location`
        names the header's place in its file, for messages.
        """
        source_indices, target_indices = self._candidates(titles)
        if not source_indices or not target_indices:
            return None

        for indices in (source_indices, target_indices):
            if len(indices) > 1:
                rivals = " and ".join(repr(titles[index]) for index in indices)
                raise UserError(f"{location}: the columns {rivals} could hold the same side. Rename one, or {_REMEDY}.")

        columns = ColumnIndices(source_indices[0], target_indices[0])
        if columns.source == columns.target:
            return None
        # A title such as `id` is both a language's code and a name for row numbers. A user's own choice is trusted.
        if not self.user_columns:
            _refuse_row_number_column(titles, columns, location)
        return columns

    def _candidates(self, titles: Sequence[str]) -> tuple[list[int], list[int]]:
        """Returns the indices of all the titles that could name the source, and of all that could name the target."""
        if self.user_columns:
            source_title = normalize_column(self.user_columns["source"])
            target_title = normalize_column(self.user_columns["target"])
            return _indices_titled(titles, [source_title]), _indices_titled(titles, [target_title])

        source_indices = _indices_in_language(titles, self.source)
        target_indices = _indices_in_language(titles, self.target)
        if source_indices and target_indices:
            return source_indices, target_indices
        return _indices_titled(titles, _SOURCE_TITLES), _indices_titled(titles, _TARGET_TITLES)

    def may_be_header(self, cells: Sequence[str]) -> bool:
        """Returns whether a first row looks like titles, in which case it must not be taken for a pair.

        It does if any cell names one of the two languages, or if every filled cell could be a title.
        """
        titles = [cell for cell in cells if cell.strip()]
        for title in titles:
            if _indices_in_language([title], self.source) or _indices_in_language([title], self.target):
                return True
        return all(self.may_be_title(title) for title in titles)

    def may_be_title(self, cell: str) -> bool:
        """Returns whether a cell is short and names a language or a role, as `translation.de` or `srcText` do."""
        words = [word.lower() for word in _CAMEL_CASE_WORD.findall(cell)]
        is_sentence = len(words) > _MAX_TITLE_WORDS or cell.rstrip().endswith((".", "!", "?"))
        if is_sentence:
            return _is_row_number_title(cell.strip(" ."))  # `No.` only looks like a sentence.

        title_words = {self.source.lower(), self.target.lower(), *_TITLE_WORDS}
        return bool(title_words.intersection(words) or _title_language(cell))

    def no_columns_error(self, titles: Sequence[str], location: str) -> NoPairColumns:
        wanted_columns = " and ".join(self.user_columns.values() or (self.source, self.target))
        first_titles = ", ".join(repr(title[:30]) for title in titles[:10])
        return NoPairColumns(
            f"{location} has no columns for {wanted_columns}. It has: {first_titles}. Check data.source and "
            f"data.target, put a row with their codes at the top, or {_REMEDY}."
        )


def text_column(titles: Sequence[str], language: str, location: str) -> str:
    """Returns the title of a monolingual table's text: the one column that is called `text` or after the language."""
    indices = _indices_titled(titles, _TEXT_TITLES) or _indices_in_language(titles, language)
    if len(indices) != 1 or _is_row_number_title(titles[indices[0]]):
        first_titles = ", ".join(repr(title[:30]) for title in titles[:10])
        raise UserError(
            f"{location} needs one column that is called text or {language}, or the columns of a pair. "
            f"It has: {first_titles}. Rename one."
        )
    return titles[indices[0]]


def _refuse_row_number_column(titles: Sequence[str], columns: ColumnIndices, location: str) -> None:
    """Refuses a language's column with a title such as `id`, if another column could hold that language instead."""
    has_other_text = any(title.strip() and not _title_language(title) for title in titles)
    for index in columns:
        if has_other_text and _is_row_number_title(titles[index]):
            raise UserError(
                f"{location}: the column {titles[index]!r} could hold a language, or number the rows. Give the "
                f"language's column its full name, or {_REMEDY}."
            )


def _is_row_number_title(title: str) -> bool:
    return normalize_column(title) in _ROW_NUMBER_TITLES


def _indices_titled(titles: Sequence[str], names: Sequence[str]) -> list[int]:
    return [index for index, title in enumerate(titles) if normalize_column(title) in names]


def _indices_in_language(titles: Sequence[str], language: str) -> list[int]:
    """Returns the indices of the titles that name a language best. A title such as `id` is the last resort."""
    all_codes = {index: _title_language(title) or title for index, title in enumerate(titles)}
    clear_codes = {index: code for index, code in all_codes.items() if not _is_row_number_title(titles[index])}
    # The first try leaves out the titles that may just number the rows.
    for codes in (clear_codes, all_codes):
        best_code = LanguageCode(language).best_match(list(codes.values()))
        if best_code:
            return [index for index, code in codes.items() if code == best_code]
    return []


def _title_language(title: str) -> str | None:
    """Reads a code, or a language's name in any language: `de`, `German words`, `Text (German)` or `Deutsch`."""
    code = LanguageCode.from_title(title)
    if code:
        return code.text
    if not _SHORT_PHRASE.fullmatch(title.strip()):
        return None

    words = re.findall(r"[^\W_]+", title)  # These are the runs of letters and digits.
    # The name may follow other words, as in `Text (German)`.
    endings = [" ".join(words[start:]) for start in range(len(words))]
    for name in (title, *endings):
        code = LanguageCode.from_name(name)
        if code:
            return code.text
    return None
