"""A recipe's questions: their fingerprints, their division into splits, and their translations."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from dkd.api import Holdout, OverlapKeys, Source, UserError, cached_digest, digest, find_overlap, format_count, log
from dkd.images.embedded import is_content_name
from dkd.images.names import ImageNames, image_id
from dkd.images.photographs import Photographs
from dkd.images.table_photographs import TablePhotographs
from dkd.tasks.vqa.data.files import CorpusFiles, corpus_key
from dkd.tasks.vqa.data.questions.answers import commonest_answers, count_best_answers, read_answers, usual_spellings
from dkd.tasks.vqa.data.questions.column_names import ColumnNames
from dkd.tasks.vqa.data.questions.languages import ENGLISH, is_same_language
from dkd.tasks.vqa.data.questions.layouts import columns_if_unanswered, refuse_missing_columns
from dkd.tasks.vqa.data.questions.reader import (
    MAIN_CORPUS,
    Question,
    index_by_id,
    read_questions,
    read_split_questions,
    read_translations,
)
from dkd.tasks.vqa.metrics.accuracy import Gold, gold_from, normalize
from dkd.tasks.vqa.recipe import TRAIN, VALIDATION

QuestionsByImage = dict[str, list[Question]]
"""A split's questions, by their image's key."""
TranslationFiles = tuple[Path | None, Path | None]
"""A language's two files: one for training and validation, and one for the test."""
_LEFT_OUT_SHARE_TO_WARN_OF = 0.2


