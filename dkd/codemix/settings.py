"""The recipe keys that say how sentences are translated and mixed. The commands have the same defaults."""

from typing import Literal

from dkd.config.recipe import Count, Name, Section
from dkd.sdk.models.exports import resolve_model


class Translate(Section):
    """The keys under `translate`."""

    model: Name | None = "facebook/m2m100_418M"
    """The translator for a language that has no file: a hub name, a folder or a student. `null` translates nothing."""
    beam: Count = 4
    """The translator's beam size."""

    @property
    def model_location(self) -> str:
        """The model's hub name or folder. A run's folder is resolved to the folder of the run's export."""
        return resolve_model(str(self.model))


class Codemix(Section):
    """The keys under `codemix`."""

    aligner: Literal["auto", "eflomal", "bert"] = "auto"
    """The word aligner for a mix that has no file: `eflomal`, `bert`, or `auto`, which goes by the amount of text."""
    encoder: Name = "google-bert/bert-base-multilingual-cased"
    """The multilingual encoder that the `bert` aligner uses."""
    tagger: Name = "en_core_web_sm"
    """The spaCy model that finds the English phrases, by name or folder."""
