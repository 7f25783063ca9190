"""Scores a file of predictions, from dkd or from anywhere else."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io.rows import columns_of
from dkd.reporting.progress import counted, log
from dkd.tasks.vqa.data.questions.column_names import ColumnNames, column_for, text_or_number, unpacked
from dkd.tasks.vqa.data.questions.layouts import question_rows
from dkd.tasks.vqa.data.questions.reader import NO_COLUMNS, Question, question_id, read_questions, with_translations
from dkd.tasks.vqa.metrics.accuracy import accuracy

_MAY_HOLD_PREDICTIONS = re.compile(r"pred|output|response|generat|hypothes|guess|(?<!^)(?<!full)(?<!full_)answer$")
_HOLDS_GOLD = re.compile(r"gold|gt|true|truth|correct|ref|target|label|choice")


def read_predictions(path: Path, columns: ColumnNames = NO_COLUMNS) -> dict[str, str]:
    """The answer to each question, by its id. An empty one is wrong."""
    rows = list(question_rows(path))
    column = _prediction_column(path, list(dict.fromkeys(n for row, _ in rows for n in columns_of(row))), columns)
    answers, places = {}, dict[str, str]()
    for row, place in rows:
        key, said = str(question_id(row, place, columns)), unpacked(row.get(column))
        if places.setdefault(key, place) != place:
            raise UserError(f"{place}: the id {key} is repeated from {places[key]}. Keep one of them.")
        said = said[0] if isinstance(said, list) and len(said) == 1 else said
        answers[key] = "" if said is None else str(text_or_number(said, column, place))
    return answers


def _prediction_column(path: Path, present: list[str], columns: ColumnNames) -> str:
    """`answer` is the prediction only where no other column can be, since beside one it is the gold answer."""
    if column := column_for("prediction", present, columns):
        return column
    others = [n for n in present if _MAY_HOLD_PREDICTIONS.search(n.lower()) and not _HOLDS_GOLD.search(n.lower())]
    if "answer" in present and not others and "prediction" not in columns:
        return "answer"
    fault = f"has both answer and {others[0]}" if "answer" in present and others else "has no column of predictions"
    raise UserError(
        f"{path} {fault}. Its columns are: {', '.join(present)}. Give the predictions first, with their column "
        "named `prediction`, or add --column prediction=NAME."
    )


def score_file(predictions: Path, annotations: Path, columns: ColumnNames, *, partial: bool) -> dict[str, Any]:
    """Unless `partial`, every annotated question that counts needs a prediction."""
    answers, truth = read_predictions(predictions, columns), with_translations(read_questions(annotations, columns))
    if stranger := next((key for key in answers if key not in truth), None):
        raise UserError(f"{predictions}: the id {stranger} is not in {annotations}. Check that they are one split.")
    counted_questions, left_out = _official_questions(list(truth.values()), answers)
    if lacking := [question for question in counted_questions if question.key not in answers]:
        fault = f"{predictions} has no answer to {counted(len(lacking), 'questions')}, such as {lacking[0].key}"
        if not partial or len(lacking) == len(counted_questions):
            raise UserError(f"{fault}. Add --partial to score the others alone.")
        log.warning(f"{fault}. They are left out.")
    answered = []
    for question in (question for question in counted_questions if question.key in answers):
        if question.gold is None:
            raise UserError(
                f"{question.place} has no answers. Give the file of annotations, or add --column answer=NAME."
            )
        answered.append((question.gold, question.answer_type, answers[question.key]))
    return accuracy(answered) | left_out


def _official_questions(questions: list[Question], answers: dict[str, str]) -> tuple[list[Question], dict[str, int]]:
    """Those that a data set's own evaluation counts, and how many others there are of each kind."""
    left_out = {}

    def leave_out(name: str, why: str, is_left_out: Callable[[Question], bool]) -> None:
        nonlocal questions
        kept = [question for question in questions if not is_left_out(question)]
        if kept and len(kept) < len(questions):
            left_out[name], questions = len(questions) - len(kept), kept
            log.info(f"Left out {counted(left_out[name], 'questions')} {why}.")

    leave_out("unbalanced_left_out", "outside the balanced set, as GQA's evaluator does", lambda q: not q.is_balanced)
    predicted = [question for question in questions if question.key in answers]
    if all(question.is_test for question in predicted):
        leave_out("training_left_out", "that the file does not mark as its test set", lambda q: not q.is_test)
    leave_out("unanswered_left_out", "that have no gold answer", lambda q: q.gold is None)
    languages = {question.language for question in predicted}
    leave_out("other_languages_left_out", "in languages that have no prediction", lambda q: q.language not in languages)
    return questions, left_out
