"""A recipe's questions: their files, their division into splits by image, and their translations."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from dkd.errors import UserError
from dkd.images.names import ImageNames, image_id
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.lines import files_named
from dkd.io.paths import expanded
from dkd.reporting.progress import counted, log
from dkd.tasks.vqa.data.questions.answers import best_answers, commonest, read_answers, usual_spellings
from dkd.tasks.vqa.data.questions.column_names import ColumnNames
from dkd.tasks.vqa.data.questions.languages import is_same
from dkd.tasks.vqa.data.questions.layouts import columns_with_no_answers, refuse_missing_columns
from dkd.tasks.vqa.data.questions.reader import Question, by_id, read_questions, translations, with_annotations
from dkd.tasks.vqa.metrics.accuracy import Gold, gold_from, normalize
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VALIDATION, VqaDataConfig

Images = dict[str, list[Question]]
Sides = tuple[Path | None, Path | None]
"""A language's files for training and for the test."""
_SHARE_WORTH_A_WARNING = 0.2


@dataclass
class Corpus:
    data: VqaDataConfig

    @property
    def root(self) -> Path:
        own = "sample/vqa" if self.data.corpus == "sample" else str(self.data.corpus)
        return self.data.root or Path("data", own).resolve()

    def find(self, name: str) -> Path | None:
        paths = (self.root / expanded(name + suffix) for suffix in ("", ".gz"))
        exact = (path for path in paths if path.exists())
        return next(exact, None) or next(iter(files_named(self.root, [str(expanded(name))])), None)

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        remedy = "Check data.root and its name." if self.data.root else "Run `dkd fetch RECIPE`, or set data.root."
        raise UserError(f"{self.root / name} does not exist, gzipped or not. {remedy}")

    def english_files(self) -> dict[str, list[str]]:
        data = self.data
        splits = {"data.train": data.train, "data.test": data.test, "data.validation": data.validation}
        return splits | {"data.holdout_from": _some(data.holdout_from)}

    def check_columns(self, *, needs_answers: bool) -> None:
        files = {key: list(filter(None, map(self.find, names))) for key, names in self.english_files().items()}
        whole = [key for key, names in self.english_files().items() if len(files[key]) == len(names)]
        splits = {key: files[key] for key in whole if key != "data.holdout_from"}
        refuse_missing_columns(splits, self.data.columns, ["data.train", "data.validation"] if needs_answers else [])
        if present := columns_with_no_answers(splits.get("data.train", []), self.data.columns):
            log.warning(
                f"{splits['data.train'][0]} has no answers, so the student learns from the teacher alone. If one of "
                f"its columns ({', '.join(present)}) holds them, set data.columns.answer=NAME."
            )

    def digest(self, paths: Iterable[Path], *, with_languages: bool = False) -> str:
        """Of what the files say, so that their format, compression and line ends make no difference."""
        columns = self.data.columns
        kind = f"questions as they are, in the columns {sorted(columns.items())}, with languages: {with_languages}"
        each = ((path, partial(_of_questions, path, columns, with_languages)) for path in paths)
        return digests.of_values(digests.remembered_for([path], kind, compute) for path, compute in each)

    def has_rows_in(self, language: str) -> tuple[bool, bool]:
        """Whether the files of `data.train`, and those of `data.test`, have questions in it."""
        kind = f"languages in the columns {sorted(self.data.columns.items())}"

        def has(names: list[str]) -> bool:
            each = (
                (path, partial(_languages_in, path, self.data.columns)) for path in filter(None, map(self.find, names))
            )
            found = (one for path, compute in each for one in json.loads(digests.remembered_for([path], kind, compute)))
            return any(is_same(one, language) for one in found)

        return has(self.data.train), has(self.data.test)

    def is_here(self) -> bool:
        return any(self.find(name) for name in (*self.data.train, *self.data.test))

    def english_sources(self, *, required: bool) -> dict[str, Source]:
        is_here, files = required or self.is_here(), self.english_files().items()
        digest = partial(self.digest, with_languages=True)
        return {key: Source(digest(map(self.file, names)) if is_here else None) for key, names in files if names}

    def names(self, language: str) -> list[str]:
        """Of its files for training and for the test."""
        patterns = (self.data.train_translations, self.data.test_translations)
        return [pattern.replace("{language}", language) for pattern in patterns]

    def found(self, language: str) -> Sides:
        train, test = map(self.find, self.names(language))
        return train, test if self.data.test else None

    def translation_files(self, language: str) -> Sides:
        """A language that is not trained on needs only one of them."""
        train, test = self.found(language)
        is_trained = language in self.data.languages
        if train or (test and not is_trained):
            return train, test
        in_train, in_test = self.has_rows_in(language)
        if in_train or (in_test and not is_trained):
            return train, test
        lacks_test = bool(self.data.test) and not is_trained
        hint = " List a language that is only tested in data.zero_shot." if is_trained else ""
        raise UserError(
            f"{self.root / self.names(language)[lacks_test]} does not exist, gzipped or not. Put the questions in "
            f"{language} there, set data.{'test' if lacks_test else 'train'}_translations, or have `dkd cache` make "
            f"them with a translate.model.{hint}"
        )

    def counts(self, language: str) -> dict[str, int]:
        """Of what was unusual when its files were made."""
        return {}

    def translation_source(self, language: str, *, required: bool) -> Source:
        if not (required or self.is_here()):
            return Source(None)
        files = [*self.translation_files(language), *_some(self._validation_translations(language))]
        return Source(digests.of_values(self.digest(_some(path)) for path in files))

    def _validation_translations(self, language: str) -> Path | None:
        pattern = self.data.validation_translations
        return self.find(pattern.replace("{language}", language)) if pattern else None

    def _read(self, names: list[str], *, is_test: bool) -> dict[str, Question]:
        """Of a file that marks its own test questions, only the wanted kind."""
        questions = list(with_annotations(map(self.file, names), self.data.columns).values())
        for language, number in Counter(one.language for one in questions if not one.is_english).items():
            if not any(is_same(language, one) for one in self.data.scored):
                log.warning(f"{names[0]} has {counted(number, 'questions')} in {language}, which data.languages lacks.")
        if len({question.is_test for question in questions}) > 1:
            questions = [question for question in questions if question.is_test == is_test]
        return {question.key: question for question in questions}

    @cached_property
    def _validation(self) -> dict[str, Question]:
        return self._read(self.data.validation, is_test=False)

    @cached_property
    def _train(self) -> dict[str, Question]:
        """With those of any validation file. A training file may hold them too."""
        train = self._read(self.data.train, is_test=False)
        for key, own in self._validation.items():
            if key in train and (train[key].image, train[key].text) != (own.image, own.text):
                raise UserError(f"{own.place}: the id {own.id} is also that of {train[key].place}. Give each its own.")
        return train | self._validation

    @cached_property
    def _test(self) -> dict[str, Question]:
        """As GQA's evaluator does, this scores only the balanced questions."""
        test = self._read(self.data.test, is_test=True)
        if not any(question.is_balanced for question in test.values()):
            return test
        if unbalanced := sum(not question.is_balanced for question in test.values()):
            log.info(f"{unbalanced:,} test questions are outside GQA's balanced set, and are not scored.")
        return {key: one if one.is_balanced else replace(one, gold=None) for key, one in test.items()}

    @cached_property
    def images(self) -> ImageNames:
        return ImageNames(str(question.image) for file in (self._train, self._test) for question in file.values())

    @cached_property
    def splits(self) -> dict[str, Images]:
        test = self._by_image(self._test.values())
        validation = self._by_image(self._outside(self._validation.values(), test))
        others = (question for key, question in self._train.items() if key not in self._validation)
        train = self._by_image(self._outside(self._outside(others, test), validation))
        by_id(question for images in (train, validation, test) for about in images.values() for question in about)
        if not self.data.validation:
            validation = {image: train.pop(image) for image in self._held_out(train)}
        if not (train and validation):
            raise UserError(
                f"{self.file(self.data.train[0])} has too few images outside the test set to train on some and "
                "validate on others. Check data.validation, data.holdout and data.holdout_from, or add images. If "
                "your splits are meant to share images, set data.split_by=question."
            )
        return {TRAIN: train, VALIDATION: validation} | ({self.data.test_name: test} if test else {})

    def _by_image(self, questions: Iterable[Question]) -> Images:
        images: Images = {}
        for question in questions:
            images.setdefault(self.images.key(str(question.image)), []).append(question)
        return images

    def _outside(self, questions: Iterable[Question], split: Images) -> list[Question]:
        """Those that do not give the split away: by their image, or by being one of its questions."""
        if self.data.split_by == "image":
            return [one for one in questions if self.images.key(str(one.image)) not in split]
        asked = {(image, str(one.text).casefold()) for image, about in split.items() for one in about}
        return [one for one in questions if (self.images.key(str(one.image)), str(one.text).casefold()) not in asked]

    def _held_out(self, train: Images) -> list[str]:
        """By a hash of the id, so that neither the seed nor the languages nor a file's order can change them."""
        images = set(train)
        if self.data.holdout_from:
            listed = read_questions(self.file(self.data.holdout_from), self.data.columns)
            names = (self._train.get(question.key, question).image for question in listed)
            images &= {self.images.find(name) for name in names if name}
        drawn = sorted(images, key=lambda image: digests.of_values([image]))
        return drawn[: max(1, round(self.data.holdout * len(images)))]

    def left_out(self, split: str) -> Counter[str]:
        kept = sum(len(questions) for name in (TRAIN, VALIDATION) for questions in self.splits[name].values())
        lost = len(self._train) - kept if split == TRAIN else 0
        if self.data.split_by == "question":
            return Counter({"questions left out for being in another split too": lost})
        if lost > _SHARE_WORTH_A_WARNING * len(self._train):
            log.warning(
                f"{lost:,} of {len(self._train):,} training questions are about another split's images, and are left "
                "out. To keep a data set's own splits although they share images, set data.split_by=question."
            )
        return Counter({"questions left out for their test image": lost})

    def answers(self, from_teacher: Iterable[str] = ()) -> list[str]:
        if self.data.answers:
            return read_answers(self.file(self.data.answers))
        golds = self.training_golds()
        spellings = {normalize(answer): answer for answer, _ in best_answers(golds)}  # The user's come first.
        taught = (gold_from([spellings.get(normalize(answer), answer)]) for answer in from_teacher)
        return commonest([*golds, *taught], self.data.answer_count)

    def has_answers_in_several_spellings(self) -> bool:
        return any(one != usual for one, usual in usual_spellings(best_answers(self.training_golds())).items())

    def training_golds(self) -> list[Gold]:
        return [question.gold for about in self.splits[TRAIN].values() for question in about if question.gold]

    def texts(self, language: str, split: str) -> dict[str, str]:
        """By id, for the split's questions that the language has, and maybe for others. Some may be empty."""
        is_test = split == self.data.test_name
        asked, key = (self._test, "data.test") if is_test else (self._train, "data.train")
        rows = ((one.key, *row) for one in asked.values() for row in ((one.language, one.text), *one.translations))
        is_wanted = cache(partial(is_same, of_a_recipe=language))
        own = {question: text or "" for question, written_in, text in rows if is_wanted(written_in)}
        if language == ENGLISH:
            return own
        paths = self.translation_files(language)[is_test], None if is_test else self._validation_translations(language)
        translated = (translations(path, asked, key, self.data.columns) for path in paths if path)
        return {key: question.text or "" for file in translated for key, question in file.items()} | own


def _some(value: str | Path | None) -> list:
    return [value] if value else []


def _languages_in(path: Path, columns: ColumnNames) -> str:
    return json.dumps(sorted({question.language for question in read_questions(path, columns)}))


def _of_questions(path: Path, columns: ColumnNames, with_languages: bool) -> str:
    """An image counts by its id alone, unless the file needs folders to tell its images apart."""
    questions = read_questions(path, columns)
    has_folders = ImageNames(question.image for question in questions if question.image).has_repeated_ids

    def content(one: Question) -> tuple[object, ...]:
        image = one.image if has_folders or not one.image else image_id(one.image)
        marks = (one.language, one.is_test) if one.is_test or (with_languages and not one.is_english) else ()
        return one.id, image, one.text, one.gold and one.gold[:2], one.answer_type, *marks

    return digests.of_values(map(content, questions))
