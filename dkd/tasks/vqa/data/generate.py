"""Generates the files that a recipe's languages lack. The language tools are imported only if there are any.

Translating, aligning, parsing and mixing are columns of `dkd.codemix`, which the cache job divides among the ranks and
resumes. This module chooses their inputs, and writes their results out as question files.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dkd.api import UserError, Workers, format_number, log, write_new
from dkd.codemix import tagger, tools
from dkd.tasks.vqa.data import sentences
from dkd.tasks.vqa.data.generated import REPORT, FileRole, GeneratedCorpus, Report, frame_language, is_mix
from dkd.tasks.vqa.data.questions.reader import Question
from dkd.tasks.vqa.recipe import TRAIN, VALIDATION

_WORK_FOLDER = "pieces"
"""The folder in `made/` that holds the steps' columns. Earlier releases kept their unfinished work there too."""


class _GeneratedLanguage(NamedTuple):
    """The contents of a language's folder."""

    files: dict[Path, bytes]
    """The content of each file, by its name."""
    report: Report

    def write(self, folder: Path) -> None:
        write_new({folder / name: content for name, content in self.files.items()}, "dkd's")
        self.report.write(folder / REPORT)


def fetch_tools(corpus: GeneratedCorpus) -> None:
    """Downloads the models that generating needs, and refuses a language that has no file and cannot be generated.

    A language has two files, and a `FileRole` says which is meant: the one for training and validation, or the test's.
    """
    for language in corpus.foreign_languages:
        roles = corpus.roles_to_generate(language)
        # The first missing file is the one that the language cannot do without.
        will_generate_needed_role = bool(roles) and corpus.missing_roles(language)[0] in roles
        if not will_generate_needed_role:
            corpus.check_translation_files(language)

    for language in corpus.languages_to_generate():
        absent_roles = corpus.roles_to_generate(language)
        # These are the user's ways to do without the models, which are offered if fetching them fails.
        remedies = []

        file_to_complete = corpus.file_to_complete(language)
        if file_to_complete:
            log.info(f"dkd translates the training questions that {file_to_complete} lacks.")
            remedies.append(f"take {language} out of data.complete")
            absent_roles = [role for role in absent_roles if role is not FileRole.TRAINING]
        if absent_roles:
            file_names = corpus.translation_names(language)
            absent_files = " and ".join(str(corpus.root / file_names[role]) for role in absent_roles)
            log.info(f"dkd's own questions in {language} stand in for {absent_files}, which it did not find.")
            remedies.append(f"put the questions in {language} in {absent_files}")

        try:
            _fetch_tools_of_language(corpus, language)
        except UserError as error:
            raise UserError(f"{error}\nOr {', and '.join(remedies)}.") from None


def _fetch_tools_of_language(corpus: GeneratedCorpus, language: str) -> None:
    """Downloads the mixer's models for a mix, or else the translator."""
    _check_language(language)
    if is_mix(language):
        from dkd.codemix.mixing import Mixer

        # A mix's only Hugging Face model is the aligner's encoder, and the aligner `eflomal` needs none.
        Mixer(frame_language(language), corpus.codemix).fetch(with_encoder=bool(corpus.models(language)))
    else:
        from dkd.codemix.translators import SentenceTranslator

        SentenceTranslator(language, corpus.translate).fetch()


def _check_language(language: str) -> None:
    """Refuses a language whose libraries are not installed, or whose code is no language's."""
    tools.require(tools.MIXING_LIBRARIES if is_mix(language) else tools.TRANSLATION_LIBRARIES)
    from dkd.codemix.codes import check_language_code

    check_language_code(frame_language(language))


def model_folders(corpus: GeneratedCorpus) -> list[Path]:
    """Returns the folders of the models that generating needs, and refuses a model that is not on this machine."""
    folders = []
    for language in corpus.languages_to_generate():
        folders += [model.locate() for model in corpus.models(language)]
        if is_mix(language):
            folders.append(tagger.locate(corpus.codemix.tagger))
    return folders


