"""What a task sees of a column that is already on disk, and how it reports a fault in one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dkd.io.digests import Source


class StoredColumn(ABC):
    """A read-only view of a column's folder. `open_column` returns one, and `find_fault` is given one."""

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether the column is complete. `records` and `content_digest` refuse a column that is not."""

    @property
    @abstractmethod
    def assets(self) -> Path:
        """The folder of the files that the column's `scan` wrote."""

    @property
    @abstractmethod
    def sources(self) -> dict[str, Source]:
        """The files and models that the column was made from. It is empty until the first shard is written."""

    @property
    @abstractmethod
    def content_digest(self) -> str:
        """A digest of the bytes of every shard, for the `sources` of a column that is made from this one."""

    @abstractmethod
    def records(self, split: str, arrays: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """Streams a split's records in order, each with the named `arrays` among its keys.

        In `find_fault`, a record also has the keys of the columns that this column needs.
        """


class Fault(NamedTuple):
    """Something that an earlier release of dkd got wrong in a stored column."""

    description: str
    """What is wrong, in whole sentences. The message has just named the column, so they may begin with "It"."""
    is_grave: bool = True
    """Whether a new run is refused. Otherwise the user only gets a warning."""
