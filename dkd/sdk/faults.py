"""What a column says of a folder that an earlier release wrote for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Fault(NamedTuple):
    description: str
    """Whole sentences about the column, which they call "it"."""
    is_grave: bool = True
    """If true, no new run may train on the column. Otherwise a run is warned."""


class StoredColumn(ABC):
    @property
    @abstractmethod
    def assets(self) -> Path: ...

    @abstractmethod
    def records(self, split: str) -> Iterator[dict[str, Any]]:
        """Streams its records, joined with those of the columns that it needs, and without their arrays."""
