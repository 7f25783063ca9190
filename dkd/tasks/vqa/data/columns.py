"""The columns of the cache that need no teacher. In each of them, a sample is one image."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from dkd.api import (
    Assets,
    Column,
    NotDownloaded,
    Preprocessor,
    Record,
    Sample,
    Source,
    SplitStats,
    UserError,
    digest,
    locked,
)
from dkd.images.features import ExtractedColumn, RegionExtractor, RegionWriter, region_stats, stored_regions
from dkd.images.model_names import is_seeded
from dkd.images.photographs import Photographs, extractor_source
from dkd.images.regions import FeatureKind, RegionSource
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data import sample
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, AnswerTargets, read_answers, write_answers
from dkd.tasks.vqa.data.questions.reader import Question
from dkd.tasks.vqa.data.records import ImageRecord, QuestionRecord
from dkd.tasks.vqa.data.weights import write_corpus_counts
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VALIDATION, VqaRecipe

# The names of columns.
REGIONS = "regions"
QUESTIONS = "questions"
FREE_ANSWERS = "free_answers"

COVERAGE = "coverage.json"
"""This asset of a `TextColumn` says how many questions its language has in each split."""
TRAINED_IMAGES = "trained_images.json"
"""This asset of the `QuestionsColumn` lists the training images, and goes into the export."""
UNANSWERED = "unanswered.json"
"""This asset of the `QuestionsColumn` lists the splits that have no gold answer. It is absent if there are none."""
TEACHER_ANSWERS = "teacher_answers"
"""This key of a record has the teacher's answer to each question, or None for a question with no English text."""

_TEACHER_LABELS_SOURCE = "the teacher's labels"
_JSON_BYTES_PER_QUESTION = 130


def text_column(language: str) -> str:
    """Returns the name of a language's column, which is also the key of its texts in a record."""
    return f"text.{language}"


def question_record(question: Question) -> QuestionRecord:
    """Returns what all languages share of a question. It has a `language` only if it has no English version."""
    record: QuestionRecord = {"id": question.id, "gold": question.gold, "answer_type": question.answer_type}
    if not question.is_english:
        record["language"] = question.language
    return record


@dataclass(frozen=True)
class _RecordwisePreprocessor(Preprocessor):
    """Turns each record into a sample by itself."""

    make_sample: Callable[[ImageRecord, Counter[str]], Sample]

    def process(self, records: Sequence[ImageRecord], counts: Counter[str]) -> list[Sample | None]:
        return [self.make_sample(record, counts) for record in records]


