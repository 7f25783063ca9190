"""Defines a column that only has files for a student to start from, and no sample for any record."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats

_SPLIT = "assets"
"""A column cannot be empty, so this split has one empty sample. Nothing is joined with a split of this name."""


class AssetsColumn(Column, Preprocessor):
    """Stores what one process works out from earlier columns as a whole, such as the importance of a model's neurons.

    Set `name`, and implement `settings`, `sources` and `write`. The first two must cover whatever `write` reads.
    """

    unit = "results"
    shows_example = False

    @abstractmethod
    def write(self, folder: Path, assets: Assets) -> None:
        """Writes the column's files into the empty `folder`. `open_column` reads the parent of an earlier asset."""

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        self.write(assets[self.name], assets)
        return {_SPLIT: SplitStats(records=1, members=1, payload_bytes=0)}

    def read(self, split: str) -> Iterator[Record]:
        yield {}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return self

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [Sample({})]
