"""The scores of replies against their references. Each has a row of numbers for each example, and is out of 100."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from dkd.api import UserError, warn_once
from dkd.tasks.lm.json_fields import fields_of
from dkd.tasks.lm.messages import after_reasoning
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.user_function import UserFunction

ENDED = "ended"
"""The name of the percentage of replies that end by themselves."""

_REPLY_SCORE_NAMES = ("exact_match", "json_f1", "answer", "chrf", "function", ENDED)
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?", re.ASCII)
_MAX_WORDS_OF_AN_ANSWER = 5


class Example(NamedTuple):
    """The texts of one scored reply."""

    prompt: str
    reply: str
    reference: str
    grade: float | None = None
    """What the user's own function gave the reply, if the recipe has one."""

    def without_reasoning(self) -> tuple[str, str]:
        """Returns the reply and the reference, each from the end of any `<think>` block on."""
        return after_reasoning(self.reply), after_reasoning(self.reference)


class ReplyScore(ABC):
    """A score of replies. By default it is the mean of one number from 0 to 1 for each example, as a percentage."""

    @abstractmethod
    def row(self, example: Example) -> Sequence[float]:
        """Returns what the score needs to know of one example."""

    def rows(self, examples: Sequence[Example]) -> np.ndarray:
        """Returns the rows of the examples, as [examples, values]."""
        return np.array([self.row(example) for example in examples], float)

    def reduce(self, rows: np.ndarray) -> float:
        """Returns the score of any selection of the rows."""
        return self.percentage(rows)

    @staticmethod
    def percentage(rows: np.ndarray) -> float:
        return 100 * float(rows.mean())

    def check(self, examples: Sequence[Example]) -> None:
        """Refuses a score that cannot work. `examples` are some of the validation set's, each with the right reply."""


class ExactMatch(ReplyScore):
    """The share of replies that equal their references, but for their spacing and how their accents are encoded."""

    def row(self, example: Example) -> Sequence[float]:
        reply, reference = example.without_reasoning()
        return [_words(reply) == _words(reference)]


class Chrf(ReplyScore):
    """sacreBLEU's chrF over the whole split. Its rows are those that sacreBLEU's own bootstrap resamples."""

    @cached_property
    def _chrf(self) -> Any:
        from sacrebleu.metrics import CHRF  # It is slow to import, and plain text never needs it.

        return CHRF()

    def row(self, example: Example) -> Sequence[float]:
        reply, reference = example.without_reasoning()
        (counts,) = self._chrf._extract_corpus_statistics([reply], [[reference]])
        return counts

    def reduce(self, rows: np.ndarray) -> float:
        return self._chrf._compute_score_from_stats(rows.sum(axis=0).tolist()).score


class JsonF1(ReplyScore):
    """The F1 of the fields of JSON replies, over all the split's fields. A reply that is not JSON has none."""

    def row(self, example: Example) -> Sequence[float]:
        """Returns the numbers of right fields, of the reply's fields, and of the reference's."""
        reply, reference = example.without_reasoning()
        reply_fields = fields_of(reply)
        reference_fields = fields_of(reference)
        return [(reply_fields & reference_fields).total(), reply_fields.total(), reference_fields.total()]

    def reduce(self, rows: np.ndarray) -> float:
        right, written, wanted = rows.sum(axis=0)
        return 100 * 2 * right / max(1, written + wanted)

    def check(self, examples: Sequence[Example]) -> None:
        not_json = [example.reference for example in examples if not fields_of(after_reasoning(example.reference))]
        if not not_json:
            return
        if len(not_json) == len(examples):
            raise UserError(
                f"json_f1 needs replies in JSON, and the validation set's are like {not_json[0][:80]!r}. Choose "
                "another score.metric."
            )
        warn_once(
            f"{len(not_json):,} of the first {len(examples):,} validation replies have no JSON for json_f1 to count, "
            f"such as {not_json[0][:80]!r}."
        )


class ExtractedAnswer(ReplyScore):
    """The share of replies whose last match of a pattern is the reference's. A reference with none is the answer."""

    def __init__(self, pattern: str) -> None:
        self.pattern = re.compile(pattern)

    def extract(self, text: str) -> str | None:
        """Returns the last answer in a text: the pattern's group if it has one, and otherwise all that it matches."""
        answers = [answer for answer in self.pattern.findall(text) if answer]
        return answers[-1] if answers else None

    def row(self, example: Example) -> Sequence[float]:
        reply, reference = example.without_reasoning()
        answer = self.extract(reply)
        right_answer = self.extract(reference) or reference
        return [answer is not None and _comparable(answer) == _comparable(right_answer)]

    def check(self, examples: Sequence[Example]) -> None:
        references = [after_reasoning(example.reference) for example in examples]
        if not references or any(self.extract(reference) for reference in references):
            return
        if median(len(reference.split()) for reference in references) > _MAX_WORDS_OF_AN_ANSWER:
            raise UserError(
                f"score.pattern is {self.pattern.pattern}, which matches none of the first {len(references):,} "
                f"validation replies, such as one that ends with {references[0][-80:]!r}. Correct it."
            )


class FunctionScore(ReplyScore):
    """The mean of the grades that the user's own `function` has given the replies. Only `check` calls it here."""

    def __init__(self, name: str) -> None:
        self.function = UserFunction(name)

    def row(self, example: Example) -> Sequence[float]:
        assert example.grade is not None
        return [example.grade]

    def check(self, examples: Sequence[Example]) -> None:
        """Tries the function on a right reply, and on such replies as a student writes at first."""
        self.function.load()
        for example in examples[:1]:
            for reply in (example.reference, "", "the the the"):
                self.function(example.prompt, reply, example.reference)


def reply_scores(recipe: LmRecipe) -> dict[str, ReplyScore]:
    """Returns the scores against references that this recipe's replies get, by name. It reads no file."""
    settings = recipe.score
    scores: dict[str, ReplyScore] = {}
    if settings.function:
        scores["function"] = FunctionScore(settings.function)
    if settings.pattern:
        scores["answer"] = ExtractedAnswer(settings.pattern)
    if "json_f1" in (settings.metric, recipe.train.metric):
        scores["json_f1"] = JsonF1()
    return scores | {"exact_match": ExactMatch(), "chrf": Chrf()}


def is_reply_score(name: str | None) -> bool:
    """Returns whether the score of this name needs a model to write replies."""
    return name in _REPLY_SCORE_NAMES


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()


def _comparable(answer: str) -> Decimal | str:
    """Returns an answer without its case, its spacing or a full stop. A number, such as `$1,200.00`, is its value."""
    text = " ".join(_words(answer)).casefold().removesuffix(".")
    number = text.removeprefix("$")
    return Decimal(number.replace(",", "")) if _NUMBER.fullmatch(number) else text