@dataclass
class RegionsColumn(ExtractedColumn):
    """Holds each image's region features and boxes.

    It is the first column, so it decides which images each split has. The images keep the order of their source.
    """

    name = REGIONS
    in_data_stage = True

    recipe: VqaRecipe
    corpus: Corpus

    def __post_init__(self) -> None:
        self.is_reusable = not self.recipe.data.regions  # Stored features are only copied.

    @cached_property
    def region_source(self) -> RegionSource:
        """The stored features that the recipe names, or else its photographs with their extractor."""
        data = self.recipe.data
        if data.regions:
            return stored_regions([self.corpus.file(name) for name in data.regions], data.regions_kind)
        return self.corpus.photographs(self.recipe.extractor)

    def photographs_to_extract(self) -> Photographs:
        assert isinstance(self.region_source, Photographs)
        return self.region_source

    def generate_sample(self) -> None:
        """Writes the sample corpus, if the recipe uses it. That needs no network, so any stage may do it."""
        if self.recipe.data.root is None and self.recipe.data.corpus == "sample":
            with locked(self.corpus.root, wait=True):
                sample.write(self.corpus.root)

    def settings(self) -> dict[str, Any]:
        """Returns the keys that shape the column. Some count only where they are set, so older caches stay valid."""
        data = self.recipe.data
        settings = {"task": self.recipe.task, "data.holdout": data.holdout, "data.test_name": data.test_name}
        if data.regions:
            settings["data.regions_kind"] = data.regions_kind
        if data.split_by != "image":
            settings["data.split_by"] = data.split_by
        return settings

    def format_version(self) -> int:
        return self.region_source.format_version()

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the digests of the English questions, the images and any feature extractor.

        Unless they are `required`, files that are not on this machine give an absent source, and no error.
        """
        data = self.recipe.data
        if required:
            self.generate_sample()

        sources = self.corpus.english_sources(required=required)
        if required or self.corpus.has_images():
            sources |= self._image_sources()
        else:
            sources["data.regions" if data.regions else "data.images"] = Source.absent()
        if not data.regions:
            sources["data.extractor"] = extractor_source(self.recipe.extractor, required=required)
        return sources

    def _image_sources(self) -> dict[str, Source]:
        """Returns the sources of the images.

        Where photographs in different folders share an id, the paths in the questions decide which of them is read.
        Those paths are then part of the digest.
        """
        sources = self.region_source.source()
        has_repeated_ids = (
            isinstance(self.region_source, Photographs) and self.region_source.everything().has_repeated_ids
        )
        if not has_repeated_ids:
            return sources
        if not self.corpus.is_here():  # Without the questions' paths, the digest cannot be computed.
            return dict.fromkeys(sources, Source.absent())

        image_paths = []
        for split in self.corpus.splits:
            image_paths += [(question.id, question.image) for question in _questions_in(self.corpus, split)]
        return {key: Source(digest([source.digest, *image_paths])) for key, source in sources.items()}

    def feature_kind(self, splits: Sequence[str]) -> FeatureKind:
        """Returns the kind of features that these splits' images have, and refuses a missing or damaged image."""
        first_questions = self._first_question_by_image(splits)
        kind, present_images = self.region_source.check(self.corpus.images.only(first_questions))
        self._refuse_missing_images(first_questions, present_images)
        return kind

    def check_photographs(self, *, opens_files: bool = False) -> None:
        """Refuses a missing photograph. With `opens_files`, it also refuses a photograph that cannot be decoded."""
        if self.recipe.data.regions or not self.corpus.has_images():
            return
        first_questions = self._first_question_by_image(list(self.corpus.splits))
        image_names = self.corpus.images.only(first_questions)
        present_images = {record["image"] for record in self.region_source.find(image_names)}
        self._refuse_missing_images(first_questions, present_images)
        if opens_files and isinstance(self.region_source, Photographs):
            self.region_source.refuse_broken(image_names)

    def _first_question_by_image(self, splits: Sequence[str]) -> dict[str, Question]:
        """Maps each image of these splits to its first question, whose file and line an error message can name."""
        first_questions = {}
        for split in splits:
            for image, questions in self.corpus.splits[split].items():
                first_questions[image] = questions[0]
        return first_questions

    def _refuse_missing_images(self, first_questions: dict[str, Question], present_images: set[str]) -> None:
        """Raises a `UserError` if a question is about an image that the region source lacks.

        Args:
            first_questions: The first question about each image that is needed, by the image's key.
            present_images: The keys of the images that have a photograph or stored regions.
        """
        missing_images = [image for image in first_questions if image not in present_images]
        if not missing_images:
            return

        question = first_questions[missing_images[0]]
        missing_content = self.region_source.content_name  # Such as "photograph" or "regions".
        paths = ", ".join(map(str, self.corpus.image_paths()))
        raise UserError(
            f"{question.location}: the image {question.image} has no {missing_content} in {paths} "
            f"(images without: {len(missing_images):,} of {len(first_questions):,}). Add what is missing, or remove "
            "those questions."
        )

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Checks every image, stores the features' kind and any extractor as assets, and sizes each split."""
        if self.is_reusable:
            self.trust_earlier_photographs(self.corpus.images)
        kind = self.feature_kind(list(self.corpus.splits))
        kind.write(assets[self.name])
        self.region_source.copy_extractor(assets[self.name])

        dtype = self.recipe.cache.dtype
        return {split: region_stats(kind, len(images), dtype) for split, images in self.corpus.splits.items()}

    def read(self, split: str) -> Iterator[Record]:
        return self.region_source.find(self.corpus.images.only(self.corpus.splits[split]))

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        if isinstance(self.region_source, Photographs):
            return RegionExtractor(self.region_source, device)
        return RegionWriter(self.region_source.loader(device))


