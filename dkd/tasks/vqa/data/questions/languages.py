"""Reads the language that a row of a question file says it is in."""

import re

from dkd.api import LanguageCode

ENGLISH = "en"
MIX_PREFIX = f"{ENGLISH}-"
"""The prefix of a mix of English with another language, as in `en-de`."""
# Case matters here: `en-CA` is Canada's English, and `en-ca` is a mix with Catalan.
_VARIETY_OF_ENGLISH = re.compile(r"(?i:en|eng|english)(?i:[-_](us|gb|au|nz|in|ie|latn))?|en[-_][A-Z]{2}")


def language_of(cell: object) -> str:
    """Returns the code of the language that a cell gives as a code or a name, in any case. No value is English."""
    text = str(cell or "").strip()
    if not text or _VARIETY_OF_ENGLISH.fullmatch(text):
        return ENGLISH
    code = LanguageCode.from_title(text)
    return code.text if code else text.lower()


def is_same_language(row_language: str, recipe_language: str) -> bool:
    """Returns whether two codes mean one language, as `zh-cn` and `zh` do. English and the mixes have one spelling."""
    recipe_language = recipe_language.lower()
    if any(code == ENGLISH or code.startswith(MIX_PREFIX) for code in (row_language, recipe_language)):
        return row_language == recipe_language
    return LanguageCode(row_language).best_match([recipe_language]) is not None
