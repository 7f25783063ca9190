"""The teacher's row in the table that ends a run. The teacher answers the English questions, which is what it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dkd.api import Assets, Fields, ScoredTeacher, Source
from dkd.images.model_names import is_seeded
from dkd.tasks.vqa.data.batch import examples_of
from dkd.tasks.vqa.data.columns import REGIONS, TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.predictions import Prediction, build_prediction
from dkd.tasks.vqa.models.shipped import LazyExtractor
from dkd.tasks.vqa.recipe import ENGLISH
from dkd.tasks.vqa.teachers.blip import BlipTeacher
from dkd.tasks.vqa.teachers.column import TeacherColumn
from dkd.tasks.vqa.teachers.images import TeacherImages, regions_digest
from dkd.tasks.vqa.teachers.kinds import teacher_class
from dkd.tasks.vqa.teachers.predictor import TeacherPredictor


@dataclass
class VqaScoredTeacher(ScoredTeacher):
    """Takes the answers that the teacher's column has, unless they are a BLIP's.

    BLIP chose those from the run's answer list, which a user of BLIP does not have. So it answers again in its own
    words, from the image states that the cache has.
    """

    column: TeacherColumn

    def __post_init__(self) -> None:
        teacher = self.column.recipe.teacher
        self.name = f"{Path(teacher.model).name}, fine-tuned" if teacher.fine_tune else teacher.model

    def settings(self) -> dict[str, Any]:
        settings = self.column.settings()
        if is_seeded(self.column.model_name):  # The teachers with random weights have no files to tell them apart.
            settings["teacher.model"] = self.column.model_name
        return settings

    def sources(self, *, required: bool) -> dict[str, Source]:
        return self.column.sources(required=required)

    def fields(self, split: str) -> Fields:
        return {**self.column.needs, self.column.name: ()}

    def separate(self, record: ImageRecord) -> list[ImageRecord]:
        """Returns a record of the image for each question that has an English text."""
        question_fields = ["questions", text_column(ENGLISH), TEACHER_ANSWERS]
        records = []
        for example in examples_of(record, [ENGLISH]):
            index = example.question_index
            records.append(record | {name: [record[name][index]] for name in question_fields})
        return records or [record]

    def combine(self, predictions: Sequence[Prediction]) -> Prediction:
        return {ENGLISH: [answer for prediction in predictions for answer in prediction[ENGLISH]]}

    def key(self, record: ImageRecord) -> object:
        question_ids = [question["id"] for question in record["questions"]]
        stored_answers = record[TEACHER_ANSWERS] if self._column_has_own_answers else None
        return [regions_digest(record), question_ids, record[text_column(ENGLISH)], stored_answers]

    def stored_prediction(self, record: ImageRecord) -> Prediction | None:
        if not self._column_has_own_answers:
            return None
        examples = examples_of(record, [ENGLISH])
        answers = [record[TEACHER_ANSWERS][example.question_index] for example in examples]
        return build_prediction(record, examples, answers)

    def load(self, assets: Assets, device: torch.device) -> TeacherPredictor:
        teacher = self.column.load(assets, device)
        region_extractor = LazyExtractor.saved_in(assets[REGIONS], device) if teacher.reads == "regions" else None
        return TeacherPredictor(TeacherImages(teacher, self.column.corpus, assets), [ENGLISH], region_extractor)

    @cached_property
    def _column_has_own_answers(self) -> bool:
        return teacher_class(self.column.model_name) is not BlipTeacher
