"""The answer list of a corpus that has no gold answers: what the teacher says to a sample of the questions."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dkd.distributed.workers import Work, Worker, Workers
from dkd.errors import UserError
from dkd.io import digests
from dkd.tasks.vqa.data.generated import GeneratedCorpus
from dkd.tasks.vqa.data.images.photographs import Photographs
from dkd.tasks.vqa.recipe import TRAIN, VqaRecipe
from dkd.tasks.vqa.standalone.model import shorten
from dkd.tasks.vqa.teachers.base import Setting
from dkd.tasks.vqa.teachers.column import base_digest
from dkd.tasks.vqa.teachers.kinds import kind_of

_IMAGES, _QUESTIONS_AN_IMAGE, _IMAGES_AT_A_TIME = 500, 16, 8


@dataclass
class TeachersAnswers:
    recipe: VqaRecipe
    corpus: GeneratedCorpus

    def _is_possible(self) -> bool:
        recipe = self.recipe
        return recipe.has_pseudo_labels and not (recipe.data.answers or recipe.teacher.fine_tune)

    def is_needed(self) -> bool:
        return self._is_possible() and not self.corpus.has_training_answers()

    def written(self) -> Path | None:
        return path if self._is_possible() and self.corpus.is_here() and (path := self._path()).exists() else None

    def _path(self) -> Path:
        teacher, data = self.recipe.teacher, self.recipe.data
        questions = [source.digest for source in self.corpus.english_sources(required=False).values()]
        inputs = [base_digest(teacher, required=False), teacher.prompt, questions, data.holdout, data.answer_count]
        return self.corpus.home / f"answers.{digests.of_values(inputs)[:12]}.json"

    def generate(self, workers: Workers) -> None:
        if not workers.ranks.on_main(lambda: self.is_needed() and not self.written() and self._can_write()):
            return
        with workers.ranks.together():
            path, items = self._path(), self._sample()
        work = Work("answer list", "images", path.name, _IMAGES_AT_A_TIME, self._start)
        each = workers.map(work, items, self.corpus.home / "pieces", Counter())
        times, least = (
            Counter(answer for answers in each for answer in answers if answer),
            self.recipe.data.answer_count,
        )
        if not (listed := [answer for answer, count in times.most_common() if count >= least]):
            raise UserError(f"The teacher gave no answer {least} times. Lower data.answer_count, or set data.answers.")
        workers.once(path, lambda scratch: scratch.write_text(json.dumps(listed)))

    def _can_write(self) -> bool:
        return kind_of(self.recipe.teacher.model).reads == "pixels"

    def _sample(self) -> list[tuple[str, list[str]]]:
        """Photographs with their English questions. A hash of the id chooses them."""
        data, train = self.recipe.data, self.corpus.splits[TRAIN]
        paths = Photographs(self.corpus.file(data.images), self.recipe.extractor).paths(self.corpus.images.only(train))
        asked = {
            image: [shorten(str(one.text), data.max_words) for one in train[image] if one.is_english] for image in paths
        }
        drawn = sorted(filter(asked.get, asked), key=lambda image: digests.of_values([image]))[:_IMAGES]
        return [(str(paths[image]), asked[image][:_QUESTIONS_AN_IMAGE]) for image in drawn]

    def _start(self, device: torch.device) -> Worker:
        teacher = kind_of(self.recipe.teacher.model)(Setting(self.recipe.teacher.model, self.recipe, device))

        def work(items: Sequence[Any], counts: Counter[str]) -> list[list[str]]:
            return [teacher.answer_freely(teacher.see([{"path": Path(path)}]), [asked]) for path, asked in items]

        return work
