"""A corpus whose languages may lack files. It knows which missing files dkd can generate, and where dkd puts them.

`generate.py` does the work. Its result for a language is a folder of ordinary question files, which people can read,
copy and correct, and which is read here as if the user had supplied it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from dkd.api import JsonDocument, Model, NotDownloaded, Source, UserError, digest
from dkd.codemix import tagger, upgrade
from dkd.codemix.settings import Codemix, Translate
from dkd.tasks.vqa.data.corpus import Corpus, TranslationFiles
from dkd.tasks.vqa.data.questions.languages import ENGLISH, MIX_PREFIX
from dkd.tasks.vqa.data.questions.reader import read_translations

MADE = "made"
"""The folder in a cache that holds the generated questions, unless `data.made` names another."""
REPORT = "report.json"


class FileRole(IntEnum):
    """One of a language's two files. The value is its index in `TranslationFiles`, and is part of a folder's digest."""

    TRAINING = 0
    """The training and validation questions."""
    TEST = 1

    @property
    def generated_file_name(self) -> str:
        return "train.jsonl" if self is FileRole.TRAINING else "test.jsonl"


class Report(JsonDocument):
    """The file beside a language's generated questions that says how mixed they are, and what was unusual."""

    scores: dict[str, float]
    counts: dict[str, int]


def is_mix(language: str) -> bool:
    """Returns whether the language is a mix with English, such as `en-de`."""
    return language.startswith(MIX_PREFIX)


def frame_language(language: str) -> str:
    """Returns the language whose sentences a mix is made from: `de` for `en-de`. Any other code is unchanged."""
    return language.removeprefix(MIX_PREFIX)


