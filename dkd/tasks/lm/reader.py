"""Streams the records of a split: from its own files, from several corpora, or from what is held out of training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

from dkd.api import CorpusFolder, Progress, TableRow, UserError, format_count
from dkd.tasks.lm.holdout import HeldOut, Selection, choose_by_hash
from dkd.tasks.lm.labels import has_blank_reply, without_reply
from dkd.tasks.lm.layouts import Row
from dkd.tasks.lm.overlap import prompt_keys
from dkd.tasks.lm.passages import passage_record, passage_size, passages_of
from dkd.tasks.lm.recipe import Columns, LmRecipe
from dkd.tasks.lm.records import RowRecord

_DEFAULT_VALIDATION_NAMES = ("val", "validation")
"""A missing validation split of one of these names is held out. Any other name may be mistyped, and is refused."""
_USUAL_INPUT_HEADERS = {"input", "request", "question", "query", "text", "sentence", "utterance", "message"}

_Item = Row | RowRecord
"""Stands for one record. It stays a `Row` where it can, since each rank makes records of only its own share."""


class SplitReader:
    """Makes a `RowRecord` of each row, or of each passage of a very long document."""

    def __init__(self, recipe: LmRecipe, folder: CorpusFolder) -> None:
        self.recipe = recipe
        self.config = recipe.data
        self.folder = folder
        self._passage_size = passage_size(recipe.data.max_tokens)

    # Which rows a split has

    @property
    def may_hold_out_by_default(self) -> bool:
        """Whether the recipe leaves it to the corpus's files if a validation set is held out."""
        config = self.config
        has_default_name = config.validation in _DEFAULT_VALIDATION_NAMES
        return not config.holdout_count and config.holdout_by == "hash" and has_default_name

    @property
    def has_holdout(self) -> bool:
        """Whether the validation set is drawn from the training split."""
        if not self.may_hold_out_by_default:
            return self.config.holdout_count > 0
        return self.folder.lacks_table(self.config.validation) and self.folder.has_table(self.config.train)

    def is_held_out(self, split: str) -> bool:
        return split == self.config.validation and split != self.config.train and self.has_holdout

    def corpora_of(self, split: str) -> list[str]:
        """Returns the names of the tables that a split's records come from, in order."""
        if split == self.config.train:
            return list(self.config.training_corpora)
        return [self.config.train] if self.is_held_out(split) else [split]

    def row_range(self, name: str) -> tuple[int, int | None]:
        """Returns the start and the stop of the rows that a split or a corpus is taken from. None is the end."""
        config = self.config
        training_stop = config.holdout_count + config.max_examples if config.max_examples else None
        first_rows_held_out = config.holdout_count if config.holdout_by == "first" else 0
        if name == config.train:
            return first_rows_held_out, training_stop
        if name in config.corpora:
            return 0, None
        if name == config.validation and config.holdout_count:
            return 0, first_rows_held_out or training_stop
        return 0, config.max_scored

    def describe_holdout(self) -> str:
        """Returns what the validation set is, as the end of a sentence."""
        train = self.config.train
        if self.config.holdout_by == "first":
            return f"the first {format_count(self.config.holdout_count, 'rows')} of {train}"
        count = len(self._held_out.validation)
        if self._held_out.excerpts:
            return f"{format_count(count, 'excerpts')} held out of {train}, whose documents are too long to spare one"
        return f"{format_count(count, 'rows')} held out of {train} by hash"

    # Reading

    def read(self, split: str, start: int = 0, step: int = 1) -> Iterator[RowRecord]:
        """Streams the split's records from `start`, at every `step`, so that several ranks can share them."""
        is_training = split == self.config.train
        for index, (name, item) in islice(enumerate(self._items_by_corpus(split)), start, None, step):
            record = self.record(item, is_training=is_training)
            yield self._limit_labels(record, index) | {"corpus": name} if is_training else record

    def preview(self) -> Iterator[RowRecord]:
        """Streams the training split's records with no holdout by hash, and so without first reading all of them."""
        for index, row in enumerate(self._rows_in_range(self.config.train)):
            for item in self._items_of(row, is_training=True):
                yield self._limit_labels(self.record(item, is_training=True), index)

    def _limit_labels(self, record: RowRecord, index: int) -> RowRecord:
        """Returns the training record at `index`, without its reply if it is beyond `data.max_labels`."""
        max_labels = self.config.max_labels
        if max_labels is None or index < max_labels:
            return record
        if "text" in record:
            raise UserError(f"{record['location']} is plain text, and data.max_labels needs a prompt or a chat.")
        return without_reply(record)

    def first_rows(self, name: str, count: int) -> Iterator[Row]:
        """Streams up to `count` rows from a table's start. To keep memory low, a very long text is the last of them."""
        _, stop = self.row_range(name)
        for row in islice(self._table_rows(name), min(count, stop or count)):
            yield row
            if self._may_have_passages(row):
                return

    def record(self, item: _Item, *, is_training: bool) -> RowRecord:
        """Returns a row's record with its keys and location. An item that is a record already comes back as it is."""
        if not isinstance(item, Row):
            return item
        record = item.record()
        teacher = self.recipe.teacher
        if "text" in record and is_training and teacher.reply_tokens:
            key = "teacher.generate" if teacher.generate else "teacher.replies.max_tokens"
            raise UserError(
                f"{item.location} is plain text, and {key} needs a prompt or a chat. If the text is a prompt, name its "
                "column in data.columns.prompt."
            )
        if teacher.replies.max_tokens and has_blank_reply(record):
            record = without_reply(record)
        return record | prompt_keys(record, is_scored=not is_training) | {"location": item.location}

    def _items_by_corpus(self, split: str) -> Iterator[tuple[str, _Item]]:
        """Streams the split's items, each with the name of its table, and refuses a table that gives none."""
        for table in self.corpora_of(split):
            has_items = False
            for item in self._items(table if split == self.config.train else split):
                has_items = True
                yield table, item
            if not has_items:
                raise UserError(
                    f"{self.folder.describe(table)} has no rows for the split {split}, after those that are held out "
                    "for validation. Add rows or a validation file, or lower data.holdout."
                )

    def _items(self, name: str) -> Iterator[_Item]:
        """Streams the items of a scored split, or of one of the training corpora."""
        if self.config.holdout_by == "hash" and self.is_held_out(name):
            yield from self._held_out_items()
            return

        held_out = self._held_out if name == self.config.train else HeldOut()
        is_training = name in self.config.training_corpora
        for index, row in enumerate(self._rows_in_range(name)):
            if index not in held_out.row_indices:
                yield from self._items_of(row, is_training=is_training, without=held_out.excerpts.get(index, ()))

    def _items_of(self, row: Row, *, is_training: bool, without: Sequence[range] = ()) -> Iterator[_Item]:
        """Yields the row, or else the passages of its text, which leave out the excerpts in `without`."""
        if (without or self._may_have_passages(row)) and "text" in row.record():
            yield from passages_of(self.record(row, is_training=is_training), self._passage_size, without)
        else:
            yield row

    def _may_have_passages(self, row: Row) -> bool:
        has_long_cell = any(isinstance(cell, str) and len(cell) > self._passage_size for cell in row.cells.values())
        return has_long_cell and self.config.long_text == "windows"

    @cached_property
    def _held_out(self) -> HeldOut:
        """What is held out of the training split by hash. Choosing it takes a pass over that split."""
        if self.config.holdout_by != "hash" or not self.is_held_out(self.config.validation):
            return HeldOut()

        def read_rows() -> Iterator[RowRecord]:
            return (row.record() for row in self._rows_in_range(self.config.train))

        return choose_by_hash(read_rows, self.config.holdout, may_excerpt=self.config.long_text == "windows")

    def _held_out_items(self) -> Iterator[_Item]:
        """Collects what is held out by hash in one pass over the training split, and returns it in its own order."""
        items: dict[Selection, list[_Item]] = {selection: [] for selection in self._held_out.validation}
        selections_by_row = defaultdict(list)
        for selection in items:
            selections_by_row[selection.row_index].append(selection)

        for index, row in enumerate(self._rows_in_range(self.config.train)):
            for selection in selections_by_row.get(index, ()):
                if selection.characters is None:
                    items[selection] += self._items_of(row, is_training=False)
                else:
                    excerpt = passage_record(row.record() | {"location": row.location}, selection.characters)
                    # It gets a key of its own. Its document's key would keep the rest of that out of training.
                    items[selection].append(excerpt | prompt_keys(excerpt))
            Progress.moved()
        return chain.from_iterable(items.values())

    def _rows_in_range(self, name: str) -> Iterator[Row]:
        """Streams the rows that the recipe takes for a split or a corpus, before any holdout by hash."""
        table = self.config.train if self.is_held_out(name) else name
        return islice(self._table_rows(table), *self.row_range(name))

    def _table_rows(self, name: str) -> Iterator[Row]:
        columns = None
        for cells, location in self.folder.rows(name, drop_parquet_nulls=True):
            columns = columns or self._columns_for(cells, location)
            yield Row(cells, location, columns, self.config.ignored_fields)

    def _columns_for(self, first_cells: TableRow, location: str) -> Columns:
        """Returns `data.columns` for a table. Where the teacher answers, a table's only column holds the prompts."""
        columns = self.config.columns
        if not self.recipe.teacher.replies.max_tokens or len(first_cells.columns) != 1 or columns.prompt != "prompt":
            return columns
        if Row(first_cells, location, columns).has_prompt_or_reply():
            return columns

        (name,) = first_cells.columns
        # Nothing else tells a CSV file's header from a first input, which would be lost if it were taken for one.
        if first_cells.header and name not in _USUAL_INPUT_HEADERS:
            raise UserError(
                f"The table of {location} has one column, whose first line is read as {name!r}. If that is an "
                "input, put a line that says prompt above it. If it is the header, set "
                f"data.columns.prompt={name}."
            )
        return columns.model_copy(update={"prompt": name})
