"""What a student's two runtimes share: lines of text become sentences that fit the model, and the other way round."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

from dkd.config import languages
from dkd.errors import UserError
from dkd.sdk.models.exports import Export
from dkd.translate.sentences import split_sentences

CHUNK = 256
"""Lines that are sorted by length together."""
CUT = "translations that reached data.max_tokens and were cut"
_LONGEST_TOKENIZED = 100_000
"""In characters. A tokenizer takes over a hundred times a text's size in memory."""
_LINE_BREAKS = re.compile(r"[\n\r\0]+")  # With NUL, which no reader of text takes.
_LANGUAGE_TOKEN = re.compile(r"<2(.+)>")


def language_token(language: str) -> str:
    """The decoder's first token, which says what language to write."""
    return f"<2{language}>"


def languages_in(special_tokens: Sequence[str]) -> list[str]:
    return [match[1] for match in map(_LANGUAGE_TOKEN.fullmatch, special_tokens) if match]


class Description(Export):
    """Version 2 is that of a student with an image bank."""

    NEWEST_VERSION = 2

    task: str = "translation"
    targets: list[str]
    """The languages that the student learned to write. Stock `generate` writes the first."""
    runtime: Literal["transformers", "ctranslate2", "retrieval"] = "transformers"

    @classmethod
    def of_stock(cls, folder: Path) -> Self:
        """Of a student that is only a `transformers` model."""
        description = cls.of(folder)
        if description.runtime == "ctranslate2":
            raise UserError(f"{folder} is a CTranslate2 model. Give the export that it was made from.")
        if description.runtime == "retrieval":
            raise UserError(
                f"{folder} needs its image bank, which only `dkd translate` reads. Give a text-only student."
            )
        return description


@dataclass
class LineTranslator(ABC):
    model: Any
    tokenizer: Any
    targets: list[str]
    """It writes the first."""

    @property
    @abstractmethod
    def max_tokens(self) -> int: ...

    @property
    @abstractmethod
    def backend(self) -> Any:
        """Its `tokenizers.Tokenizer`."""

    @abstractmethod
    def search_with(self, beam: int, length_penalty: float | None = None) -> None:
        """With no `length_penalty`, it keeps its own."""

    @abstractmethod
    def _generate(self, sentences: list[list[int]], counts: Counter[str]) -> list[str]: ...

    def into(self, language: str) -> Self:
        if language not in self.targets:
            raise UserError(f"This student does not write {language}. Ask it for {' or '.join(self.targets)}.")
        return replace(self, targets=[language])

    def predict(self, records: Sequence[dict[str, Any]], counts: Counter[str]) -> list[str]:
        return self.translate([record["source"] for record in records], counts)

    def translate(self, lines: Sequence[str], counts: Counter[str], *, by_sentence: bool = True) -> list[str]:
        """One line out for each line in."""
        source, parts = self.source_language if by_sentence else None, []
        for line in lines:
            sentences = split_sentences(line, source) if source else [line.strip()]
            each = list(filter(None, map(self._parts, sentences)))
            parts.append([part for sentence in each for part in sentence])
            counts["empty lines"] += not each
            counts["lines of several sentences"] += len(each) > 1
            counts["long lines translated in parts"] += len(parts[-1]) > len(each)
        unknown = self.backend.token_to_id("<unk>")
        counts["unknown tokens"] += sum(ids.count(unknown) for line in parts for ids in line)
        outputs, space = iter(self._generate_lines(lines, parts, counts)), languages.between_sentences(self.targets[0])
        return [_LINE_BREAKS.sub(" ", space.join(islice(outputs, len(line)))).strip() for line in parts]

    def _generate_lines(self, lines: Sequence[str], parts: list[list[list[int]]], counts: Counter[str]) -> list[str]:
        """A translation for each part of each line."""
        return self._generate([part for line in parts for part in line], counts)

    @property
    def source_language(self) -> str:
        known = languages_in([token.content for token in self.backend.get_added_tokens_decoder().values()])
        return next(language for language in known if language != self.targets[0])

    def _parts(self, line: str) -> list[list[int]]:
        """A line that is too long is halved until its parts fit, at the end of a sentence where one is near."""
        if len(line) <= _LONGEST_TOKENIZED:
            ids = self.backend.encode(line).ids
            if len(ids) <= self.max_tokens or len(line) == 1:
                return [ids] if len(ids) > 2 else []
        start, end = len(line) // 4, 3 * len(line) // 4
        found = (line.rfind(boundary, start, end) for boundary in (". ", "? ", "! ", "。", " "))
        cut = next((place + 1 for place in found if place >= 0), len(line) // 2)
        return self._parts(line[:cut].strip()) + self._parts(line[cut:].strip())
