"""Reads `metrics.jsonl`, for any process: it imports no library."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dkd.errors import UserError

METRICS, LOG = "metrics.jsonl", "train.log"
VALIDATED = "val_"
"""What the names of validation scores start with."""


def read_metrics(run: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line from a byte offset on, with the offset of its end."""
    with (run / METRICS).open("rb") as file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                return
            start += len(line)
            if b"\0" not in line:  # What a machine that crashed had not yet written reads as zeros.
                yield json.loads(line), start


@dataclass
class ValidationCurve:
    """After each validation, the `metric` of the checkpoint that the run would export: the best by `chosen_by`."""

    run: Path
    metric: str
    chosen_by: str | None
    """None where the run exports its last step."""
    sign: int = 1
    """-1 where a lower `chosen_by` is better."""
    scores: list[float] = field(default_factory=list)
    ends_with_validation: bool = False
    _best: float = -math.inf
    _offset: int = 0

    def read(self) -> list[float]:
        """From where it last stopped."""
        for row, end in read_metrics(self.run, self._offset):
            self._offset = end
            self.ends_with_validation = (choosing := row.get(VALIDATED + (self.chosen_by or self.metric))) is not None
            if choosing is not None:
                if VALIDATED + self.metric not in row:
                    raise UserError(f"The validation of {self.run} has no {self.metric}. Choose another metric.")
                is_exported = self.chosen_by is None or self.sign * choosing >= self._best
                self.scores.append(row[VALIDATED + self.metric] if is_exported else self.scores[-1])
                self._best = max(self._best, self.sign * choosing)
        return self.scores
