"""Reads the teachers' columns of earlier releases as sources of outputs, and finishes them in their own form.

Their teacher's column is of format version 1. It has each question's answer and, in the training split, the arrays
that a student learns from. It has no `readings`, and none of BLIP's states. So BLIP's outputs there fit only a list of
the same answers.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from dkd.api import Column, EarlierOutputs, Sample, StoredColumn, digests_across_releases, open_column
from dkd.images.features import REGION_ARRAYS
from dkd.images.regions import FeatureKind
from dkd.images.released import ReleasedPhotographs
from dkd.tasks.vqa.data.columns import FREE_ANSWERS, QUESTIONS, REGIONS, TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import normalize
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN
from dkd.tasks.vqa.teachers.asking import TeacherPreprocessor, input_key
from dkd.tasks.vqa.teachers.base import MAX_LOG_ODDS, Reading, Teacher
from dkd.tasks.vqa.teachers.blip import ANSWER_SET, LOG_LIKELIHOODS, BlipTeacher
from dkd.tasks.vqa.teachers.image_text import FREE_ANSWER
from dkd.tasks.vqa.teachers.images import regions_digest
from dkd.tasks.vqa.teachers.lxmert import ANSWER_ID, LxmertTeacher
from dkd.tasks.vqa.teachers.records import english_questions

_FREE_QUESTIONS_PER_IMAGE = 16
"""Earlier releases asked for free answers to this many of an image's questions: the first with no gold answer."""

TeacherFor = Callable[[FeatureKind, Sequence[str]], Teacher]
"""Returns the recipe's teacher for a kind of features and an answer list, without loading its weights."""


def has_same_models(stored: StoredColumn, column: Column, ignored_sources: Container[str] = ()) -> bool:
    """Returns whether a stored column has the settings and sources of `column`, whatever columns it was made from."""
    stored_settings = {key: value for key, value in stored.settings.items() if not key.startswith("cache.")}
    if stored_settings != column.settings():
        return False

    def is_counted(key: str) -> bool:
        return key not in ignored_sources and not key.startswith("the part ")

    def current_digests() -> dict[str, str | None]:
        return {key: source.digest for key, source in column.sources(required=True).items() if is_counted(key)}

    stored_digests = {key: source.digest for key, source in stored.sources.items() if is_counted(key)}
    return stored_digests in digests_across_releases(current_digests)


def open_sibling(stored: StoredColumn, name: str, max_words: int | None = None) -> StoredColumn | None:
    """Returns another finished column of the same cache. Given `max_words`, it must have cut its texts to that."""
    sibling = open_column(stored.assets.parent.parent / name)
    if not sibling.is_finished or (max_words and sibling.settings["data.max_words"] != max_words):
        return None
    return sibling


def have_same_part(first: StoredColumn, second: StoredColumn, name: str) -> bool:
    """Returns whether two columns were made from the same version of the column `name`."""
    key = f"the part {name}"
    return key in first.sources and first.sources[key] == second.sources.get(key)


@dataclass
class _ReleasedColumn(EarlierOutputs):
    """A column in which a teacher answered questions about the images of its `regions`."""

    stored: StoredColumn
    corpus: Corpus
    teacher_for: TeacherFor

    @cached_property
    def teacher(self) -> Teacher:
        """The teacher as it was when the column was written."""
        needed = self.stored.needed
        answers = read_answers(needed[QUESTIONS].assets / ANSWERS_FILE) if QUESTIONS in needed else []
        return self.teacher_for(FeatureKind.read(needed[REGIONS].assets), answers)

    def image_digest(self, record: ImageRecord) -> str | None:
        """Returns the digest of what the teacher saw, or None for a photograph that may have changed since."""
        if not self.teacher.needs_photographs():
            return regions_digest(record)
        if self.corpus.data.regions:
            return None
        path = self._photographs.path_of(record)
        return self._photographs.photographs.file_digest(path) if path else None

    @cached_property
    def _photographs(self) -> ReleasedPhotographs:
        photographs = self.corpus.photographs(self.teacher.context.recipe.extractor)
        return ReleasedPhotographs(self.stored.needed[REGIONS], photographs)


