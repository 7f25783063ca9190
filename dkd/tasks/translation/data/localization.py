"""Reads sentence pairs from translators' own formats: TMX translation memories and gettext catalogues."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from dkd.api import LanguageCode, TableRow, UserError, read_table


def tmx_pairs(path: Path, source: str, target: str) -> Iterator[tuple[str, str]]:
    """Streams a translation memory's pairs.

    A unit that lacks one of the languages has an empty side. A unit with two versions of a side gives two pairs.
    """
    # This keeps the best codes for the two languages, by a unit's codes. Matching is slow, and most units are alike.
    matches: dict[tuple[str, ...], list[str | None]] = {}
    for unit, _ in read_table(path, "pair"):
        codes = tuple(unit)
        if codes not in matches:
            matches[codes] = [LanguageCode(language).best_match(codes) for language in (source, target)]
        source_code, target_code = matches[codes]
        yield from product(_versions(unit, source_code), _versions(unit, target_code))

    # Only the whole file can show that no unit has both languages, so that is checked after the last unit.
    for source_code, target_code in matches.values():
        if source_code and target_code and source_code != target_code:
            return
    all_codes = sorted({code for codes in matches for code in codes})
    raise UserError(
        f"{path} has no unit in both {source} and {target}. It has {', '.join(all_codes) or 'no language'}. "
        "Check data.source and data.target."
    )


def _versions(unit: TableRow, code: str | None) -> list[str]:
    """Returns a unit's texts in one language, or one empty text if the unit lacks that language."""
    cell = unit[code] if code else ""
    return cell if isinstance(cell, list) else [cell]


def po_pairs(path: Path, source: str, target: str) -> Iterator[tuple[str, str]]:
    """Streams a catalogue's messages with their translations, or the reverse if it translates into `source`."""
    is_reversed = None  # The first row decides this, since every row has the catalogue's language.
    for row, _ in read_table(path, "pair"):
        if is_reversed is None:
            is_reversed = _is_catalogue_reversed(path, row["language"], source, target)
        if is_reversed:
            yield row["msgstr"], row["msgid"]
        else:
            yield row["msgid"], row["msgstr"]


def _is_catalogue_reversed(path: Path, catalogue_language: str, source: str, target: str) -> bool:
    """Returns whether a catalogue translates into the source language, and refuses one for a third language.

    If the catalogue's language or `target` is no valid code, a mismatch proves nothing. The catalogue is then taken to
    translate into `target`, unless it names `source`.
    """
    if not LanguageCode(catalogue_language).is_valid:
        return False
    if LanguageCode(target).best_match([catalogue_language]):
        return False
    if LanguageCode(source).best_match([catalogue_language]):
        return True
    if LanguageCode(target).is_valid:
        raise UserError(
            f"{path} translates into {catalogue_language}, and the recipe into {target}. Check data.target."
        )
    return False
