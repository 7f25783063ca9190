"""A corpus whose languages may lack files: which of those dkd can make, and where it then keeps them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dkd.codemix import tagger
from dkd.codemix.settings import Codemix, Translate
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.storage import Document
from dkd.sdk.models import hub
from dkd.tasks.vqa.data.corpus import Corpus, Sides
from dkd.tasks.vqa.data.questions.languages import MIX
from dkd.tasks.vqa.data.questions.reader import translations
from dkd.tasks.vqa.recipe import ENGLISH

FILES = ("train.jsonl", "test.jsonl")
REPORT = "report.json"
MADE = "made"
_TRAINING, _TEST = range(2)


class Report(Document):
    scores: dict[str, float]
    counts: dict[str, int]


@dataclass
class GeneratedCorpus(Corpus):
    translate: Translate
    codemix: Codemix
    cache_folder: Callable[[], Path]
    _digests: dict[str, str] = field(default_factory=dict)

    @property
    def foreign(self) -> list[str]:
        return [language for language in (*self.data.languages, *self.data.zero_shot) if language != ENGLISH]

    def to_generate(self) -> list[str]:
        """A mix comes after its language, which need not be listed itself."""
        plain = dict.fromkeys(language.removeprefix(MIX) for language in self.foreign)
        mixes = [language for language in self.foreign if language.startswith(MIX)]
        return [language for language in (*plain, *mixes) if self.sides(language)]

    def lacks(self, language: str) -> list[int]:
        """Of its two files. A zero-shot language needs only the test, where there is one."""
        wanted = set(self.lacks(MIX + language) if MIX + language in self.foreign else [])
        if language in self.foreign:
            wanted.add(_TEST if self.data.test else _TRAINING)
        if language in self.data.languages and language in self.foreign:
            wanted.add(_TRAINING)
        return [
            side
            for side in sorted(wanted)
            if not self._is_given(language, side) or (side == _TRAINING and self.partial(language))
        ]

    def _is_given(self, language: str, side: int) -> bool:
        return bool(super().found(language)[side]) or self.has_rows_in(language)[side]

    def partial(self, language: str) -> Path | None:
        """The user's own training file, if dkd is to translate the questions that it lacks."""
        is_trained = language in self.data.languages or MIX + language in self.data.languages
        if not (is_trained and language in self.data.complete):
            return None
        if self.has_rows_in(language)[_TRAINING]:
            raise UserError(
                f"data.complete has {language}, whose questions are in {self.data.train[0]}. Move the translations to "
                f"{self.names(language)[_TRAINING]}, or take {language} out of data.complete."
            )
        return super().found(language)[_TRAINING]

    def own_texts(self, language: str) -> dict[str, str]:
        """Of that file, by id."""
        path = self.partial(language)
        own = translations(path, self._train, "data.train", self.data.columns) if path else {}
        return {key: question.text for key, question in own.items() if question.text}

    def sides(self, language: str) -> list[int]:
        """Those of the lacking files that dkd makes."""
        frame = language.removeprefix(MIX)
        return [side for side in self.lacks(language) if self.translate.model or self._is_given(frame, side)]

    def models(self, language: str) -> list[str]:
        if language.startswith(MIX):
            return [] if self.codemix.aligner == "eflomal" else [self.codemix.encoder]
        return [self.translate.place]

    @property
    def home(self) -> Path:
        return self.data.made or self.cache_folder() / MADE

    def folder(self, language: str) -> Path:
        """It is named after all that goes into it, so one that exists is never stale."""
        return self.home / f"{language}.{self._digest(language)}"

    def _digest(self, language: str) -> str:
        if language not in self._digests:
            digest = self._compute_digest(language)
            if not (self.home / f"{language}.{digest}").exists():
                with hub.earlier_digests():
                    earlier = self._compute_digest(language)
                digest = earlier if (self.home / f"{language}.{earlier}").exists() else digest
            self._digests[language] = digest
        return self._digests[language]

    def _compute_digest(self, language: str) -> str:
        files = [*self.data.train, *self.data.validation], self.data.test
        english = [self.digest(map(self.file, names)) for names in files]
        english += [self.data.split_by] if self.data.split_by != "image" else []
        models = [hub.source(model, required=True).digest for model in self.models(language)]
        how: list[object] = [self.translate.beam]
        how += [self.digest([own])] if (own := self.partial(language)) else []
        if (frame := language.removeprefix(MIX)) != language:
            given = self.digest(filter(None, (*super().found(frame), self._validation_translations(frame))))
            made = self.sides(frame) and self._digest(frame)
            how = [given, made, self.codemix.aligner, tagger.digest(self.codemix.tagger)]
        return digests.of_values([self.sides(language), english, models, how])[:12]

    def _folder_here(self, language: str) -> Path | None:
        """A machine that only trains may lack the models, and then cannot tell."""
        try:
            return self.folder(language) if self.sides(language) else None
        except hub.NotDownloaded:
            return None

    def found(self, language: str) -> Sides:
        paths = list(super().found(language))
        if (folder := self._folder_here(language)) and folder.exists():
            for side in self.sides(language):
                paths[side] = folder / FILES[side]
        return paths[_TRAINING], paths[_TEST]

    def translation_source(self, language: str, *, required: bool) -> Source:
        """Its name shows a change in what goes into it, even before it is made again."""
        if not ((required or self.is_here()) and self.sides(language)):
            return super().translation_source(language, required=required)
        if not (folder := self._folder_here(language)):
            return Source(None)
        how = "mixed" if language.startswith(MIX) else f"translated by {Path(str(self.translate.model)).name}"
        digest = super().translation_source(language, required=required).digest if folder.exists() else None
        return Source(digest, f"{how} as {folder.name}")

    def counts(self, language: str) -> dict[str, int]:
        return Report.read(self.folder(language) / REPORT).counts if self.sides(language) else {}
