"""A file's gold answers. A list may be the votes of several people, or wordings of which any one is right."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dkd.errors import UserError
from dkd.tasks.vqa.data.questions.column_names import ColumnNames, answer_columns, text_or_number, unpacked
from dkd.tasks.vqa.metrics.accuracy import AGREEING, Gold, gold_from, tidy

_PEOPLE = 10


class Listed(NamedTuple):
    """Several answers, whose row does not say of which kind they are."""

    answers: list[str]
    column: str
    place: str

    @property
    def has_repeats(self) -> bool:
        return len(set(self.answers)) < len(self.answers)


def read_gold(row: dict[str, Any], place: str, columns: ColumnNames) -> Gold | Listed | None:
    found = [(role, name) for role, name in answer_columns(row, columns) if row[name] is not None]
    if not (found := [(role, name) for role, name in found if role != "answers" or row[name]]):
        return None
    role, name = found[0]
    value = unpacked(row[name])
    if role == "label":
        return _from_scores(value, place)
    if isinstance(value, str) and role != "answer":
        if value.strip().startswith("["):
            raise UserError(f"{place}: {name} is not a whole list. Write it as in JSON, or as a|b|c.")
        value = value.split("|")
    if isinstance(value, dict) and isinstance(value.get("answer"), list):  # As a Hugging Face data set has them.
        role, value = "votes", value["answer"]
    given = value if isinstance(value, list) else [value]
    if any(isinstance(one, dict) for one in given):  # An entry for each person, as in VQA and VizWiz.
        role, given = "votes", [one.get("answer") if isinstance(one, dict) else one for one in given]
    answers = [str(text_or_number(one, "an answer", place)) for one in given]
    if role in ("answer", "answers") and len(answers) > 1:
        return Listed(answers, name, place)
    return gold_from(answers, are_votes=role == "votes") if answers else None


def _from_scores(label: Any, place: str) -> Gold:
    if not isinstance(label, dict) or not all(type(s) in (int, float) and 0 <= s <= 1 for s in label.values()):
        raise UserError(f"{place}: label should give each answer's score, from 0 to 1. For one, use `answer`.")
    answers = (tidy(str(text_or_number(answer, "an answer", place))) for answer in label)
    return Gold(dict(zip(answers, map(float, label.values()), strict=True)), any_case=True)


def are_votes(lists: Sequence[Listed]) -> bool:
    """Of all the lists in one file. Votes come in tens, or mostly repeat each other. Wordings never repeat."""
    lengths, repeating = {len(one.answers) for one in lists}, [one for one in lists if one.has_repeats]
    if max(lengths, default=0) <= AGREEING:  # Either way, each is wholly right.
        return False
    if lengths == {_PEOPLE} or 2 * len(repeating) > len(lists) or (repeating and len(lengths) == 1):
        return True
    if not repeating and len(lengths) > 1:
        return False
    example = (repeating or lists)[0]
    raise UserError(
        f"{example.place}: the lists in {example.column} may be votes, of which an answer needs several, or wordings "
        "of which any one is right. Name the column `votes` or `accepted_answers`, or map it to one of those with "
        "data.columns or --column."
    )
