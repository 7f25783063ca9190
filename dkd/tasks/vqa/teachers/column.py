"""The teacher's column of the cache: what it makes of each English question."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from dkd.config.recipe import SEEDED, is_seeded
from dkd.errors import UserError
from dkd.images.features import ARRAYS
from dkd.images.photographs import Photographs
from dkd.images.regions import FeatureKind
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.faults import Fault, StoredColumn
from dkd.sdk.models import hub
from dkd.sdk.models.exports import MODEL
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.answers import ANSWERS, read_answers
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.models.predictor import Description
from dkd.tasks.vqa.recipe import ENGLISH, TEACHER_LAYOUT, TRAIN, VqaRecipe, VqaTeacherConfig
from dkd.tasks.vqa.teachers import wording
from dkd.tasks.vqa.teachers.base import Setting, Teacher
from dkd.tasks.vqa.teachers.kinds import kind_of
from dkd.weights import placement

_TALLIES = {
    "accuracy": ("millionths earned", "questions scored"),
    "accuracy with wrong images": ("millionths earned with wrong images", "questions scored with wrong images"),
}
"""Counts are whole numbers that add up over shards, so each score is kept as two of them."""
_IMAGES_AT_A_TIME = 64
_IMAGES_TO_LOOK_AT = 128
_QUESTIONS_AN_IMAGE = 4
_FIRST_KEYS = frozenset(
    f"teacher.{section}{name}"
    for section, names in {
        "": "fine_tune seed dropout answer_embedding precision",
        "seeded.": "width heads feed_forward language_layers object_layers cross_layers pretrained_embedding",
        "train.": "steps epochs shuffle_shards lr warmup_steps schedule betas eps weight_decay clip_norm precision "
        "validate_every patience batch_size examples_per_image",
    }.items()
    for name in names.split()
)
"""The keys that name a teacher even at their defaults. Never add to them: a later key counts only where it is set."""


def column_name(recipe: VqaRecipe) -> str:
    """Each teacher has a folder of its own, so one cache can hold several."""
    names = [Path(name or "").name for name in (recipe.teacher.model, recipe.teacher.tokenizer)]
    return f"teacher-{digests.of_values([names, _settings(recipe)])[:6]}"


def base_digest(teacher: VqaTeacherConfig, *, required: bool) -> str | None:
    """Of the models that the teacher starts from."""
    names = dict.fromkeys(name for name in (teacher.model, teacher.tokenizer) if name and not is_seeded(name))
    needs_tokenizer = teacher.tokenizer or teacher.model
    found = [hub.source(str(name), required=required, tokenizer=name == needs_tokenizer).digest for name in names]
    if None in found:
        return None
    templates = [digest for name in names for digest in hub.template_digests(name)]
    return digests.of_values(found + templates)


def photographs_for(teacher: Teacher, corpus: Corpus, split: str) -> dict[str, Path]:
    """By image, if it needs them. The regions' fingerprint must cover them."""
    name, recipe = teacher.setting.name, teacher.setting.recipe
    if not teacher.needs_photographs():
        return {}
    if recipe.data.regions:
        raise UserError(f"{name} reads photographs, and not these regions. Set data.images, and data.regions=[].")
    return Photographs(corpus.file(recipe.data.images), recipe.extractor).paths(
        corpus.images.only(corpus.splits[split])
    )


def _settings(recipe: VqaRecipe) -> dict[str, Any]:
    teacher = recipe.teacher
    ignored = ["teacher.model", "teacher.tokenizer", "teacher.output", "teacher.batch_size", *TEACHER_LAYOUT]
    ignored += ["teacher.check_accuracy"]
    ignored += [] if teacher.fine_tune else ["teacher.train.", "teacher.dropout"]
    ignored += [] if teacher.model == SEEDED else ["teacher.seeded."]
    ignored += [] if teacher.fine_tune and teacher.answer_embedding else ["teacher.answer_embedding"]
    unset = recipe.keys_at_default() - _FIRST_KEYS
    values = {key: value for key, value in recipe.flat().items() if key.startswith("teacher.") and key not in unset}
    return {key: value for key, value in values.items() if not key.startswith(tuple(ignored))}


