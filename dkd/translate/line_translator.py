"""What a student's two runtimes share: its export's description, and the way from lines of text to inputs and back.

This module imports no torch, so that a student under CTranslate2 starts at once.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

from dkd.config.languages import LanguageCode
from dkd.errors import UserError
from dkd.sdk.generation.outputs import Generation
from dkd.sdk.models.exports import Export
from dkd.translate.sentences import regroup, split_sentences

LINES_PER_CHUNK = 256
"""How many lines a translator is given at a time, and so sorts by length together."""
_MAX_TOKENIZED_CHARACTERS = 100_000
"""A longer text is split before it is tokenized. A tokenizer takes over a hundred times a text's size in memory."""
_LINE_BREAKS = re.compile(r"[\n\r\0]+")  # NUL is among them because no reader of text takes it.
_LANGUAGE_TOKEN = re.compile(r"<2(.+)>")
_SPLIT_POINTS = (". ", "? ", "! ", "。", " ")
"""Where a text that is too long may be split, from the best separator to the worst."""


def language_token(language: str) -> str:
    """Returns the decoder's first token, which tells a student what language to write."""
    return f"<2{language}>"


def languages_in(tokens: Iterable[str]) -> list[str]:
    """Returns the languages that have a `language_token` among these tokens."""
    matches = [_LANGUAGE_TOKEN.fullmatch(token) for token in tokens]
    return [match[1] for match in matches if match]


class TranslatorExport(Export):
    """The description of an exported translator. Format version 2 is that of a student with an image bank."""

    NEWEST_VERSION = 2

    task: str = "translation"
    targets: list[str]
    """The languages that the student learned to write. Stock `generate` writes the first."""
    runtime: Literal["transformers", "ctranslate2", "retrieval"] = "transformers"

    @classmethod
    def check_transformers_model(cls, folder: Path) -> None:
        """Refuses a folder that is not an exported translator that stock `transformers` can run by itself."""
        description = cls.of(folder)
        if description.runtime == "ctranslate2":
            raise UserError(f"{folder} is a CTranslate2 model. Give the export that it was made from.")
        if description.runtime == "retrieval":
            raise UserError(
                f"{folder} needs its image bank, which only `dkd translate` reads. Give a text-only student."
            )


