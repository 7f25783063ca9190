"""A column with what the teacher says, in its own words, to a sample of the training questions with no gold answer.

Those answers join the answer list, which could otherwise hold nothing that fits such a question.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Preprocessor,
    ReusingPreprocessor,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    open_column,
)
from dkd.images.features import REGION_ARRAYS
from dkd.images.model_names import is_seeded
from dkd.images.regions import FeatureKind
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.columns import FREE_ANSWERS, REGIONS
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.base import Teacher, TeacherContext
from dkd.tasks.vqa.teachers.identity import pretrained_teacher_digest, pretrained_teacher_source, select_settings
from dkd.tasks.vqa.teachers.images import ImageQuestion, TeacherImages, answer_freely
from dkd.tasks.vqa.teachers.kinds import teacher_class
from dkd.tasks.vqa.teachers.records import sample_by_hash, stats_without_arrays
from dkd.tasks.vqa.teachers.released import ReleasedFreeAnswers, has_same_models

_MAX_IMAGES = 500
_MAX_QUESTIONS_PER_IMAGE = 16


@dataclass
class FreeAnswersColumn(Column):
    """Stores a list of the teacher's free answers for each image. It is empty for an image outside the sample."""

    title = "The teacher's free answers"
    unit = "images"
    routine_counts = ("questions",)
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

    def format_version(self) -> int:
        """Returns 2, in which a hash chooses an image's questions. Version 1 took the first ones."""
        return 2

    def teacher_identity(self, device: torch.device) -> object:
        teacher = self.recipe.teacher
        model = teacher.model if is_seeded(teacher.model) else pretrained_teacher_digest(teacher, required=True)
        return ["a teacher's free answer", model, teacher.prompt, teacher.precision]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        if stored.name != self.name or stored.format_version != 1:
            return None
        if not has_same_models(stored, self, ignored_sources=["data.train"]):
            return None
        return ReleasedFreeAnswers(stored, self.corpus, lambda kind, _: self._new_teacher(kind, device))

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        return stats_without_arrays(self.corpus)

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        """Has a teacher only if there are training questions to answer, and it is of a kind that can answer freely."""
        if split != TRAIN or not self._sampled_questions or teacher_class(self.recipe.teacher.model).reads != "pixels":
            return _FreeAnswersPreprocessor()

        teacher = self._new_teacher(FeatureKind.read(assets[REGIONS]), device)
        return _FreeAnswersPreprocessor(TeacherImages(teacher, self.corpus, assets), self._sampled_questions)

    def _new_teacher(self, kind: FeatureKind, device: torch.device) -> Teacher:
        name = self.recipe.teacher.model
        return teacher_class(name)(TeacherContext(name, self.recipe, device, kind))

    def read_answers(self, assets: Assets) -> Iterator[str]:
        """Yields every answer in the finished column that is not empty."""
        for record in open_column(assets[self.name].parent).records(TRAIN):
            yield from filter(None, record[FREE_ANSWERS])

    @cached_property
    def _sampled_questions(self) -> dict[str, list[str]]:
        """The questions to ask, by image. Hashes choose both, so that an edit of the corpus changes few of them."""
        unanswered_by_image = {}
        for image, questions in self.corpus.splits[TRAIN].items():
            texts = [str(question.text) for question in questions if question.is_english and not question.gold]
            if texts:
                unanswered_by_image[image] = texts

        sampled_questions = {}
        for image in sample_by_hash(unanswered_by_image, _MAX_IMAGES):
            texts = sample_by_hash(unanswered_by_image[image], _MAX_QUESTIONS_PER_IMAGE)
            sampled_questions[image] = [shorten(text, self.recipe.data.max_words) for text in texts]
        return sampled_questions


@dataclass(frozen=True)
class _FreeAnswersPreprocessor(ReusingPreprocessor[ImageQuestion, str]):
    """Asks the teacher each image's sampled questions. Without `images`, it gives every image an empty list."""

    images: TeacherImages | None = None
    questions_by_image: Mapping[str, list[str]] = field(default_factory=dict)

    def inputs(self, records: Sequence[ImageRecord]) -> list[list[ImageQuestion]]:
        if not self.images:
            return [[] for _ in records]
        return [
            self.images.questions_about(record, self.questions_by_image.get(record["image"], [])) for record in records
        ]

    def key(self, teacher_input: ImageQuestion) -> object:
        return [teacher_input.image_digest, teacher_input.text]

    def compute(self, inputs: Sequence[ImageQuestion], counts: Counter[str]) -> list[str]:
        assert self.images
        return answer_freely(self.images.teacher, inputs)

    def samples(
        self, records: Sequence[ImageRecord], outputs: Sequence[Sequence[str]], counts: Counter[str]
    ) -> list[Sample | None]:
        counts["questions"] += sum(map(len, outputs))
        return [Sample({FREE_ANSWERS: list(answers)}) for answers in outputs]

    def outputs(self, sample: Sample) -> list[str]:
        return sample.record[FREE_ANSWERS]
