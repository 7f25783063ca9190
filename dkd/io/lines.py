"""Reads users' UTF-8 text files, a line at a time or whole. The end of a file's name says how it is compressed."""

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

MAX_LINE_BYTES = 16_000_000
"""The most bytes that a line may have. A row of 100 regions' features has 1.1 MB."""
MAX_TEXT_BYTES = 1_000_000_000
"""The most bytes that a file may have if it is read whole. VQA v2's training annotations have 0.35 GB."""

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
"""The codec for each suffix of a compressed file."""
_ZSTD_OPTIONS = {zstd.DecompressionParameter.window_log_max: 31}
"""Large dumps are compressed with `zstd --long=31`, which a reader must allow."""
_PIPE_READ_BYTES = 1 << 16
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MAX_LFS_POINTER_BYTES = 1024


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file to read its bytes, decompressed if its name ends with .gz, .bz2, .xz or .zst.

    A missing file or a damaged compressed stream becomes a `UserError`, also when the block meets it halfway through.
    """
    refuse_lfs_pointer(path)
    codec = COMPRESSIONS.get(path.suffix.lower())
    try:
        if codec is None:
            file = path.open("rb")
        elif codec is zstd:
            file = zstd.open(path, options=_ZSTD_OPTIONS)  # type: ignore[assignment, arg-type, unused-ignore]
        else:
            file = codec.open(path)
        with file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        # A codec's complaint has no errno. An error that has one, such as a denied permission, is no damage.
        is_system_error = bool(getattr(error, "errno", None))
        if codec is None or is_system_error:
            raise
        codec_name = codec.__name__.rpartition(".")[2]
        raise UserError(f"{path} is not a whole {codec_name} file ({error}). Copy or compress it again.") from None


def refuse_lfs_pointer(path: Path) -> None:
    """Refuses the few lines that a clone without Git LFS has in place of a large file."""
    is_small_file = path.is_file() and path.stat().st_size <= _MAX_LFS_POINTER_BYTES
    if is_small_file and path.read_bytes().startswith(_LFS_POINTER):
        raise UserError(f"{path} is only a Git LFS pointer to the data. Run `git lfs pull` in its repository.")


def compress_for(path: Path, content: bytes) -> bytes:
    """Returns `content`, compressed as the end of the path's name says. Equal content gives equal bytes."""
    codec = COMPRESSIONS.get(path.suffix.lower())
    if codec is None:
        return content
    if codec is gzip:
        return gzip.compress(content, mtime=0)
    return codec.compress(content)


def encode_lines(path: Path, lines: Iterable[str]) -> bytes:
    """Returns the content of a text file with these lines, compressed as the end of the path's name says."""
    content = b"".join(f"{line}\n".encode() for line in lines)
    return compress_for(path, content)


def files_named(folder: Path, names: Iterable[str]) -> list[Path]:
    """Returns the files in `folder` that have one of these names, compressed or not.

    If no name matches exactly, case makes no difference. A name may begin with a subfolder.
    """
    candidates = [folder / f"{name}{suffix}" for name in names for suffix in ("", *COMPRESSIONS)]
    matches = [path for path in candidates if path.is_file()]
    if matches:
        return matches

    # No name matched exactly, so look through each folder again without regard to case.
    for parent in dict.fromkeys(path.parent for path in candidates):
        lowercase_names = {path.name.lower() for path in candidates if path.parent == parent}
        with suppress(OSError):
            siblings = sorted(parent.iterdir())
            matches += [path for path in siblings if path.name.lower() in lowercase_names and path.is_file()]
    return matches


