"""Reads users' text files, compressed or not, a line at a time or whole."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any

from rich.filesize import decimal

from dkd.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LONGEST_LINE, LARGEST_TEXT = 16_000_000, 1_000_000_000
"""In bytes. A row of 100 regions' features has 1.1 MB, and VQA v2's training annotations 0.35 GB."""


COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
_ZSTD_OPTIONS = {zstd.DecompressionParameter.window_log_max: 31}
"""Large dumps are compressed with `zstd --long=31`, which a reader must allow."""
_READ_BYTES = 1 << 16


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Decompressed, as the end of its name says."""
    codec = COMPRESSIONS.get(path.suffix.lower())
    options = {"options": _ZSTD_OPTIONS} if codec is zstd else {}
    try:
        with codec.open(path, **options) if codec else path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if not codec or getattr(error, "errno", None):
            raise
        kind = codec.__name__.rpartition(".")[2]
        raise UserError(f"{path} is not a whole {kind} file ({error}). Copy or compress it again.") from None


def compressed(path: Path, content: bytes) -> bytes:
    """As the end of its name says."""
    ending = path.suffix.lower()
    if ending == ".gz":
        return gzip.compress(content, mtime=0)
    return COMPRESSIONS[ending].compress(content) if ending in COMPRESSIONS else content


def files_named(folder: Path, names: Iterable[str]) -> list[Path]:
    """Returns the files there with one of these names, compressed or not. If none has, case makes no difference."""
    paths = [folder / f"{name}{ending}" for name in names for ending in ("", *COMPRESSIONS)]
    if exact := [path for path in paths if path.is_file()]:
        return exact

    found = []
    for parent in dict.fromkeys(path.parent for path in paths):
        with suppress(OSError):
            wanted = {path.name.lower() for path in paths if path.parent == parent}
            found += [path for path in sorted(parent.iterdir()) if path.name.lower() in wanted and path.is_file()]
    return found


def read_lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from decode_lines(file, str(path))


def any_lines(path: Path) -> Iterator[str]:
    """Unlike in a corpus, a lone CR ends one: spreadsheets on a Mac write that."""
    return (part for line in read_lines(path) for part in line.split("\r"))


def read_text(path: Path, largest: int = LARGEST_TEXT) -> str:
    """A file that is too large is refused before any of it is held."""
    with opened(path) as file:
        if path.is_file():  # A pipe cannot be measured.
            file.seek(largest)
            if file.read(1):
                raise UserError(f"{path} holds more than {decimal(largest)}. Check that it is the right file.")
            file.seek(0)
        return "\n".join(decode_lines(file, str(path), largest))


def decode_lines(stream: IO[bytes], name: str, longest: int = LONGEST_LINE, first: int = 1) -> Iterator[str]:
    """Lines end at LF alone: a CR, U+0085 or U+2028 inside a sentence stays in it."""
    for number, raw in enumerate(iter(partial(stream.readline, longest + 1), b""), first):
        if len(raw) > longest:
            raise UserError(f"{name}, line {number} is longer than {decimal(longest)}. Check that its lines end in LF.")
        try:
            line = raw.decode("utf-8-sig" if number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            raise _not_utf8(name, number, raw[error.start]) from None
        if "\0" in line:
            raise _not_utf8(name, number, 0)
        yield line.rstrip("\r\n")


def arriving_lines(stream: Any, name: str) -> Iterator[list[str]]:
    """The whole lines that a pipe has ready, as soon as it has any."""
    pending, number = b"", 1
    while (block := stream.read1(_READ_BYTES)) or pending:
        pending += block
        end = pending.rfind(b"\n") + 1 if block and len(pending) <= LONGEST_LINE else len(pending)
        if lines := list(decode_lines(BytesIO(pending[:end]), name, first=number)):
            yield lines
        pending, number = pending[end:], number + len(lines)


def _not_utf8(name: str, number: int, byte: int) -> UserError:
    return UserError(
        f"{name}, line {number}: not UTF-8 text (byte {byte:#04x}). "
        "Save it as UTF-8; if it is compressed, end its name with .gz, .bz2, .xz or .zst."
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
