"""Matches language codes as users, files and models write them."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from langcodes import Language, tag_is_valid
from langcodes.data_dicts import MACROLANGUAGES

_CODES_BY_NAME = {
    "arabic": "ar",
    "bengali": "bn",
    "chinese": "zh",
    "czech": "cs",
    "danish": "da",
    "deutsch": "de",
    "dutch": "nl",
    "english": "en",
    "español": "es",
    "finnish": "fi",
    "français": "fr",
    "french": "fr",
    "german": "de",
    "greek": "el",
    "hebrew": "he",
    "hindi": "hi",
    "hungarian": "hu",
    "indonesian": "id",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "persian": "fa",
    "polish": "pl",
    "portuguese": "pt",
    "romanian": "ro",
    "russian": "ru",
    "spanish": "es",
    "swedish": "sv",
    "thai": "th",
    "turkish": "tr",
    "ukrainian": "uk",
    "vietnamese": "vi",
}
_TITLE_AFFIX = re.compile(r"^(?:text|sentence)[_ ]|[_ ](?:text|sentence)$")
_USUAL_CODE = re.compile(r"[a-z]{2}(?:[-_][a-z]{2,4})?|[a-z]{3}(?:[-_][a-z]{4})?")
_SCRIPTS_WITHOUT_SENTENCE_SPACES = ("Hans", "Hant", "Jpan")


@dataclass(frozen=True)
class LanguageCode:
    """A language's code in any spelling, such as `de`, `de-DE`, `deu` or `deu_Latn`.

    The text may also name no language, as the file suffix `tgt` does. It then matches only itself.
    """

    text: str

    @classmethod
    def from_title(cls, title: str) -> "LanguageCode | None":
        """Returns the language that a column's title names, as `de`, `de-DE`, `deu_Latn`, `text_de` or `German` do."""
        name = _TITLE_AFFIX.sub("", title.strip().lower())
        if name in _CODES_BY_NAME:
            return cls(_CODES_BY_NAME[name])

        code = cls(name)
        if not (_USUAL_CODE.fullmatch(name) and code.is_valid):
            return None
        if len(name) == 3 and not code._is_widely_written:  # Most words of three letters are some rare language's code.
            return None
        return code

    @classmethod
    def from_name(cls, name: str) -> "LanguageCode | None":
        """Returns the widely written language whose name, in any language, this text begins with."""
        from language_data.names import name_to_code  # It reads a large table.

        # "und" is the code for an undetermined language, so the name may be written in any.
        text = name_to_code("language", name, "und")
        if not text:
            return None
        code = cls(text)
        return code if code.is_valid and code._is_widely_written else None

    @property
    def is_valid(self) -> bool:
        """Whether the text names a language at all."""
        return tag_is_valid(self.text) and Language.get(self.text).language is not None

    @property
    def base(self) -> str | None:
        """The shortest code of a valid code's language, without script or region: `de` for `deu_Latn`."""
        return Language.get(self.text).prefer_macrolanguage().language

    @property
    def script(self) -> str | None:
        """The script that a valid code names, or else its language's usual one, such as `Latn`."""
        script = Language.get(self.text).prefer_macrolanguage().maximize().script
        # Korean's script is Hangul with some Chinese characters, and models name it Hangul.
        return "Hang" if script == "Kore" else script

    @property
    def sentence_separator(self) -> str:
        """What stands between two sentences: a space, or nothing in Chinese and Japanese."""
        if self.is_valid and self.script in _SCRIPTS_WITHOUT_SENTENCE_SPACES:
            return ""
        return " "

    @property
    def _is_widely_written(self) -> bool:
        """Whether the language has a code of two letters."""
        return len(self.base or "") == 2

    def best_match(self, codes: Collection[str]) -> str | None:
        """Returns the code in `codes` that means the same language in the same script, if any does.

        `de` finds `deu_Latn`, `de_DE` or `deu`. A macrolanguage such as `ps` finds its variety, if there is only one.
        """
        if self.text in codes:
            return self.text

        same_script = [code for code in self.related(codes) if LanguageCode(code).script == self.script]
        matches = [code for code in same_script if LanguageCode(code).base == self.base]
        if not matches:
            return same_script[0] if len(same_script) == 1 else None

        # Of several matches, one that also has the same region is preferred, and then the shortest.
        exact_matches = [code for code in matches if Language.get(code) == Language.get(self.text)]
        return min(exact_matches or matches, key=len)

    def related(self, codes: Collection[str]) -> list[str]:
        """Returns the `codes` that mean the same language in any script, or one of its varieties."""
        if not self.is_valid:
            return []

        related_codes = []
        for code in filter(tag_is_valid, codes):
            language = LanguageCode(code).base
            if self.base in (language, MACROLANGUAGES.get(language or "")):
                related_codes.append(code)
        return related_codes
