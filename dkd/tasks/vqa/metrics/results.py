"""A split's accuracy in each language, and its averages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from dkd.sdk.data import Record
from dkd.sdk.metrics import Scores
from dkd.tasks.vqa.data.columns import TEACHER_ANSWERS
from dkd.tasks.vqa.metrics.accuracy import Gold, accuracy, gold_from
from dkd.tasks.vqa.models.predictor import Prediction
from dkd.tasks.vqa.recipe import ENGLISH, PSEUDO_LABELLED, VqaDataConfig


def score(
    data: VqaDataConfig,
    records: Sequence[Record],
    predictions: Sequence[Prediction],
    *,
    with_pseudo_labels: bool = False,
) -> Scores:
    """Questions without gold answers are not scored.

    The averages give their languages equal weight, as papers do. The one that picks a checkpoint gives each question
    equal weight instead, so that a language with few validation questions cannot sway it by chance.
    """
    answered = defaultdict(list)
    for record, prediction in zip(records, predictions, strict=True):
        questions = {question["id"]: question for question in record["questions"]}
        for language, answers in prediction.items():
            for answer in answers:
                if (question := questions[answer["question_id"]])["gold"]:
                    answered[language].append((Gold(*question["gold"]), question["answer_type"], answer["answer"]))
    by_language = {
        language: accuracy(answered[language]) | {"zero_shot": language in data.zero_shot}
        for language in (*data.languages, *data.zero_shot)
        if language in answered
    }
    groups = {
        "accuracy": list(by_language),
        "accuracy_outside_english": [language for language in by_language if language != ENGLISH],
    }
    averages = {name: fmean(by_language[one]["accuracy"] for one in group) for name, group in groups.items() if group}
    if trained := [by_language[language] for language in by_language if language in data.languages]:
        sizes = [one["questions"] for one in trained]
        averages["accuracy_trained"] = fmean([one["accuracy"] for one in trained], sizes)
    if with_pseudo_labels and (points := list(_with_pseudo_labels(data, records, predictions))):
        averages[PSEUDO_LABELLED] = 100 * fmean(points)
    return averages | {"by_language": by_language}


def _with_pseudo_labels(
    data: VqaDataConfig, records: Sequence[Record], predictions: Sequence[Prediction]
) -> Iterator[float]:
    """What each answer in a trained language earns. Where there is no gold answer, the teacher's is taken for it."""
    for record, prediction in zip(records, predictions, strict=True):
        teachers = record.get(TEACHER_ANSWERS) or [None] * len(record["questions"])
        golds = {
            question["id"]: Gold(*question["gold"]) if question["gold"] else gold_from([taught])
            for question, taught in zip(record["questions"], teachers, strict=True)
            if question["gold"] or taught
        }
        given = (answer for language in data.languages for answer in prediction.get(language, []))
        yield from (golds[one["question_id"]].of(one["answer"]) for one in given if one["question_id"] in golds)
