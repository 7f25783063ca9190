"""The table that ends a run, as `results.json` holds it under `verdict`, and its wording."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

Role = Literal["teacher", "initial", "student"]

ROLE_LABELS: dict[Role, str] = {"teacher": "teacher", "initial": "student before training", "student": "student"}
FEW_EXAMPLES = 100
"""Below this many examples, a share of right answers is given as a count, since a percentage would look too exact."""


class Score(BaseModel):
    """A score with its 95% interval. A score of a single unit, such as one sentence, has no interval."""

    value: float
    low: float | None = None
    high: float | None = None
    correct: int | None = None
    """The number of right answers, if the score is the share of examples that are right."""
    examples: int | None = None
    """The number of examples that it covers, if the task says so. Otherwise they are its row's."""

    def text(self, examples: int | None) -> str:
        """Returns the score without its interval, as "36.4" or "2 of 3"."""
        if self.is_count(examples):
            return f"{self.correct} of {self.examples or examples}"
        return format_score(self.value)

    def interval_text(self, examples: int | None) -> str:
        """Returns the interval, as "34.9 to 37.8". It is empty if there is none."""
        if self.low is None or self.high is None:
            return ""
        if self.is_count(examples):
            return f"{self.low:.0f}% to {self.high:.0f}%"
        return f"{format_score(self.low)} to {format_score(self.high)}"

    def is_count(self, examples: int | None) -> bool:
        """Returns whether the score is shown as a count of right answers. `examples` are its row's."""
        examples = self.examples or examples
        return self.correct is not None and examples is not None and examples < FEW_EXAMPLES


class Row(BaseModel):
    """One model. Whatever is unknown is None, and `note` says why."""

    role: Role
    name: str
    scores: dict[str, Score] = {}
    examples: int | None = None
    parameters: int | None = None
    bytes: int | None = None
    examples_per_second: float | None = None
    runtime: str | None = None
    note: str | None = None


class Verdict(BaseModel):
    """Says whether the student can replace its teacher. All rows are scored on the same examples of one split."""

    split: str
    metric: str | None
    """The score that the summary is about, which is a key of the rows' `scores`. It is None if there are no scores."""
    higher_is_better: bool = True
    reference: Literal["gold", "teacher"] = "gold"
    """What the scores are measured against. It is the teacher's predictions where the split has no gold answers."""
    device: str
    """What the speeds were measured on, such as "NVIDIA H100, batches of 32"."""
    rows: list[Row]
    subject: Literal["student", "model"] = "student"
    """What the row with the student's role is called. It is a model if it is not a run's own export."""
    summary: str
    cautions: list[str] = []
    small_splits: dict[str, Row] = {}
    """The student's scores on each whole split that is small enough for a score to show as "2 of 3"."""

    @classmethod
    def of(cls, results: Mapping[str, Any] | None) -> "Verdict | None":
        """Returns the verdict in a run's results. An unfinished run and a run of an earlier release have none."""
        stored = (results or {}).get("verdict")
        return cls.model_validate(stored) if stored else None

    def label(self, role: Role) -> str:
        """Returns the title of a model's column."""
        return "scored model" if role == "student" and self.subject == "model" else ROLE_LABELS[role]

    def row(self, role: Role) -> Row | None:
        return next((row for row in self.rows if row.role == role), None)


def format_score(value: float) -> str:
    """Returns a score with about three significant digits."""
    if abs(value) >= 10:
        return f"{value:,.1f}"
    return f"{value:.2f}" if abs(value) >= 1 or value == 0 else f"{value:.3f}"
