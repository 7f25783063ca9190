"""Sentence pairs from a translation memory in TMX."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import regex
from lxml import etree

from dkd.config import languages
from dkd.errors import UserError, first_line
from dkd.io.lines import opened

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_STANDALONE_CODES = ("it", "ph", "ut")
_PAIRED_CODES = ("bpt", "ept")
"""These hold the original document's formatting codes, and no text."""
_GAP = "\0"
"""Where a code stood that may have been a line break or a placeholder. No XML has this character."""
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_GAP_BETWEEN_WORDS = regex.compile(rf"(?<=[^\s\0(\[{_UNSPACED}])\0+(?=[\"„“«(\[¿¡]*[^\W{_UNSPACED}])")


def tmx_pairs(path: Path, source: str, target: str) -> Iterator[tuple[str, str]]:
    """A unit that lacks one of the languages has an empty side. One with two versions of a side gives both."""
    keys: dict[tuple[str, ...], list[str | None]] = {}
    for segments in _units(path):
        codes = tuple(segments)
        if codes not in keys:
            keys[codes] = [languages.among(language, codes) for language in (source, target)]
        sources, targets = (segments[key] if key else [""] for key in keys[codes])
        yield from product(sources, targets)

    if not any(all(found) and found[0] != found[1] for found in keys.values()):
        named = ", ".join(sorted({code for codes in keys for code in codes})) or "no language"
        raise UserError(
            f"{path} has no unit in both {source} and {target}. It has {named}. Check data.source and data.target."
        )


def _units(path: Path) -> Iterator[dict[str, list[str]]]:
    """Yields each unit's segments, by language."""
    options = {"resolve_entities": "internal", "no_network": True, "remove_comments": True, "remove_pis": True}
    with opened(path) as file:
        try:
            for _, unit in etree.iterparse(file, tag="{*}tu", **options):
                segments = defaultdict(list)
                for variant in unit.iterfind("{*}tuv"):
                    segments[variant.get(_LANGUAGE) or variant.get("lang", "")].append(_text(variant))
                yield segments

                unit.clear()
                while unit.getprevious() is not None:
                    del unit.getparent()[0]
        except etree.XMLSyntaxError as error:
            raise UserError(f"{path} is not valid XML ({first_line(error)}). Fix it there.") from None


def _text(variant: Any) -> str:
    text = "".join(piece for segment in variant.iterfind("{*}seg") for piece in _pieces(segment))
    return _GAP_BETWEEN_WORDS.sub(" ", text).replace(_GAP, "").strip()


def _pieces(element: Any) -> Iterator[str]:
    """A pair of codes may stand inside a word, as bold type does. Between two such pairs there is a gap."""
    yield element.text or ""
    follows_a_pair = False
    for child in element:
        name = etree.QName(child).localname if isinstance(child.tag, str) else ""
        if name in _STANDALONE_CODES or (name == "bpt" and follows_a_pair):
            yield _GAP
        elif name not in _PAIRED_CODES:
            yield from _pieces(child)
        follows_a_pair = name == "ept" and not child.tail
        yield child.tail or ""
