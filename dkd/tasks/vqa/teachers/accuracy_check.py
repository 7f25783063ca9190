"""Stops an LXMERT teacher whose accuracy shows that it was given the wrong answer list, or the wrong features.

Nothing else shows such a mistake: the shapes fit, and the cache would be full of confident nonsense.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from dkd.api import UserError, log
from dkd.tasks.vqa.data.questions.answers import AnswerTargets
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold, count_if_few
from dkd.tasks.vqa.models.predictor import VqaPredictor
from dkd.tasks.vqa.teachers.records import answered_questions

_NUM_QUESTIONS = 256
_MIN_QUESTIONS = 20
_IMAGES_PER_BATCH = 32
_MAX_RELABELLING_GAIN = 0.1
"""If other labels for the head's outputs raise the accuracy by more than this, the answer list is the wrong one."""
_TRUSTED_ACCURACY = 0.9
"""A teacher that is at least this accurate is not tested with the images swapped."""
_REMEDY = "Or set teacher.fine_tune=true. If all is as you mean it, set teacher.check_accuracy=false."


def check_accuracy(
    teacher: VqaPredictor, read_records: Callable[[int], list[ImageRecord]], name: str, *, features_are_checked: bool
) -> None:
    """Asks the teacher some training questions, and refuses it if it scores as a misconfigured one would.

    Args:
        teacher: The teacher, with the recipe's answer list.
        read_records: Returns the records of up to a given number of training images.
        name: The teacher's name, for messages.
        features_are_checked: Whether the teacher says which features it was trained on, as an export of dkd does.
    """
    candidates = read_records(_NUM_QUESTIONS)
    questions_per_image = math.ceil(_NUM_QUESTIONS / len(candidates))
    records = []
    questions_by_image = []
    golds = []
    for record in candidates:
        questions = answered_questions(record)[:questions_per_image]
        if questions:
            records.append(record)
            questions_by_image.append([question.text for question in questions])
            golds += [question.gold for question in questions]
    if len(golds) < _MIN_QUESTIONS:
        return  # So few questions could not show a mistake.

    gold_scores = _gold_score_matrix(golds, teacher.answers)  # [questions, answers]
    rows = np.arange(len(golds))
    answer_ids = _best_answer_ids(teacher, records, questions_by_image)  # [questions]
    scores = gold_scores[rows, answer_ids]  # [questions]
    summary = f"{name} scores {_accuracy_text(scores)} on {len(golds)} training questions"

    # If the answer list is in another order than the head's, other labels for the same outputs score far better.
    relabelled_scores = gold_scores[rows, _relabel(answer_ids, gold_scores)]
    if relabelled_scores.mean() - scores.mean() > _MAX_RELABELLING_GAIN and _is_better(relabelled_scores, scores):
        raise UserError(
            f"{summary}, and {_accuracy_text(relabelled_scores)} if its outputs are given other answers. So the answer "
            "list is not its own, or not in its order, or the features are not. Check data.answers and data.regions. "
            f"{_REMEDY}"
        )

    commonest_scores = gold_scores[:, gold_scores.mean(axis=0).argmax()]  # [questions]
    if scores.mean() <= commonest_scores.mean():
        raise UserError(
            f"{summary}, and always giving the commonest answer scores {_accuracy_text(commonest_scores)}. So the "
            "answer list or the features are not those that it was trained with. Check data.answers and data.regions. "
            f"{_REMEDY}"
        )

    if not features_are_checked and len(records) > 1 and scores.mean() < _TRUSTED_ACCURACY:
        # Each image's questions are asked about the next image.
        wrong_images = [*records[1:], records[0]]
        wrong_image_scores = gold_scores[rows, _best_answer_ids(teacher, wrong_images, questions_by_image)]
        if not _is_better(scores, wrong_image_scores):
            raise UserError(
                f"{summary}, and {_accuracy_text(wrong_image_scores)} with the wrong images. So the features are not "
                "of the kind that it was trained on: the public LXMERTs need bottom-up ones. Check data.regions. "
                f"{_REMEDY}"
            )
    log.info(f"{summary}.")


def _accuracy_text(scores: np.ndarray) -> str:
    return count_if_few(scores.tolist()) or f"{scores.mean():.1%}"


def _gold_score_matrix(golds: Sequence[Gold], answers: list[str]) -> np.ndarray:
    """Returns what each answer of the list would earn for each question, of shape [questions, answers]."""
    find_targets = AnswerTargets(answers)
    gold_scores = np.zeros((len(golds), len(answers)))
    for row, gold in enumerate(golds):
        for answer_id, score in find_targets(gold):
            gold_scores[row, answer_id] = score
    return gold_scores


def _best_answer_ids(
    teacher: VqaPredictor, records: Sequence[ImageRecord], questions_by_image: list[list[str]]
) -> np.ndarray:
    """Returns the index of the teacher's answer to each question, of shape [questions]."""
    answer_ids = []
    for start in range(0, len(records), _IMAGES_PER_BATCH):
        batch = slice(start, start + _IMAGES_PER_BATCH)
        answer_ids += teacher.best_answer_ids(records[batch], questions_by_image[batch], Counter())
    return np.array(answer_ids)


def _relabel(answer_ids: np.ndarray, gold_scores: np.ndarray) -> np.ndarray:
    """Replaces each predicted answer with the best-scoring answer for the *other* questions with that prediction.

    Leaving the question itself out keeps the new labels from fitting chance. In a tie, the answer stays.
    """
    # For each predicted answer, this sums what every answer would earn on the questions that got that prediction.
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(gold_scores.shape[1]))
    for answer_id, question_scores in zip(answer_ids, gold_scores, strict=True):
        totals[answer_id] += question_scores

    relabelled_ids = answer_ids.copy()
    for row, answer_id in enumerate(answer_ids):
        scores_elsewhere = totals[answer_id] - gold_scores[row]  # [answers]
        if scores_elsewhere[answer_id] < scores_elsewhere.max():
            relabelled_ids[row] = scores_elsewhere.argmax()
    return relabelled_ids


def _is_better(scores: np.ndarray, baseline_scores: np.ndarray) -> bool:
    """Returns whether the scores beat the baseline's, question by question, by more than two standard errors."""
    gains = scores - baseline_scores
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)))
