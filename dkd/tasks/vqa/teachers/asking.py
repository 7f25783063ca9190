"""Asks the teacher a split's English questions, and stores its readings so that any later cache can take them.

Besides `teacher_answers` and the arrays that a student learns from, a sample holds:

- `readings`, in its record: an entry for each question that was asked. It has the reading's `notes`, the `row` of its
  arrays or None, and the number of its rows of `states`.
- the array `states`, if the teacher keeps any: those of all the readings, end to end. Its name sorts last, so training
  never reads it from the disk.

Every split holds all of this, so that an image that moves to the training split is not read again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from dkd.api import FEW_EXAMPLES, ReusingPreprocessor, Sample
from dkd.tasks.vqa.data.columns import TEACHER_ANSWERS
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.teachers.base import Reading, Teacher
from dkd.tasks.vqa.teachers.images import ImageQuestion, TeacherImages, group_by_image
from dkd.tasks.vqa.teachers.records import AnsweredQuestion, answered_questions, english_questions

_READINGS = "readings"
_STATES = "states"

_MILLIONTHS_PER_POINT = 1_000_000
"""An answer's score, from 0 to 1, is counted in millionths, because counts must be whole numbers."""


class _AccuracyCountNames(NamedTuple):
    """Names an accuracy, and the two counts that it is kept as. The counts add up over shards."""

    accuracy: str
    right_answers: str
    """What stands in the accuracy's place where there are too few questions for a percentage."""
    millionths_earned: str
    questions_scored: str


_ACCURACY = _AccuracyCountNames("accuracy", "right answers", "millionths earned", "questions scored")
_WRONG_IMAGE_ACCURACY = _AccuracyCountNames(
    "accuracy with wrong images",
    "right answers with wrong images",
    "millionths earned with wrong images",
    "questions scored with wrong images",
)


class TeacherInput(NamedTuple):
    """A question, and the reason for asking it."""

    question: ImageQuestion
    has_wrong_image: bool
    """Whether it is asked about another image than its own. Only its answer is then needed, and no arrays are kept."""


def input_key(teacher: Teacher, image_digest: str, text: str, *, has_wrong_image: bool = False) -> list[object]:
    """Returns all that decides a reading, besides the teacher's identity."""
    return [image_digest, text, has_wrong_image, teacher.variant()]


