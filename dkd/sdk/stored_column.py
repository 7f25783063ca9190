"""What a task sees of a column that is already on disk, and how it reports a fault in one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dkd.io.digests import Source


class StoredColumn(ABC):
    """A read-only view of a column's folder. `open_column` returns one, and `find_fault` is given one."""

    name: str
    """The column's name in its cache. It is empty for a folder that was opened by itself, or is a whole cache."""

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
    def settings(self) -> dict[str, Any]:
        """The settings that the finished column was made with."""

    @property
    @abstractmethod
    def splits(self) -> dict[str, list[str]]:
        """The names of the arrays in each split of the finished column."""

    @property
    @abstractmethod
    def format_version(self) -> int:
        """What `Column.format_version` was when the column was begun."""

    @property
    @abstractmethod
    def predates_fault_checks(self) -> bool:
        """Whether dkd 0.2 or earlier wrote the finished column, so that it may have what `find_fault` looks for."""

    @property
    @abstractmethod
    def needed(self) -> dict[str, "StoredColumn"]:
        """The columns that this one was made from, by name. Only `find_fault` and `earlier_outputs` are given them."""

    @property
    @abstractmethod
    def content_digest(self) -> str:
        """A digest of the bytes of every shard, for the `sources` of a column that is made from this one."""

    @abstractmethod
    def records(self, split: str, arrays: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """Streams a split's records in order, each with the named `arrays` among its keys.

        A record also has the keys of the `needed` columns, and `arrays` may name theirs.
        """


class Fault(NamedTuple):
    """Something that an earlier release of dkd got wrong in a stored column."""

    description: str
    """What is wrong, in whole sentences. The message has just named the column, so they may begin with "It"."""
    is_grave: bool = True
    """Whether a new run is refused. Otherwise the user only gets a warning."""
