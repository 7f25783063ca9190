"""Checks the language that English is translated into."""

from dkd.config.languages import LanguageCode
from dkd.errors import UserError


def check_language_code(code: str) -> None:
    """Refuses anything but the ISO 639 code of a language other than English."""
    language = LanguageCode(code)
    if not language.is_valid:
        raise UserError(f"{code!r} is not a language code. Give one of ISO 639, such as de, hi or zh-Hant.")
    if language.base == "en":
        raise UserError(f"{code} is English, which the questions are in. Give the other language alone, such as de.")
