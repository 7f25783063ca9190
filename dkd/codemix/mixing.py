"""Mixes a parallel text: aligns its words, parses its English, and switches the phrases that are safe to switch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from spacy.lang.en.stop_words import STOP_WORDS

from dkd import __version__
from dkd.codemix import aligners, tagger
from dkd.codemix.codes import check_language_code
from dkd.codemix.columns import BatchColumn, BatchFunction
from dkd.codemix.links import Links, Pair
from dkd.codemix.phrases import Analysis, analyse_sentences
from dkd.codemix.settings import Codemix
from dkd.codemix.switching import MixedSentence, mix
from dkd.codemix.words import UNSPACED_SCRIPTS, token_texts
from dkd.config.languages import LanguageCode
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.reporting.progress import log
from dkd.sdk.models import hub

_PAIRS_PER_BATCH = 5000
_PAIRS_TO_TELL_THE_LANGUAGE = 1000


@dataclass(frozen=True)
class Mixer:
    """Mixes English into sentences of one language.

    Every rank calls `align` and `mix`. Their results are kept in `work_folder`, and are not computed a second time.
    """

    language: str
    settings: Codemix

    def fetch(self, *, with_encoder: bool) -> None:
        """Checks the language's code, and downloads spaCy's model and, if asked, the `bert` aligner's encoder."""
        check_language_code(self.language)
        tagger.fetch(self.settings.tagger)
        if with_encoder:
            hub.fetch(self.settings.encoder)

    def align(self, pairs: Sequence[Pair], work_folder: Path) -> list[str]:
        """Returns each pair's links, in Pharaoh format."""
        self._refuse_unspaced(pairs)
        aligner = aligners.choose_aligner(self.settings.aligner, pairs)
        log.info(f"Aligning {len(pairs):,} pairs with {self.settings.encoder if aligner == 'bert' else aligner}.")
        return aligners.align(pairs, aligner, self.settings.encoder, work_folder)

    def mix(
        self, pairs: Sequence[Pair], alignments: Sequence[str], work_folder: Path, counts: Counter[str]
    ) -> list[MixedSentence]:
        """Returns each pair's mix. `alignments` has each pair's links, in Pharaoh format.

        `counts` is updated with the number of phrases that were switched, and of those left alone, by reason.
        """
        self._refuse_unspaced(pairs)
        english_sentences = [english for english, _ in pairs]
        analyses = analyse_sentences(english_sentences, self.settings.tagger, work_folder)

        inputs = []
        for pair, english, alignment in zip(pairs, english_sentences, alignments, strict=True):
            inputs.append(_MixInput(pair, analyses[english], alignment))
        results = MixColumn(inputs, self.language, work_folder).compute(counts)
        # The results were stored as JSON, which turned each named tuple into a list.
        return [MixedSentence(*result) for result in results]

    def _refuse_unspaced(self, pairs: Sequence[Pair]) -> None:
        """Refuses text without spaces, in which a whole phrase would be taken for one word and be switched wrongly."""
        if LanguageCode(self.language).script not in UNSPACED_SCRIPTS:
            return
        complete_pairs = [pair for pair in pairs if all(pair)]  # Neither side is empty.
        num_english_words = sum(len(english.split()) for english, _ in complete_pairs)
        num_translated_words = sum(len(translation.split()) for _, translation in complete_pairs)
        # With spaces between its words, a translation has at least half as many as the English.
        if 2 * num_translated_words < num_english_words:
            raise UserError(f"dkd cannot find the words of {self.language}. Put spaces between them first.")


class _MixInput(NamedTuple):
    pair: Pair
    analysis: Analysis
    alignment: str


class MixColumn(BatchColumn):
    """Holds the `MixedSentence` of each pair."""

    name = "mix"
    title = "Code-mixed text"
    unit = "pairs"

    def __init__(self, inputs: Sequence[_MixInput], language: str, work_folder: Path) -> None:
        super().__init__(inputs, _PAIRS_PER_BATCH, work_folder)
        self.language = language

    def settings(self) -> dict[str, Any]:
        return {"dkd": __version__, "language": self.language}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {}

    def load(self, device: torch.device) -> BatchFunction:
        return self._mix_batch

    def _mix_batch(self, inputs: Sequence[_MixInput], item_counts: Sequence[Counter[str]]) -> list[MixedSentence]:
        sentences = []
        for (pair, analysis, alignment), counts in zip(inputs, item_counts, strict=True):
            sentences.append(mix(pair, analysis, Links.parse(alignment), self.language, counts))
        return sentences


def looks_swapped(pairs: Sequence[Pair]) -> bool:
    """Returns whether the translations have far more of English's commonest words than the English has."""
    first_pairs = pairs[:_PAIRS_TO_TELL_THE_LANGUAGE]
    english_share = _share_of_english_stop_words([english for english, _ in first_pairs])
    translation_share = _share_of_english_stop_words([translation for _, translation in first_pairs])
    # English text is well over a quarter stop words, and text in another language has few of them.
    return translation_share > max(0.25, 2 * english_share)


def _share_of_english_stop_words(sentences: list[str]) -> float:
    words = [word for sentence in sentences for word in token_texts(sentence.lower())]
    return sum(word in STOP_WORDS for word in words) / max(len(words), 1)
