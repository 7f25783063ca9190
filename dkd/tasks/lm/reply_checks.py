"""Decides which of the teacher's replies are fit to learn from."""

import json
import re
from typing import Any, NoReturn

from dkd.api import Source
from dkd.tasks.lm.messages import after_reasoning
from dkd.tasks.lm.overlap import prompt_of
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord, row_text
from dkd.tasks.lm.user_function import UserFunction

_FUNCTION_KEY = "teacher.replies.function"


class ReplyChecks:
    """Holds the checks that `teacher.replies.*` asks for. None of them shapes what the teacher writes."""

    def __init__(self, recipe: LmRecipe) -> None:
        self.config = recipe.teacher.replies
        self.function = UserFunction(self.config.function, _FUNCTION_KEY) if self.config.function else None

    def load(self) -> None:
        """Refuses a function that cannot be loaded. Call it before the teacher's long work."""
        if self.function:
            self.function.load()

    def fault(self, record: RowRecord, text: str, has_ended: bool) -> str | None:
        """Returns why a reply to a row is left out, as a phrase for the log's counts, or None if it is kept.

        The checks see the answer alone, without any reasoning before it.
        """
        if not has_ended:
            return "replies left out, cut off at teacher.replies.max_tokens"

        answer = after_reasoning(text)
        if not answer:
            return "replies left out, which are empty"
        if self.config.valid_json and not is_json(answer):
            return "replies left out, which are not valid JSON"
        if self.config.pattern and not re.search(self.config.pattern, answer):
            return "replies left out, with no match for teacher.replies.pattern"
        if self.function and not self.function.accepts(row_text({"messages": prompt_of(record)}), answer):
            return f"replies left out, which {_FUNCTION_KEY} refused"
        return None

    def settings(self) -> dict[str, Any]:
        """Returns the checks that are on. A function counts by its name and its `sources`, so its file may move."""
        settings = {
            "teacher.replies.valid_json": self.config.valid_json,
            "teacher.replies.pattern": self.config.pattern,
            _FUNCTION_KEY: self.function.name.rpartition(":")[2] if self.function else None,
        }
        return {key: value for key, value in settings.items() if value}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {_FUNCTION_KEY: self.function.source(required=required)} if self.function else {}


def is_json(text: str) -> bool:
    """Returns whether a whole text is one JSON object or list, as any program's parser would accept it."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict | list)


def _refuse_constant(name: str) -> NoReturn:
    """Refuses `NaN` and `Infinity`, which only Python takes for JSON."""
    raise ValueError(name)
