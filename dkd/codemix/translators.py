"""Translates English with a Hugging Face model, or with a dkd student."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dkd.codemix.codes import check_language_code
from dkd.codemix.columns import BatchColumn, BatchFunction
from dkd.codemix.settings import Translate
from dkd.config.languages import LanguageCode
from dkd.io.digests import Source
from dkd.sdk.models import hub
from dkd.translate.seq2seq import Seq2Seq
from dkd.translate.translator import Translator

BATCH_SIZE = 256


@dataclass(frozen=True)
class SentenceTranslator:
    """Translates English sentences into one language."""

    language: str
    settings: Translate

    def fetch(self) -> None:
        """Downloads the model, and refuses a language that the model cannot translate into."""
        check_language_code(self.language)
        hub.fetch(self.settings.model_location)
        Seq2Seq(self.settings.model_location, "en", self.language).check()

    def translate(self, sentences: Sequence[str], work_folder: Path, counts: Counter[str]) -> list[str]:
        """Returns a translation of each sentence. Each distinct one is translated once, and an empty one stays empty.

        Every rank makes this call. The results are kept in `work_folder`, and are not computed a second time.

        `counts` is updated with the number of distinct sentences, and with whatever the model found unusual in them.
        """
        # Sentences of about the same length share a batch, which then needs little padding.
        distinct_sentences = sorted(set(sentences) - {""}, key=lambda sentence: (len(sentence), sentence))
        column = TranslationColumn(self, distinct_sentences, work_folder)
        translations = dict(zip(distinct_sentences, column.compute(counts), strict=True))
        counts["distinct sentences"] += len(distinct_sentences)
        return [unicodedata.normalize("NFC", translations.get(sentence, "")) for sentence in sentences]


class TranslationColumn(BatchColumn):
    """Holds a model's translation of each sentence."""

    name = "translate"
    title = "Translations"
    unit = "sentences"

    def __init__(self, translator: SentenceTranslator, sentences: Sequence[str], work_folder: Path) -> None:
        super().__init__(sentences, BATCH_SIZE, work_folder)
        self.language = translator.language
        self.model_name = translator.settings.model_location
        self.beam_size = translator.settings.beam

    def settings(self) -> dict[str, Any]:
        return {"language": self.language, "translate.beam": self.beam_size}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"translate.model": hub.source(self.model_name, required=required)}

    def load(self, device: torch.device) -> BatchFunction:
        model = Seq2Seq(self.model_name, "en", self.language)
        if model.is_student:
            # dkd's own runtime translates a long line in parts, where `Seq2Seq` would cut it.
            student = Translator.load(hub.locate(self.model_name), device)
            student.set_search(self.beam_size)
            target = LanguageCode(self.language).best_match(student.targets) or self.language
            return student.for_language(target).translate_lines

        search = model.search(device, self.beam_size)

        def translate_batch(sentences: Sequence[str], item_counts: Sequence[Counter[str]]) -> list[str]:
            translations = model.translate(search, sentences, Counter())
            for translation, counts in zip(translations, item_counts, strict=True):
                counts.update(translation.counts)
            return [translation.text for translation in translations]

        return translate_batch
