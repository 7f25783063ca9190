"""The teacher's column of the cache, which holds its outputs for each English question."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    Fault,
    Model,
    Preprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    UserError,
    digests_across_releases,
    load_once,
    teacher_device,
)
from dkd.images.features import REGION_ARRAYS
from dkd.images.model_names import is_seeded
from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold, stored_gold
from dkd.tasks.vqa.models.drawing import NEUTRAL_QUESTION
from dkd.tasks.vqa.models.predictor import VqaExport
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.base import Teacher, TeacherContext, TeacherOutputs
from dkd.tasks.vqa.teachers.identity import (
    pretrained_teacher_digest,
    pretrained_teacher_source,
    teacher_column_name,
    teacher_settings,
)
from dkd.tasks.vqa.teachers.kinds import teacher_class
from dkd.tasks.vqa.teachers.records import (
    answered_questions,
    check_photographs_are_available,
    photograph_paths,
    with_path,
)
from dkd.tasks.vqa.teachers.wording import describe_wording_mismatch

_IMAGES_PER_BATCH = 64
_ANSWER_BYTES = 10
"""The teacher's answer to one question takes about this many bytes of a record."""

# The check of the gold answers' wording asks some `_WORDING_QUESTIONS` questions, about at most `_WORDING_IMAGES`
# images. It asks more than `_WORDING_QUESTIONS_PER_IMAGE` about an image only where there are too few images.
_WORDING_QUESTIONS = 96
_WORDING_IMAGES = 128
_WORDING_QUESTIONS_PER_IMAGE = 4


_MILLIONTHS_PER_POINT = 1_000_000
"""An answer's score, from 0 to 1, is counted in millionths, because counts must be whole numbers."""
_MILLIONTHS_PER_PERCENT = _MILLIONTHS_PER_POINT / 100


class _AccuracyCountNames(NamedTuple):
    """Names an accuracy, and the two counts that it is kept as. The counts add up over shards."""

    accuracy: str
    millionths_earned: str
    questions_scored: str


_ACCURACY = _AccuracyCountNames("accuracy", "millionths earned", "questions scored")
_WRONG_IMAGE_ACCURACY = _AccuracyCountNames(
    "accuracy with wrong images", "millionths earned with wrong images", "questions scored with wrong images"
)


