"""A column with what the teacher says, in its own words, to a sample of the training questions with no gold answer.

Those answers join the answer list, which could otherwise hold nothing that fits such a question.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from dkd.api import Assets, Column, Preprocessor, Sample, Source, SplitStats, digest, open_column
from dkd.images.features import REGION_ARRAYS
from dkd.images.regions import FeatureKind
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.columns import FREE_ANSWERS, REGIONS
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.base import Teacher, TeacherContext
from dkd.tasks.vqa.teachers.identity import pretrained_teacher_source, select_settings
from dkd.tasks.vqa.teachers.kinds import teacher_class
from dkd.tasks.vqa.teachers.records import photograph_paths, stats_without_arrays, with_path

_MAX_IMAGES = 500
_MAX_QUESTIONS_PER_IMAGE = 16


@dataclass
class FreeAnswersColumn(Column):
    """Stores a list of the teacher's free answers for each image. It is empty for an image outside the sample."""

    name = FREE_ANSWERS
    needs = MappingProxyType({REGIONS: REGION_ARRAYS})
    in_data_stage = True
    is_reusable = True
    needs_assets_of = (REGIONS,)

    recipe: VqaRecipe
    corpus: Corpus

    def settings(self) -> dict[str, Any]:
        return select_settings(self.recipe, ("teacher.prompt", "teacher.precision", "data.max_words"))

    def sources(self, *, required: bool) -> dict[str, Source]:
        questions_source = self.corpus.english_sources(required=required)["data.train"]
        teacher_source = pretrained_teacher_source(self.recipe.teacher, required=required)
        return {"teacher.model": teacher_source, "data.train": questions_source}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        return stats_without_arrays(self.corpus)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        """Loads the teacher only if it has training questions to answer, and is of a kind that can answer freely."""
        name = self.recipe.teacher.model
        teacher_type = teacher_class(name)
        if split != TRAIN or not self._sampled_questions or teacher_type.reads != "pixels":
            return _FreeAnswersPreprocessor()

        teacher = teacher_type(TeacherContext(name, self.recipe, device, FeatureKind.read(assets[REGIONS])))
        return _FreeAnswersPreprocessor(teacher, photograph_paths(teacher, self.corpus, split), self._sampled_questions)

    def read_answers(self, assets: Assets) -> Iterator[str]:
        """Yields every answer in the finished column that is not empty."""
        for record in open_column(assets[self.name].parent).records(TRAIN):
            yield from filter(None, record[FREE_ANSWERS])

    @cached_property
    def _sampled_questions(self) -> dict[str, list[str]]:
        """The questions to ask, by image. A hash of the images' keys chooses the images."""
        unanswered_by_image = {}
        for image, questions in self.corpus.splits[TRAIN].items():
            texts = [str(question.text) for question in questions if question.is_english and not question.gold]
            if texts:
                unanswered_by_image[image] = texts[:_MAX_QUESTIONS_PER_IMAGE]

        sampled_questions = {}
        for image in sorted(unanswered_by_image, key=lambda image: digest([image]))[:_MAX_IMAGES]:
            sampled_questions[image] = [
                shorten(text, self.recipe.data.max_words) for text in unanswered_by_image[image]
            ]
        return sampled_questions


@dataclass(frozen=True)
class _FreeAnswersPreprocessor(Preprocessor):
    """Asks the teacher each image's sampled questions. Without a teacher, it gives every image an empty list."""

    teacher: Teacher | None = None
    photograph_paths: Mapping[str, Path] = field(default_factory=dict)
    questions_by_image: Mapping[str, list[str]] = field(default_factory=dict)

    def process(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Sample | None]:
        samples: list[Sample | None] = []
        for record in records:
            questions = self.questions_by_image.get(record["image"])
            answers = []
            if self.teacher and questions:
                images = self.teacher.encode_images([with_path(record, self.photograph_paths)])
                answers = self.teacher.answer_freely(images, [questions])
                counts["questions"] += len(questions)
            samples.append(Sample({FREE_ANSWERS: answers}))
        return samples
