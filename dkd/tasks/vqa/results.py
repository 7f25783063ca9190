"""A split's predictions as scores, as files for the VQA server, and as text for a person."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from dkd.storage import write_text
from dkd.task import Record, Scores
from dkd.tasks.vqa.answerer import Prediction
from dkd.tasks.vqa.image_names import PHOTOGRAPHS
from dkd.tasks.vqa.metrics import Gold, accuracy
from dkd.tasks.vqa.parts import text_part
from dkd.tasks.vqa.recipe import ENGLISH, VqaData


def score(data: VqaData, records: Sequence[Record], predictions: Sequence[Prediction]) -> Scores:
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
        averages["accuracy_trained"] = fmean(
            [one["accuracy"] for one in trained], [one["questions"] for one in trained]
        )
    return averages | {"by_language": by_language}


def write(folder: Path, split: str, predictions: Sequence[Prediction]) -> None:
    for language in {language for prediction in predictions for language in prediction}:
        answers = [answer for prediction in predictions for answer in prediction.get(language, [])]
        if all(str(answer["question_id"]).lower().endswith(PHOTOGRAPHS) for answer in answers):  # VizWiz's server.
            answers = [answer | {"image": answer["question_id"]} for answer in answers]
        write_text(folder / f"{split}.{language}.json", json.dumps(answers, ensure_ascii=False) + "\n")


def show(record: Record, prediction: Prediction) -> dict[str, str]:
    """The image's first question in its last language."""
    shown = {"image": record["image"]}
    for language, (answer, *_) in list(prediction.items())[-1:]:
        place = [question["id"] for question in record["questions"]].index(answer["question_id"])
        shown |= {"question": record[text_part(language)][place], "answer": answer["answer"]}
        scores = Gold(*record["questions"][place]["gold"] or [{}]).scores
        shown["gold"] = ", ".join(sorted(scores, key=lambda gold: -scores[gold]))
    return shown
