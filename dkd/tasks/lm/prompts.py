"""Reads the prompts of `dkd generate`: the lines of a text or a pipe, or the rows of a table."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dkd.api import TABLE_FORMATS, UserError, file_format, open_input_lines, read_table
from dkd.tasks.lm.layouts import Row
from dkd.tasks.lm.messages import SYSTEM, USER
from dkd.tasks.lm.recipe import Columns
from dkd.tasks.lm.records import RowRecord

_ROWS_PER_CHUNK = 256


class Prompts(NamedTuple):
    """The prompts of one input."""

    chunks: Iterator[list[RowRecord | None]]
    """None stands for a blank line, or for a row whose prompt is empty."""
    total: int | None
    """The number of prompts, or None for a pipe."""


@contextmanager
def open_prompts(file: Path | None, column: str | None, system: str | None) -> Iterator[Prompts]:
    """Opens a file, or standard input for None or `-`. A fault anywhere in a file is found before any reply.

    `column` is a table's column of prompts, if it has none of the usual names. `system` opens every chat.
    """
    if file and file_format(file) in TABLE_FORMATS:
        total = sum(1 for _ in _table_prompts(file, column, system))
        yield Prompts(_chunks(_table_prompts(file, column, system)), total)
        return

    if column:
        raise UserError(f"--column needs a table, whose name ends in one of: {', '.join(TABLE_FORMATS)}.")
    with open_input_lines(file) as lines:
        is_typed = file in (None, Path("-")) and sys.stdin.isatty()
        line_chunks = _asking_for_each(lines.chunks) if is_typed else lines.chunks
        chunks = ([_line_prompt(line, system) for line in chunk] for chunk in line_chunks)
        yield Prompts(chunks, lines.total)


def _asking_for_each(chunks: Iterator[list[str]]) -> Iterator[list[str]]:
    """Shows a person when the model is ready for the next line."""
    print("Type a prompt, and press Enter. Each is answered by itself. Ctrl-D ends.", file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        chunk = next(chunks, None)
        if chunk is None:
            print(file=sys.stderr)
            return
        yield chunk


def _line_prompt(line: str, system: str | None) -> RowRecord | None:
    if not line.strip():
        return None
    record = {"messages": [{"role": USER, "content": line}], "loss_start": 1, "has_text_prompt": True}
    return _with_system(record, system)


def _table_prompts(file: Path, column: str | None, system: str | None) -> Iterator[RowRecord | None]:
    """Yields the prompt of each row, in any layout that training reads. A row's own last reply is not part of it."""
    columns = Columns(prompt=column) if column else Columns()
    for cells, location in read_table(file, drop_parquet_nulls=True):
        row = Row(cells, location, columns)
        if row.has_prompt():
            yield _with_system(row.record() | {"location": location}, system)
        elif Row(dict.fromkeys(cells.columns, ""), location, columns).has_prompt():
            yield None  # The table has the column, and this row's cell is empty.
        else:
            raise UserError(
                f"{location} has no {column or 'prompt and no messages'}. It has: {', '.join(cells.columns)}. Name the "
                "column of prompts with --column."
            )


def _with_system(record: RowRecord, system: str | None) -> RowRecord:
    """Returns a chat that opens with this system prompt, and refuses one that has another."""
    if not system:
        return record
    if any(message["role"] == SYSTEM for message in record["messages"]):
        raise UserError(f"{record['location']} has a system prompt of its own. Leave out --system.")
    messages = [{"role": SYSTEM, "content": system}, *record["messages"]]
    return record | {"messages": messages, "loss_start": record["loss_start"] + 1}


def _chunks(records: Iterable[RowRecord | None]) -> Iterator[list[RowRecord | None]]:
    remaining = iter(records)
    while True:
        chunk = list(islice(remaining, _ROWS_PER_CHUNK))
        if not chunk:
            return
        yield chunk
