"""Reads a gettext catalogue as a table."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import polib

from dkd.errors import UserError
from dkd.io.lines import open_decompressed


def po_rows(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Streams a row for each translated message, and another for its plural.

    The columns are `msgid`, `msgstr` and the catalogue's `language`, which may be empty. A fuzzy or an obsolete entry
    is no translation.
    """
    catalogue = _parse_catalogue(path)
    # A modifier after the code, as in `sr@latin`, is dropped.
    language = catalogue.metadata.get("Language", "").strip().partition("@")[0]
    for entry in catalogue.translated_entries():
        for message, translation in _translations(entry):
            row = {"msgid": message.strip(), "msgstr": translation.strip(), "language": language}
            yield row, f"{path}, line {entry.linenum}"


def _translations(entry: Any) -> list[tuple[str, str]]:
    """Pairs an entry's message, and its plural if it has one, with their translations."""
    if not entry.msgid_plural:
        return [(entry.msgid, entry.msgstr)]

    forms = [entry.msgstr_plural[index] for index in sorted(entry.msgstr_plural)]
    if len(forms) == 1:  # Chinese has one form for both.
        singular = plural = forms[0]
    elif len(forms) == 6:  # Arabic's forms are for zero, one, two, a few, many and the rest.
        singular = forms[1]
        plural = forms[3]
    else:
        singular = forms[0]
        plural = forms[1]
    return [(entry.msgid, singular), (entry.msgid_plural, plural)]


def _parse_catalogue(path: Path) -> Any:
    # polib reads a catalogue in the encoding that it declares only from a plain file on disk.
    with open_decompressed(path) as file, NamedTemporaryFile() as plain_copy:
        shutil.copyfileobj(file, plain_copy)
        plain_copy.flush()
        try:
            return polib.pofile(plain_copy.name)
        except (OSError, ValueError, LookupError) as error:
            reason = str(error).replace(f"{plain_copy.name} ", "")
            raise UserError(f"{path} is not a valid PO file ({reason}). Check it with msgfmt.") from None