@dataclass
class LineTranslator(ABC):
    """Translates lines of text with a student. A subclass brings the runtime.

    A line is split into sentences, and a sentence that is too long for the model is split further. Each resulting
    *part* is one input of the model, and the translations of a line's parts are joined again.
    """

    model: Any
    tokenizer: Any
    targets: list[str]
    """The languages that the student can write. It translates into the first."""
    folder: Path | None = field(default=None, kw_only=True)
    """The export that it was loaded from. A student that is still in training has none."""

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The most tokens in one input or one translation."""

    @property
    @abstractmethod
    def backend(self) -> Any:
        """The student's tokenizer as a `tokenizers.Tokenizer`."""

    @abstractmethod
    def set_search(self, beam: int, length_penalty: float | None = None) -> None:
        """Sets the beam size, and the length penalty if one is given."""

    @abstractmethod
    def _generate(self, parts: list[list[int]]) -> list[Generation]:
        """Returns the tokens that the model writes for each part."""

    @abstractmethod
    def _decode(self, token_ids: list[int]) -> str:
        """Returns the text of a translation, without its special tokens."""

    @property
    def source_language(self) -> str:
        """The language that the student reads. It has tokens for two languages, and this one is not the target."""
        added_tokens = self.backend.get_added_tokens_decoder().values()
        known_languages = languages_in(token.content for token in added_tokens)
        return next(language for language in known_languages if language != self.targets[0])

    def for_language(self, language: str) -> Self:
        """Returns a copy that translates into `language`. The copy shares the model."""
        if language not in self.targets:
            raise UserError(f"This student does not write {language}. Ask it for {' or '.join(self.targets)}.")
        return replace(self, targets=[language])

    def predict(self, records: Sequence[dict[str, Any]], counts: Counter[str]) -> list[str]:
        """Translates each record's source, and adds to `counts` as `translate` does. This is a `Predictor`'s method."""
        return self.translate([record["source"] for record in records], counts)

    def translate(self, lines: Sequence[str], counts: Counter[str], *, by_sentence: bool = True) -> list[str]:
        """Returns one translated line for each line given.

        `counts` is a tally for the user, by label. This adds the empty and the split lines, the unknown tokens and the
        cut translations to it. Without `by_sentence`, a line is split only if it is too long for the model.
        """
        return self.translate_lines(lines, [counts] * len(lines), by_sentence=by_sentence)

    def translate_lines(
        self, lines: Sequence[str], line_counts: Sequence[Counter[str]], *, by_sentence: bool = True
    ) -> list[str]:
        """Does what `translate` does, with a tally for each line. What is about all the lines goes into the first."""
        if not lines:
            return []
        source_language = self.source_language if by_sentence else None
        unknown_id = self.backend.token_to_id("<unk>")

        parts_by_line = []
        for line, counts in zip(lines, line_counts, strict=True):
            parts = self._split_line(line, source_language, counts)
            counts["unknown tokens"] += sum(part.count(unknown_id) for part in parts)
            parts_by_line.append(parts)

        generations_by_line = regroup(self._generate_lines(lines, parts_by_line, line_counts[0]), parts_by_line)
        separator = LanguageCode(self.targets[0]).sentence_separator

        translations = []
        for generations, counts in zip(generations_by_line, line_counts, strict=True):
            cut_count = sum(generation.is_cut for generation in generations)
            counts["translations that reached data.max_tokens and were cut"] += cut_count
            translation = separator.join(self._decode(generation.token_ids) for generation in generations)
            translations.append(_LINE_BREAKS.sub(" ", translation).strip())
        return translations

    def _generate_lines(
        self, lines: Sequence[str], parts_by_line: list[list[list[int]]], counts: Counter[str]
    ) -> list[Generation]:
        """Returns the output for every part of every line, in one flat list.

        `lines` and `counts` are for a subclass that needs the lines' text, or has something to tally for the user.
        """
        return self._generate(list(chain.from_iterable(parts_by_line)))

    def _split_line(self, line: str, language: str | None, counts: Counter[str]) -> list[list[int]]:
        """Returns the token ids of a line's parts. With no `language`, the line is not split into sentences.

        If the line is empty or had to be split, that is tallied in `counts` for the user.
        """
        sentences = split_sentences(line, language) if language else [line.strip()]

        parts = []
        sentence_count = 0
        for sentence in sentences:
            sentence_parts = self._split_to_fit(sentence)
            if sentence_parts:
                parts += sentence_parts
                sentence_count += 1

        counts["empty lines"] += sentence_count == 0
        counts["lines of several sentences"] += sentence_count > 1
        counts["long lines translated in parts"] += len(parts) > sentence_count
        return parts

    def _split_to_fit(self, text: str) -> list[list[int]]:
        """Tokenizes a text, and halves it until each part has at most `max_tokens`. An empty text has no parts."""
        if len(text) <= _MAX_TOKENIZED_CHARACTERS:
            token_ids = self.backend.encode(text).ids
            # A single character cannot be halved, so it is kept however many tokens it has.
            if len(token_ids) <= self.max_tokens or len(text) == 1:
                is_empty = len(token_ids) <= 2  # It has only <s> and </s>.
                return [] if is_empty else [token_ids]

        middle = _split_point(text)
        return self._split_to_fit(text[:middle].strip()) + self._split_to_fit(text[middle:].strip())


def _split_point(text: str) -> int:
    """Returns where to halve a text: within its middle half, at the end of a sentence or else of a word."""
    for separator in _SPLIT_POINTS:
        position = text.rfind(separator, len(text) // 4, 3 * len(text) // 4)
        if position >= 0:
            return position + 1  # The separator's first character, such as a full stop, stays with the first half.
    return len(text) // 2
