"""Gives a teacher the cache's images, and knows each one by what the teacher sees of it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dkd.api import Assets, UserError, open_column
from dkd.images.features import REGION_ARRAYS, read_regions
from dkd.images.photographs import Photographs
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.teachers.base import Teacher
from dkd.tasks.vqa.teachers.records import sample_by_hash

_IMAGES_PER_BATCH = 64


class ImageQuestion(NamedTuple):
    """One question to a teacher."""

    image: ImageRecord
    """The image's record, with its regions, and with a `path` if the teacher needs its photograph."""
    image_digest: str
    """A digest of what the teacher sees of the image. The image's name and its split have no part in it."""
    text: str


class ImageBatch(NamedTuple):
    """The questions about some images, as a teacher takes them."""

    images: Sequence[Any]
    """What `Teacher.encode_images` returned."""
    questions_by_image: list[list[str]]
    indices: list[int]
    """The index that each question, image by image, had before the questions were grouped."""


def group_by_image(teacher: Teacher, questions: Sequence[ImageQuestion]) -> Iterator[ImageBatch]:
    """Yields the questions in batches, for which the teacher has encoded each image once."""
    indices_by_image: dict[str, list[int]] = {}
    for index, question in enumerate(questions):
        indices_by_image.setdefault(question.image_digest, []).append(index)

    groups = list(indices_by_image.values())
    for start in range(0, len(groups), _IMAGES_PER_BATCH):
        batch_groups = groups[start : start + _IMAGES_PER_BATCH]
        images = teacher.encode_images([questions[group[0]].image for group in batch_groups])
        texts = [[questions[index].text for index in group] for group in batch_groups]
        yield ImageBatch(images, texts, [index for group in batch_groups for index in group])


def answer_freely(teacher: Teacher, questions: Sequence[ImageQuestion]) -> list[str]:
    """Returns the teacher's answer to each question, in its own words."""
    answers: dict[int, str] = {}
    for batch in group_by_image(teacher, questions):
        answers.update(zip(batch.indices, teacher.answer_freely(batch.images, batch.questions_by_image), strict=True))
    return [answers[index] for index in range(len(questions))]


def regions_digest(record: ImageRecord) -> str:
    """Returns a digest of an image's stored features and boxes."""
    digest = hashlib.sha256()
    for name in REGION_ARRAYS:
        array = record[name]
        digest.update(f"{array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


@dataclass
class TeacherImages:
    """The images of a cache that is being built, as one teacher needs them.

    A teacher that needs photographs is refused if `data.regions` is set. Its column relies on the regions' fingerprint
    to cover the photographs, which holds only where the regions are computed from the photographs.
    """

    teacher: Teacher
    corpus: Corpus
    assets: Assets

    def __post_init__(self) -> None:
        context = self.teacher.context
        if self.teacher.needs_photographs() and context.recipe.data.regions:
            raise UserError(
                f"{context.name} reads photographs, and not these regions. Set data.images, and data.regions=[]."
            )

    def questions_about(self, record: ImageRecord, texts: Sequence[str]) -> list[ImageQuestion]:
        """Pairs each text with the record's image."""
        if not texts:
            return []
        if self.teacher.needs_photographs():
            record = record | {"path": self._paths[record["image"]]}
            image_digest = self._photographs.file_digest(record["path"])
        else:
            image_digest = regions_digest(record)
        return [ImageQuestion(record, image_digest, text) for text in texts]

    def read(self, images: Iterable[str]) -> dict[str, ImageRecord]:
        """Reads the regions of these images, from any splits. The questions' column must be finished."""
        rows_by_split: dict[str, list[int]] = {}
        for image in images:
            split, row = self._locations[image]
            rows_by_split.setdefault(split, []).append(row)

        records = []
        for split, rows in rows_by_split.items():
            records += read_regions(self.assets[REGIONS].parent, split, rows)
        return {record["image"]: record for record in records}

    @cached_property
    def wrong_images(self) -> dict[str, str]:
        """Maps each image to another, with which its questions are asked to show how much the teacher uses images.

        That is the next one in the order of their keys' hashes, over all splits. So an image that is added or removed
        changes the choice for only one other, and one that moves to another split changes none.
        """
        images = sample_by_hash(self._locations, len(self._locations))
        return dict(zip(images, [*images[1:], images[0]], strict=True))

    @cached_property
    def _locations(self) -> dict[str, tuple[str, int]]:
        """The split and row of each image. The questions have the regions' order, and are far quicker to read."""
        column = open_column(self.assets[QUESTIONS].parent)
        locations = {}
        for split in column.splits:
            for row, record in enumerate(column.records(split)):
                locations[record["image"]] = (split, row)
        return locations

    @cached_property
    def _photographs(self) -> Photographs:
        return self.corpus.photographs(self.teacher.context.recipe.extractor)

    @cached_property
    def _paths(self) -> dict[str, Path]:
        images: set[str] = set()
        for split_images in self.corpus.splits.values():
            images.update(split_images)
        return self._photographs.paths(self.corpus.images.only(images))
