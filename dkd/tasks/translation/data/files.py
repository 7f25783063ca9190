"""Chooses among the forms that a text can have on disk: a file for each language, tables, or documents."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from dkd.api import CorpusFolder, LanguageCode, UserError, file_format, warn_once

_DOCUMENT_ENDING = ".txt"


class Form(Enum):
    LINES = auto()
    """Each file is in one language, and has a sentence a line, as `train.en` does."""
    TABLES = auto()
    DOCUMENTS = auto()
    """Each file is running text in one language. Only a monolingual text can have this form."""


class TextFiles(NamedTuple):
    """The files that hold one language of a text, in the order in which they are read."""

    form: Form
    paths: list[Path]


@dataclass(frozen=True)
class CorpusFiles:
    """Finds the files of a text, which is a split of pairs or a monolingual text, by its name."""

    root_folder: CorpusFolder
    languages: tuple[str, str]
    """The source and the target language."""
    monolingual: Sequence[str] = ()
    """The names of the texts that are read in one language only."""

    @cached_property
    def folder(self) -> CorpusFolder:
        """The corpus, whose subset is chosen by the languages unless a single file at its root is for training."""
        if self._find_single_file(self.root_folder.train, self.languages[0]) is not None:
            return self.root_folder
        return replace(self.root_folder, choose_subset=partial(subset_for_languages, languages=self.languages))

    def find(self, name: str, language: str) -> TextFiles:
        """Returns the files that hold one language of a text. It has no paths if they are not on this machine."""
        files = self._find_single_file(name, language)
        if files is None:
            files = self._find_in_any_layout(name, language)
        if name not in self.monolingual or self.folder.layout == "plain":
            return files

        documents = self._documents_folder().find_tables(_without_document_ending(name))
        if not files.paths:
            return TextFiles(Form.DOCUMENTS, documents) if documents else files
        if documents:
            warn_once(f"{documents[0]} is not read, since {files.paths[0].name} is also of the text {name}.")
        return files

    def require(self, name: str, language: str) -> TextFiles:
        """Returns the files that hold one language of a text, and refuses a text that is missing."""
        files = self.find(name, language)
        if files.paths:
            return files

        for other_language in self.languages:
            other_files = self.find(name, other_language)
            if other_files.paths:
                raise self._no_partner_error(other_files.paths[0], other_language, language)
        raise self._missing_text_error(name, language)

    def lacks(self, name: str) -> bool:
        """Returns whether the corpus is known to have no such split, as against not having been downloaded yet."""
        if self._find_single_file(name, self.languages[0]) is not None:
            return False
        return all(folder.lacks_table(name) for folder in self._pair_folders())

    def lacks_partner(self, name: str) -> bool:
        """Returns whether a split has plain files in the source language, and no other file."""
        source, target = self.languages
        form, paths = self.find(name, source)
        if form is not Form.LINES or not paths:
            return False
        return not (self.find(name, target).paths or self.folder.find_tables(name))

    def possible_partners(self, name: str) -> list[Path]:
        """Returns the files beside a split's sources that may be their translations, such as `train.ger`."""
        source, target = self.languages
        source_paths = self.find(name, source).paths
        stems = "|".join(re.escape(_without_language(path).name) for path in source_paths)
        similar_name = re.compile(rf"({stems})(\.|[-_]{re.escape(target)}(\.|$))", re.IGNORECASE)

        partners = []
        for folder in dict.fromkeys(path.parent for path in source_paths):
            for path in sorted(folder.iterdir()):
                if similar_name.match(path.name) and path.is_file() and file_format(path) != f".{source}".lower():
                    partners.append(path)
        return partners

    def aligned(self, name: str) -> list[tuple[Path, Path]]:
        """Returns each source file of a split with its target file, and refuses a file that has no partner."""
        source, target = self.languages
        source_paths = self.require(name, source).paths
        target_paths = self.require(name, target).paths
        if len(source_paths) == 1 and self._find_single_file(name, source) is not None:
            return [(source_paths[0], target_paths[0])]  # Their names may differ in case.

        sources = {_without_language(path): path for path in source_paths}
        targets = {_without_language(path): path for path in target_paths}
        for stem, path in sources.items():
            if stem not in targets:
                raise self._no_partner_error(path, source, target)
        for stem, path in targets.items():
            if stem not in sources:
                raise self._no_partner_error(path, target, source)
        return [(path, targets[stem]) for stem, path in sources.items()]

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads these texts if the corpus is a data set on the Hub."""
        for folder in self._pair_folders():
            folder.fetch(names)
        self._documents_folder().fetch(map(_without_document_ending, self.monolingual))

    def _pair_folders(self) -> list[CorpusFolder]:
        """Returns the corpus as its tables, and as each language's plain files."""
        return [self.folder, *(self.folder.with_ending(f".{language}") for language in self.languages)]

    def _documents_folder(self) -> CorpusFolder:
        return self.folder.with_ending(_DOCUMENT_ENDING)

    def _find_single_file(self, name: str, language: str) -> TextFiles | None:
        """Looks for a file that has just the text's name, which goes before any other layout. Tables come second."""
        folder = replace(self.root_folder, layout="plain")
        if folder.hub or folder.subset or not folder.files.keys().isdisjoint(self.root_folder.names_of(name)):
            return None

        paths = {code: folder.with_ending(f".{code}").find_tables(name) for code in self.languages}
        if any(paths.values()):
            return TextFiles(Form.LINES, paths[language])
        tables = folder.find_tables(name)
        return TextFiles(Form.TABLES, tables) if tables else None

    def _find_in_any_layout(self, name: str, language: str) -> TextFiles:
        tables = self.folder.find_tables(name)
        plain_files = self.folder.with_ending(f".{language}").find_tables(name)
        if tables and plain_files:
            raise UserError(
                f"{plain_files[0]} and {tables[0]} could each be of {name}. Choose with data.files.{name}=GLOB."
            )
        return TextFiles(Form.TABLES, tables) if tables else TextFiles(Form.LINES, plain_files)

    def _no_partner_error(self, path: Path, language: str, missing_language: str) -> UserError:
        return UserError(
            f"{_without_language(path)}.{missing_language} does not exist, compressed or not, or is not among the "
            f"split's files. {path.name} has only {language}. {self.folder.remedy}"
        )

    def _missing_text_error(self, name: str, language: str) -> UserError:
        """Returns the error for a missing table, and adds the other files that would have served."""
        try:
            self.folder.tables(name)
        except UserError as error:
            cause = str(error)
        else:
            cause = "Its files changed while they were being read."

        if self.folder.hub or name in self.folder.files:
            return UserError(cause)
        alternative = f", and neither does {_without_document_ending(name)}.txt" if name in self.monolingual else ""
        return UserError(
            f"{self.folder.path}/{name}.{language} does not exist, compressed or not{alternative}. {cause}"
        )


