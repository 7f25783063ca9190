"""The columns of the cache that need no teacher. In each, a sample is one image."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from dkd.config.recipe import is_seeded
from dkd.errors import UserError
from dkd.images.features import RegionWriter, region_stats, stored_regions
from dkd.images.photographs import Photographs, extractor_source
from dkd.images.regions import FeatureKind, RegionSource
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.locks import locked_if_writable
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data import sample
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.answers import ANSWERS, Targets, read_answers, write_answers
from dkd.tasks.vqa.data.questions.reader import Question
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VALIDATION, VqaRecipe

REGIONS, QUESTIONS, FREE_ANSWERS = "regions", "questions", "free_answers"
COVERAGE = "coverage.json"
"""An asset of each language: how many questions it has in each split."""
TRAINED_IMAGES = "trained_images.json"
"""An asset of the questions, which goes into the export."""
TEACHER_ANSWERS = "teacher_answers"
"""The key in a record of the teacher's answer to each question, or of None where that has no English version."""
UNANSWERED = "unanswered.json"
"""An asset of the questions, where some split has no gold answer at all: those splits."""
_TEACHERS_LABELS = "the teacher's labels"
_JSON_BYTES_A_QUESTION = 130


def text_column(language: str) -> str:
    """Also the key of that language's texts in a record."""
    return f"text.{language}"


def describe(question: Question) -> Record:
    language = {} if question.is_english else {"language": question.language}
    return {"id": question.id, "gold": question.gold, "answer_type": question.answer_type} | language


@dataclass(frozen=True)
class _Each(Preprocessor):
    make: Callable[[Record, Counter[str]], Sample]

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [self.make(record, counts) for record in records]


@dataclass
class RegionsColumn(Column):
    """It decides which images each split has, and their order: that of their source."""

    name = REGIONS
    remedy = "Set cache.dir to a new folder beside it, and run `dkd cache RECIPE`: it reuses what the teacher has done."
    in_data_stage = True

    recipe: VqaRecipe
    corpus: Corpus

    @cached_property
    def regions(self) -> RegionSource:
        data = self.recipe.data
        if data.regions:
            return stored_regions([self.corpus.file(name) for name in data.regions], data.regions_kind)
        return Photographs(self.corpus.file(data.images), self.recipe.extractor)

    def generate_sample(self) -> None:
        """It needs no network, so whichever stage comes first may write it."""
        if self.recipe.data.root is None and self.recipe.data.corpus == "sample":
            with locked_if_writable(self.corpus.root, wait=True):
                sample.write(self.corpus.root)

    def settings(self) -> dict[str, Any]:
        data = self.recipe.data
        kind: dict[str, str] = {"data.regions_kind": data.regions_kind} if data.regions else {}
        kind |= {"data.split_by": data.split_by} if data.split_by != "image" else {}
        return {"task": self.recipe.task, "data.holdout": data.holdout, "data.test_name": data.test_name} | kind

    def format_version(self) -> int:
        return self.regions.format_version()

    def sources(self, *, required: bool) -> dict[str, Source]:
        data = self.recipe.data
        if required:
            self.generate_sample()
        sources = self.corpus.english_sources(required=required)
        if required or any(map(self.corpus.find, data.regions or [data.images])):
            sources |= self._with_folders(self.regions.source())
        else:
            sources["data.regions" if data.regions else "data.images"] = Source(None)
        if not data.regions:
            sources["data.extractor"] = extractor_source(self.recipe.extractor, required=required)
        return sources

    def _with_folders(self, sources: dict[str, Source]) -> dict[str, Source]:
        """Where photographs share an id, the folders in the questions decide which of them is read."""
        if not (isinstance(self.regions, Photographs) and self.regions.everything().has_repeated_ids):
            return sources
        if not self.corpus.is_here():
            return dict.fromkeys(sources, Source(None))
        by_image = (questions for split in self.corpus.splits.values() for questions in split.values())
        named = [(one.id, one.image) for questions in by_image for one in questions]
        return {key: Source(digests.of_values([source.digest, *named])) for key, source in sources.items()}

    def kind_for(self, splits: Sequence[str]) -> FeatureKind:
        """It refuses an image of these splits that is missing or damaged."""
        wanted = self._first_questions(splits)
        kind, found = self.regions.check(self.corpus.images.only(wanted))
        self._refuse_missing(wanted, found)
        return kind

    def check_photographs(self, *, opening: bool = False) -> None:
        """Checks that each is there, and with `opening` that it can be read."""
        if not self.recipe.data.regions and self.corpus.find(self.recipe.data.images):
            wanted = self._first_questions(list(self.corpus.splits))
            found = self.regions.find(self.corpus.images.only(wanted))
            self._refuse_missing(wanted, {record["image"] for record in found})
            if opening and isinstance(self.regions, Photographs):
                self.regions.refuse_broken(self.corpus.images.only(wanted))

    def _first_questions(self, splits: Sequence[str]) -> dict[str, Question]:
        return {image: questions[0] for split in splits for image, questions in self.corpus.splits[split].items()}

    def _refuse_missing(self, wanted: dict[str, Question], found: set[str]) -> None:
        if lacking := [question for image, question in wanted.items() if image not in found]:
            where = ", ".join(str(self.corpus.file(n)) for n in self.recipe.data.regions or [self.recipe.data.images])
            raise UserError(
                f"{lacking[0].place}: the image {lacking[0].image} has no {self.regions.lacks} in {where} (images "
                f"without: {len(lacking):,} of {len(wanted):,}). Add what is missing, or remove those questions."
            )

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        kind = self.kind_for(list(self.corpus.splits))
        kind.write(assets[self.name])
        self.regions.copy_extractor(assets[self.name])
        dtype = self.recipe.cache.dtype
        return {split: region_stats(kind, len(images), dtype) for split, images in self.corpus.splits.items()}

    def read(self, split: str) -> Iterator[Record]:
        return self.regions.find(self.corpus.images.only(self.corpus.splits[split]))

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> RegionWriter:
        return RegionWriter(self.regions.loader(device))


