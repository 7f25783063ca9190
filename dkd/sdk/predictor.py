"""The form in which the engine runs any model that it scores: a student, an export or a teacher."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

from dkd.sdk.data import Record


class Predictor(Protocol):
    """Makes the predictions that a task's metrics score.

    It may have an attribute `info`, a `ModelInfo`, for the table that ends a run. It is timed for that table too. If
    `predict` does more than a user's inference would, give it a method `infer(records)` to be timed in its place.
    A teacher's predictor may also have `stream(records, counts)`, which yields each index and prediction when ready.
    """

    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        """Returns one prediction for each record, in order.

        Count anything unusual in `counts`, such as truncated inputs. The engine logs the totals for the split.
        """