@dataclass
class Corpus(CorpusFiles):
    """Reads a recipe's question files.

    The files of `data.train`, `data.validation` and `data.test` are called English here, though rows in them may be in
    other languages. Any other file holds one language's translations, by id.
    """

    def check_columns(self, *, needs_answers: bool) -> None:
        """Refuses files that lack a column. A split with an absent file is not checked."""
        files = {}
        for key, names in self.question_names().items():
            if all(self.find_tables([name]) for name in names):
                files[key] = self.tables(names)

        splits_with_answers = ["data.train", "data.validation"] if needs_answers else []
        refuse_missing_columns(files, self.data.columns, splits_with_answers)

        for key in ("data.train", *map(corpus_key, self.data.other_corpora)):
            file_columns = columns_if_unanswered(files.get(key, []), self.data.columns)
            if file_columns:
                log.warning(
                    f"{files[key][0]} has no answers, so the student learns from the teacher alone. If one of its "
                    f"columns ({', '.join(file_columns)}) holds them, set data.columns.answer=NAME."
                )

    def digest(self, paths: Iterable[Path], *, with_languages: bool = False) -> str:
        """Returns the digest of what the files say. Their format, compression and line ends make no difference.

        With `with_languages`, the language of each row that is not in English is part of the digest too.
        """
        columns = self.data.columns
        # This text is part of the key under which a file's digest is cached, so it names every setting used.
        kind = f"questions as they are, in the columns {sorted(columns.items())}, with languages: {with_languages}"
        prefers_ids = self.prefers_ids
        images_by_table = {images.table: images for images in self.table_images()}
        file_digests = []
        for path in paths:
            compute = partial(_digest_questions, path, columns, with_languages, prefers_ids)
            # A table may point to its images, whose bytes can then change while the table stays the same.
            images = images_by_table.get(path)
            file_kind = f"{kind}, about the images {digest([images.names])}" if images else kind
            file_digests.append(cached_digest([path], file_kind, compute))
        return digest(file_digests)

    def english_sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the English files' part in a fingerprint, by their recipe key."""
        names_by_key = self.question_names()
        if self.data.holdout_from:
            names_by_key["data.holdout_from"] = [self.data.holdout_from]

        keys = [key for key, names in names_by_key.items() if names]
        if not required and not self.is_here():
            return dict.fromkeys(keys, Source.absent())
        return {key: Source(self.digest(self.tables(names_by_key[key]), with_languages=True)) for key in keys}

    def has_rows_in(self, language: str) -> tuple[bool, bool]:
        """Returns whether the training files, and those of `data.test`, have questions in a language."""
        names = self.question_names()
        training_names = [*names["data.train"], *self.data.other_corpora]
        return self._has_language(training_names, language), self._has_language(names["data.test"], language)

    def _has_language(self, names: list[str], language: str) -> bool:
        """Returns whether any of the named files has a row in this language. A large file is read only once."""
        kind = f"languages in the columns {sorted(self.data.columns.items())}"
        for path in self.find_tables(names):
            compute = partial(_languages_as_json, path, self.data.columns)
            row_languages = json.loads(cached_digest([path], kind, compute))
            if any(is_same_language(row_language, language) for row_language in row_languages):
                return True
        return False

    def translation_names(self, language: str) -> list[str]:
        """Returns the file names of a language's translations: first for training, and then for the test."""
        patterns = (self.data.train_translations, self.data.test_translations)
        return [pattern.replace("{language}", language) for pattern in patterns]

    def find_translation_files(self, language: str) -> TranslationFiles:
        """Returns a language's files of translations, with None for a missing file or an unset `data.test`."""
        train_name, test_name = self.translation_names(language)
        test_path = self.find(test_name) if self.data.test else None
        return self.find(train_name), test_path

    def translation_files(self, language: str) -> TranslationFiles:
        """Returns a language's files of translations, and refuses a language that has no questions where it needs any.

        A language that is trained on needs training questions. For any other language, test questions will also do.

        The pair is the training file and the test file. Either may be None: the questions may be rows of the English
        files, or the language may not need that file.
        """
        train_path, test_path = self.find_translation_files(language)
        is_training_language = language in self.data.languages
        if train_path or (test_path and not is_training_language):
            return train_path, test_path

        has_train_rows, has_test_rows = self.has_rows_in(language)
        if has_train_rows or (has_test_rows and not is_training_language):
            return train_path, test_path

        train_name, test_name = self.translation_names(language)
        if self.data.test and not is_training_language:
            name = test_name
            key = "data.test_translations"
        else:
            name = train_name
            key = "data.train_translations"
        hint = " List a language that is only tested in data.zero_shot." if is_training_language else ""
        raise UserError(
            f"{self.root / name} does not exist, compressed or not. Put the questions in {language} there, set {key}, "
            f"or have `dkd cache` make them with a translate.model.{hint}"
        )

    def check_translation_files(self, language: str) -> None:
        """Refuses a language that lacks the questions that it needs, as `translation_files` describes."""
        self.translation_files(language)

    def validation_translations(self, language: str) -> Path | None:
        """Returns the file that translates the user's own validation questions, if there is one."""
        pattern = self.data.validation_translations
        return self.find(pattern.replace("{language}", language)) if pattern else None

    def generation_counts(self, language: str) -> dict[str, int]:
        """Returns counts of what was unusual when a language's files were generated. A user's own files have none."""
        return {}

    def translation_source(self, language: str, *, required: bool) -> Source:
        """Returns a language's part in a fingerprint."""
        if not required and not self.is_here():
            return Source.absent()

        # A missing file (None) is digested as empty, so that the training and test files keep their places.
        paths = list(self.translation_files(language))
        validation_path = self.validation_translations(language)
        if validation_path:
            paths.append(validation_path)
        file_digests = [self.digest([path] if path else []) for path in paths]
        return Source(digest(file_digests))

    def texts(self, language: str, split: str) -> dict[str, str]:
        """Returns the text in `language` of every question that has one, by key. A text may be empty.

        The test split has its own files. The training and validation splits share their files, so for either of the
        two splits, the result has the questions of both.
        """
        is_test = split == self.data.test_name
        questions = self._test_questions if is_test else self.training_questions
        texts_in_rows = _texts_in_language(questions.values(), language)
        if language == ENGLISH:
            return texts_in_rows

        train_path, test_path = self.translation_files(language)
        paths = [test_path] if is_test else [train_path, self.validation_translations(language)]
        recipe_key = "data.test" if is_test else "data.train"
        texts = {}
        for path in filter(None, paths):
            for key, translation in read_translations(path, questions, recipe_key, self.data.columns).items():
                texts[key] = translation.text or ""
        return texts | texts_in_rows

    def _read(self, recipe_key: str) -> dict[str, Question]:
        """Reads the files that a key names. If they mix test and training questions, it keeps the key's own kind."""
        names = self.question_names()[recipe_key]
        is_test = recipe_key == "data.test"
        questions = read_split_questions(self.tables(names), self.data.columns, prefers_ids=self.prefers_ids)

        foreign_counts = Counter(question.language for question in questions.values() if not question.is_english)
        for language, count in foreign_counts.items():
            if not any(is_same_language(language, recipe_language) for recipe_language in self.data.scored):
                log.warning(
                    f"{names[0]} has {format_count(count, 'questions')} in {language}, which data.languages lacks."
                )

        has_both_kinds = len({question.is_test for question in questions.values()}) > 1
        if has_both_kinds:
            return {key: question for key, question in questions.items() if question.is_test == is_test}
        return questions

    @cached_property
    def _validation_questions(self) -> dict[str, Question]:
        return self._read("data.validation")

    @cached_property
    def training_questions(self) -> dict[str, Question]:
        """The questions of the training and validation files, by key. A question may be in both."""
        questions = self._read("data.train")
        if self.data.other_corpora:
            questions = index_by_id([*questions.values(), *self._questions_of_other_corpora()])

        for key, question in self._validation_questions.items():
            # An id that training lacks gives the question itself, which passes the comparison.
            same_id_question = questions.get(key, question)
            if (same_id_question.image, same_id_question.text) != (question.image, question.text):
                raise UserError(
                    f"{question.location}: the id {question.id} is also that of {same_id_question.location}. "
                    "Give each its own."
                )
        return questions | self._validation_questions

    def _questions_of_other_corpora(self) -> Iterator[Question]:
        """Yields the questions of `data.corpora`. Each corpus has its own ids, so its name is put before them."""
        for name in self.data.other_corpora:
            for question in self._read(corpus_key(name)).values():
                yield replace(question, id=f"{name}/{question.id}", corpus=name)

    @cached_property
    def _test_questions(self) -> dict[str, Question]:
        """The test questions by key. As in GQA's evaluator, only the balanced ones are scored, if there are any."""
        questions = self._read("data.test")
        unbalanced_keys = [key for key, question in questions.items() if not question.is_balanced]
        # An unbalanced question is still asked. Without its gold answer, it is not scored.
        if 0 < len(unbalanced_keys) < len(questions):
            log.info(f"{len(unbalanced_keys):,} test questions are outside GQA's balanced set, and are not scored.")
            for key in unbalanced_keys:
                questions[key] = replace(questions[key], gold=None)
        return questions

    def _image_names(self) -> Iterator[str]:
        for questions in (self.training_questions, self._test_questions):
            yield from (str(question.image) for question in questions.values())

    @cached_property
    def images(self) -> ImageNames:
        """The names of all the images that questions are about."""
        return ImageNames(self._image_names())

    def _reads_image_folder(self) -> bool:
        """Returns whether any question names a photograph in `data.images`, and does not bring its own."""
        return not self.table_images() or not all(map(is_content_name, self._image_names()))

    def photographs(self, extractor: str) -> Photographs:
        """Returns the photographs that the questions are about, as a source of this extractor's regions."""
        tables = self.table_images()
        if not tables:
            return Photographs(self.file(self.data.images), extractor)
        in_folder = Photographs(self.file(self.data.images), extractor) if self._reads_image_folder() else None
        return TablePhotographs(self.root, extractor, tables=tables, in_folder=in_folder)

    def image_paths(self) -> list[Path]:
        """Returns the files and folders that hold the photographs or the regions, and refuses a missing one."""
        paths = [images.table for images in self.table_images()]
        if self._reads_image_folder():
            paths += map(self.file, self.data.image_files)
        return paths

    @cached_property
    def splits(self) -> dict[str, QuestionsByImage]:
        """Each split's questions, without any that would leak: from the test, or from validation into training.

        A cached sample is an image with all its questions, so overlap is left out here and not in the batch plan.
        """
        test_questions = list(self._test_questions.values())
        validation_questions = self._without_overlap(list(self._validation_questions.values()), test_questions)
        train_questions = [
            question for key, question in self.training_questions.items() if key not in self._validation_questions
        ]
        train_questions = self._without_overlap(train_questions, test_questions + validation_questions)

        train = self._group_by_image(train_questions)
        validation = self._group_by_image(validation_questions)
        test = self._group_by_image(test_questions)
        _refuse_shared_ids(train, validation, test)

        names = self.question_names()
        if not names["data.validation"]:
            # What the other corpora ask about a held-out image is left out, like any overlap.
            validation = {image: _of_main_corpus(train.pop(image)) for image in self._held_out_images(train)}
        if not train or not validation:
            raise UserError(
                f"{self.tables(names['data.train'])[0]} has too few images outside the test set to train on some and "
                "validate on others. Check data.validation, data.holdout and data.holdout_from, or add images. If "
                "your splits are meant to share images, set data.split_by=question."
            )

        splits = {TRAIN: train, VALIDATION: validation}
        if test:
            splits[self.data.test_name] = test
        return splits

    def _group_by_image(self, questions: Iterable[Question]) -> QuestionsByImage:
        groups: QuestionsByImage = {}
        for question in questions:
            image = self.images.key(str(question.image))
            groups.setdefault(image, []).append(question)
        return groups

    def _overlap_keys(self, question: Question) -> OverlapKeys:
        """Says what identifies a question: its image, or with `data.split_by=question` its image and its text."""
        image = self.images.key(str(question.image))
        if self.data.split_by == "image":
            return OverlapKeys([image])
        return OverlapKeys([(image, str(question.text).casefold())])

    def _without_overlap(self, questions: list[Question], held_out: list[Question]) -> list[Question]:
        """Returns the `questions` that have no overlap key in common with a `held_out` question."""
        overlapping = set(find_overlap(questions, held_out, self._overlap_keys).tolist())
        return [question for index, question in enumerate(questions) if index not in overlapping]

    def _held_out_images(self, train: QuestionsByImage) -> list[str]:
        """Draws the validation images from those of `data.train`.

        Neither the seed, nor the languages, nor a file's order, nor another corpus can change them.
        """
        candidates = {image for image, questions in train.items() if _of_main_corpus(questions)}
        if self.data.holdout_from:
            allowed_images = set()
            for path in self.tables([self.data.holdout_from]):
                for row in read_questions(path, self.data.columns, prefers_ids=self.prefers_ids):
                    name = self.training_questions.get(row.key, row).image  # A translation need not name its image.
                    if name:
                        allowed_images.add(self.images.find(name))
            candidates &= allowed_images

        if not candidates:
            return []
        if self.data.holdout == "auto":
            question_count = sum(len(_of_main_corpus(train[image])) for image in candidates)
            holdout = Holdout.of("auto", group_size=question_count / len(candidates))
        else:
            holdout = Holdout("hash", share=self.data.holdout)
        return list(holdout.select(candidates, total=len(candidates)))

    def count_left_out(self, split: str) -> Counter[str]:
        """Counts the questions left out for overlap, and warns if they are many. Only `train` reports any."""
        total = len(self.training_questions)
        used_count = sum(1 for _ in _questions_in(self.splits[TRAIN], self.splits[VALIDATION]))
        left_out_count = total - used_count if split == TRAIN else 0
        if self.data.split_by == "question":
            return Counter({"questions left out for being in another split too": left_out_count})

        if left_out_count > _LEFT_OUT_SHARE_TO_WARN_OF * total:
            log.warning(
                f"{left_out_count:,} of {total:,} training questions are about another split's images, and are left "
                "out. To keep a data set's own splits although they share images, set data.split_by=question."
            )
        return Counter({"questions left out for their test image": left_out_count})

    def training_golds(self) -> list[Gold]:
        """Returns the gold answers of the training split's questions that have any."""
        return [question.gold for question in _questions_in(self.splits[TRAIN]) if question.gold]

    def answers(self, from_teacher: Iterable[str] = ()) -> list[str]:
        """Returns the answer list in `data.answers`, or else the commonest of the gold and teacher's answers.

        Each answer in `from_teacher` counts like one more question's gold answer. Where it differs from a gold answer
        only in form, it takes the user's spelling, so that the list does not have both.
        """
        if self.data.answers:
            return read_answers(self.file(self.data.answers))

        golds = self.training_golds()
        best_counts = count_best_answers(golds)
        user_spellings: dict[str, str] = {}
        # Of several spellings the commonest is taken, so that the order of the questions makes no difference.
        for best_answer in sorted(best_counts, key=lambda answer: (-best_counts[answer], answer.text)):
            user_spellings.setdefault(normalize(best_answer.text), best_answer.text)

        for answer in from_teacher:
            spelling = user_spellings.get(normalize(answer), answer)
            golds.append(gold_from([spelling]))
        return commonest_answers(golds, self.data.answer_count)

    def has_answers_in_several_spellings(self) -> bool:
        """Returns whether the answer list merges any training answers that differ only in case or spacing."""
        spellings = usual_spellings(count_best_answers(self.training_golds()))
        return any(answer != usual_spelling for answer, usual_spelling in spellings.items())


