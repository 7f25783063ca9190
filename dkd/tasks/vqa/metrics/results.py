"""Computes a split's accuracy in each language, and the averages over the languages."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from dkd.tasks.vqa.data.columns import TEACHER_ANSWERS
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold, gold_from, stored_gold, summarize_accuracy
from dkd.tasks.vqa.metrics.predictions import Prediction, score_answers
from dkd.tasks.vqa.recipe import ENGLISH, PSEUDO_LABELLED, VqaDataConfig


def score_split(
    data: VqaDataConfig,
    records: Sequence[ImageRecord],
    predictions: Sequence[Prediction],
    *,
    with_pseudo_labels: bool = False,
) -> dict[str, Any]:
    """Returns the scores of one split, as `results.json` holds them. Questions without gold answers are not scored.

    The averages give their languages equal weight, as papers do. `accuracy_trained`, which picks a checkpoint, gives
    each question equal weight instead, so that a language with few validation questions cannot sway it by chance.

    `with_pseudo_labels` adds one more score, in which the teacher's answer stands in for a missing gold answer.
    """
    scored_answers = score_answers(records, predictions)
    by_language = {}
    for language in answerable_languages(data):
        if language in scored_answers:
            summary = summarize_accuracy(scored_answers[language])
            by_language[language] = summary | {"zero_shot": language in data.zero_shot}
    accuracies = {language: summary["accuracy"] for language, summary in by_language.items()}

    scores: dict[str, Any] = {}
    if accuracies:
        scores["accuracy"] = fmean(accuracies.values())

    outside_english = [accuracy for language, accuracy in accuracies.items() if language != ENGLISH]
    if outside_english:
        scores["accuracy_outside_english"] = fmean(outside_english)

    trained_languages = [language for language in by_language if language in data.languages]
    if trained_languages:
        question_counts = [by_language[language]["questions"] for language in trained_languages]
        scores["accuracy_trained"] = fmean([accuracies[language] for language in trained_languages], question_counts)

    if with_pseudo_labels:
        answer_scores = list(_score_with_pseudo_labels(data.languages, records, predictions))
        if answer_scores:
            scores[PSEUDO_LABELLED] = 100 * fmean(answer_scores)

    scores["by_language"] = by_language
    return scores


def answerable_languages(data: VqaDataConfig) -> list[str]:
    """Returns the languages that a prediction may have: the scored ones, and English, which a teacher answers."""
    return list(dict.fromkeys([*data.scored, ENGLISH]))


def _score_with_pseudo_labels(
    languages: Sequence[str], records: Sequence[ImageRecord], predictions: Sequence[Prediction]
) -> Iterator[float]:
    """Yields what each answer in these languages earns, against its gold answers or else the teacher's answer."""
    for record, prediction in zip(records, predictions, strict=True):
        golds = _gold_or_teacher_answers(record)
        for language in languages:
            for predicted in prediction.get(language, []):
                if predicted["question_id"] in golds:
                    yield golds[predicted["question_id"]].score(predicted["answer"])


def _gold_or_teacher_answers(record: ImageRecord) -> dict[int | str, Gold]:
    """Returns each question's gold answers by its id. Where it has none, the teacher's answer stands in for them.

    That is the answer in the teacher's column, which the student learns, and not the one in the run's last table.
    """
    teacher_answers = record.get(TEACHER_ANSWERS) or [None] * len(record["questions"])
    golds = {}
    for question, teacher_answer in zip(record["questions"], teacher_answers, strict=True):
        gold = stored_gold(question)
        if gold is not None and not question.get("gold_is_teachers"):
            golds[question["id"]] = gold
        elif teacher_answer:
            golds[question["id"]] = gold_from([teacher_answer])
    return golds
