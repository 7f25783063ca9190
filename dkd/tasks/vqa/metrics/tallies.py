"""Adds up what a split's answers earn, image by image, in the form that a bootstrap can resample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dkd.api import Statistics, TableScore, digest
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import stored_gold
from dkd.tasks.vqa.metrics.predictions import Prediction, answers_by_id


@dataclass(frozen=True)
class LanguageTally:
    """What the answers in one language earned, image by image."""

    points: np.ndarray
    """The sum of the scores of each image's answers, of shape [images]."""
    question_counts: np.ndarray
    """The number of scored questions about each image, of shape [images]."""
    questions_digest: str
    """A digest of the scored questions and their gold answers."""
    has_partial_credit: bool
    """Whether any answer earned more than 0 and less than 1, as it can where people voted."""

    @staticmethod
    def pooled(tallies: Sequence["LanguageTally"]) -> "LanguageTally":
        """Returns one tally of all these languages' questions."""
        return LanguageTally(
            points=np.sum([tally.points for tally in tallies], axis=0),
            question_counts=np.sum([tally.question_counts for tally in tallies], axis=0),
            questions_digest=digest(tally.questions_digest for tally in tallies),
            has_partial_credit=any(tally.has_partial_credit for tally in tallies),
        )

    def table_score(self) -> TableScore:
        correct = None if self.has_partial_credit else int(self.points.sum())
        return TableScore(accuracy_statistics([self]), correct=correct, examples=int(self.question_counts.sum()))


def tally_languages(
    records: Sequence[ImageRecord], predictions: Sequence[Prediction], languages: Sequence[str]
) -> dict[str, LanguageTally]:
    """Returns the tally of each language in which a question with gold answers has been answered."""
    # The images are sorted, so that the rows of two runs are about the same images.
    images = sorted(zip(records, predictions, strict=True), key=lambda pair: pair[0]["image"])
    tallies = {}
    for language in languages:
        tally = _tally_language(images, language)
        if tally.question_counts.any():
            tallies[language] = tally
    return tallies


def _tally_language(images: Sequence[tuple[ImageRecord, Prediction]], language: str) -> LanguageTally:
    points = np.zeros(len(images))
    question_counts = np.zeros(len(images))
    has_partial_credit = False
    scored_questions = []
    for index, (record, prediction) in enumerate(images):
        answers = answers_by_id(prediction, language)
        # A teacher answers in English even where the student's records have no English texts.
        texts = record.get(text_column(language)) or [""] * len(record["questions"])
        for question, text in zip(record["questions"], texts, strict=True):
            gold = stored_gold(question)
            if gold is None or question["id"] not in answers:
                continue
            score = gold.score(answers[question["id"]])
            points[index] += score
            question_counts[index] += 1
            has_partial_credit |= 0 < score < 1
            gold_digest = digest(question["gold"][:2])  # This covers `scores` and `is_normalized`.
            scored_questions.append((record["image"], text, gold_digest))
    return LanguageTally(points, question_counts, digest(sorted(scored_questions)), has_partial_credit)


def accuracy_statistics(tallies: Sequence[LanguageTally]) -> Statistics:
    """Returns the mean accuracy over these languages, in a form that can be resampled by image."""
    points = np.stack([tally.points for tally in tallies], axis=1)  # [images, languages]
    question_counts = np.stack([tally.question_counts for tally in tallies], axis=1)  # [images, languages]
    is_scored = question_counts.any(axis=1)  # [images]

    rows = np.hstack([points, question_counts])[is_scored]  # [scored images, 2 * languages]
    questions_digest = digest(tally.questions_digest for tally in tallies)
    return Statistics(rows, _mean_accuracy, questions_digest, is_average=len(tallies) > 1)


def _mean_accuracy(rows: np.ndarray) -> float:
    """Returns the mean of the languages' accuracies, from rows that hold their points and then their question counts.

    A language that a bootstrap sample happens to lack is left out.
    """
    points, question_counts = rows.sum(axis=0).reshape(2, -1)  # [languages] each
    is_present = question_counts > 0
    return float(100 * np.mean(points[is_present] / question_counts[is_present]))