def subset_for_languages(names: list[str], languages: tuple[str, str]) -> str | None:
    """Returns the one subset that is named after both languages, as `de-en` or `iwslt2017-en-de` is.

    The recipe's own codes go before other codes for its languages, and its direction before the reverse.
    """
    for is_match, direction in product((_ends_with_codes, _ends_with_languages), (languages, languages[::-1])):
        matches = [name for name in names if is_match(name, direction)]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def _ends_with_codes(name: str, direction: tuple[str, ...]) -> bool:
    first, second = map(re.escape, direction)
    return bool(re.search(rf"(^|[-_.]){first}[-_]{second}$", name, re.IGNORECASE))


@cache
def _ends_with_languages(name: str, direction: tuple[str, ...]) -> bool:
    """Returns whether a subset's name ends with these two languages in any code, as `deu_Latn-eng_Latn` does."""
    codes = name.split("-")[-2:]
    if len(codes) < 2:
        return False
    return all(LanguageCode(language).best_match([code]) for language, code in zip(direction, codes, strict=True))


def _without_language(path: Path) -> Path:
    """Returns a plain file's path without its language and compression: `train-01` for `train-01.en.gz`."""
    return path.with_name(path.name[: path.name.lower().rindex(file_format(path))])


def _without_document_ending(name: str) -> str:
    return name.removesuffix(_DOCUMENT_ENDING)
