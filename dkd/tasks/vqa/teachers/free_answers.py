"""What the teacher says, in its own words, to a sample of the training questions that have no gold answer.

Those answers join the answer list, which could otherwise hold nothing that fits such a question.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from dkd.cache.format import read_manifest
from dkd.cache.reader import SplitReader
from dkd.images.features import ARRAYS
from dkd.images.regions import FeatureKind
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.columns import FREE_ANSWERS, REGIONS
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.base import Setting, Teacher
from dkd.tasks.vqa.teachers.column import base_digest, photographs_for
from dkd.tasks.vqa.teachers.kinds import kind_of

_IMAGES, _QUESTIONS_AN_IMAGE = 500, 16


@dataclass
class FreeAnswersColumn(Column):
    name = FREE_ANSWERS
    needs = MappingProxyType({REGIONS: ARRAYS})
    in_data_stage = True
    is_reusable = True
    needs_assets_of = (REGIONS,)

    recipe: VqaRecipe
    corpus: Corpus

    def settings(self) -> dict[str, Any]:
        keys = "teacher.prompt", "teacher.precision", "data.max_words"
        return {key: value for key, value in self.recipe.flat().items() if key in keys}

    def sources(self, *, required: bool) -> dict[str, Source]:
        questions = self.corpus.english_sources(required=required)["data.train"]
        return {"teacher.model": Source(base_digest(self.recipe.teacher, required=required)), "data.train": questions}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        return {split: SplitStats(len(images), 1, 0) for split, images in self.corpus.splits.items()}

    @cached_property
    def _sample(self) -> dict[str, list[str]]:
        """The questions, by image. A hash of its id chooses an image."""
        unanswered = {
            image: [str(one.text) for one in about if one.is_english and not one.gold][:_QUESTIONS_AN_IMAGE]
            for image, about in self.corpus.splits[TRAIN].items()
        }
        drawn = sorted(filter(unanswered.get, unanswered), key=lambda image: digests.of_values([image]))[:_IMAGES]
        return {image: [shorten(text, self.recipe.data.max_words) for text in unanswered[image]] for image in drawn}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        kind = kind_of(name := self.recipe.teacher.model)
        if split != TRAIN or not self._sample or kind.reads != "pixels":
            return _FreeAsker(None, {}, {})
        teacher = kind(Setting(name, self.recipe, device, kind=FeatureKind.read(assets[REGIONS])))
        return _FreeAsker(teacher, photographs_for(teacher, self.corpus, split), self._sample)

    def answers(self, assets: Assets) -> Iterator[str]:
        """From the finished column."""
        folder = assets[self.name].parent
        reader = SplitReader(folder, TRAIN, read_manifest(folder).splits[TRAIN])
        for row in range(len(reader.index)):
            yield from filter(None, reader.read([row])[0].record[FREE_ANSWERS])


@dataclass(frozen=True)
class _FreeAsker(Preprocessor):
    teacher: Teacher | None
    paths: Mapping[str, Path]
    questions: Mapping[str, list[str]]

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        samples: list[Sample | None] = []
        for record in records:
            answers = []
            if self.teacher and (asked := self.questions.get(record["image"])):
                images = self.teacher.see([record | {"path": self.paths.get(record["image"])}])
                answers = self.teacher.answer_freely(images, [asked])
                counts["questions"] += len(asked)
            samples.append(Sample({FREE_ANSWERS: answers}))
        return samples
