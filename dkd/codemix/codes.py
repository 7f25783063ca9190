"""Checks the language that English is translated into."""

from dkd.config.languages import base, is_code
from dkd.errors import UserError


def check(code: str) -> None:
    if not is_code(code):
        raise UserError(f"{code!r} is not a language code. Give one of ISO 639, such as de, hi or zh-Hant.")
    if base(code) == "en":
        raise UserError(f"{code} is English, which the questions are in. Give the other language alone, such as de.")