def _questions_in(*splits: QuestionsByImage) -> Iterator[Question]:
    for split in splits:
        for questions in split.values():
            yield from questions


def _of_main_corpus(questions: list[Question]) -> list[Question]:
    return [question for question in questions if question.corpus == MAIN_CORPUS]


def _refuse_shared_ids(*splits: QuestionsByImage) -> None:
    """Refuses a question id that is in two of the splits, by indexing all their questions together."""
    index_by_id(_questions_in(*splits))


def _texts_in_language(questions: Iterable[Question], language: str) -> dict[str, str]:
    """Returns each question's text in a language, by key, from the main files and not from a file of translations."""
    is_wanted = cache(partial(is_same_language, recipe_language=language))
    texts = {}
    for question in questions:
        for row_language, text in ((question.language, question.text), *question.translations):
            if is_wanted(row_language):
                texts[question.key] = text or ""
    return texts


def _languages_as_json(path: Path, columns: ColumnNames) -> str:
    """Returns the languages of a file's rows as JSON, since `cached_digest` can store only text."""
    languages = {question.language for question in read_questions(path, columns)}
    return json.dumps(sorted(languages))


def _digest_questions(path: Path, columns: ColumnNames, with_languages: bool, prefers_ids: bool) -> str:
    """Digests a file's questions. An image counts by its id alone, unless it takes folders to tell images apart."""
    questions = read_questions(path, columns, prefers_ids=prefers_ids)
    needs_folders = ImageNames(question.image for question in questions if question.image).has_repeated_ids

    def content(question: Question) -> list[object]:
        image = question.image
        if image and not needs_folders:
            image = image_id(image)
        gold = (question.gold.scores, question.gold.is_normalized) if question.gold else None

        # `language` and `is_test` count only where they are unusual, so that older caches keep their fingerprints.
        values: list[object] = [question.id, image, question.text, gold, question.answer_type]
        if question.is_test or (with_languages and not question.is_english):
            values += [question.language, question.is_test]
        return values

    return digest(map(content, questions))