def generate_missing(corpus: GeneratedCorpus, workers: Workers) -> None:
    """Generates each language that has no folder yet. Every rank makes this call."""
    for language in corpus.languages_to_generate():
        folder = workers.run_on_all(partial(corpus.generated_folder, language))
        if workers.run_on_main(folder.exists):
            continue

        _check_language(language)
        generated = _mix(corpus, language) if is_mix(language) else _translate(corpus, language)
        workers.write_once(folder, generated.write)

        figures = generated.report.scores | generated.report.counts
        summary = "; ".join(f"{name}: {format_number(value)}" for name, value in figures.items())
        log.info(f"The questions in {language} are in {folder}: {summary}")


def _translate(corpus: GeneratedCorpus, language: str) -> _GeneratedLanguage:
    """Translates the questions of the training and test files together, except those that the user has translated."""
    from dkd.codemix.translators import SentenceTranslator

    questions_by_role = {role: _english_questions(corpus, role) for role in corpus.roles_to_generate(language)}
    questions = [question for role_questions in questions_by_role.values() for question in role_questions]
    supplied_texts = corpus.supplied_translations(language)
    english = sentences.texts_of(question for question in questions if question.key not in supplied_texts)

    counts: Counter[str] = Counter()
    translator = SentenceTranslator(language, corpus.translate)
    translations = translator.translate(english, corpus.made_folder / _WORK_FOLDER, counts)
    counts += sentences.count_untranslated(english, translations)
    counts += Counter({"your own translations": len(questions) - len(english)})

    # The translations are in the order of the questions, with none for those that the user supplied.
    remaining_translations = iter(translations)
    texts = [supplied_texts.get(question.key) or next(remaining_translations) for question in questions]
    files = {}
    for path, rows in _rows_of_files(questions_by_role):
        files[path] = sentences.encode_questions(path, questions[rows], texts[rows])
    return _GeneratedLanguage(files, Report(scores={}, counts=counts))


def _mix(corpus: GeneratedCorpus, language: str) -> _GeneratedLanguage:
    """Mixes English words into the translated questions of the training and test files.

    The two files' words are aligned together, which leaks nothing, since no answer is read.
    """
    from dkd.codemix import measures, notes
    from dkd.codemix.mixing import Mixer

    frame = frame_language(language)  # This is `de` for the mix `en-de`.
    questions_by_role = {}
    questions = []
    pairs = []
    for role in corpus.roles_to_generate(language):
        translations = corpus.texts(frame, TRAIN if role is FileRole.TRAINING else corpus.data.test_name)
        role_questions = [question for question in _english_questions(corpus, role) if question.key in translations]
        questions_by_role[role] = role_questions
        questions += role_questions
        pairs += [(question.text or "", translations[question.key]) for question in role_questions]

    counts: Counter[str] = Counter()
    mixer = Mixer(frame, corpus.codemix)
    work_folder = corpus.made_folder / _WORK_FOLDER
    alignments = mixer.align(pairs, work_folder)
    mixes = mixer.mix(pairs, alignments, work_folder, counts)

    files = {}
    for path, rows in _rows_of_files(questions_by_role):
        ids = [question.id for question in questions[rows]]
        files[path] = sentences.encode_questions(path, questions[rows], [mix.text for mix in mixes[rows]])
        files |= notes.encode_notes(path, ids, pairs[rows], alignments[rows], mixes[rows])
    scores = measures.mixedness([mix.tags for mix in mixes])
    return _GeneratedLanguage(files, Report(scores=scores, counts=+counts))  # The + drops the counts of 0.


def _english_questions(corpus: GeneratedCorpus, role: FileRole) -> list[Question]:
    """Returns the English questions of one of a language's files, in the order of their keys."""
    splits = [TRAIN, VALIDATION] if role is FileRole.TRAINING else [corpus.data.test_name]
    questions = []
    for split in splits:
        for image_questions in corpus.splits[split].values():
            questions += [question for question in image_questions if question.is_english]
    return sorted(questions, key=lambda question: question.key)


def _rows_of_files(questions_by_role: dict[FileRole, list[Question]]) -> Iterator[tuple[Path, slice]]:
    """Yields each file's name, with the slice that the file's questions take in a list of all the files' questions."""
    start = 0
    for role, questions in questions_by_role.items():
        rows = slice(start, start + len(questions))
        yield Path(role.generated_file_name), rows
        start = rows.stop
