"""Prepares the cache's records for a teacher: finds their photographs, and picks their answered questions."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dkd.api import SplitStats, UserError
from dkd.images.photographs import Photographs
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold, stored_gold
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN
from dkd.tasks.vqa.teachers.base import Teacher


class AnsweredQuestion(NamedTuple):
    """A question that a teacher can be scored on, since it has an English text and gold answers."""

    position: int
    """The question's index among its image's questions."""
    text: str
    gold: Gold


def answered_questions(record: ImageRecord) -> list[AnsweredQuestion]:
    """Returns the record's questions that have an English text and gold answers."""
    questions = []
    for position, text in enumerate(record[text_column(ENGLISH)]):
        gold = stored_gold(record["questions"][position])
        if text and gold is not None:
            questions.append(AnsweredQuestion(position, text, gold))
    return questions


def photograph_paths(teacher: Teacher, corpus: Corpus, split: str) -> dict[str, Path]:
    """Returns the path of each of a split's photographs, by image, or {} if the teacher does not need them.

    A teacher that needs photographs is refused if `data.regions` is set. Its column relies on the regions' fingerprint
    to cover the photographs, which holds only where the regions are computed from the photographs.
    """
    if not teacher.needs_photographs():
        return {}

    recipe = teacher.context.recipe
    if recipe.data.regions:
        raise UserError(
            f"{teacher.context.name} reads photographs, and not these regions. Set data.images, and data.regions=[]."
        )
    photographs = Photographs(corpus.file(recipe.data.images), recipe.extractor)
    return photographs.paths(corpus.images.only(corpus.splits[split]))


def check_photographs_are_available(teacher: Teacher, corpus: Corpus) -> None:
    """Refuses a teacher that needs photographs, if the recipe has stored regions or their folder is missing."""
    photograph_paths(teacher, corpus, TRAIN)


def with_path(record: ImageRecord, paths: Mapping[str, Path]) -> ImageRecord:
    """Returns a copy of the record with the `path` of its photograph, or with None if `paths` has none."""
    return record | {"path": paths.get(record["image"])}


def stats_without_arrays(corpus: Corpus) -> dict[str, SplitStats]:
    """Returns each split's stats for a column that stores only a small record for each image."""
    return {split: SplitStats(len(images), members=1, payload_bytes=0) for split, images in corpus.splits.items()}
