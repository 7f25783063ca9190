"""The language that a row of a question file says it is in."""

import re

from dkd.config.languages import among, code_of

ENGLISH = "en"
MIX = f"{ENGLISH}-"
# `en-CA` is Canada's English, and `en-ca` a mix with Catalan.
_VARIETY_OF_ENGLISH = re.compile(r"(?i:en|eng|english)(?i:[-_](us|gb|au|nz|in|ie|latn))?|en[-_][A-Z]{2}")


def language_of(cell: object) -> str:
    """From a code or a name, in any case. No value is English."""
    written = str(cell or "").strip()
    if not written or _VARIETY_OF_ENGLISH.fullmatch(written):
        return ENGLISH
    return code_of(written) or written.lower()


def is_same(of_a_row: str, of_a_recipe: str) -> bool:
    """As `zh-cn` and `zh` are. English and the mixes have one spelling each."""
    codes = of_a_row, of_a_recipe.lower()
    if any(code == ENGLISH or code.startswith(MIX) for code in codes):
        return codes[0] == codes[1]
    return among(codes[0], codes[1:]) is not None
