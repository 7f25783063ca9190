"""Stops a teacher whose accuracy shows that it was given another answer list, or other features, than its own.

Nothing else shows it: the shapes fit, and the cache would be full of confident nonsense.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.sdk.data import Record
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.questions.answers import Targets
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.models.predictor import VqaPredictor
from dkd.tasks.vqa.recipe import ENGLISH

QUESTIONS_TO_ASK = 256
_FEWEST_QUESTIONS, _IMAGES_AT_A_TIME = 20, 32
_GAIN_OF_A_WRONG_LIST, _ACCURACY_THAT_NEEDS_NO_IMAGE = 0.1, 0.9
_REMEDY = "Or set teacher.fine_tune=true. If all is as you mean it, set teacher.check_accuracy=false."


def refuse_inaccurate(teacher: VqaPredictor, records: Sequence[Record], name: str, *, knows_its_features: bool) -> None:
    """`records` are of training images."""
    each = -(-QUESTIONS_TO_ASK // len(records))
    pairs = (zip(record[text_column(ENGLISH)], record["questions"], strict=True) for record in records)
    usable = [[(text, one["gold"]) for text, one in own if text and one["gold"]][:each] for own in pairs]
    records = [record for record, own in zip(records, usable, strict=True) if own]
    asked, golds = [[text for text, _ in own] for own in usable if own], [Gold(*g) for own in usable for _, g in own]
    if len(golds) < _FEWEST_QUESTIONS:
        return
    targets, earned = Targets(teacher.answers), np.zeros((len(golds), len(teacher.answers)))
    for question, gold in enumerate(golds):
        for answer, score in targets(gold):
            earned[question, answer] = score
    answers, questions = _answers(teacher, records, asked), np.arange(len(golds))
    points, commonest = earned[questions, answers], earned.mean(axis=0).max()
    found = f"{name} scores {points.mean():.1%} on {len(golds)} training questions"

    renamed = earned[questions, _renamed(answers, earned)]
    if renamed.mean() - points.mean() > _GAIN_OF_A_WRONG_LIST and _is_above(renamed, points):
        raise UserError(
            f"{found}, and {renamed.mean():.1%} if its outputs are given other answers. So the answer list is not "
            f"its own, or not in its order, or the features are not. Check data.answers and data.regions. {_REMEDY}"
        )
    if points.mean() <= commonest:
        raise UserError(
            f"{found}, and always giving the commonest answer scores {commonest:.1%}. So the answer list or the "
            f"features are not those that it was trained with. Check data.answers and data.regions. {_REMEDY}"
        )
    if not knows_its_features and len(records) > 1 and points.mean() < _ACCURACY_THAT_NEEDS_NO_IMAGE:
        blind = earned[questions, _answers(teacher, [*records[1:], records[0]], asked)]
        if not _is_above(points, blind):
            raise UserError(
                f"{found}, and {blind.mean():.1%} with the wrong images. So the features are not of the kind that it "
                f"was trained on: the public LXMERTs need bottom-up ones. Check data.regions. {_REMEDY}"
            )
    log.info(f"{found}.")


def _answers(teacher: VqaPredictor, records: Sequence[Record], asked: list[list[str]]) -> np.ndarray:
    groups = (slice(start, start + _IMAGES_AT_A_TIME) for start in range(0, len(records), _IMAGES_AT_A_TIME))
    batches = (outputs for group in groups for outputs in teacher.run(records[group], asked[group], Counter()))
    return np.concatenate([outputs.logits.argmax(dim=1).numpy() for outputs in batches])


def _renamed(answers: np.ndarray, earned: np.ndarray) -> np.ndarray:
    """In each answer's place, the one that would do best on the *other* questions to which it was given."""
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(earned.shape[1]))
    for answer, row in zip(answers, earned, strict=True):
        totals[answer] += row
    others = (totals[answer] - row for answer, row in zip(answers, earned, strict=True))
    pairs = zip(answers, others, strict=True)
    return np.array([own if rest[own] >= rest.max() else rest.argmax() for own, rest in pairs])


def _is_above(points: np.ndarray, other: np.ndarray) -> bool:
    """By more than two standard errors."""
    gains = points - other
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)))
