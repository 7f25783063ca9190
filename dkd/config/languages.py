"""Language codes, as users and as models write them."""

import re
from collections.abc import Collection

from langcodes import Language, tag_is_valid
from langcodes.data_dicts import MACROLANGUAGES

_WRITTEN_OUT = """ar arabic, bn bengali, cs czech, da danish, de german deutsch, el greek, en english,
es spanish español, fa persian, fi finnish, fr french français, he hebrew, hi hindi, hu hungarian, id indonesian,
it italian, ja japanese, ko korean, nl dutch, pl polish, pt portuguese, ro romanian, ru russian, sv swedish, th thai,
tr turkish, uk ukrainian, vi vietnamese, zh chinese"""
_NAMES = {name: code for code, *names in map(str.split, _WRITTEN_OUT.split(",")) for name in names}


def base(code: str) -> str | None:
    return Language.get(code).prefer_macrolanguage().language


def script(code: str) -> str | None:
    """Korean's is Hangul with some Chinese characters, and models name it by the first."""
    found = Language.get(code).prefer_macrolanguage().maximize().script
    return "Hang" if found == "Kore" else found


def among(code: str, offered: Collection[str]) -> str | None:
    """The same language in the same script: `de` finds `deu_Latn`, `de_DE` and `deu`, and `ps` its only variety."""
    if code in offered or not is_code(code):
        return code if code in offered else None
    alike = [one for one in related(code, offered) if script(one) == script(code)]
    same = [one for one in alike if base(one) == base(code)] or alike * (len(alike) == 1)
    return min(same, key=lambda one: (Language.get(one) != Language.get(code), len(one)), default=None)


def related(code: str, offered: Collection[str]) -> list[str]:
    """The same language in any script, and its varieties."""
    valid = filter(tag_is_valid, offered) if is_code(code) else ()
    return [one for one in valid if base(code) in (base(one), MACROLANGUAGES.get(base(one) or ""))]


def is_code(code: str) -> bool:
    """A file's suffix, such as `tgt`, may name no language."""
    return tag_is_valid(code) and Language.get(code).language is not None


def between_sentences(code: str) -> str:
    return "" if is_code(code) and script(code) in ("Hans", "Hant", "Jpan") else " "


def named(text: str) -> str | None:
    """The widely written language whose name, in any language, this text begins with."""
    from language_data.names import name_to_code  # It reads a large table.

    code = name_to_code("language", text, "und")
    return code if code and is_code(code) and len(base(code) or "") == 2 else None


def code_of(title: str) -> str | None:
    """The language that a column's title names, as `de`, `de-DE`, `deu_Latn`, `text_de` or `German` do."""
    name = re.sub(r"^(?:text|sentence)[_ ]|[_ ](?:text|sentence)$", "", title.strip().lower())
    if name in _NAMES:
        return _NAMES[name]
    is_usual = re.fullmatch(r"[a-z]{2}(?:[-_][a-z]{2,4})?|[a-z]{3}(?:[-_][a-z]{4})?", name) and is_code(name)
    # Most words of three letters are the code of some rare language.
    return name if is_usual and (len(name) != 3 or len(base(name) or "") == 2) else None
