"""Reads a plain text file as a table with one column, `text`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from dkd.io.lines import read_lines, read_text

SampleBy = Literal["document", "paragraph", "line"]
"""What one row of a text file is: the whole file, the lines between two blank ones, or a line."""


def document_rows(path: Path, sample_by: SampleBy) -> Iterator[tuple[Any, str]]:
    """Streams a file's rows with their locations. Line ends become LF, and blank text makes no row."""
    if sample_by == "document":
        text = read_text(path).replace("\r", "\n")  # Only a CR that no LF followed is left.
        if text.strip():
            yield {"text": text}, str(path)
        return

    numbered_lines = enumerate(read_lines(path, split_at_cr=True), 1)
    for has_text, group in groupby(numbered_lines, key=lambda numbered_line: bool(numbered_line[1].strip())):
        if not has_text:
            continue
        if sample_by == "line":
            for line_number, line in group:
                yield {"text": line}, f"{path}, line {line_number}"
        else:
            line_numbers, lines = zip(*group, strict=True)
            yield {"text": "\n".join(lines)}, f"{path}, line {line_numbers[0]}"
