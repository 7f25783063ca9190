"""Reads a translation memory in TMX as a table."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import regex
from lxml import etree

from dkd.errors import UserError, first_line
from dkd.io.lines import open_decompressed

_LANGUAGE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
# These elements hold the original document's formatting codes, and no text.
_STANDALONE_CODES = ("it", "ph", "ut")
_PAIRED_CODES = ("bpt", "ept")
_GAP = "\0"
"""This marks where a code stood that may have been a line break or a placeholder. No XML has this character."""
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_GAP_BETWEEN_WORDS = regex.compile(rf"(?<=[^\s\0(\[{_UNSPACED_SCRIPTS}])\0+(?=[\"„“«(\[¿¡]*[^\W{_UNSPACED_SCRIPTS}])")


def tmx_rows(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Streams a row for each translation unit, with a column for each language code that the unit has.

    A cell is the text in that language, or a list of texts if the unit has several versions of it.
    """
    with open_decompressed(path) as file:
        try:
            events = etree.iterparse(
                file, tag="{*}tu", resolve_entities="internal", no_network=True, remove_comments=True, remove_pis=True
            )
            for unit_number, (_, unit) in enumerate(events, 1):
                yield _unit_row(unit), f"{path}, unit {unit_number}"

                # The parser would otherwise keep the whole tree.
                unit.clear()
                while unit.getprevious() is not None:
                    del unit.getparent()[0]
        except etree.XMLSyntaxError as error:
            raise UserError(f"{path} is not valid XML ({first_line(error)}). Fix it there.") from None


def _unit_row(unit: Any) -> dict[str, Any]:
    """Returns a `tu` element's text, or its list of texts, by language."""
    versions = defaultdict(list)
    for variant in unit.iterfind("{*}tuv"):
        language = variant.get(_LANGUAGE_ATTRIBUTE) or variant.get("lang", "")
        versions[language].append(_variant_text(variant))
    return {language: texts[0] if len(texts) == 1 else texts for language, texts in versions.items()}


def _variant_text(variant: Any) -> str:
    """Returns a variant's text without its formatting codes, and with a space where one kept two words apart."""
    text = "".join(piece for segment in variant.iterfind("{*}seg") for piece in _text_pieces(segment))
    text = _GAP_BETWEEN_WORDS.sub(" ", text)
    return text.replace(_GAP, "").strip()


def _text_pieces(element: Any) -> Iterator[str]:
    """Yields an element's text in order, with a gap for each standalone code.

    A pair of codes may stand inside a word, as bold type does, so it leaves no gap. Two adjacent pairs leave one.
    """
    yield element.text or ""

    follows_a_pair = False
    for child in element:
        # A node that is no element, such as an entity, has a tag that is not a string.
        name = etree.QName(child).localname if isinstance(child.tag, str) else ""
        # TMX begins a pair of codes with `bpt`, and ends it with `ept`.
        if name in _STANDALONE_CODES or (name == "bpt" and follows_a_pair):
            yield _GAP
        elif name not in _PAIRED_CODES:
            yield from _text_pieces(child)
        follows_a_pair = name == "ept" and not child.tail
        yield child.tail or ""
