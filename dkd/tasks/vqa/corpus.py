"""A recipe's questions: their files, their division into splits by image, and their translations."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dkd import digests
from dkd.errors import UserError
from dkd.task import Source
from dkd.tasks.vqa.answers import commonest, read_answers
from dkd.tasks.vqa.questions import Question, by_id, read_questions, translations, with_annotations
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VALIDATION, VqaData

Images = dict[str, list[Question]]
Sides = tuple[Path | None, Path | None]
"""A language's files for training and for the test."""


@dataclass
class Corpus:
    data: VqaData

    @property
    def root(self) -> Path:
        own = "sample/vqa" if self.data.corpus == "sample" else str(self.data.corpus)
        return self.data.root or Path("data", own).resolve()

    def find(self, name: str) -> Path | None:
        paths = (self.root / Path(name + suffix).expanduser() for suffix in ("", ".gz"))
        return next((path for path in paths if path.exists()), None)

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        remedy = "Check data.root and its name." if self.data.root else "Run `dkd fetch RECIPE`, or set data.root."
        raise UserError(f"{self.root / name} does not exist, gzipped or not. {remedy}")

    def english_files(self) -> dict[str, list[str]]:
        data = self.data
        return {"data.train": data.train, "data.test": data.test, "data.holdout_from": _some(data.holdout_from)}

    def is_here(self) -> bool:
        return any(self.find(name) for name in (*self.data.train, *self.data.test))

    def english_sources(self, *, required: bool) -> dict[str, Source]:
        return {
            key: Source(digest_of(map(self.file, names)) if required or self.is_here() else None)
            for key, names in self.english_files().items()
            if names
        }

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
        lacks_test = bool(self.data.test) and not is_trained
        raise UserError(
            f"{self.root / self.names(language)[lacks_test]} does not exist, gzipped or not. Put the questions in "
            f"{language} there, set data.{'test' if lacks_test else 'train'}_translations, or have `dkd cache` make "
            "them with a translate.model." + " List a language that is only tested in data.zero_shot." * is_trained
        )

    def counts(self, language: str) -> dict[str, int]:
        """Of what was unusual when its files were made."""
        return {}

    def translation_source(self, language: str, *, required: bool) -> Source:
        if not (required or self.is_here()):
            return Source(None)
        return Source(digests.of_values(digest_of(_some(path)) for path in self.translation_files(language)))

    @cached_property
    def _train(self) -> dict[str, Question]:
        return with_annotations(map(self.file, self.data.train))

    @cached_property
    def _test(self) -> dict[str, Question]:
        return with_annotations(map(self.file, self.data.test))

    @cached_property
    def splits(self) -> dict[str, Images]:
        test, train = _by_image(self._test.values()), _by_image(self._train.values())
        train = {image: questions for image, questions in train.items() if image not in test}
        by_id(question for images in (train, test) for questions in images.values() for question in questions)
        if unanswered := next((q for questions in train.values() for q in questions if q.gold is None), None):
            raise UserError(f"{unanswered.place} has no answer. Give it one, or add its annotations to data.train.")
        validation = {image: train.pop(image) for image in self._held_out(train)}
        if not (train and validation):
            raise UserError(
                f"{self.file(self.data.train[0])} has too few images outside the test set to train on some and hold "
                "out others. Check data.holdout and data.holdout_from, or add images."
            )
        return {TRAIN: train, VALIDATION: validation} | ({self.data.test_name: test} if test else {})

    def _held_out(self, train: Images) -> list[str]:
        """By a hash of the id, so that neither the seed nor the languages nor a file's order can change them."""
        images = set(train)
        if self.data.holdout_from:
            listed = read_questions(self.file(self.data.holdout_from))
            images &= {self._train.get(question.key, question).image for question in listed}
        drawn = sorted(images, key=lambda image: digests.of_values([image]))
        return drawn[: max(1, round(self.data.holdout * len(images)))]

    def left_out(self, split: str) -> Counter[str]:
        kept = sum(len(questions) for name in (TRAIN, VALIDATION) for questions in self.splits[name].values())
        return Counter({"questions left out for their test image": (len(self._train) - kept) * (split == TRAIN)})

    def answers(self) -> list[str]:
        if self.data.answers:
            return read_answers(self.file(self.data.answers))
        golds = (question.gold for questions in self.splits[TRAIN].values() for question in questions)
        return commonest(filter(None, golds), self.data.answer_count)

    def texts(self, language: str, split: str) -> dict[str, str]:
        """By id, for the split's questions that the language has, and maybe for others. Some may be empty."""
        is_test = split == self.data.test_name
        english, key = (self._test, "data.test") if is_test else (self._train, "data.train")
        if language == ENGLISH:
            return {key: question.text or "" for key, question in english.items()}
        path = self.translation_files(language)[is_test]
        translated = translations(path, english, key) if path else {}
        return {key: question.text or "" for key, question in translated.items()}


def _some(value: str | Path | None) -> list:
    return [value] if value else []


def _by_image(questions: Iterable[Question]) -> Images:
    images: Images = {}
    for question in questions:
        images.setdefault(str(question.image), []).append(question)
    return images


def digest_of(paths: Iterable[Path]) -> str:
    return digests.of_values(digests.remembered(path, _of_questions) for path in paths)


def _of_questions(path: Path) -> str:
    """Of what the file says, so that its format, compression and line ends make no difference."""
    return digests.of_values((q.id, q.image, q.text, q.gold, q.answer_type) for q in read_questions(path))
