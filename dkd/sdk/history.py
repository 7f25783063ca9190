"""What a task declares so that the caches of its earlier releases stay usable, and no teacher has to run again.

`Column` and `TeacherSpec` inherit these members, whose defaults suit a task that has never changed. Override one only
when you release a change to a task whose caches users already have. `dkd/cache/upgrade.py` acts on them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dkd.sdk.stored_column import Fault, StoredColumn


class EarlierOutputs(ABC):
    """Reads a stored column of another form as today's `ReusingPreprocessor` would have stored it."""

    @abstractmethod
    def keys(self, split: str) -> Iterable[Sequence[object]]:
        """Yields, for each stored sample of a split in order, the `key` of each input that the sample answers.

        A key of None stands for an output that must not be reused. A split that has no use yields nothing.
        """

    @abstractmethod
    def outputs(self, sample: Any) -> Sequence[Any]:
        """Returns a stored `Sample`'s outputs in today's form, one for each of its keys."""


class ColumnHistory:
    """The members of a `Column` that say how it differs from the one that an earlier release stored."""

    def optional_settings(self) -> set[str]:
        """Returns the keys of `settings` and `sources` that a stored column may lack, and still be current.

        List a key that a later release added, for as long as its value has the effect that its absence had. That is
        usually while it is at its default.
        """
        return set()

    def unused_settings(self, device: torch.device) -> set[str]:
        """Returns the keys of `optional_settings` that have no effect on this device.

        A column that is built on the device leaves them out of its fingerprint.
        """
        return set()

    def format_version(self) -> int:
        """Returns the version that a new folder of this column gets.

        Raise it when the same settings and sources give other contents than they once did. A stored folder keeps its
        version. When a folder of an earlier version is finished or repaired, it also keeps its assets.
        """
        return 1

    def can_finish_earlier_folder(self, assets: Mapping[str, Path]) -> bool:
        """Returns whether today's records line up with the shards of an earlier `format_version`.

        It is called after `scan` has written `assets`. If it returns False, the unfinished folder is refused.
        """
        return True

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        """Searches a finished folder that an earlier release of dkd wrote for something that the release got wrong.

        The search may be slow, since each machine remembers the columns in which nothing was found.
        """
        return None

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        """Returns a reader of a nearby column's outputs, if they are what this column's teacher gives on this device.

        It is asked about every finished column that is not marked with this one's `teacher_identity`, whatever its task
        or release. So look at `stored.name` first, and then at its settings and sources.
        """
        return None


class CacheHistory:
    """The members of a `TeacherSpec` that say what else its caches may hold, besides today's columns."""

    shared_folders: Sequence[str] = ()
    """The cache's subfolders whose entries are named after their content. A new cache nearby links to them."""

    def single_folder_columns(self) -> list[Any]:
        """Returns the training `Column`s that the task's caches once held together in one folder, if they did."""
        return []
