"""Keeps a teacher's size and speeds in a hidden note beside its cache's columns.

They are in no column, since a column's bytes must not depend on a clock. A training job times its student as the note
says that the teacher was timed: on the same records, with the same batch size and number of threads.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch
from pydantic import BaseModel

from dkd.cache.joined import CacheColumns
from dkd.cache.notes import NOTE_PREFIX
from dkd.errors import UserError
from dkd.io.storage import JsonDocument
from dkd.training.speed import MAX_BATCHES, MAX_SECONDS, Speed, hardware_name, usable_cores

_SHARE_OF_SAME_RECORDS = 0.8
"""A timing outlives an edit of the split if this share of its records is still there."""


class Timing(BaseModel):
    """The teacher's speed under one set of conditions."""

    hardware: str
    threads: int
    batch_size: int
    input_digests: list[str]
    """The records that it was timed on, in order."""
    runtime: str | None
    speed: Speed

    def can_be_matched(self, device: torch.device, batch_size: int, split_digests: Collection[str]) -> bool:
        """Returns whether a student can be timed like this here, on a split whose records have these digests."""
        if self.hardware != hardware_name(device) or self.batch_size != batch_size:
            return False
        if device.type == "cpu" and self.threads > max(usable_cores(), torch.get_num_threads()):
            return False

        remaining = sum(digest in split_digests for digest in self.input_digests)
        if remaining < _SHARE_OF_SAME_RECORDS * len(self.input_digests):
            return False
        # A timing of a few records does not stand for a split that has grown a lot since.
        wanted = min(len(split_digests), MAX_BATCHES * batch_size)
        return self.speed.seconds >= MAX_SECONDS / 2 or remaining >= wanted / 2


class TeacherTimings(JsonDocument):
    """The content of the note."""

    parameters: int | None = None
    bytes: int | None = None
    timings: list[Timing] = []  # noqa: RUF012

    @staticmethod
    def file_name(teacher_identity: str) -> str:
        return f"{NOTE_PREFIX}speed-{teacher_identity[:12]}"

    @classmethod
    def of(cls, cache: CacheColumns, teacher_identity: str) -> Self:
        """Reads a cache's note. One that is missing or damaged is empty, so the cache job times the teacher again."""
        name = cls.file_name(teacher_identity)
        with suppress(UserError, OSError):
            if not cache.remote:
                return cls.read(cache.folder / name)
            with TemporaryDirectory() as scratch:
                (cache.remote / name).copy_to(Path(scratch, name))
                return cls.read(Path(scratch, name))
        return cls()

    def find(self, device: torch.device, batch_size: int, split_digests: Collection[str]) -> Timing | None:
        """Returns the latest timing that can be matched here. One with this process's number of threads comes first."""
        timings = [item for item in reversed(self.timings) if item.can_be_matched(device, batch_size, split_digests)]
        return min(timings, key=lambda timing: timing.threads != torch.get_num_threads(), default=None)
