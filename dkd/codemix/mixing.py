"""Mixes a parallel text: align its words, parse its English, and switch what is safe."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from spacy.lang.en.stop_words import STOP_WORDS

from dkd.codemix import aligners, codes, phrases, tagger, words
from dkd.codemix.links import Links, Pair
from dkd.codemix.settings import Codemix
from dkd.codemix.switching import Mixed, mix
from dkd.config import languages
from dkd.distributed.workers import Workers
from dkd.errors import UserError
from dkd.reporting.progress import Progress, log
from dkd.sdk.models import hub


def fetch(language: str, settings: Codemix, *, encoder: bool) -> None:
    codes.check(language)
    tagger.fetch(settings.tagger)
    if encoder:
        hub.fetch(settings.encoder)


def looks_swapped(pairs: Sequence[Pair]) -> bool:
    """Whether the translation has far more of English's commonest words than the English has."""
    sides = ([word for pair in pairs[:1000] for word in words.texts(pair[side].lower())] for side in range(2))
    english, other = (sum(word in STOP_WORDS for word in side) / max(len(side), 1) for side in sides)
    return other > max(0.25, 2 * english)


@dataclass(frozen=True)
class Mixer:
    language: str
    settings: Codemix
    workers: Workers
    folder: Path

    def align(self, pairs: Sequence[Pair]) -> list[str]:
        self._refuse_unspaced(pairs)
        aligner = aligners.choose(self.settings.aligner, pairs)
        log.info(f"Aligning {len(pairs):,} pairs with {self.settings.encoder if aligner == 'bert' else aligner}.")
        return aligners.align(pairs, aligner, self.settings.encoder, self.workers, self.folder)

    def mix(self, pairs: Sequence[Pair], alignments: Sequence[str], counts: Counter[str]) -> list[Mixed]:
        self._refuse_unspaced(pairs)
        english = [sentence for sentence, _ in pairs]
        analyses = phrases.analyse(english, self.settings.tagger, self.workers, self.folder)
        mixed = []
        with Progress("mix", "lines", len(pairs)) as progress:
            for pair, links in zip(pairs, alignments, strict=True):
                mixed.append(mix(pair, analyses[pair[0]], Links.parse(links), self.language, counts))
                progress.advance()
        return mixed

    def _refuse_unspaced(self, pairs: Sequence[Pair]) -> None:
        """Each phrase would be taken for one word, and nothing could be switched in the right place."""
        english, other = (sum(len(pair[side].split()) for pair in pairs if all(pair)) for side in range(2))
        if languages.script(self.language) in words.UNSPACED_SCRIPTS and 2 * other < english:
            raise UserError(f"dkd cannot find the words of {self.language}. Put spaces between them first.")
