"""Reads the lines to translate, from a file or from a pipe, in chunks that a translator takes at a time."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dkd.io.lines import open_decompressed, read_arriving_lines, read_lines
from dkd.translate.line_translator import LINES_PER_CHUNK


class InputLines(NamedTuple):
    """The lines of one input."""

    chunks: Iterator[list[str]]
    """Each chunk has at most `LINES_PER_CHUNK` lines. From a pipe, it has just the lines that have arrived."""
    total: int | None
    """The number of lines, or None for a pipe."""


@contextmanager
def open_input_lines(file: Path | None) -> Iterator[InputLines]:
    """Opens a file or a named pipe, or standard input for None or `-`."""
    if file and file.is_file():
        total = count_lines(file)  # This also finds a fault anywhere in the file before there is any output.
        yield InputLines(_chunks([read_lines(file)]), total)
    # Any other path is read as a named pipe. That can be read only once, so its lines are not counted first.
    elif file and file != Path("-"):
        with open_decompressed(file) as pipe:
            yield InputLines(_chunks(read_arriving_lines(pipe, str(file))), None)
    else:
        yield InputLines(_chunks(read_arriving_lines(sys.stdin.buffer, "standard input")), None)


def count_lines(file: Path) -> int:
    """Returns the number of lines in a text file, and refuses one that is not text."""
    return sum(1 for _ in read_lines(file))


def _chunks(blocks: Iterable[Iterable[str]]) -> Iterator[list[str]]:
    """Cuts each block of lines into chunks. A chunk never waits for the next block."""
    for block in blocks:
        lines = iter(block)
        while True:
            chunk = list(islice(lines, LINES_PER_CHUNK))
            if not chunk:
                break
            yield chunk