@dataclass
class TeacherColumn(Column):
    needs = MappingProxyType({REGIONS: ARRAYS, QUESTIONS: (), text_column(ENGLISH): ()})
    is_reusable = True
    needs_assets_of = (REGIONS, QUESTIONS)

    recipe: VqaRecipe
    corpus: Corpus
    run: Path
    """Where the teacher is trained, if it is."""

    def __post_init__(self) -> None:
        self.name, teacher = column_name(self.recipe), self.recipe.teacher
        self.model = str(self.run / MODEL) if teacher.fine_tune else teacher.model

    def settings(self) -> dict[str, Any]:
        return _settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        teacher = self.recipe.teacher
        base = base_digest(teacher, required=required and not teacher.fine_tune)
        if not teacher.fine_tune:
            return {"teacher.model": Source(base)}
        if not (self.run / MODEL).is_dir():
            if required:
                raise UserError(f"There is no trained teacher in {self.run}. Run `dkd run RECIPE --stage teacher`.")
        elif base and not hub.has_digest(
            Description.of(self.run / MODEL).started_from, lambda: base_digest(teacher, required=False)
        ):
            raise UserError(
                f"The teacher in {self.run} was trained from other weights than {teacher.model} now has. "
                "Set cache.dir and any teacher.output to new folders, and run `dkd cache RECIPE`."
            )
        return {"the trained teacher": hub.source(self.model, required=required)}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        teacher = self.load(assets, placement.teachers_device())
        photographs_for(teacher, self.corpus, TRAIN)  # It refuses stored regions that the teacher cannot read.
        teacher.write_assets(assets[self.name])
        each, stats = teacher.values_a_question() * np.dtype(self.recipe.cache.dtype).itemsize, {}
        for split, images in self.corpus.splits.items():
            questions, arrays = sum(map(len, images.values())), len(teacher.outputs) if split == TRAIN else 0
            stats[split] = SplitStats(len(images), 1 + arrays, questions * (10 + (each if arrays else 0)))
        return stats

    def check(self, some_records: Callable[[int], list[Record]], assets: Assets, device: torch.device) -> None:
        teacher = self.load(assets, device)
        teacher.check(some_records)
        if teacher.reads == "pixels" and self._checks_wording:
            self._refuse_other_wording(teacher, some_records(_IMAGES_TO_LOOK_AT))

    @property
    def _checks_wording(self) -> bool:
        teacher = self.recipe.teacher
        return teacher.check_accuracy and not teacher.fine_tune and not is_seeded(teacher.model)

    def _refuse_other_wording(self, teacher: Teacher, records: list[Record]) -> None:
        """The teacher answers in its own words here. From a list of the gold answers, it could only choose those."""
        answered = [(record, questions) for record in records if (questions := wording.answered_questions(record))]
        if not answered:
            return
        each = max(_QUESTIONS_AN_IMAGE, -(-wording.QUESTIONS_TO_ASK // len(answered)))
        paths = photographs_for(teacher, self.corpus, TRAIN)

        answers: list[str] = []
        golds: list[Gold] = []
        for record, questions in answered:
            if len(golds) < wording.QUESTIONS_TO_ASK:
                texts = [record[text_column(ENGLISH)][index] for index, _ in questions[:each]]
                images = teacher.see([record | {"path": paths.get(record["image"])}])
                answers += teacher.answer_freely(images, [texts])
                golds += [gold for _, gold in questions[:each]]

        gold_words = {word for gold in self.corpus.training_golds() for word in gold.scores}
        if mismatch := wording.other_wording(answers, golds, gold_words):
            raise UserError(f"{mismatch} {wording.REMEDY}")

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """A teacher that reads pixels was not checked. Its stored answers are those that it chose from the list."""
        if not self._checks_wording:
            return None
        answers = []
        golds = []
        for record in islice(stored.records(TRAIN), _IMAGES_TO_LOOK_AT):
            for index, gold in wording.answered_questions(record):
                answers.append(record[TEACHER_ANSWERS][index])
                golds.append(gold)

        if mismatch := wording.other_wording(answers, golds, {word for gold in golds for word in gold.scores}):
            return Fault(f"{mismatch} If they are as you mean them, set teacher.check_accuracy=false.")
        return None

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        teacher = self.load(assets, device)
        return _Asker(teacher, photographs_for(teacher, self.corpus, split), is_training=split == TRAIN)

    def summarize(self, counts: Mapping[str, float]) -> dict[str, float]:
        kept = dict(counts)
        for score, (earned, scored) in _TALLIES.items():
            if scored in counts:
                kept[score] = kept.pop(earned, 0) / counts[scored] / 1e4
        kept.pop(_TALLIES["accuracy with wrong images"][1], None)
        return kept

    def load(self, assets: Assets, device: torch.device) -> Teacher:
        answers, kind = read_answers(assets[QUESTIONS] / ANSWERS), FeatureKind.read(assets[REGIONS])
        setting = Setting(self.model, self.recipe, device, answers, kind)
        return placement.once((self.name, device), lambda: kind_of(self.model)(setting))


@dataclass(frozen=True)
class _Asker(Preprocessor):
    teacher: Teacher
    paths: Mapping[str, Path]
    is_training: bool
    """Only the training split has arrays. The others are also asked about wrong images."""

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        groups = (records[start : start + _IMAGES_AT_A_TIME] for start in range(0, len(records), _IMAGES_AT_A_TIME))
        return [sample for group in groups for sample in self._process(group, counts)]

    def _process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample]:
        """A question with no English version has no answer, and zeros in the arrays."""
        texts = [record[text_column(ENGLISH)] for record in records]
        shown = [record for record, own in zip(records, texts, strict=True) if any(own)] or records[:1]
        asked = [list(filter(None, record[text_column(ENGLISH)])) or ["?"] for record in shown]  # "?" gives the shapes.
        images = self.teacher.see([record | {"path": self.paths.get(record["image"])} for record in shown])
        taught = self.teacher.answer(images, asked, counts)
        _tally("accuracy", shown, taught.answers, counts)
        if not self.is_training and len(shown) > 1 and any(one["gold"] for r in shown for one in r["questions"]):
            misled = self.teacher.answer([*images[1:], images[0]], asked, Counter())
            _tally("accuracy with wrong images", shown, misled.answers, counts)

        samples, rows = [], iter(range(len(taught.answers)))
        for own in texts:
            is_english = np.array([bool(text) for text in own])
            mine = list(islice(rows, is_english.sum()))
            answers, arrays = (taught.answers[row] for row in mine), {}
            for name, values in taught.arrays.items() if self.is_training else ():
                arrays[name] = np.zeros((len(own), *values.shape[1:]), values.dtype)
                arrays[name][is_english] = values[mine]
            samples.append(Sample({TEACHER_ANSWERS: [next(answers) if text else None for text in own]}, arrays))
        return samples


def _tally(score: str, records: Sequence[Record], answers: list[str], counts: Counter[str]) -> None:
    earned, scored = _TALLIES[score]
    pairs = (pair for record in records for pair in zip(record["questions"], record[text_column(ENGLISH)], strict=True))
    for question, answer in zip((question for question, text in pairs if text), answers, strict=False):
        if question["gold"]:
            counts[scored] += 1
            counts[earned] += round(1e6 * Gold(*question["gold"]).of(answer))
