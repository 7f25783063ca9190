"""A student's answers about one image, and what they earn against the gold answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dkd.tasks.vqa.data.batch import Example
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import ScoredAnswer, stored_gold

Prediction = dict[str, list[dict[str, Any]]]
"""The answers about one image, by language. Each has a `question_id` and an `answer`, as the VQA server takes them."""


def build_prediction(record: ImageRecord, image_examples: Iterable[Example], answers: Iterable[str]) -> Prediction:
    """Returns the prediction that gives these answers, in order, to these examples of the record's image."""
    prediction: Prediction = {}
    for example, answer in zip(image_examples, answers, strict=True):
        question_id = record["questions"][example.question_index]["id"]
        prediction.setdefault(example.language, []).append({"question_id": question_id, "answer": answer})
    return prediction


def answers_by_id(prediction: Prediction, language: str) -> dict[int | str, str]:
    """Returns a prediction's answers in one language, by their questions' ids."""
    return {predicted["question_id"]: predicted["answer"] for predicted in prediction.get(language, [])}


def score_answers(records: Sequence[ImageRecord], predictions: Sequence[Prediction]) -> dict[str, list[ScoredAnswer]]:
    """Returns what each answer earns, by language. Questions without gold answers are left out."""
    scored_answers: dict[str, list[ScoredAnswer]] = defaultdict(list)
    for record, prediction in zip(records, predictions, strict=True):
        questions = {question["id"]: question for question in record["questions"]}
        for language, predicted_answers in prediction.items():
            language_answers = scored_answers[language]
            for predicted in predicted_answers:
                question = questions[predicted["question_id"]]
                gold = stored_gold(question)
                if gold is not None:
                    language_answers.append(ScoredAnswer(gold.score(predicted["answer"]), question["answer_type"]))
    return {language: answers for language, answers in scored_answers.items() if answers}
