"""Runs a teacher, or any stock model of a teacher's kind, as its own users would: in its own words or its own list."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from dkd.api import DTYPES, ModelInfo, UserError
from dkd.images.model_names import is_seeded
from dkd.tasks.vqa.data.batch import examples_of
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.data.spec import VqaData
from dkd.tasks.vqa.metrics.predictions import Prediction, build_prediction
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.shipped import LazyExtractor, describe_parts, encode_stand_ins, questions_to_time
from dkd.tasks.vqa.recipe import VALIDATION
from dkd.tasks.vqa.teachers.base import TeacherContext
from dkd.tasks.vqa.teachers.blip import BlipTeacher
from dkd.tasks.vqa.teachers.images import TeacherImages, answer_freely
from dkd.tasks.vqa.teachers.kinds import find_teacher_class
from dkd.tasks.vqa.teachers.lxmert import LxmertTeacher


@dataclass
class TeacherPredictor:
    """Gives a teacher's answers in the form of a student's, and times it on the same work."""

    images: TeacherImages
    languages: Sequence[str]
    region_extractor: LazyExtractor | None = None
    """The model that computes the regions, for a teacher that reads those. Any other has its own image encoder."""

    def __post_init__(self) -> None:
        self.teacher = self.images.teacher

    def predict(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Prediction]:
        """Answers each record's questions in each of the `languages`, from its stored regions where those will do."""
        examples_by_image = [examples_of(record, self.languages) for record in records]
        texts_by_image = []
        for image_examples in examples_by_image:
            texts_by_image.append([example.text for example in image_examples])
        answers = iter(self._answer(records, texts_by_image))

        predictions = []
        for record, image_examples in zip(records, examples_by_image, strict=True):
            predictions.append(build_prediction(record, image_examples, islice(answers, len(image_examples))))
        return predictions

    def infer(self, records: Sequence[ImageRecord]) -> None:
        """Does the work that is timed: it encodes each photograph anew, and answers each question once."""
        if self.region_extractor:
            encode_stand_ins(self.region_extractor.extractor, records)
        elif isinstance(self.teacher, BlipTeacher) and not self.teacher.needs_photographs():
            encode_stand_ins(self.teacher.extractor, records)
        self._answer(records, [questions_to_time(record, self.languages) for record in records])

    @property
    def info(self) -> ModelInfo:
        """The size of the teacher, together with whatever computes its regions."""
        context = self.teacher.context
        parts = [self.teacher.model]
        num_bytes = None if is_seeded(context.name) else ModelInfo.bytes_on_disk(context.name)
        if self.region_extractor:
            parts.append(self.region_extractor.extractor.model)
            if num_bytes is not None:
                num_bytes += ModelInfo.bytes_on_disk(self.region_extractor.name) or 0

        reads_photographs = self.teacher.reads == "pixels" or self.region_extractor is not None
        dtype = DTYPES[context.recipe.teacher.precision]
        return describe_parts(parts, num_bytes, dtype, reads_photographs=reads_photographs)

    def _answer(self, records: Sequence[ImageRecord], texts_by_image: list[list[str]]) -> list[str]:
        questions = []
        for record, texts in zip(records, texts_by_image, strict=True):
            questions += self.images.questions_about(record, texts)
        return answer_freely(self.teacher, questions)


def load_stock_model(name: str, data: VqaData, device: torch.device) -> TeacherPredictor:
    """Loads a stock BLIP, LXMERT or image-text-to-text model, to be asked in every language that the recipe scores."""
    teacher_type = find_teacher_class(name)
    if teacher_type is None:
        raise UserError(
            f"{name} is a {backbones.model_type(name)}, which cannot answer questions about images here. Give a VQA "
            "export, a BLIP, an LXMERT or an image-text-to-text model."
        )

    recipe = data.recipe
    changes: dict[str, object] = {"model": name, "fine_tune": False}
    if name != recipe.teacher.model:
        changes["tokenizer"] = None
    recipe = recipe.model_copy(update={"teacher": recipe.teacher.model_copy(update=changes)})

    answers = _head_answers(name, data) if teacher_type is LxmertTeacher else []
    feature_kind = data.regions_column.feature_kind([VALIDATION])
    teacher = teacher_type(TeacherContext(name, recipe, device, feature_kind, answers))
    images = TeacherImages(teacher, data.corpus, assets={})
    _ = teacher.model  # A model that cannot be loaded is refused before any image is read.

    region_extractor = None
    if isinstance(teacher, LxmertTeacher):
        teacher.check_fits_data()
        if not recipe.data.regions:
            region_extractor = LazyExtractor(recipe.extractor, device)
    return TeacherPredictor(images, recipe.data.scored, region_extractor)


def _head_answers(name: str, data: VqaData) -> list[str]:
    """Returns the answers of an LXMERT's head: those that it names itself, or else those of `data.answers`."""
    answers = backbones.checkpoint_answers(name)
    if answers is not None:
        return answers
    if data.recipe.data.answers:
        return data.corpus.answers()
    raise UserError(f"{name} does not say which answers its head gives. Use a recipe whose data.answers is its list.")
