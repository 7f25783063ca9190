"""Reads a file's gold answers. A list may be the votes of several people, or wordings of which any one is right."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dkd.api import UserError
from dkd.tasks.vqa.data.questions.column_names import ColumnNames, Role, answer_columns, parse_cell, text_or_number
from dkd.tasks.vqa.metrics.accuracy import VOTES_FOR_FULL_SCORE, Gold, gold_from, tidy

_USUAL_VOTE_COUNT = 10


class AmbiguousAnswers(NamedTuple):
    """A row's list of answers that may be votes or wordings. Only the whole file can tell, through `are_votes`."""

    answers: list[str]
    column: str
    location: str

    @property
    def has_repeats(self) -> bool:
        return len(set(self.answers)) < len(self.answers)


def read_gold(row: dict[str, Any], location: str, columns: ColumnNames) -> Gold | AmbiguousAnswers | None:
    """Reads a row's answers from the first of its answer columns that is filled. Returns None if none is.

    A list that may be either votes or alternative wordings is returned as `AmbiguousAnswers`, for the caller to decide
    once it has read the whole file.
    """
    for role, name in answer_columns(row, columns).items():
        cell = row[name]
        is_empty = cell is None or (role == "answers" and not cell)
        if is_empty:
            continue
        if role == "label":
            return _gold_from_scores(parse_cell(cell), location)
        return _gold_from_answers(parse_cell(cell), role, name, location)
    return None


def _gold_from_scores(label: Any, location: str) -> Gold:
    """Reads LXMERT's `label`, which maps each answer to its score."""
    if not isinstance(label, dict) or not all(_is_score(score) for score in label.values()):
        raise UserError(f"{location}: label should give each answer's score, from 0 to 1. For one, use `answer`.")

    scores = {}
    for answer, score in label.items():
        text = str(text_or_number(answer, "an answer", location))
        scores[tidy(text)] = float(score)
    return Gold(scores, ignores_case=True)


def _is_score(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1


def _gold_from_answers(value: Any, role: Role, column: str, location: str) -> Gold | AmbiguousAnswers | None:
    """Reads one answer, or several in any of the forms that files have them in.

    Several answers are people's votes, or wordings of which any one is right. If neither the column's `role` nor the
    value's form says which, they are returned as `AmbiguousAnswers`. An empty list gives None.
    """
    if isinstance(value, str) and role != "answer":
        if value.strip().startswith("["):
            raise UserError(f"{location}: {column} is not a whole list. Write it as in JSON, or as a|b|c.")
        value = value.split("|")

    if isinstance(value, dict) and isinstance(value.get("answer"), list):  # A Hugging Face data set has this form.
        role = "votes"
        value = value["answer"]

    raw_answers = value if isinstance(value, list) else [value]
    if any(isinstance(raw, dict) for raw in raw_answers):  # VQA and VizWiz have an entry for each person.
        role = "votes"
        raw_answers = [raw.get("answer") if isinstance(raw, dict) else raw for raw in raw_answers]

    answers = [str(text_or_number(raw, "an answer", location)) for raw in raw_answers]
    if not answers:
        return None
    if role in ("answer", "answers") and len(answers) > 1:
        return AmbiguousAnswers(answers, column, location)
    return gold_from(answers, are_votes=role == "votes")


def are_votes(lists: Sequence[AmbiguousAnswers]) -> bool:
    """Returns whether all the lists of one file are votes, and refuses a file that does not show it.

    They are votes if every list has ten answers, if most lists repeat an answer, or if all have one length and any
    repeats an answer. They are wordings if none has more than three, or if their lengths differ and none has a repeat.
    """
    lengths = {len(answer_list.answers) for answer_list in lists}
    if max(lengths, default=0) <= VOTES_FOR_FULL_SCORE:  # Either way, each answer of so short a list is wholly right.
        return False

    lists_with_repeats = [answer_list for answer_list in lists if answer_list.has_repeats]
    have_one_length = len(lengths) == 1
    mostly_repeat = 2 * len(lists_with_repeats) > len(lists)
    if lengths == {_USUAL_VOTE_COUNT} or mostly_repeat or (lists_with_repeats and have_one_length):
        return True
    if not lists_with_repeats and not have_one_length:
        return False

    example = (lists_with_repeats or lists)[0]
    raise UserError(
        f"{example.location}: the lists in {example.column} may be votes, of which an answer needs several, or "
        "wordings of which any one is right. Name the column `votes` or `accepted_answers`, or map it to one of those "
        "with data.columns or --column."
    )