def read_lines(path: Path, *, split_at_cr: bool = False) -> Iterator[str]:
    """Streams the lines of a UTF-8 file, compressed or not, without their line ends.

    A line ends at LF or CRLF, so a lone CR, U+0085 or U+2028 inside a sentence stays in it, and the two sides of a
    corpus stay aligned. With `split_at_cr` a lone CR ends a line too, as in what spreadsheets on a Mac write.
    """
    with open_decompressed(path) as file:
        lines = _decode_lines(file, str(path))
        if not split_at_cr:
            yield from lines
            return
        for line in lines:
            yield from line.split("\r")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Returns a whole file's lines joined by LF, with none after the last, and refuses more than `max_bytes`.

    A regular file that is too large is refused before any of it is held in memory.
    """
    too_large = UserError(f"{path} holds more than {decimal(max_bytes)}. Check that it is the right file.")
    with open_decompressed(path) as file:
        if path.is_file():
            # A compressed file's size on disk says nothing, so probe for a byte beyond the limit.
            file.seek(max_bytes)
            if file.read(1):
                raise too_large
            file.seek(0)

        # A pipe can be measured only as it is read. Its characters are counted, and each takes at least a byte.
        lines = []
        length = 0
        for line in _decode_lines(file, str(path), max_line_bytes=max_bytes):
            if length + len(line) > max_bytes:
                raise too_large
            lines.append(line)
            length += len(line) + 1
    return "\n".join(lines)


def read_line_pairs(first: Path, second: Path) -> Iterator[tuple[str, str]]:
    """Streams the lines of two aligned files side by side, and refuses files that are empty or differ in length."""
    pair_count = 0
    for first_line, second_line in zip_longest(read_lines(first), read_lines(second)):
        if first_line is None or second_line is None:
            longer = second if first_line is None else first
            raise _unequal_lengths_error(first, second, longer, pair_count)
        pair_count += 1
        yield first_line, second_line

    if pair_count == 0:
        raise UserError(f"{first} and {second} are empty. Give them a sentence a line.")
    # A file whose lines end in CR alone is read as a single line.
    if pair_count == 1 and "\r" in f"{first_line}{second_line}":
        raise UserError(f"The lines of {first} or {second} end in CR alone. Save both with LF or CRLF.")


def _unequal_lengths_error(first: Path, second: Path, longer: Path, pair_count: int) -> UserError:
    """Returns the error for two files that differ in length. `longer` is the one with lines after `pair_count`."""
    extra_lines = islice(read_lines(longer), pair_count, None)
    if any(line.strip() for line in extra_lines):
        remedy = "Align them line by line"
    else:
        remedy = f"Remove the blank lines at the end of {longer.name}"

    first_count = sum(1 for _ in read_lines(first))
    second_count = sum(1 for _ in read_lines(second))
    return UserError(f"{first} has {first_count} lines and {second} has {second_count}. {remedy}.")


def read_arriving_lines(pipe: Any, name: str) -> Iterator[list[str]]:
    """Yields all the whole lines that a binary pipe has ready, as soon as it has any. `name` is for messages."""
    pending = b""
    next_line_number = 1
    while True:
        block = pipe.read1(_PIPE_READ_BYTES)
        if not block and not pending:
            return
        pending += block

        # An unfinished line waits for its end, unless the pipe has closed or the line is too long to accept.
        can_wait = bool(block) and len(pending) <= MAX_LINE_BYTES
        end = pending.rfind(b"\n") + 1 if can_wait else len(pending)
        lines = list(_decode_lines(BytesIO(pending[:end]), name, first_line_number=next_line_number))
        if lines:
            yield lines

        pending = pending[end:]
        next_line_number += len(lines)


def _decode_lines(
    stream: IO[bytes], name: str, *, max_line_bytes: int = MAX_LINE_BYTES, first_line_number: int = 1
) -> Iterator[str]:
    """Decodes a stream's lines, and never holds more than `max_line_bytes` of one."""
    # Reading one byte more than the limit is what reveals a line that is too long.
    raw_lines = iter(partial(stream.readline, max_line_bytes + 1), b"")
    for line_number, raw_line in enumerate(raw_lines, first_line_number):
        if len(raw_line) > max_line_bytes:
            raise UserError(
                f"{name}, line {line_number} is longer than {decimal(max_line_bytes)}. Check that its lines end in LF."
            )

        try:
            # Only the first line may begin with a byte order mark, which "utf-8-sig" removes.
            line = raw_line.decode("utf-8-sig" if line_number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            raise _not_utf8_error(name, line_number, raw_line[error.start]) from None
        if "\0" in line:  # UTF-16 decodes without an error, and is full of these.
            raise _not_utf8_error(name, line_number, 0)

        yield line.rstrip("\r\n")


def _not_utf8_error(name: str, line_number: int, byte: int) -> UserError:
    return UserError(
        f"{name}, line {line_number}: not UTF-8 text (byte {byte:#04x}). "
        "Save it as UTF-8; if it is compressed, end its name with .gz, .bz2, .xz or .zst."
    )
