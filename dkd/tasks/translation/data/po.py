"""Sentence pairs from a gettext catalogue."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from dkd.config import languages
from dkd.errors import UserError
from dkd.io.lines import opened


def po_pairs(path: Path, source: str, target: str) -> Iterator[tuple[str, str]]:
    """Yields each translated message, and its plural. A fuzzy or an obsolete entry is no translation."""
    catalogue = _read(path)
    written_in = catalogue.metadata.get("Language", "").strip().partition("@")[0]
    names_a_language = languages.is_code(written_in)
    is_reversed = names_a_language and _is_same(source, written_in) and not _is_same(target, written_in)
    if names_a_language and languages.is_code(target) and not (is_reversed or _is_same(target, written_in)):
        raise UserError(f"{path} translates into {written_in}, and the recipe into {target}. Check data.target.")

    for entry in catalogue.translated_entries():
        pairs = [(entry.msgid, entry.msgstr)]
        if entry.msgid_plural:
            forms = [entry.msgstr_plural[number] for number in sorted(entry.msgstr_plural)]
            # Chinese has one form for both. Arabic's six begin with those for none, one and two.
            singular, plural = {1: (0, 0), 6: (1, 3)}.get(len(forms), (0, 1))
            pairs = [(entry.msgid, forms[singular]), (entry.msgid_plural, forms[plural])]
        for message, translation in pairs:
            yield (translation.strip(), message.strip()) if is_reversed else (message.strip(), translation.strip())


def _is_same(language: str, written_in: str) -> bool:
    return languages.among(language, [written_in]) is not None


def _read(path: Path) -> Any:
    import polib

    with opened(path) as file, NamedTemporaryFile() as plain:  # polib reads a file in the encoding that it declares.
        shutil.copyfileobj(file, plain)
        plain.flush()
        try:
            return polib.pofile(plain.name)
        except (OSError, ValueError, LookupError) as error:
            reason = str(error).replace(f"{plain.name} ", "")
            raise UserError(f"{path} is not a valid PO file ({reason}). Check it with msgfmt.") from None
