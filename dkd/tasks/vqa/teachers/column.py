"""The teacher's column of the cache, which holds its outputs for each English question."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Fault,
    Model,
    Preprocessor,
    Source,
    SplitStats,
    StoredColumn,
    UserError,
    digests_across_releases,
    load_once,
    open_column,
    teacher_device,
)
from dkd.images.features import REGION_ARRAYS
from dkd.images.model_names import is_seeded
from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models.predictor import VqaExport
from dkd.tasks.vqa.recipe import ENGLISH, TRAIN, VqaRecipe
from dkd.tasks.vqa.teachers.asking import TeacherPreprocessor, with_accuracies
from dkd.tasks.vqa.teachers.base import Teacher, TeacherContext
from dkd.tasks.vqa.teachers.checks import CHECKS_FILE, WORDING_IMAGES, Checks, run_checks
from dkd.tasks.vqa.teachers.identity import (
    pretrained_teacher_digest,
    pretrained_teacher_source,
    teacher_column_name,
    teacher_settings,
)
from dkd.tasks.vqa.teachers.images import TeacherImages
from dkd.tasks.vqa.teachers.kinds import teacher_class
from dkd.tasks.vqa.teachers.records import answered_questions
from dkd.tasks.vqa.teachers.released import ReleasedFormPreprocessor, ReleasedReadings, has_same_models
from dkd.tasks.vqa.teachers.wording import describe_wording_mismatch

# These two estimate a sample's size.
_JSON_BYTES_PER_QUESTION = 400
_STATES_PER_QUESTION = 14


@dataclass
class TeacherColumn(Column):
    """Stores the teacher's answer to each question, and the arrays that it teaches with. `asking.py` has the form."""

    title = "The teacher's answers"
    unit = "images"
    routine_counts = ("questions",)
    needs = MappingProxyType({REGIONS: REGION_ARRAYS, QUESTIONS: (), text_column(ENGLISH): ()})
    is_reusable = True
    needs_assets_of = (REGIONS, QUESTIONS)

    recipe: VqaRecipe
    corpus: Corpus
    run_folder: Path
    """The folder of the run that fine-tunes the teacher, if the recipe does that."""

    def __post_init__(self) -> None:
        self.name = teacher_column_name(self.recipe)
        self.export_folder = VqaExport.folder_in(self.run_folder)
        self.model_name = str(self.export_folder) if self.recipe.teacher.fine_tune else self.recipe.teacher.model
        self._answers: Sequence[str] = ()
        """The answer list of the cache that is being built, from `scan` on."""

    def load(self, assets: Assets, device: torch.device) -> Teacher:
        """Returns the teacher on this device, with its weights loaded."""
        teacher = self._teacher(assets, device)
        _ = teacher.model
        return teacher

    def _teacher(self, assets: Assets, device: torch.device) -> Teacher:
        """Returns the teacher, which loads its weights when it needs them. A cache job makes only one."""
        kind = FeatureKind.read(assets[REGIONS])
        answers = read_answers(assets[QUESTIONS] / ANSWERS_FILE)
        return load_once((self.name, device), lambda: self._new_teacher(kind, answers, device))

    def _new_teacher(self, kind: FeatureKind, answers: Sequence[str], device: torch.device) -> Teacher:
        return teacher_class(self.model_name)(TeacherContext(self.model_name, self.recipe, device, kind, answers))

    def format_version(self) -> int:
        return 2

    def teacher_identity(self, device: torch.device) -> object:
        (source,) = self.sources(required=True).values()
        # The teachers with random weights have no files, and so the same digest.
        random_name = self.model_name if is_seeded(self.model_name) else None
        return ["a teacher's reading of a question", self.settings(), source.digest, random_name]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        has_fitting_name = (
            stored.name == self.name if is_seeded(self.model_name) else stored.name.startswith("teacher-")
        )
        if not (has_fitting_name and stored.format_version == 1 and has_same_models(stored, self)):
            return None
        teacher_for = partial(self._new_teacher, device=device)
        return ReleasedReadings(stored, self.corpus, teacher_for, current_answers=lambda: self._answers)

    def settings(self) -> dict[str, Any]:
        return teacher_settings(self.recipe)

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the digest of the pretrained teacher or, if the recipe fine-tunes it, of that run's export."""
        if not self.recipe.teacher.fine_tune:
            return {"teacher.model": pretrained_teacher_source(self.recipe.teacher, required=required)}

        if self.export_folder.is_dir():
            self._check_fine_tuned_from_current_weights()
        elif required:
            raise UserError(f"There is no trained teacher in {self.run_folder}. Run `dkd run RECIPE --stage teacher`.")
        return {"the trained teacher": Model(self.model_name).source(required=required)}

    def _check_fine_tuned_from_current_weights(self) -> None:
        """Refuses a fine-tuned teacher whose pretrained model has changed since. A model that is absent passes."""
        teacher = self.recipe.teacher
        if pretrained_teacher_digest(teacher, required=False) is None:
            return

        # An earlier release of dkd digested the same weights differently, and may have written the export.
        current_digests = digests_across_releases(lambda: pretrained_teacher_digest(teacher, required=False))
        if VqaExport.of(self.export_folder).started_from not in current_digests:
            raise UserError(
                f"The teacher in {self.run_folder} was trained from other weights than {teacher.model} now has. "
                "Set cache.dir and any teacher.output to new folders, and run `dkd cache RECIPE`."
            )

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        """Has the teacher write what a student starts from, and estimates each split's size."""
        teacher = self._teacher(assets, teacher_device())
        TeacherImages(teacher, self.corpus, assets)  # This refuses a teacher whose photographs the recipe lacks.
        teacher.write_assets(assets[self.name])
        self._answers = teacher.context.answers

        # A job that finishes or repairs the column makes no checks, and must not lose what they found.
        own_assets = assets[REGIONS].parent.parent / self.name / assets[REGIONS].name
        with suppress(OSError, UserError):
            Checks.read(own_assets / CHECKS_FILE).write(assets[self.name] / CHECKS_FILE)

        shapes = teacher.array_shapes()
        num_values = sum(map(math.prod, shapes.values())) + _STATES_PER_QUESTION * teacher.states_width()
        bytes_per_question = num_values * np.dtype(self.recipe.cache.dtype).itemsize + _JSON_BYTES_PER_QUESTION
        # A sample's files are its JSON record, its arrays and any states.
        num_files = 1 + len(shapes) + bool(teacher.states_width())

        stats = {}
        for split, questions_by_image in self.corpus.splits.items():
            num_questions = sum(len(questions) for questions in questions_by_image.values())
            stats[split] = SplitStats(len(questions_by_image), num_files, num_questions * bytes_per_question)
        return stats

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        teacher = self._teacher(assets, device)
        is_released = open_column(assets[self.name].parent).format_version == 1
        preprocessor_class = ReleasedFormPreprocessor if is_released else TeacherPreprocessor
        return preprocessor_class(teacher, TeacherImages(teacher, self.corpus, assets), is_training=split == TRAIN)

    def summarize(self, counts: Mapping[str, float]) -> dict[str, float]:
        return with_accuracies(counts)

    def check(self, some_records: Callable[[int], list[ImageRecord]], assets: Assets, device: torch.device) -> None:
        """Tries the teacher before its long job. `some_records(n)` returns the records of up to n training images."""
        if not self._is_checked:
            return
        images = TeacherImages(self._teacher(assets, device), self.corpus, assets)
        earlier_checks = Checks.gather([assets[self.name], *(column.assets for column in self.earlier_columns)])
        run_checks(images, some_records, earlier_checks).write(assets[self.name] / CHECKS_FILE)

    @property
    def _is_checked(self) -> bool:
        """Whether to check the teacher's answers. That is only for a pretrained teacher that is not fine-tuned."""
        teacher = self.recipe.teacher
        return teacher.check_accuracy and not teacher.fine_tune and not is_seeded(teacher.model)

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """Checks the wording in a column of an earlier release, which did not check a teacher that reads pixels.

        The check uses the stored answers, which the teacher chose from the answer list.
        """
        if not self._is_checked:
            return None

        answers = []
        golds = []
        for record in islice(stored.records(TRAIN), WORDING_IMAGES):
            for question in answered_questions(record):
                answers.append(record[TEACHER_ANSWERS][question.position])
                golds.append(question.gold)

        mismatch = describe_wording_mismatch(answers, golds, all_golds=golds)
        if mismatch:
            return Fault(f"{mismatch} If they are as you mean them, set teacher.check_accuracy=false.")
        return None
