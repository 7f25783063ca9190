"""Which column of a question file holds what, and the values in its cells."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from dkd.errors import UserError
from dkd.io.rows import column_name

Role = Literal[
    "id",
    "image",
    "question",
    "language",
    "answer",
    "answers",
    "votes",
    "accepted_answers",
    "label",
    "answer_type",
    "prediction",
]
ColumnNames = Mapping[Role, str]
"""A user's own names for some columns. They come before the usual ones."""

USUAL_NAMES: dict[Role, tuple[str, ...]] = {
    "id": ("question_id", "questionId", "id", "qid"),
    "image": ("img_name", "image_id", "img_id", "imageId", "image", "image_name", "image_path"),
    "question": ("question", "sent"),
    "language": ("language", "lang", "q_lang"),
    "label": ("label",),
    "answers": ("answers",),
    "answer": ("answer",),
    "votes": ("votes",),
    "accepted_answers": ("accepted_answers",),
    "answer_type": ("answer_type",),
    "prediction": ("prediction", "predicted_answer", "pred_answer", "pred", "predicted", "model_answer"),
}
ANSWER_ROLES: tuple[Role, ...] = ("label", "answers", "answer", "votes", "accepted_answers")
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\d])(\s+(?=['"{\d]))?""")


def parse_columns(options: Iterable[str]) -> ColumnNames:
    """From `ROLE=NAME`."""
    columns: dict[Role, str] = {}
    for option in options:
        role, _, name = option.partition("=")
        if role not in USUAL_NAMES or not name:
            raise UserError(f"{option!r} names no column. Write ROLE=NAME, with one of: {', '.join(USUAL_NAMES)}.")
        columns[role] = name
    return columns


def column_for(role: Role, present: Container[str], columns: ColumnNames) -> str | None:
    names = (columns[role], *USUAL_NAMES[role]) if role in columns else USUAL_NAMES[role]
    return next((one for name in names for one in (name, column_name(name)) if one in present), None)


def answer_columns(present: Container[str], columns: ColumnNames) -> list[tuple[Role, str]]:
    """Those that the user named come first."""
    roles = sorted(ANSWER_ROLES, key=lambda role: role not in columns)
    return [(role, name) for role in roles if (name := column_for(role, present, columns))]


def text_or_number(value: Any, name: str, place: str) -> str | int:
    if isinstance(value, float):  # pandas writes a column of whole numbers with a gap as floats.
        value = int(value) if value.is_integer() else str(value)
    if type(value) not in (str, int):
        raise UserError(f"{place}: {name} is {value!r}. Make it text, or a number.")
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def unpacked(value: Any) -> Any:
    """A list or mapping that stands in a cell as text, as JSON, Python or NumPy writes it. Other values stay."""
    if not (isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy puts no commas between items, and Python would join two such texts into one.
    with_commas = _LIST_ITEM.sub(lambda item: f"{item[1]}, " if item[2] else item[1], value.strip())
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(parsed := ast.literal_eval(with_commas), list | dict):
            return parsed
    return value
