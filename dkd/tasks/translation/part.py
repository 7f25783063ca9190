"""The cache's one part: sentence pairs, with the teacher's outputs for those of the training split."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dkd import hub
from dkd.locks import locked_if_writable
from dkd.recipe import SEEDED
from dkd.task import Annotator, Assets, Copier, Part, Record, Source, Splits, Survey
from dkd.tasks.translation import sample, teacher
from dkd.tasks.translation.corpus import Corpus
from dkd.tasks.translation.recipe import TranslationRecipe


@dataclass
class Pairs(Part):
    runs_teacher = True

    recipe: TranslationRecipe
    corpus: Corpus
    splits: Splits

    def files(self) -> list[tuple[str, str]]:
        data, splits = self.recipe.data, self.splits
        return [(split, side) for split in (splits.train, *splits.evaluated) for side in (data.source, data.target)]

    def models(self) -> dict[str, str]:
        names = {"teacher.model": self.recipe.teacher.model, "teacher.embedding": self.recipe.teacher.embedding}
        return {key: name for key, name in names.items() if name is not None and name != SEEDED}

    def lacks_own_corpus(self) -> bool:
        return self.recipe.data.root is None and not all(self.corpus.find(*file) for file in self.files())

    def generate_sample(self) -> None:
        """It needs no network, so whichever stage comes first may write it."""
        if self.lacks_own_corpus() and self.recipe.data.corpus == "sample":
            with locked_if_writable(self.corpus.root, wait=True):
                sample.write(self.corpus.root)

    def settings(self) -> dict[str, Any]:
        keys = ["task", "data.source", "data.target", "data.train", "data.validation", "data.test"]
        keys += ["data.max_tokens", "cache.store", "teacher.precision"]
        if self.recipe.teacher.model == SEEDED:
            keys += ["teacher.seeded.width", "teacher.seeded.layers", "teacher.seeded.words"]
        values = self.recipe.flat()
        return {key: values[key] for key in keys}

    def format_version(self) -> int:
        """In version 1 the student had the teacher's own tokenizer."""
        return 2

    def sources(self, *, required: bool) -> dict[str, Source]:
        if required:
            self.generate_sample()
        is_here = required or any(self.corpus.find(*file) for file in self.files())
        files = {".".join(file): Source(self.corpus.digest(*file) if is_here else None) for file in self.files()}
        return files | {key: hub.source(name, required=required) for key, name in self.models().items()}

    def survey(self, assets: Assets) -> dict[str, Survey]:
        evaluated = {}
        for split in self.splits.evaluated:
            sizes = [len(json.dumps(record)) for record in self.read(split)]
            evaluated[split] = Survey(len(sizes), 1, sum(sizes))
        return {self.splits.train: teacher.survey(self.recipe, self.corpus, assets[self.name])} | evaluated

    def read(self, split: str) -> Iterator[Record]:
        return self.corpus.pairs(split)

    def annotator(self, split: str, assets: Assets, device: torch.device) -> Annotator:
        return teacher.TextTeacher(self.recipe, assets[self.name], device) if split == self.splits.train else Copier()
