"""Reads users' text files, gzipped or not, a line at a time or whole."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO

from rich.filesize import decimal

from dkd.errors import UserError

LONGEST_LINE, LARGEST_TEXT = 16_000_000, 1_000_000_000
"""In bytes. A row of 100 regions' features has 1.1 MB, and VQA v2's training annotations 0.35 GB."""


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None


def read_lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        yield from decode_lines(file, str(path))


def read_text(path: Path, largest: int = LARGEST_TEXT) -> str:
    """A file that is too large is refused before any of it is held."""
    with _opened(path) as file:
        if path.is_file():  # A pipe cannot be measured.
            file.seek(largest)
            if file.read(1):
                raise UserError(f"{path} holds more than {decimal(largest)}. Check that it is the right file.")
            file.seek(0)
        return "\n".join(decode_lines(file, str(path), largest))


def decode_lines(stream: IO[bytes] | gzip.GzipFile, name: str, longest: int = LONGEST_LINE) -> Iterator[str]:
    """Lines end at LF alone: a CR, U+0085 or U+2028 inside a sentence stays in it."""
    for number, raw in enumerate(iter(partial(stream.readline, longest + 1), b""), 1):
        if len(raw) > longest:
            raise UserError(f"{name}, line {number} is longer than {decimal(longest)}. Check that its lines end in LF.")
        try:
            line = raw.decode("utf-8-sig" if number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            raise _not_utf8(name, number, raw[error.start]) from None
        if "\0" in line:
            raise _not_utf8(name, number, 0)
        yield line.rstrip("\r\n")


def _not_utf8(name: str, number: int, byte: int) -> UserError:
    return UserError(
        f"{name}, line {number}: not UTF-8 text (byte {byte:#04x}). "
        "Save it as UTF-8; if it is gzipped, end its name with .gz."
    )


def read_parallel(first: Path, second: Path) -> Iterator[tuple[str, str]]:
    number = 0
    for number, (left, right) in enumerate(zip_longest(read_lines(first), read_lines(second)), 1):
        if left is None or right is None:
            longer = second if left is None else first
            blank = not any(line.strip() for line in islice(read_lines(longer), number - 1, None))
            sizes = [sum(1 for _ in read_lines(path)) for path in (first, second)]
            remedy = f"Remove the blank lines at the end of {longer.name}" if blank else "Align them line by line"
            raise UserError(f"{first} has {sizes[0]} lines and {second} has {sizes[1]}. {remedy}.")
        yield left, right
    if not number:
        raise UserError(f"{first} and {second} are empty. Give them a sentence a line.")
    if number == 1 and "\r" in f"{left}{right}":
        raise UserError(f"The lines of {first} or {second} end in CR alone. Save both with LF or CRLF.")