@dataclass
class QuestionsColumn(Column):
    """Each question's id and gold answers, which all languages share."""

    name = QUESTIONS
    in_data_stage = True

    recipe: VqaRecipe
    corpus: Corpus
    free_answers: Callable[[Assets], Iterable[str]] | None = None
    """The teacher's, where they join the answer list."""

    def __post_init__(self) -> None:
        self.needs = dict.fromkeys([REGIONS, FREE_ANSWERS] if self.free_answers else [REGIONS], ())

    def optional_settings(self) -> set[str]:
        """A machine that lacks the teacher cannot tell whether it has labels."""
        try:
            self._teachers_labels()
        except hub.NotDownloaded:
            return {_TEACHERS_LABELS}
        return set()

    def settings(self) -> dict[str, Any]:
        return {} if self.corpus.data.answers else {"data.answer_count": self.corpus.data.answer_count}

    def format_version(self) -> int:
        """Version 1 took `Yes` and `yes` for two answers."""
        return 2 if not self.corpus.data.answers and self.corpus.has_answers_in_several_spellings() else 1

    def _teachers_labels(self) -> list[str] | None:
        """A teacher that is used as it is brings the answer list, if its configuration has one."""
        teacher = self.recipe.teacher
        is_as_it_is = self.recipe.needs_teacher and not teacher.fine_tune and not is_seeded(teacher.model)
        return backbones.configured_labels(teacher.model) if is_as_it_is and not self.corpus.data.answers else None

    def sources(self, *, required: bool) -> dict[str, Source]:
        if (name := self.corpus.data.answers) is None:
            try:
                labels = self._teachers_labels()
            except hub.NotDownloaded:
                if required:
                    raise
                return {_TEACHERS_LABELS: Source(None)}
            return {_TEACHERS_LABELS: Source(digests.of_values(labels))} if labels else {}
        is_here = required or self.corpus.find(name)
        return {"data.answers": Source(digests.of_values(self.corpus.answers()) if is_here else None)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        taught = self.free_answers(assets) if self.free_answers else ()
        write_answers(assets[self.name], self._teachers_labels() or self.corpus.answers(taught))
        (assets[self.name] / TRAINED_IMAGES).write_text(json.dumps(sorted(self.corpus.splits[TRAIN])))
        splits = self.corpus.splits
        answered = {name: any(one.gold for about in splits[name].values() for one in about) for name in splits}
        if unanswered := [name for name in (TRAIN, VALIDATION) if not answered[name]]:
            (assets[self.name] / UNANSWERED).write_text(json.dumps(unanswered))
        sizes = {name: sum(map(len, splits[name].values())) * _JSON_BYTES_A_QUESTION for name in splits}
        return {name: SplitStats(len(splits[name]), 1, sizes[name], self.corpus.left_out(name)) for name in splits}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        targets = Targets(read_answers(assets[self.name] / ANSWERS))

        def make(record: Record, counts: Counter[str]) -> Sample:
            questions = []
            for question in self.corpus.splits[split][record["image"]]:
                listed = targets(question.gold) if question.gold else []
                questions.append(describe(question) | {"targets": listed})
                counts["questions"] += 1
                if not question.is_english:
                    counts["questions with no English version"] += 1
                if question.gold is None:
                    counts["questions without answers"] += 1
                else:
                    counts["answers outside the list"] += max(0, len(question.gold.scores) - len(listed))
                    counts["questions with no answer in the list"] += not listed
            return Sample({"image": record["image"], "questions": questions})

        return _Each(make)


@dataclass
class TextColumn(Column):
    """A language's version of each question, or None. Students tokenize it themselves."""

    needs = MappingProxyType({QUESTIONS: ()})
    in_data_stage = True
    remedy = "Delete that one folder, and run `dkd cache RECIPE`: the teacher's work is kept."

    corpus: Corpus
    language: str

    def __post_init__(self) -> None:
        self.name = text_column(self.language)

    def settings(self) -> dict[str, Any]:
        return {"data.max_words": self.corpus.data.max_words}

    def sources(self, *, required: bool) -> dict[str, Source]:
        if self.language == ENGLISH:
            return {}
        return {f"the questions in {self.language}": self.corpus.translation_source(self.language, required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        stats, coverage = {}, {}
        for split, images in self.corpus.splits.items():
            texts = self.corpus.texts(self.language, split)
            found = [text for questions in images.values() for q in questions if (text := texts.get(q.key))]
            made = {f"in making all splits, {what}": n for what, n in self.corpus.counts(self.language).items()}
            stats[split] = SplitStats(len(images), 1, len(json.dumps(found)), made if split == TRAIN else {})
            coverage[split] = len(found)
        (assets[self.name] / COVERAGE).write_text(json.dumps(coverage))
        return stats

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return _Each(self.reader(split))

    def reader(self, split: str) -> Callable[[Record, Counter[str]], Sample]:
        texts, max_words = self.corpus.texts(self.language, split), self.corpus.data.max_words

        def make(record: Record, counts: Counter[str]) -> Sample:
            whole = [texts.get(str(question["id"])) for question in record["questions"]]
            kept = [shorten(text, max_words) if text else None for text in whole]
            counts["questions"] += (found := len(kept) - kept.count(None))
            counts["empty questions left out"] += whole.count("")
            counts["over-long questions cut"] += sum(bool(a) and a != b for a, b in zip(whole, kept, strict=True))
            return Sample({self.name: kept}, lengths=(found,))

        return make
