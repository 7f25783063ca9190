"""Finds which column of a question file holds what, and reads the values in its cells."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from dkd.api import UserError, normalize_column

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
"""What a column holds."""
ColumnNames = Mapping[Role, str]
"""A user's own names for some columns. They are tried before the `USUAL_NAMES`."""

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
"""The names that published data sets have for each role, in order of preference."""
_ANSWER_ROLES: tuple[Role, ...] = ("label", "answers", "answer", "votes", "accepted_answers")
_LIST_ITEM = re.compile(r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\d])(?P<gap>\s+(?=['"{\d]))?""")
"""This matches a quoted text or the end of another item, and any bare space between it and the next item."""
_MAX_QUOTED_CHARACTERS = 200


def parse_columns(options: Iterable[str]) -> ColumnNames:
    """Parses a command's `--column ROLE=NAME` options."""
    columns: dict[Role, str] = {}
    for option in options:
        role, _, name = option.partition("=")
        if role not in USUAL_NAMES or not name:
            raise UserError(f"{option!r} names no column. Write ROLE=NAME, with one of: {', '.join(USUAL_NAMES)}.")
        columns[role] = name
    return columns


def column_for(role: Role, file_columns: Container[str], columns: ColumnNames) -> str | None:
    """Returns the one of a file's columns that has this role, by the user's name for it or else by a usual one."""
    names = USUAL_NAMES[role]
    if role in columns:
        names = (columns[role], *names)

    for name in names:
        for spelling in (name, normalize_column(name)):
            if spelling in file_columns:
                return spelling
    return None


def answer_columns(file_columns: Container[str], columns: ColumnNames) -> dict[Role, str]:
    """Returns a file's columns that hold answers, by role. Those that the user named come first."""
    names = {}
    for role in sorted(_ANSWER_ROLES, key=lambda role: role not in columns):  # False sorts first.
        name = column_for(role, file_columns, columns)
        if name:
            names[role] = name
    return names


def text_or_number(value: Any, name: str, location: str) -> str | int:
    """Returns a cell as an integer, or as text with composed accents. It refuses anything else, calling it `name`."""
    if isinstance(value, float):  # pandas writes a column of whole numbers with a gap as floats.
        value = int(value) if value.is_integer() else str(value)
    if type(value) not in (str, int):
        excerpt = repr(value)[:_MAX_QUOTED_CHARACTERS]  # A Parquet file may have a whole photograph there.
        raise UserError(f"{location}: {name} is {excerpt}. Make it text, or a number.")
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def parse_cell(value: Any) -> Any:
    """Parses a list or mapping that stands in a cell as text, as JSON, Python or NumPy writes it. Other values stay."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    is_bracketed = text[:1] + text[-1:] in ("[]", "{}")
    if not is_bracketed:
        return value

    with suppress(ValueError, RecursionError):
        return json.loads(value)

    # NumPy puts no commas between items, and Python would join two such texts into one.
    python_text = _LIST_ITEM.sub(_with_comma_for_gap, text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        # Python would warn of a stray backslash in the user's text.
        warnings.simplefilter("ignore")
        literal = ast.literal_eval(python_text)
        if isinstance(literal, list | dict):
            return literal
    return value


def _with_comma_for_gap(match: re.Match[str]) -> str:
    """Returns a matched list item, with a comma in place of any bare space that follows it."""
    return f"{match['item']}, " if match["gap"] else match["item"]