@dataclass
class TeacherColumn(Column):
    """Stores the teacher's answer to each question and, for the training split, the arrays that it teaches with."""

    needs = MappingProxyType({REGIONS: REGION_ARRAYS, QUESTIONS: (), text_column(ENGLISH): ()})
    is_reusable = True
    needs_assets_of = (REGIONS, QUESTIONS)

    recipe: VqaRecipe
    corpus: Corpus
    run_folder: Path
    """The folder of the run that fine-tunes the teacher, if the recipe does that."""

    def __post_init__(self) -> None:
        self.name = teacher_column_name(self.recipe)
        self.export_folder = VqaExport.folder_in(self.run_folder)
        self.model_name = str(self.export_folder) if self.recipe.teacher.fine_tune else self.recipe.teacher.model

    def load(self, assets: Assets, device: torch.device) -> Teacher:
        """Returns the teacher on this device. Within a cache job, it is loaded only once."""
        answers = read_answers(assets[QUESTIONS] / ANSWERS_FILE)
        context = TeacherContext(self.model_name, self.recipe, device, FeatureKind.read(assets[REGIONS]), answers)
        return load_once((self.name, device), lambda: teacher_class(self.model_name)(context))

    def settings(self) -> dict[str, Any]:
        return teacher_settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the digest of the pretrained teacher or, if the recipe fine-tunes it, of that run's export."""
        if not self.recipe.teacher.fine_tune:
            return {"teacher.model": pretrained_teacher_source(self.recipe.teacher, required=required)}

        if self.export_folder.is_dir():
            self._check_fine_tuned_from_current_weights()
        elif required:
            raise UserError(f"There is no trained teacher in {self.run_folder}. Run `dkd run RECIPE --stage teacher`.")
        return {"the trained teacher": Model(self.model_name).source(required=required)}

    def _check_fine_tuned_from_current_weights(self) -> None:
        """Refuses a fine-tuned teacher whose pretrained model has changed since. A model that is absent passes."""
        teacher = self.recipe.teacher
        if pretrained_teacher_digest(teacher, required=False) is None:
            return

        # An earlier release of dkd digested the same weights differently, and may have written the export.
        current_digests = digests_across_releases(lambda: pretrained_teacher_digest(teacher, required=False))
        if VqaExport.of(self.export_folder).started_from not in current_digests:
            raise UserError(
                f"The teacher in {self.run_folder} was trained from other weights than {teacher.model} now has. "
                "Set cache.dir and any teacher.output to new folders, and run `dkd cache RECIPE`."
            )

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Loads the teacher, has it write what a student starts from, and estimates each split's size."""
        teacher = self.load(assets, teacher_device())
        check_photographs_are_available(teacher, self.corpus)
        teacher.write_assets(assets[self.name])

        array_bytes = teacher.values_per_question() * np.dtype(self.recipe.cache.dtype).itemsize
        stats = {}
        for split, questions_by_image in self.corpus.splits.items():
            num_files = 1  # Every sample has its JSON record. A training sample also has a file for each array.
            bytes_per_question = _ANSWER_BYTES
            if split == TRAIN:
                num_files += len(teacher.array_names)
                bytes_per_question += array_bytes
            num_questions = sum(len(questions) for questions in questions_by_image.values())
            stats[split] = SplitStats(len(questions_by_image), num_files, num_questions * bytes_per_question)
        return stats

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        teacher = self.load(assets, device)
        return _TeacherPreprocessor(teacher, photograph_paths(teacher, self.corpus, split), is_training=split == TRAIN)

    def summarize(self, counts: Mapping[str, float]) -> dict[str, float]:
        """Turns the counts of what the teacher's answers earned into accuracies, in percent."""
        summary = dict(counts)
        for names in (_ACCURACY, _WRONG_IMAGE_ACCURACY):
            if names.questions_scored in counts:
                mean_millionths = summary.pop(names.millionths_earned, 0) / counts[names.questions_scored]
                summary[names.accuracy] = mean_millionths / _MILLIONTHS_PER_PERCENT
        # One number of scored questions is enough for the summary.
        summary.pop(_WRONG_IMAGE_ACCURACY.questions_scored, None)
        return summary

    def check(self, some_records: Callable[[int], list[ImageRecord]], assets: Assets, device: torch.device) -> None:
        """Tries the teacher before its long job. `some_records(n)` returns the records of up to n training images."""
        teacher = self.load(assets, device)
        teacher.check(some_records)
        if teacher.reads == "pixels" and self._checks_wording:
            self._check_wording(teacher, some_records(_WORDING_IMAGES))

    @property
    def _checks_wording(self) -> bool:
        """Whether to check the wording. That is only for a pretrained teacher that is not fine-tuned."""
        teacher = self.recipe.teacher
        return teacher.check_accuracy and not teacher.fine_tune and not is_seeded(teacher.model)

    def _check_wording(self, teacher: Teacher, records: list[ImageRecord]) -> None:
        """Refuses gold answers that are in another language or wording than the teacher's.

        The teacher answers in its own words here. Given the answer list, it could only repeat the gold wording.
        """
        records = [record for record in records if answered_questions(record)]
        if not records:
            return
        questions_per_image = max(_WORDING_QUESTIONS_PER_IMAGE, math.ceil(_WORDING_QUESTIONS / len(records)))
        paths = photograph_paths(teacher, self.corpus, TRAIN)

        answers: list[str] = []
        golds: list[Gold] = []
        for record in records:
            if len(golds) >= _WORDING_QUESTIONS:
                break
            questions = answered_questions(record)[:questions_per_image]
            images = teacher.encode_images([with_path(record, paths)])
            answers += teacher.answer_freely(images, [[question.text for question in questions]])
            golds += [question.gold for question in questions]

        mismatch = describe_wording_mismatch(answers, golds, self.corpus.training_golds())
        if mismatch:
            raise UserError(
                f"{mismatch} Write the gold answers as the teacher does, which is usually in English. Or, for a "
                "student that answers in your words, leave the teacher's answers out: set loss.pred=0, "
                "train.metric=accuracy_trained and teacher.check_accuracy=false."
            )

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """Checks the wording in a column of an earlier release, which did not check a teacher that reads pixels.

        The check uses the stored answers, which the teacher chose from the answer list.
        """
        if not self._checks_wording:
            return None

        answers = []
        golds = []
        for record in islice(stored.records(TRAIN), _WORDING_IMAGES):
            for question in answered_questions(record):
                answers.append(record[TEACHER_ANSWERS][question.position])
                golds.append(question.gold)

        mismatch = describe_wording_mismatch(answers, golds, all_golds=golds)
        if mismatch:
            return Fault(f"{mismatch} If they are as you mean them, set teacher.check_accuracy=false.")
        return None


