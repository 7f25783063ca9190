"""The language model task's `DataSpec`: a table for each split, of chats, prompts with completions, or plain text."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from dkd.api import CorpusFolder, DataSpec, Holdout, Source, Splits, UserError, locked, log, read_table, source_of_file
from dkd.tasks.lm import sample
from dkd.tasks.lm.layouts import Row, named_columns
from dkd.tasks.lm.messages import ASSISTANT
from dkd.tasks.lm.overlap import overlap_keys, prompt_keys
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord

_ROWS_TO_CHECK = 1000


class LmData(DataSpec):
    """Reads each split's table. Each row becomes a `RowRecord`."""

    def __init__(self, recipe: LmRecipe) -> None:
        config = recipe.data
        self.recipe = recipe
        self.config = config
        self.splits = Splits(config.train, config.validation, tuple(config.test))
        self._folder = CorpusFolder(config.root, "Check data.root. To validate on training rows, set data.holdout.")
        self._holdout = Holdout("first", count=config.holdout)
        if config.exclude_overlap:
            self.overlap_keys = overlap_keys

    def _is_held_out(self, split: str) -> bool:
        return self.config.holdout > 0 and split == self.splits.validation

    def _table_name(self, split: str) -> str:
        return self.splits.train if self._is_held_out(split) else split

    def has_files(self, split: str) -> bool:
        """Returns whether the table that a split is read from is on this machine."""
        return self._folder.has_table(self._table_name(split))

    def path(self, split: str) -> Path:
        """Returns the table that a split is read from, and refuses one that is missing."""
        return self._folder.table(self._table_name(split))

    def files(self) -> list[Path]:
        return [self.path(split) for split in (self.splits.train, *self.splits.evaluated)]

    def fetch(self) -> None:
        self.write_sample()
        super().fetch()  # This refuses a missing table.

    def write_sample(self) -> None:
        """Generates a missing sample corpus. That needs no network, so whichever stage comes first may do it."""
        root = self.config.root
        if not self.config.corpus or not root or self.has_files(self.splits.train):
            return
        with locked(root, wait=True):
            if not self.has_files(self.splits.train):  # Another rank may have written it while this one waited.
                sample.write(root)

    def row_range(self, split: str) -> tuple[int, int | None]:
        """Returns the start and the stop of a split's rows in its table. A stop of None is the table's end."""
        config = self.config
        if split == self.splits.train:
            stop = config.holdout + config.max_examples if config.max_examples else None
            return config.holdout, stop
        if self._is_held_out(split):
            return 0, config.holdout
        return 0, config.max_scored

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        path = self.path(split) if required or self.has_files(split) else None
        return {split: source_of_file(path)}

    def check_columns(self) -> None:
        """Refuses a split whose first rows lack a column that the recipe names, or have no reply to learn from."""
        self.write_sample()
        for split in (self.splits.train, *self.splits.evaluated):
            if not self.has_files(split):
                continue

            rows = list(islice(self._rows(split), _ROWS_TO_CHECK))
            if split == self.splits.train:
                self._refuse_absent_columns(rows)

            records = list(islice(self.read(split), _ROWS_TO_CHECK))
            if not self.recipe.teacher.generate and not any(has_reply(record) for record in records):
                raise UserError(
                    f"{rows[0].location} has no reply, and neither has any of the rows after it. It has: "
                    f"{', '.join(rows[0].cells)}. Check data.columns.completion, or set teacher.generate."
                )

    def _refuse_absent_columns(self, rows: list[Row]) -> None:
        """Refuses a name in `data.columns` that none of these training rows has.

        Otherwise a mistyped name could go unnoticed, with the rows being read from another of their columns.
        """
        absent_columns = {}
        for key, name in named_columns(self.config.columns).items():
            if not any(row.find(name) for row in rows):
                absent_columns[key] = name

        # A recipe for prompts and completions, such as lm/gsm8k-cpu, serves for a file of chats too.
        is_all_chats = all(row.find(self.config.columns.messages) for row in rows)
        if is_all_chats and absent_columns.keys() == {"prompt", "completion"}:
            return

        if self.recipe.teacher.generate:  # The teacher writes the replies, so the rows need none.
            absent_columns.pop("completion", None)
        if rows and absent_columns:
            key, name = next(iter(absent_columns.items()))
            raise UserError(
                f"data.columns.{key} is {name}, and {self.path(self.splits.train)} has no such column. "
                f"It has: {', '.join(rows[0].cells)}."
            )

    def log_columns(self, split: str) -> None:
        """Tells the user which columns of a split's table are read, and which are not."""
        used_columns: dict[str, None] = {}  # These dictionaries are sets that keep their order.
        all_columns: dict[str, None] = {}
        for row in islice(self._rows(split), _ROWS_TO_CHECK):
            used_columns |= dict.fromkeys(row.columns_in_use())
            all_columns |= dict.fromkeys(row.cells)

        message = f"The split {split} is read from these columns of {self.path(split).name}: {', '.join(used_columns)}."
        unused_columns = [column for column in all_columns if column not in used_columns]
        if unused_columns:
            message += f" Not used: {', '.join(unused_columns)}."
        log.info(message)

    def read(self, split: str, start: int = 0, step: int = 1) -> Iterator[RowRecord]:
        """Streams the split's records from `start`, at every `step`, so that several ranks can share them."""
        is_training = split == self.splits.train
        has_rows = False
        for row in self._rows(split, start, step):
            has_rows = True
            record = row.record()
            if "text" in record and is_training and self.recipe.teacher.generate:
                raise UserError(f"{row.location} is plain text, and teacher.generate needs a prompt or a chat.")
            yield record | prompt_keys(record, is_scored=not is_training) | {"location": row.location}

        # A rank with a later `start` may get no rows of a split that is small but not empty.
        if not has_rows and start == 0:
            raise UserError(f"{self.path(split)} has no rows for the split {split}. Check the file, and data.holdout.")

    def _rows(self, split: str, start: int = 0, step: int = 1) -> Iterator[Row]:
        """Streams the rows of the table that belong to the split, from the split's row `start`, at every `step`."""
        table = read_table(self.path(split), drop_parquet_nulls=True)
        if split != self.splits.train and self._is_held_out(split):
            rows = self._holdout.select(table)
        else:
            rows = islice(table, *self.row_range(split))

        for cells, location in islice(rows, start, None, step):
            yield Row(cells, location, self.config.columns, self.config.ignored_fields)


def has_reply(record: RowRecord) -> bool:
    """Returns whether a record has text to predict, even if the teacher generates no reply."""
    if "text" in record:
        return True
    counted_messages = record["messages"][record["loss_start"] :]
    return any(message["role"] == ASSISTANT for message in counted_messages)
