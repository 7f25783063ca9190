"""Compares a method's runs by their grades, and shows their worst predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd import digests
from dkd.analyst import Analyst, Finding, Measure, Subject
from dkd.errors import UserError
from dkd.plugin.files import OWN, grades
from dkd.plugin.method import Method
from dkd.rows import read_json
from dkd.tables import Cell, Table
from dkd.task import Record

_SHOWN = 20


@dataclass
class Grader(Analyst):
    method = "a paired bootstrap over examples, with Student's t"

    graded: Method[Any]

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Any]:
        predictions = read_json(path := find(f"{split}.json"))
        if not isinstance(predictions, list) or len(predictions) != len(records):
            raise UserError(f"{path} should be a list of {len(records):,} predictions, in the order of {split}.")
        return predictions

    def measures(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Measure]:
        tallies = np.column_stack([grades(self.graded, records, predictions), np.ones(len(records))])
        data = digests.of_values(record[OWN] for record in records)
        return {self.graded.metric: Measure(tallies, lambda sums: float(100 * sums[0] / sums[1]), data)}

    def findings(self, subjects: Sequence[Subject], device: torch.device) -> Iterator[Finding]:
        records = subjects[0].records
        worst = np.argsort(grades(self.graded, records, subjects[0].predictions), kind="stable")[:_SHOWN].tolist()
        rows: list[list[Cell]] = [
            [place + 1, str(records[place][OWN]), *(str(subject.predictions[place]) for subject in subjects)]
            for place in worst
        ]
        table = Table(["row", "record", *(subject.name for subject in subjects)], rows)
        yield Finding("worst", "The worst predictions", f"By the grades of {subjects[0].name}.", table=table)
