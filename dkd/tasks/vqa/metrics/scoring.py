"""Scores a file of predictions, from dkd or from anywhere else. This is `dkd score vqa`."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dkd.api import UserError, format_count, log
from dkd.tasks.vqa.data.questions.column_names import ColumnNames, column_for, parse_cell, text_or_number
from dkd.tasks.vqa.data.questions.layouts import question_rows
from dkd.tasks.vqa.data.questions.reader import NO_COLUMNS, Question, merge_translations, question_id, read_questions
from dkd.tasks.vqa.metrics.accuracy import ScoredAnswer, summarize_accuracy, summarize_for_people

# These match the names of columns, in lower case.
_MAY_HOLD_PREDICTIONS = re.compile(r"pred|output|response|generat|hypothes|guess|(?<!^)(?<!full)(?<!full_)answer$")
_HOLDS_GOLD = re.compile(r"gold|gt|true|truth|correct|ref|target|label|choice")


def score_file(
    predictions: Path, annotations: Path, columns: ColumnNames, *, partial: bool, for_people: bool = False
) -> dict[str, Any]:
    """Returns the official accuracy of a file of predictions, and how many questions were left out of it.

    Unless `partial` is set, every annotated question that counts needs a prediction. With `for_people`, the accuracy on
    a few questions is a text such as "2 of 3".
    """
    answers = read_predictions(predictions, columns)
    questions_by_id = merge_translations(read_questions(annotations, columns))
    for key in answers:
        if key not in questions_by_id:
            raise UserError(f"{predictions}: the id {key} is not in {annotations}. Check that they are one split.")

    selection = _select_official_questions(list(questions_by_id.values()), answers)
    unpredicted_questions = [question for question in selection.questions if question.key not in answers]
    if unpredicted_questions:
        count_text = format_count(len(unpredicted_questions), "questions")
        problem = f"{predictions} has no answer to {count_text}, such as {unpredicted_questions[0].key}"
        # Even `partial` needs at least one question to score.
        if not partial or len(unpredicted_questions) == len(selection.questions):
            raise UserError(f"{problem}. Add --partial to score the others alone.")
        log.warning(f"{problem}. They are left out.")

    scored_answers = []
    for question in selection.questions:
        if question.key not in answers:
            continue
        if question.gold is None:
            raise UserError(
                f"{question.location} has no answers. Give the file of annotations, or add --column answer=NAME."
            )
        scored_answers.append(ScoredAnswer(question.gold.score(answers[question.key]), question.answer_type))
    summarize = summarize_for_people if for_people else summarize_accuracy
    return summarize(scored_answers) | selection.left_out


def read_predictions(path: Path, columns: ColumnNames = NO_COLUMNS) -> dict[str, str]:
    """Returns the predicted answer to each question, by its id. An empty cell gives "", which is scored as wrong."""
    rows = list(question_rows(path))
    column_names = []
    for row, _ in rows:
        column_names += row.columns
    column = _find_prediction_column(path, list(dict.fromkeys(column_names)), columns)

    answers = {}
    first_locations: dict[str, str] = {}
    for row, location in rows:
        key = str(question_id(row, location, columns))
        first_location = first_locations.setdefault(key, location)
        if first_location != location:
            raise UserError(f"{location}: the id {key} is repeated from {first_location}. Keep one of them.")

        cell = parse_cell(row.get(column))
        if isinstance(cell, list) and len(cell) == 1:  # A list of one answer stands for that answer.
            cell = cell[0]
        answers[key] = "" if cell is None else str(text_or_number(cell, column, location))
    return answers


def _find_prediction_column(path: Path, column_names: list[str], columns: ColumnNames) -> str:
    """Returns the name of the column that holds the predictions.

    The column `answer` is taken only if no other column looks like predictions. Otherwise it may be the gold answer.
    """
    column = column_for("prediction", column_names, columns)
    if column:
        return column

    candidates = [
        name
        for name in column_names
        if _MAY_HOLD_PREDICTIONS.search(name.lower()) and not _HOLDS_GOLD.search(name.lower())
    ]
    # If the user named a column of predictions that the file lacks, `answer` is not taken in its place.
    if "answer" in column_names and candidates:
        problem = f"has both answer and {candidates[0]}"
    elif "answer" in column_names and "prediction" not in columns:
        return "answer"
    else:
        problem = "has no column of predictions"
    raise UserError(
        f"{path} {problem}. Its columns are: {', '.join(column_names)}. Give the predictions first, with their column "
        "named `prediction`, or add --column prediction=NAME."
    )


@dataclass
class _Selection:
    """The questions that are scored, and how many were left out for each reason."""

    questions: list[Question]
    left_out: dict[str, int] = field(default_factory=dict)

    def narrow_to(self, subset: list[Question], count_name: str, reason: str) -> None:
        """Keeps only the `subset`, and reports how many questions that leaves out. An empty subset changes nothing.

        The number is kept in `left_out` under `count_name`. `reason` ends the log's sentence, as in "Left out 3
        questions that have no gold answer."
        """
        num_left_out = len(self.questions) - len(subset)
        if subset and num_left_out:
            self.questions = subset
            self.left_out[count_name] = num_left_out
            log.info(f"Left out {format_count(num_left_out, 'questions')} {reason}.")


def _select_official_questions(questions: list[Question], predicted_ids: Container[str]) -> _Selection:
    """Selects the questions that a data set's own evaluation counts."""
    selection = _Selection(questions)

    balanced = [question for question in selection.questions if question.is_balanced]
    selection.narrow_to(balanced, "unbalanced_left_out", "outside the balanced set, as GQA's evaluator does")

    predicted_questions = [question for question in selection.questions if question.key in predicted_ids]
    # A file such as VQA-RAD's holds training and test questions. If only the latter are predicted, only they count.
    if all(question.is_test for question in predicted_questions):
        in_test_set = [question for question in selection.questions if question.is_test]
        selection.narrow_to(in_test_set, "training_left_out", "that the file does not mark as its test set")

    with_gold = [question for question in selection.questions if question.gold is not None]
    selection.narrow_to(with_gold, "unanswered_left_out", "that have no gold answer")

    languages = {question.language for question in predicted_questions}
    in_predicted_languages = [question for question in selection.questions if question.language in languages]
    selection.narrow_to(in_predicted_languages, "other_languages_left_out", "in languages that have no prediction")
    return selection