@dataclass
class GeneratedCorpus(Corpus):
    """A `Corpus` in which generated files stand in for those that the user did not supply."""

    translate: Translate
    codemix: Codemix
    cache_folder: Callable[[], Path]
    """Returns the cache's folder. It is a function because that folder's name depends on this corpus."""
    _folder_digests: dict[str, str] = field(default_factory=dict)

    @property
    def foreign_languages(self) -> list[str]:
        """The recipe's languages and mixes, other than English."""
        return [language for language in self.data.scored if language != ENGLISH]

    def languages_to_generate(self) -> list[str]:
        """Returns the languages that lack a file that dkd can generate, with the mixes last.

        A mix such as `en-de` is made from its frame language, `de`. So `de` is included even if the recipe names only
        the mix.
        """
        frame_languages = dict.fromkeys(frame_language(language) for language in self.foreign_languages)
        mixes = [language for language in self.foreign_languages if is_mix(language)]
        return [language for language in [*frame_languages, *mixes] if self.roles_to_generate(language)]

    def missing_roles(self, language: str) -> list[FileRole]:
        """Returns the files that the recipe needs in this language, and that the user did not supply whole."""
        needed_roles = set()
        # A mix such as `en-de` is made from the questions in `de`, so `de` needs every file that the mix lacks.
        if MIX_PREFIX + language in self.foreign_languages:
            needed_roles.update(self.missing_roles(MIX_PREFIX + language))
        if language in self.foreign_languages:
            # A language that is only scored needs only the test, where there is one.
            needed_roles.add(FileRole.TEST if self.data.test else FileRole.TRAINING)
            if language in self.data.languages:
                needed_roles.add(FileRole.TRAINING)

        missing_roles = []
        for role in sorted(needed_roles):
            is_partial = role is FileRole.TRAINING and self.file_to_complete(language) is not None
            if is_partial or not self._is_supplied(language, role):
                missing_roles.append(role)
        return missing_roles

    def roles_to_generate(self, language: str) -> list[FileRole]:
        """Returns the missing files that dkd can generate. Without a translator, it can only mix what it was given."""
        missing_roles = self.missing_roles(language)
        if self.translate.model:
            return missing_roles
        return [role for role in missing_roles if self._is_supplied(frame_language(language), role)]

    def _is_supplied(self, language: str, role: FileRole) -> bool:
        """Returns whether the user gave these questions, in a file of translations or in rows of the English files."""
        # This class's own `find_translation_files` would count generated files too.
        return bool(super().find_translation_files(language)[role]) or self.has_rows_in(language)[role]

    def file_to_complete(self, language: str) -> Path | None:
        """Returns the user's training file, if `data.complete` asks dkd to translate the questions that it lacks."""
        is_training_language = language in self.data.languages or MIX_PREFIX + language in self.data.languages
        if not (is_training_language and language in self.data.complete):
            return None
        if self.has_rows_in(language)[FileRole.TRAINING]:
            raise UserError(
                f"data.complete has {language}, whose questions are in {self.data.train[0]}. Move the translations to "
                f"{self.translation_names(language)[FileRole.TRAINING]}, or take {language} out of data.complete."
            )
        return super().find_translation_files(language)[FileRole.TRAINING]

    def supplied_translations(self, language: str) -> dict[str, str]:
        """Returns the texts that the `file_to_complete` has, by their question's key."""
        path = self.file_to_complete(language)
        if path is None:
            return {}
        questions = read_translations(path, self.training_questions, "data.train", self.data.columns)
        return {key: question.text for key, question in questions.items() if question.text}

    def models(self, language: str) -> list[Model]:
        """Returns the Hugging Face models that generating this language may need."""
        if not is_mix(language):
            return [Model(self.translate.model_location)]
        if self.codemix.aligner == "eflomal":
            return []
        return [Model(self.codemix.encoder)]

    @property
    def made_folder(self) -> Path:
        return self.data.made or self.cache_folder() / MADE

    def generated_folder(self, language: str) -> Path:
        """Returns the folder of a language's generated files. It is named after all its inputs, so is never stale."""
        return self.made_folder / f"{language}.{self._folder_digest(language)}"

    def _folder_digest(self, language: str) -> str:
        """Returns the digest in the name of a language's folder. It may be an earlier release's digest."""
        if language not in self._folder_digests:
            self._folder_digests[language] = upgrade.digest_in_use(
                compute_digest=lambda: self._compute_folder_digest(language),
                has_folder=lambda folder_digest: (self.made_folder / f"{language}.{folder_digest}").exists(),
            )
        return self._folder_digests[language]

    def _compute_folder_digest(self, language: str) -> str:
        """Digests all that a language's generated files depend on: the English questions, models and settings."""
        english = [self.digest(self.training_files()), self.digest(self.test_files())]
        if self.data.split_by != "image":  # The default is left out, so that existing folders keep their names.
            english.append(self.data.split_by)

        models = [model.source(required=True).digest for model in self.models(language)]
        other_inputs = self._inputs_of_mix(language) if is_mix(language) else self._inputs_of_translation(language)
        return digest([self.roles_to_generate(language), english, models, other_inputs])[:12]

    def _inputs_of_translation(self, language: str) -> list[object]:
        """Returns what only a translation depends on: the beam size, and any file of the user's that it completes."""
        inputs: list[object] = [self.translate.beam]
        path = self.file_to_complete(language)
        if path:
            inputs.append(self.digest([path]))
        return inputs

    def _inputs_of_mix(self, language: str) -> list[object]:
        """Returns what only a mix depends on: the aligner, the tagger, and the translations that it is made from.

        Those translations, in `de` for the mix `en-de`, may be the user's, generated, or some of each.
        """
        frame = frame_language(language)
        paths = [*super().find_translation_files(frame), self.validation_translations(frame)]
        supplied_digest = self.digest(path for path in paths if path)
        generated_digest = self._folder_digest(frame) if self.roles_to_generate(frame) else []
        return [supplied_digest, generated_digest, self.codemix.aligner, tagger.digest(self.codemix.tagger)]

    def _generated_folder_if_known(self, language: str) -> Path | None:
        """Returns the `generated_folder`, or None if the language is not generated.

        It is None too on a machine that lacks the generating models, since their digests are in the folder's name.
        """
        try:
            return self.generated_folder(language) if self.roles_to_generate(language) else None
        except NotDownloaded:
            return None

    def find_translation_files(self, language: str) -> TranslationFiles:
        """Returns the language's files, with generated files in place of the files that the user did not supply."""
        paths = list(super().find_translation_files(language))
        folder = self._generated_folder_if_known(language)
        if folder and folder.exists():
            for role in self.roles_to_generate(language):
                paths[role] = folder / role.generated_file_name
        return paths[FileRole.TRAINING], paths[FileRole.TEST]

    def translation_source(self, language: str, *, required: bool) -> Source:
        """Returns the language's part in a fingerprint.

        A generated language's source is named after its folder. So a changed input makes the cache stale at once,
        even before the language has been generated again.
        """
        can_read_corpus = required or self.is_here()
        if not can_read_corpus or not self.roles_to_generate(language):
            return super().translation_source(language, required=required)
        folder = self._generated_folder_if_known(language)
        if folder is None:
            return Source.absent()

        method = "mixed" if is_mix(language) else f"translated by {Path(str(self.translate.model)).name}"
        # Until the folder has been written there is no content to digest, and the source has only its name.
        content_digest = super().translation_source(language, required=required).digest if folder.exists() else None
        return Source(content_digest, f"{method} as {folder.name}")

    def generation_counts(self, language: str) -> dict[str, int]:
        """Returns the counts of what was unusual when the language was generated."""
        if not self.roles_to_generate(language):
            return {}
        return Report.read(self.generated_folder(language) / REPORT).counts
