"""How sentences are translated and mixed, as recipe keys. The commands have the same defaults."""

from pathlib import Path
from typing import Literal

from dkd.config.recipe import Count, Name, Section
from dkd.models.exports import find_export


class Translate(Section):
    model: Name | None = "facebook/nllb-200-distilled-600M"
    """Translates the questions of a language that has no file: a hub name, a folder or a student. `null`: none."""
    beam: Count = 4
    """Its beam size."""

    @property
    def place(self) -> str:
        """A run's folder stands for its export."""
        folder = Path(str(self.model)).expanduser().resolve()
        return str(find_export(folder) if folder.is_dir() else self.model)


class Codemix(Section):
    aligner: Literal["auto", "eflomal", "bert"] = "auto"
    """Aligns words for a mix that has no file: `eflomal`, `bert`, or `auto`, by the amount of text."""
    encoder: Name = "google-bert/bert-base-multilingual-cased"
    """The model of the `bert` aligner."""
    tagger: Name = "en_core_web_sm"
    """spaCy's English model, by name or folder."""
