"""Sets a student's answers, in any language, against the teacher's answers to the English questions."""

from dkd.api import Disagreement
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold, normalize, stored_gold
from dkd.tasks.vqa.metrics.predictions import Prediction, answers_by_id
from dkd.tasks.vqa.recipe import ENGLISH


def with_teacher_as_gold(record: ImageRecord, teacher_prediction: Prediction) -> ImageRecord:
    """Returns a copy of the record in which the teacher's answer, in any spelling, is each question's right one."""
    teacher_answers = answers_by_id(teacher_prediction, ENGLISH)
    questions = []
    for question in record["questions"]:
        gold = None
        if question["id"] in teacher_answers:
            gold = list(Gold({normalize(teacher_answers[question["id"]]): 1.0}, is_normalized=True))
        questions.append(question | {"gold": gold, "gold_is_teachers": True})
    return record | {"questions": questions}


def find_disagreements(
    record: ImageRecord, prediction: Prediction, teacher_prediction: Prediction
) -> list[Disagreement]:
    """Returns the answers about one image that differ from the teacher's, each sized by the accuracy between them."""
    teacher_answers = answers_by_id(teacher_prediction, ENGLISH)
    disagreements = []
    for language in prediction:
        answers = answers_by_id(prediction, language)
        for question, text in zip(record["questions"], record[text_column(language)], strict=True):
            answer = answers.get(question["id"])
            teacher_answer = teacher_answers.get(question["id"])
            if answer is None or teacher_answer is None or normalize(answer) == normalize(teacher_answer):
                continue

            gold = stored_gold(question)
            size = abs(gold.score(answer) - gold.score(teacher_answer)) if gold else 0
            texts = {
                "image": record.get("name", record["image"]),
                "question": text,
                "gold": gold.text() if gold else "",
                "teacher": teacher_answer,
                "student": answer,
            }
            disagreements.append(Disagreement(size=size, texts=texts))
    return disagreements
