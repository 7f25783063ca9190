"""Reads a run's `metrics.jsonl`. This module imports no library, so that any process can use it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dkd.errors import UserError

METRICS = "metrics.jsonl"
LOG = "train.log"
VALIDATION_PREFIX = "val_"
"""The prefix of the names of validation scores."""


class MetricsLine(NamedTuple):
    """One line of `metrics.jsonl`."""

    row: dict[str, Any]
    """The line's values by name. It always has "step", and a validation's scores begin with `VALIDATION_PREFIX`."""
    end: int
    """The byte offset of the line's end, from which reading can go on."""


def read_metrics(run: Path, start: int = 0) -> Iterator[MetricsLine]:
    """Yields each whole line from the byte offset `start` on. A job may still be writing the file."""
    offset = start
    with (run / METRICS).open("rb") as file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            if b"\0" not in line:  # After a crash, the part of a file that never reached the disk reads as zeros.
                yield MetricsLine(json.loads(line), offset)


@dataclass
class ValidationCurve:
    """Follows a run, and gives after each validation the `metric` of the checkpoint that the run would then export."""

    run: Path
    metric: str
    chosen_by: str | None
    """The score by which the run chooses its best checkpoint, or None if it exports its last step."""
    sign: int = 1
    """-1 if a lower `chosen_by` is better."""
    scores: list[float] = field(default_factory=list)
    """After each validation, the `metric` of the checkpoint that would be exported: the best so far, or the last."""
    ends_with_validation: bool = False
    """Whether the last line that was read holds a validation."""
    _best_signed_score: float = -math.inf
    _offset: int = 0

    def read(self) -> list[float]:
        """Reads the lines that are new since the last call, and returns all the scores so far."""
        metric_key = VALIDATION_PREFIX + self.metric
        choosing_key = VALIDATION_PREFIX + (self.chosen_by or self.metric)

        for row, end in read_metrics(self.run, self._offset):
            self._offset = end
            self.ends_with_validation = row.get(choosing_key) is not None
            if not self.ends_with_validation:
                continue
            if metric_key not in row:
                raise UserError(f"The validation of {self.run} has no {self.metric}. Choose another metric.")

            signed_score = self.sign * row[choosing_key]
            would_be_exported = self.chosen_by is None or signed_score >= self._best_signed_score
            # If this checkpoint is worse, the export would stay the same, and so the previous score is repeated.
            self.scores.append(row[metric_key] if would_be_exported else self.scores[-1])
            self._best_signed_score = max(self._best_signed_score, signed_score)
        return self.scores
