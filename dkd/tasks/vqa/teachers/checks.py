"""Tries a pretrained teacher before its long job, without asking what an earlier version of the cache has asked."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from dkd.api import JsonDocument, UserError, digest
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.recipe import TRAIN
from dkd.tasks.vqa.teachers.images import ImageQuestion, TeacherImages, answer_freely
from dkd.tasks.vqa.teachers.records import sample_by_hash
from dkd.tasks.vqa.teachers.wording import describe_wording_mismatch

CHECKS_FILE = "checks.json"

# The check of the gold answers' wording asks some `_WORDING_QUESTIONS` questions, about at most `WORDING_IMAGES`
# images. It asks more than `_WORDING_QUESTIONS_PER_IMAGE` about an image only where there are too few images.
WORDING_IMAGES = 128
_WORDING_QUESTIONS = 96
_WORDING_QUESTIONS_PER_IMAGE = 4
_MIN_KNOWN_SHARE = 0.5
"""If earlier checks have the answers to this share of those questions, the others are not asked."""


class Checks(JsonDocument):
    """What the checks of one teacher have found out. It is an asset of the teacher's column."""

    passed: list[str]
    """A digest of each pair of an answer list and a kind of features with which the teacher's own check passed."""
    free_answers: dict[str, str]
    """The teacher's answers in its own words, by a digest of the image and the question."""

    @classmethod
    def gather(cls, asset_folders: Sequence[Path]) -> Self:
        """Returns all that the checks of these columns have found out."""
        passed: set[str] = set()
        free_answers: dict[str, str] = {}
        for folder in asset_folders:
            if (folder / CHECKS_FILE).exists():
                checks = cls.read(folder / CHECKS_FILE)
                passed.update(checks.passed)
                free_answers |= checks.free_answers
        return cls(passed=sorted(passed), free_answers=free_answers)


def run_checks(images: TeacherImages, some_records: Callable[[int], list[ImageRecord]], earlier: Checks) -> Checks:
    """Refuses a teacher whose answers show a mistake in the recipe or the gold answers. Returns what to store."""
    teacher = images.teacher
    setting = digest([list(teacher.context.answers), teacher.context.feature_kind.model_dump()])
    if setting not in earlier.passed:
        teacher.check(some_records)

    free_answers = _check_wording(images, earlier.free_answers) if teacher.reads == "pixels" else {}
    return Checks(passed=[setting], free_answers=free_answers)


def _check_wording(images: TeacherImages, earlier_answers: dict[str, str]) -> dict[str, str]:
    """Refuses gold answers that are in another language or wording than the teacher's. Returns the answers used.

    The teacher answers in its own words here. Given the answer list, it could only repeat the gold wording.
    """
    questions = {}
    golds = {}
    for question, gold in _sample_questions(images):
        key = digest([question.image_digest, question.text])[:32]
        questions[key] = question
        golds[key] = gold

    answers = {key: earlier_answers[key] for key in questions if key in earlier_answers}
    if len(answers) < _MIN_KNOWN_SHARE * len(questions):
        new_keys = [key for key in questions if key not in answers]
        new_answers = answer_freely(images.teacher, [questions[key] for key in new_keys])
        answers.update(zip(new_keys, new_answers, strict=True))

    answered_golds = [golds[key] for key in answers]
    mismatch = describe_wording_mismatch(list(answers.values()), answered_golds, images.corpus.training_golds())
    if mismatch:
        raise UserError(
            f"{mismatch} Write the gold answers as the teacher does, which is usually in English. Or, for a "
            "student that answers in your words, leave the teacher's answers out: set loss.pred=0, "
            "train.metric=accuracy_trained and teacher.check_accuracy=false."
        )
    return answers


def _sample_questions(images: TeacherImages) -> list[tuple[ImageQuestion, Gold]]:
    """Returns some English training questions with their gold answers. Hashes choose them, so few edits change few."""
    corpus = images.corpus
    answered_images = []
    for image, questions in corpus.splits[TRAIN].items():
        if any(question.is_english and question.gold for question in questions):
            answered_images.append(image)
    chosen_images = sample_by_hash(answered_images, WORDING_IMAGES)

    sample: list[tuple[ImageQuestion, Gold]] = []
    for image in chosen_images:
        if len(sample) >= _WORDING_QUESTIONS:
            break
        gold_by_text = {}
        for question in corpus.splits[TRAIN][image]:
            if question.is_english and question.gold:
                gold_by_text[shorten(str(question.text), corpus.data.max_words)] = question.gold

        count = max(_WORDING_QUESTIONS_PER_IMAGE, math.ceil(_WORDING_QUESTIONS / len(chosen_images)))
        record = images.read([image])[image]
        for asked in images.questions_about(record, sample_by_hash(gold_by_text, count)):
            sample.append((asked, gold_by_text[asked.text]))
    return sample
