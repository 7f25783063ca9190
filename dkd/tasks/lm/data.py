"""The language model task's `DataSpec`: tables or text files of chats, prompts with completions, or plain text."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dkd.api import CorpusFolder, DataSpec, DownloadError, Source, Splits, UserError, cached_digest, digest, locked, log
from dkd.tasks.lm import sample
from dkd.tasks.lm.context import TeacherContext
from dkd.tasks.lm.layouts import Row, named_columns
from dkd.tasks.lm.messages import ASSISTANT
from dkd.tasks.lm.overlap import overlap_keys
from dkd.tasks.lm.reader import SplitReader
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.snips import Snips

_ROWS_TO_CHECK = 1000
_REMEDY = "Check data.root and the names of the splits. To validate on training rows, set data.holdout."


class LmData(DataSpec):
    """Finds, identifies and checks each split's files. Its `reader` makes their records."""

    def __init__(self, recipe: LmRecipe) -> None:
        config = recipe.data
        self.recipe = recipe
        self.config = config
        self.splits = Splits(config.train, config.validation, tuple(config.test))
        is_public = config.corpus == "snips" and not config.root and not config.hub
        self.public_root = Path("data", "snips").resolve() if is_public else None
        self.folder = CorpusFolder.of(config, config.train, self.splits.evaluated, _REMEDY, root=self.public_root)
        self.reader = SplitReader(recipe, self.folder)
        self.context = TeacherContext(recipe, self.folder, self.reader)
        if config.exclude_overlap:
            self.overlap_keys = overlap_keys

    def read(self, split: str, start: int = 0, step: int = 1) -> Iterator[RowRecord]:
        """Streams the split's records from `start`, at every `step`, so that several ranks can share them."""
        return self.reader.read(split, start, step)

    # The files

    def has_files(self, split: str) -> bool:
        """Returns whether all the files that a split is read from are on this machine."""
        return all(map(self.folder.has_table, self.reader.corpora_of(split)))

    def _files_of(self, split: str) -> list[Path]:
        return [path for name in self.reader.corpora_of(split) for path in self.folder.tables(name)]

    def files(self) -> list[Path]:
        return [path for split in (self.splits.train, *self.splits.evaluated) for path in self._files_of(split)]

    def fetch(self) -> None:
        self.write_sample()
        self._download_public_corpus()
        scored_splits = self.splits.tests if self.config.holdout_count else self.splits.evaluated
        self.folder.fetch([*self.config.training_corpora, *scored_splits], self.context.names_in_corpus())
        super().fetch()  # This refuses a missing table.

    def _download_public_corpus(self) -> None:
        if not self.public_root or self.folder.has_table(self.splits.train):
            return
        try:
            Snips().fetch("snips", self.public_root)
        except DownloadError as error:
            raise UserError(f"{error}\nIf you have a copy of snips, add data.root=DIR.") from None

    def write_sample(self) -> None:
        """Generates a missing sample corpus. That needs no network, so whichever stage comes first may do it."""
        root = self.config.root
        if self.config.corpus != "sample" or not root or self.folder.has_table(self.splits.train):
            return
        with locked(root, wait=True):
            if not self.folder.has_table(self.splits.train):  # Another rank may have written it in the meantime.
                sample.write(root)

    # What identifies a split

    def sources(self, split: str, *, required: bool) -> dict[str, Source]:
        if self.reader.is_held_out(split):
            return {split: self.folder.source(self.splits.train, required=required)}
        return {name: self.folder.source(name, required=required) for name in self.reader.corpora_of(split)}

    def selection(self, split: str) -> dict[str, Any]:
        """Returns what the recipe alone says about which rows a split has. The name of its column depends on this."""
        config = self.config
        is_training = split == self.splits.train
        selection: dict[str, Any] = {"rows": list(self.reader.row_range(split))}
        if config.holdout_count and config.holdout_by == "hash" and (is_training or self.reader.is_held_out(split)):
            selection["holdout"] = config.holdout_count
        if is_training and len(config.training_corpora) > 1:
            selection["corpora"] = list(config.training_corpora)
        if is_training and config.max_labels is not None:
            selection["data.max_labels"] = config.max_labels
        return selection

    def default_holdout_settings(self, split: str) -> dict[str, Any]:
        """Returns what else shapes a split if the corpus has no validation file, or is not here to tell."""
        if not self.reader.may_hold_out_by_default or split not in (self.splits.train, self.splits.validation):
            return {}
        is_unwritten_sample = self.config.corpus == "sample" and not self.folder.has_table(self.splits.train)
        if is_unwritten_sample or self.folder.has_table(self.splits.validation):
            return {}
        rule = "held out to fit the corpus" if self.config.holdout == "auto" else "held out"
        return {"the validation set": rule, "data.max_examples": self.config.max_examples}

    def optional_settings(self) -> set[str]:
        """Without the corpus, only a stored column knows whether its validation set was held out."""
        return set() if self.reader.has_holdout else set(self.default_holdout_settings(self.splits.train))

    def has_record(self, split: str, is_match: Callable[[RowRecord], bool], question: object) -> bool:
        """Returns whether any of a split's records is a match. For large files, each machine remembers the answer.

        `question` is a JSON value that stands for `is_match`, and for all that it depends on beyond the keys `data.*`.
        """
        kind = digest([question, split, self.config.flat(), self.reader.has_holdout])
        answer = cached_digest(self._files_of(split), kind, lambda: str(any(map(is_match, self.read(split)))))
        return answer == "True"

    # Checking the first rows

    def check_columns(self) -> None:
        """Refuses a corpus whose first rows lack a column that the recipe names, or have no reply to learn from."""
        self.write_sample()
        splits = (self.splits.train, *self.splits.evaluated)
        names = dict.fromkeys(
            name for split in splits if self.has_files(split) for name in self.reader.corpora_of(split)
        )
        first_rows = {name: list(self.reader.first_rows(name, _ROWS_TO_CHECK)) for name in names}
        if self.has_files(self.splits.train):
            self._refuse_absent_columns([row for name in self.config.training_corpora for row in first_rows[name]])
        if self.recipe.teacher.replies.max_tokens and all(map(self.has_files, splits)):
            self._refuse_mistyped_completion([row for rows in first_rows.values() for row in rows])

        for name, rows in first_rows.items():
            records = [self.reader.record(row, is_training=name in self.config.training_corpora) for row in rows]
            if not self.recipe.teacher.reply_tokens and not any(has_reply(record) for record in records):
                raise UserError(
                    f"{rows[0].location} has no reply, and neither has any of the rows after it. It has: "
                    f"{', '.join(rows[0].cells)}. Check data.columns.completion, or set teacher.replies.max_tokens."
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

        if self.recipe.teacher.reply_tokens:  # The teacher writes the replies, so the rows need none.
            absent_columns.pop("completion", None)
        if rows and absent_columns:
            key, name = next(iter(absent_columns.items()))
            raise UserError(
                f"data.columns.{key} is {name}, and {self.folder.describe(self.splits.train)} has no such column. "
                f"It has: {', '.join(rows[0].cells)}."
            )

    def _refuse_mistyped_completion(self, rows: list[Row]) -> None:
        """Refuses a name for the replies that no table has, if a column that is not read may hold them.

        Otherwise the teacher's replies would take the place of the corpus's own, even as the references.
        """
        name = named_columns(self.config.columns).get("completion")
        if not name or self.recipe.teacher.examples or any(row.find(name) for row in rows):
            return
        for row in rows:
            if not has_reply(row.record()) and set(row.cells) - set(row.columns_in_use()):
                raise UserError(
                    f"data.columns.completion is {name}, and no split has such a column. {row.location} has: "
                    f"{', '.join(row.cells)}. If no row has a reply, set data.columns.completion=completion."
                )

    def log_origin(self, split: str) -> None:
        """Tells the user where a split comes from: which columns are read and which are not, or what is held out."""
        if self.reader.is_held_out(split):
            log.info(f"The split {split} is {self.reader.describe_holdout()}.")
            return

        for name in self.reader.corpora_of(split):
            used_columns: dict[str, None] = {}  # These dictionaries are sets that keep their order.
            all_columns: dict[str, None] = {}
            for row in self.reader.first_rows(name, _ROWS_TO_CHECK):
                used_columns |= dict.fromkeys(row.columns_in_use())
                all_columns |= dict.fromkeys(row.cells)

            first_file, *other_files = self.folder.tables(name)
            files = f"{first_file.name} and {len(other_files):,} more" if other_files else first_file.name
            message = f"The split {name} is read from these columns of {files}: {', '.join(used_columns)}."
            unused_columns = [column for column in all_columns if column not in used_columns]
            if unused_columns:
                message += f" Not used: {', '.join(unused_columns)}."
            if unused_columns or split == self.splits.train:
                log.info(message)
            else:
                log.debug(message)


def has_reply(record: RowRecord) -> bool:
    """Returns whether a record has text to predict, even if the teacher generates no reply."""
    if "text" in record:
        return True
    counted_messages = record["messages"][record["loss_start"] :]
    return any(message["role"] == ASSISTANT for message in counted_messages)