@dataclass
class ReleasedReadings(_ReleasedColumn):
    """Reads a teacher's column of format version 1."""

    current_answers: Callable[[], Sequence[str]]
    """Returns the answer list of the column that is being built."""

    def keys(self, split: str) -> Iterator[list[object]]:
        teacher = self.teacher
        if isinstance(teacher, BlipTeacher) and set(teacher.context.answers) != set(self.current_answers()):
            return

        lacks_arrays = split != TRAIN and bool(teacher.read_array_names)
        for record in self.stored.records(split, REGION_ARRAYS):
            image_digest = self.image_digest(record)
            if image_digest is None or (lacks_arrays and record["image"] in self.corpus.splits[TRAIN]):
                yield []
            else:
                yield [input_key(teacher, image_digest, text) for text in english_questions(record).values()]

    def outputs(self, sample: Sample) -> list[Reading]:
        readings = []
        for position, answer in enumerate(sample.record[TEACHER_ANSWERS]):
            if answer is not None:
                arrays = {name: values[position] for name, values in sample.arrays.items()}
                read_arrays = {name: arrays[name] for name in self.teacher.read_array_names if name in arrays}
                readings.append(Reading(self._notes(answer, arrays.get("logits")), read_arrays))
        return readings

    def _notes(self, answer: str, logits: Any) -> dict[str, Any]:
        """Returns the notes of a reading with this answer. `logits` is None outside the training split."""
        teacher = self.teacher
        if isinstance(teacher, LxmertTeacher):
            return {ANSWER_ID: self._answer_ids[answer]}
        if not isinstance(teacher, BlipTeacher):
            return {FREE_ANSWER: normalize(answer) if answer in self._answer_ids else answer}

        # The answer comes first, so that it wins any tie that rounding has made.
        log_likelihoods = {answer: 0.0}
        if logits is not None:
            log_probs = torch.nn.functional.logsigmoid(torch.tensor(logits).float())
            for answer_id in (logits > -MAX_LOG_ODDS).nonzero()[0].tolist():
                log_likelihoods[teacher.context.answers[answer_id]] = log_probs[answer_id].item()
        return {ANSWER_SET: teacher.answer_set, LOG_LIKELIHOODS: log_likelihoods}

    @cached_property
    def _answer_ids(self) -> dict[str, int]:
        return {answer: answer_id for answer_id, answer in enumerate(self.teacher.context.answers)}


class ReleasedFreeAnswers(_ReleasedColumn):
    """Reads a column of free answers of format version 1. The questions to them are in two other columns."""

    def keys(self, split: str) -> Iterator[list[object]]:
        questions = open_sibling(self.stored, QUESTIONS)
        texts = open_sibling(self.stored, text_column(ENGLISH), self.corpus.data.max_words)
        if split != TRAIN or not (questions and texts and have_same_part(self.stored, questions, REGIONS)):
            return

        streams = [self.stored.records(split, REGION_ARRAYS), questions.records(split), texts.records(split)]
        for record, question_record, text_record in zip(*streams, strict=True):
            asked_texts = []
            for position, text in english_questions(text_record).items():
                if not question_record["questions"][position]["gold"]:
                    asked_texts.append(text)
            asked_texts = asked_texts[:_FREE_QUESTIONS_PER_IMAGE]

            was_asked = bool(asked_texts) and len(record[FREE_ANSWERS]) == len(asked_texts)
            image_digest = self.image_digest(record) if was_asked else None
            yield [[image_digest, text] for text in asked_texts] if image_digest else []

    def outputs(self, sample: Sample) -> list[str]:
        return sample.record[FREE_ANSWERS]


@dataclass
class ReleasedTextStates(EarlierOutputs):
    """Reads a column of text states that has today's form, and only lacks the keys."""

    stored: StoredColumn
    states_in: Callable[[Sample], Sequence[Any]]

    def keys(self, split: str) -> Iterator[list[object]]:
        if split != TRAIN:
            return
        (text_column_name,) = self.stored.needed
        for record in self.stored.records(split):
            yield [text for text in record[text_column_name] if text]

    def outputs(self, sample: Sample) -> Sequence[Any]:
        return self.states_in(sample)


class OnlyAssets(EarlierOutputs):
    """Marks a column whose samples hold nothing, but whose assets are worth taking."""

    def keys(self, split: str) -> list[list[object]]:
        return []

    def outputs(self, sample: Sample) -> list[Any]:
        return []


class ReleasedFormPreprocessor(TeacherPreprocessor):
    """Finishes or repairs a teacher's column of format version 1, whose samples must all have the same members."""

    def samples(
        self, records: Sequence[ImageRecord], outputs: Sequence[Sequence[Reading]], counts: Counter[str]
    ) -> list[Sample | None]:
        array_names = self.teacher.array_names if self.is_training else ()
        samples: list[Sample | None] = []
        for sample in filter(None, super().samples(records, outputs, counts)):
            record = {TEACHER_ANSWERS: sample.record[TEACHER_ANSWERS]}
            samples.append(replace(sample, record=record, arrays={name: sample.arrays[name] for name in array_names}))
        return samples