@dataclass
class QuestionsColumn(Column):
    """Holds each question's id and gold answers, which all languages share. The answer list is among its assets."""

    title = "Questions and gold answers"
    unit = "images"
    routine_counts = ("questions",)
    name = QUESTIONS
    in_data_stage = True

    recipe: VqaRecipe
    corpus: Corpus
    read_free_answers: Callable[[Assets], Iterable[str]] | None = None
    """Returns the answers that the teacher wrote freely. This is set only if they join the answer list."""

    def __post_init__(self) -> None:
        self.needs = {REGIONS: (), FREE_ANSWERS: ()} if self.read_free_answers else {REGIONS: ()}

    def settings(self) -> dict[str, Any]:
        if self.corpus.data.answers:
            return {}
        return {"data.answer_count": self.corpus.data.answer_count}

    def optional_settings(self) -> set[str]:
        """Lets a stored column lack the teacher's labels as a source, if this machine cannot tell if it has any."""
        return set() if self._can_read_teacher_answer_list() else {_TEACHER_LABELS_SOURCE}

    def _can_read_teacher_answer_list(self) -> bool:
        """Returns False if the answer list may come from the teacher, and this machine lacks the teacher's files."""
        try:
            self._teacher_answer_list()
        except NotDownloaded:
            return False
        return True

    def format_version(self) -> int:
        """Returns 2 if the answer list merges spellings such as `Yes` and `yes`, which version 1 kept apart."""
        if not self.corpus.data.answers and self.corpus.has_answers_in_several_spellings():
            return 2
        return 1

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the digest of the answer list, if that comes from `data.answers` or from the teacher's head.

        A list that is built from the training answers needs no source here, since the question files are sources of the
        regions. Unless it is `required`, a list that is not on this machine gives an absent source.
        """
        answers_file = self.corpus.data.answers
        if answers_file is not None:
            if not required and not self.corpus.find(answers_file):
                return {"data.answers": Source.absent()}
            return {"data.answers": Source(digest(self.corpus.answers()))}

        try:
            teacher_answer_list = self._teacher_answer_list()
        except NotDownloaded:
            if required:
                raise
            return {_TEACHER_LABELS_SOURCE: Source.absent()}
        return {_TEACHER_LABELS_SOURCE: Source(digest(teacher_answer_list))} if teacher_answer_list else {}

    def _teacher_answer_list(self) -> list[str] | None:
        """Returns the answers of the teacher's pretrained head (its `id2label`), if they are the recipe's answer list.

        Returns None if the list comes from elsewhere, or if the teacher's configuration names no answers. Raises
        `NotDownloaded` if that configuration is needed and is not on this machine.
        """
        if self.corpus.data.answers or not self.recipe.needs_teacher:
            return None

        # A head that dkd fine-tunes, or that has random weights, is built to fit the data's own list.
        teacher = self.recipe.teacher
        has_random_weights = is_seeded(teacher.model)
        if teacher.fine_tune or has_random_weights:
            return None
        return backbones.configured_labels(teacher.model)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Writes the answer list, the training images and any splits with no answers, and sizes each split."""
        folder = assets[self.name]
        free_answers = self.read_free_answers(assets) if self.read_free_answers else ()
        write_answers(folder, self._teacher_answer_list() or self.corpus.answers(free_answers))
        (folder / TRAINED_IMAGES).write_text(json.dumps(sorted(self.corpus.splits[TRAIN])))
        write_corpus_counts(self.corpus, assets[REGIONS], folder)

        unanswered_splits = []
        for split in (TRAIN, VALIDATION):
            if not any(question.gold for question in _questions_in(self.corpus, split)):
                unanswered_splits.append(split)
        if unanswered_splits:
            (folder / UNANSWERED).write_text(json.dumps(unanswered_splits))

        stats = {}
        for split, images in self.corpus.splits.items():
            num_questions = sum(map(len, images.values()))
            stats[split] = SplitStats(
                records=len(images),
                members=1,  # A sample is one JSON file, with no arrays.
                payload_bytes=num_questions * _JSON_BYTES_PER_QUESTION,
                counts=self.corpus.count_left_out(split),
            )
        return stats

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        """Returns what stores an image's questions, each with its `targets`: its gold answers' indices and scores."""
        find_targets = AnswerTargets(read_answers(assets[self.name] / ANSWERS_FILE))

        def make_sample(record: ImageRecord, counts: Counter[str]) -> Sample:
            question_records = []
            for question in self.corpus.splits[split][record["image"]]:
                targets = find_targets(question.gold) if question.gold else []
                question_records.append(question_record(question) | {"targets": targets})

                counts["questions"] += 1
                if not question.is_english:
                    counts["questions with no English version"] += 1
                if question.gold is None:
                    counts["questions without answers"] += 1
                    continue
                # One gold answer may match several spellings in the list, so the difference can be negative.
                counts["answers outside the list"] += max(0, len(question.gold.scores) - len(targets))
                if not targets:
                    counts["questions with no answer in the list"] += 1
            return Sample({"image": record["image"], "questions": question_records})

        return _RecordwisePreprocessor(make_sample)


