"""How sentences are translated and mixed, as recipe keys. The commands have the same defaults."""

from typing import Literal

from dkd.config.recipe import Count, Name, Section
from dkd.sdk.models.exports import place_of


class Translate(Section):
    model: Name | None = "facebook/m2m100_418M"
    """Translates the questions of a language that has no file: a hub name, a folder or a student. `null`: none."""
    beam: Count = 4
    """Its beam size."""

    @property
    def place(self) -> str:
        return place_of(str(self.model))


class Codemix(Section):
    aligner: Literal["auto", "eflomal", "bert"] = "auto"
    """Aligns words for a mix that has no file: `eflomal`, `bert`, or `auto`, by the amount of text."""
    encoder: Name = "google-bert/bert-base-multilingual-cased"
    """The model of the `bert` aligner."""
    tagger: Name = "en_core_web_sm"
    """spaCy's English model, by name or folder."""
