"""Finds the files of a corpus's splits."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dkd.errors import UserError
from dkd.io.lines import files_named
from dkd.io.paths import expand_user
from dkd.io.tables import TABLE_FORMATS, file_format, tables_named
from dkd.reporting.progress import log


@dataclass(frozen=True)
class CorpusFolder:
    """The folder that holds a corpus, in which any file may be compressed.

    A split's table is named after the split, in any format that `read_table` takes: `train.csv`, `val.jsonl.zst`.
    The `find` methods return None for a file that is missing, and the others refuse it.
    """

    root: Path | None
    """The folder, or None if the recipe does not set `data.root`."""
    remedy: str = "Check data.root and the names of the splits."
    """What a message tells the user to do about a missing file."""

    def find_file(self, name: str) -> Path | None:
        """Returns the file or folder of this name, or else a compressed copy of it. `name` may also be a path."""
        if self.root is None:
            return None
        path = self.root / expand_user(name)
        if path.exists():
            return path
        return next(iter(files_named(self.root, [str(expand_user(name))])), None)

    def file(self, name: str) -> Path:
        """Returns the file or folder of this name, and refuses one that is missing."""
        path = self.find_file(name)
        if path is None:
            raise UserError(f"{self._required_root() / name} does not exist, compressed or not. {self.remedy}")
        return path

    def has_table(self, split: str) -> bool:
        return self.root is not None and bool(tables_named(self.root, split))

    def find_table(self, split: str) -> Path | None:
        """Returns a split's table, and refuses a split that is there in two formats.

        A table may be there both plain and compressed, as `gunzip --keep` leaves it. The plain one is then read.
        """
        tables = tables_named(self.root, split) if self.root else []
        if not tables:
            return None

        table, *alternatives = tables
        for alternative in alternatives:
            if file_format(alternative) != file_format(table):
                raise UserError(f"{table} and {alternative.name} are both the split {split}. Keep one of them.")
            _warn_once(f"{alternative} is not read, since {table.name} is beside it.")
        return table

    def table(self, split: str) -> Path:
        """Returns a split's table, and refuses one that is missing."""
        table = self.find_table(split)
        if table is None:
            names = f"{split}{' or '.join(TABLE_FORMATS)}"
            raise UserError(f"{self._required_root()} has no {names}. {self.remedy}")
        return table

    def _required_root(self) -> Path:
        if self.root is None:
            raise UserError("data.root is not set. Give the folder that holds a file for each split.")
        return self.root


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