@dataclass
class TextColumn(Column):
    """Holds one language's text of each question, or None where it has none. The texts are not tokenized."""

    unit = "images"
    routine_counts = ("questions",)
    needs = MappingProxyType({QUESTIONS: ()})
    in_data_stage = True

    corpus: Corpus
    language: str

    def __post_init__(self) -> None:
        self.name = text_column(self.language)
        self.title = f"Questions in {self.language}"

    def settings(self) -> dict[str, Any]:
        return {"data.max_words": self.corpus.data.max_words}

    def sources(self, *, required: bool) -> dict[str, Source]:
        if self.language == ENGLISH:  # The English files are sources of the regions, which this column follows.
            return {}
        return {f"the questions in {self.language}": self.corpus.translation_source(self.language, required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Sizes each split, and writes how many of its questions have a text in this language."""
        stats = {}
        coverage = {}
        for split, images in self.corpus.splits.items():
            text_by_key = self.corpus.texts(self.language, split)
            keys = [question.key for question in _questions_in(self.corpus, split)]
            texts = [text_by_key[key] for key in keys if text_by_key.get(key)]
            coverage[split] = len(texts)
            stats[split] = SplitStats(
                records=len(images),
                members=1,  # A sample is one JSON file, with no arrays.
                payload_bytes=len(json.dumps(texts)),
                counts=self._generation_counts() if split == TRAIN else {},
            )
        (assets[self.name] / COVERAGE).write_text(json.dumps(coverage))
        return stats

    def _generation_counts(self) -> dict[str, int]:
        """Returns the counts from generating the language. They cover all splits, and `train` reports them."""
        counts = self.corpus.generation_counts(self.language)
        return {f"in making all splits, {name}": count for name, count in counts.items()}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return _RecordwisePreprocessor(self.reader(split))

    def reader(self, split: str) -> Callable[[ImageRecord, Counter[str]], Sample]:
        """Returns a function that makes an image's sample from its record. The sample's length counts its texts."""
        text_by_key = self.corpus.texts(self.language, split)
        max_words = self.corpus.data.max_words

        def make_sample(record: ImageRecord, counts: Counter[str]) -> Sample:
            texts: list[str | None] = []
            for question in record["questions"]:
                full_text = text_by_key.get(str(question["id"]))
                text = shorten(full_text, max_words) if full_text else None
                texts.append(text)
                if full_text == "":  # The question's row has an empty cell. None would mean that it has no row.
                    counts["empty questions left out"] += 1
                elif text != full_text:
                    counts["over-long questions cut"] += 1

            num_texts = len(texts) - texts.count(None)
            counts["questions"] += num_texts
            return Sample({self.name: texts}, lengths=(num_texts,))

        return make_sample


def _questions_in(corpus: Corpus, split: str) -> Iterator[Question]:
    """Yields a split's questions, image by image."""
    for questions in corpus.splits[split].values():
        yield from questions