@dataclass(frozen=True)
class _TeacherPreprocessor(Preprocessor):
    """Asks the teacher the English questions of one split, and counts what its answers earn."""

    teacher: Teacher
    photograph_paths: Mapping[str, Path]
    is_training: bool
    """Whether this is the training split, which alone stores arrays.

    In any other split, the teacher also answers each question with the next image, to show how much it uses images.
    """

    def process(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Sample | None]:
        samples: list[Sample | None] = []
        for start in range(0, len(records), _IMAGES_PER_BATCH):
            samples += self._process_batch(records[start : start + _IMAGES_PER_BATCH], counts)
        return samples

    def _process_batch(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Sample]:
        records_with_english = [record for record in records if _english_questions(record)]
        # With no English question in the batch, one record is still run, to give the arrays their shapes.
        outputs = self._ask(records_with_english or records[:1], counts)

        samples = []
        first_row = 0
        for record in records:
            rows = slice(first_row, first_row + len(_english_questions(record)))
            samples.append(self._build_sample(record, outputs, rows))
            first_row = rows.stop
        return samples

    def _ask(self, records: Sequence[ImageRecord], counts: Counter[str]) -> TeacherOutputs:
        """Returns the teacher's outputs for the records' English questions, and adds its accuracy to `counts`."""
        # The teacher needs a question for each image, so a record with no English question gets a placeholder.
        questions_by_image = [_english_questions(record) or [NEUTRAL_QUESTION] for record in records]
        images = self.teacher.encode_images([with_path(record, self.photograph_paths) for record in records])
        outputs = self.teacher.answer(images, questions_by_image, counts)
        _count_accuracy(_ACCURACY, records, outputs.answers, counts)

        # An evaluation split's questions are also asked about the next image, to show how much the teacher uses images.
        if not self.is_training and len(records) > 1 and any(map(answered_questions, records)):
            wrong_images = [*images[1:], images[0]]
            wrong_image_answers = self.teacher.answer(wrong_images, questions_by_image, Counter()).answers
            _count_accuracy(_WRONG_IMAGE_ACCURACY, records, wrong_image_answers, counts)
        return outputs

    def _build_sample(self, record: ImageRecord, outputs: TeacherOutputs, rows: slice) -> Sample:
        """Builds one image's sample from its `rows` of the outputs.

        A question with no English version has None for an answer, and zeros in the arrays.
        """
        is_english = [bool(text) for text in record[text_column(ENGLISH)]]
        english_answers = iter(outputs.answers[rows])
        answers = [next(english_answers) if has_answer else None for has_answer in is_english]

        arrays = {}
        if self.is_training:
            for name, values in outputs.arrays.items():
                arrays[name] = np.zeros((len(is_english), *values.shape[1:]), values.dtype)
                arrays[name][np.array(is_english)] = values[rows]
        return Sample({TEACHER_ANSWERS: answers}, arrays)


def _english_questions(record: ImageRecord) -> list[str]:
    return [text for text in record[text_column(ENGLISH)] if text]


def _count_accuracy(
    names: _AccuracyCountNames, records: Sequence[ImageRecord], answers: list[str], counts: Counter[str]
) -> None:
    """Adds to `counts` what the `answers` earn. They answer the records' English questions, in order.

    `names` gives the two keys of `counts` to add to: the questions scored, and their scores in whole millionths.
    """
    remaining_answers = iter(answers)
    for record in records:
        for question, text in zip(record["questions"], record[text_column(ENGLISH)], strict=True):
            if not text:
                continue
            answer = next(remaining_answers)
            gold = stored_gold(question)
            if gold is not None:
                counts[names.questions_scored] += 1
                counts[names.millionths_earned] += round(_MILLIONTHS_PER_POINT * gold.score(answer))
