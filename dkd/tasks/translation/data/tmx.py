"""Sentence pairs from a translation memory in TMX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from dkd.config import languages
from dkd.errors import UserError, first_line
from dkd.io.lines import opened

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_MARKUP = ("{*}bpt", "{*}ept", "{*}it", "{*}ph", "{*}ut")
"""These hold the original document's formatting codes, and no text."""


def tmx_pairs(path: Path, source: str, target: str) -> Iterator[tuple[str, str]]:
    """A unit that lacks one of the languages has an empty side."""
    keys: dict[tuple[str, ...], list[str | None]] = {}
    for segments in _units(path):
        if (codes := tuple(segments)) not in keys:
            keys[codes] = [languages.among(language, codes) for language in (source, target)]
        left, right = (segments[key] if key else "" for key in keys[codes])
        yield left, right
    if not any(all(found) and found[0] != found[1] for found in keys.values()):
        named = ", ".join(sorted({code for codes in keys for code in codes})) or "no language"
        raise UserError(
            f"{path} has no unit in both {source} and {target}. It has {named}. Check data.source and data.target."
        )


def _units(path: Path) -> Iterator[dict[str, str]]:
    with opened(path) as file:
        try:
            for _, unit in etree.iterparse(file, tag="{*}tu", resolve_entities="internal", no_network=True):
                etree.strip_elements(unit, *_MARKUP, with_tail=False)
                yield {one.get(_LANGUAGE) or one.get("lang", ""): _text(one) for one in unit.iterfind("{*}tuv")}
                unit.clear()
                while unit.getprevious() is not None:
                    del unit.getparent()[0]
        except etree.XMLSyntaxError as error:
            raise UserError(f"{path} is not valid XML ({first_line(error)}). Fix it there.") from None


def _text(variant: Any) -> str:
    return "".join(text for segment in variant.iterfind("{*}seg") for text in segment.itertext()).strip()