@dataclass(frozen=True)
class TeacherPreprocessor(ReusingPreprocessor[TeacherInput, Reading]):
    """Makes the samples of one split, and counts what the teacher's answers earn.

    A record's inputs are its English questions. Outside the training split, those that have gold answers then come a
    second time, about a wrong image, to show how much the teacher uses images.
    """

    teacher: Teacher
    images: TeacherImages
    is_training: bool

    def inputs(self, records: Sequence[ImageRecord]) -> list[list[TeacherInput]]:
        wrong_images = {}
        for record in records:
            if self._control_questions(record):
                wrong_images[record["image"]] = self.images.wrong_images[record["image"]]
        wrong_records = self.images.read(wrong_images.values())

        inputs = []
        for record in records:
            questions = self.images.questions_about(record, list(english_questions(record).values()))
            record_inputs = [TeacherInput(question, has_wrong_image=False) for question in questions]
            if record["image"] in wrong_images:
                texts = [question.text for question in self._control_questions(record)]
                questions = self.images.questions_about(wrong_records[wrong_images[record["image"]]], texts)
                record_inputs += [TeacherInput(question, has_wrong_image=True) for question in questions]
            inputs.append(record_inputs)
        return inputs

    def _control_questions(self, record: ImageRecord) -> list[AnsweredQuestion]:
        """Returns the record's questions that are asked about a wrong image too."""
        return [] if self.is_training else answered_questions(record)

    def key(self, teacher_input: TeacherInput) -> object:
        question, has_wrong_image = teacher_input
        return input_key(self.teacher, question.image_digest, question.text, has_wrong_image=has_wrong_image)

    def compute(self, inputs: Sequence[TeacherInput], counts: Counter[str]) -> list[Reading]:
        readings = {}
        for batch in group_by_image(self.teacher, [teacher_input.question for teacher_input in inputs]):
            batch_readings = self.teacher.read(batch.images, batch.questions_by_image)
            for index, reading in zip(batch.indices, batch_readings, strict=True):
                readings[index] = replace(reading, arrays={}) if inputs[index].has_wrong_image else reading
        return [readings[index] for index in range(len(inputs))]

    def samples(
        self, records: Sequence[ImageRecord], outputs: Sequence[Sequence[Reading]], counts: Counter[str]
    ) -> list[Sample | None]:
        readings = self._replace_insufficient(records, list(chain.from_iterable(outputs)), counts)
        remaining_readings = iter(self.teacher.rank(readings))

        samples: list[Sample | None] = []
        for record, record_outputs in zip(records, outputs, strict=True):
            record_readings = list(islice(remaining_readings, len(record_outputs)))
            self._count(record, record_readings, counts)
            samples.append(self._build_sample(record, record_readings))
        return samples

    def _replace_insufficient(
        self, records: Sequence[ImageRecord], readings: list[Reading], counts: Counter[str]
    ) -> list[Reading]:
        """Asks again wherever a reading is too little for this list or split, as one of an earlier release may be."""
        indices = []
        for index, reading in enumerate(readings):
            if not self.teacher.can_rank(reading) or (self.is_training and not self._has_arrays(reading)):
                indices.append(index)
        if not indices:
            return readings

        inputs = list(chain.from_iterable(self.inputs(records)))
        new_readings = self.compute([inputs[index] for index in indices], counts)
        counts["questions asked again, for what an earlier release did not store"] += len(indices)
        replacements = dict(zip(indices, new_readings, strict=True))
        return [replacements.get(index, reading) for index, reading in enumerate(readings)]

    def _has_arrays(self, reading: Reading) -> bool:
        return all(name in reading.arrays for name in self.teacher.read_array_names)

    def _count(self, record: ImageRecord, readings: Sequence[Reading], counts: Counter[str]) -> None:
        """Counts what is unusual about a record's questions, and what their answers earn from today's gold answers."""
        texts = english_questions(record)
        reading_by_position = dict(zip(texts, readings[: len(texts)], strict=True))
        for position, text in texts.items():
            self.teacher.count_unusual(text, reading_by_position[position], counts)

        for question in answered_questions(record):
            self._count_score(_ACCURACY, question, reading_by_position[question.position], counts)
        for question, reading in zip(self._control_questions(record), readings[len(texts) :], strict=True):
            self._count_score(_WRONG_IMAGE_ACCURACY, question, reading, counts)

    def _count_score(
        self, names: _AccuracyCountNames, question: AnsweredQuestion, reading: Reading, counts: Counter[str]
    ) -> None:
        score = question.gold.score(self.teacher.best_answer(reading))
        counts[names.questions_scored] += 1
        counts[names.millionths_earned] += round(_MILLIONTHS_PER_POINT * score)

    def _build_sample(self, record: ImageRecord, readings: Sequence[Reading]) -> Sample:
        """Builds one image's sample. A question with no English version has None for an answer, and zeros."""
        teacher = self.teacher
        num_questions = len(record["questions"])
        answers: list[str | None] = [None] * num_questions
        arrays = {name: np.zeros((num_questions, *shape), np.float32) for name, shape in teacher.array_shapes().items()}

        entries = []
        for reading in readings:
            num_states = 0 if reading.states is None else len(reading.states)
            entries.append({"notes": reading.notes, "row": None, "states": num_states})

        # The readings about a wrong image come last, and have no row.
        for position, reading, entry in zip(english_questions(record), readings, entries, strict=False):
            answers[position] = teacher.best_answer(reading)
            if self._has_arrays(reading):
                entry["row"] = position
                for name, values in teacher.teaching_arrays(reading).items():
                    arrays[name][position] = values

        if teacher.states_width():
            states = [reading.states for reading in readings if reading.states is not None]
            arrays[_STATES] = np.concatenate([np.zeros((0, teacher.states_width()), np.float16), *states])
        return Sample({TEACHER_ANSWERS: answers, _READINGS: entries}, arrays)

    def outputs(self, sample: Sample) -> list[Reading]:
        readings = []
        first_state = 0
        for entry in sample.record[_READINGS]:
            arrays = {}
            if entry["row"] is not None:
                arrays = {name: sample.arrays[name][entry["row"]] for name in self.teacher.read_array_names}

            rows = slice(first_state, first_state + entry["states"])
            states = sample.arrays[_STATES][rows] if entry["states"] else None
            readings.append(Reading(entry["notes"], arrays, states))
            first_state = rows.stop
        return readings


def with_accuracies(counts: Mapping[str, float]) -> dict[str, float]:
    """Turns the counts of what the teacher's answers earned into percentages, or for a few into right answers."""
    summary = dict(counts)
    for names in (_ACCURACY, _WRONG_IMAGE_ACCURACY):
        if names.questions_scored not in counts:
            continue
        points = summary.pop(names.millionths_earned, 0) / _MILLIONTHS_PER_POINT
        if counts[names.questions_scored] < FEW_EXAMPLES:
            summary[names.right_answers] = int(points) if points.is_integer() else points
        else:
            summary[names.accuracy] = 100 * points / counts[names.questions_scored]
    # One number of scored questions is enough for the summary.
    summary.pop(_WRONG_IMAGE_ACCURACY.questions_scored, None)
    return summary
