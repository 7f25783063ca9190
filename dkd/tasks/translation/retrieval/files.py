"""Reads the user's captions, and lists of each sentence's images."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import regex

from dkd.api import TableRow, UserError, file_format, normalize_column, read_lines, read_table
from dkd.images.names import ImageNames, image_name
from dkd.images.regions import RegionSource

_IMAGE_COLUMNS = ("image", "image_name", "filename")
_CAPTION_COLUMNS = ("caption", "text")


class BankEntry(NamedTuple):
    """An image of the bank with one of its captions, which is empty if it has none."""

    image: str
    caption: str


def words(text: str) -> list[str]:
    """Returns the text's words in lower case. Each Chinese character is a word."""
    return regex.findall(r"\p{Han}|[\p{L}\p{M}\p{N}]+", text.casefold())


def match_key(text: str) -> str:
    """Returns a sentence's letters and digits in lower case, so that a tokenised or lower-cased copy matches it."""
    return "".join(words(text))


def _parse_image_name(cell: str) -> str:
    """Returns the `image_name` in a cell. Flickr30k and Multi30k put a caption's number after it, as in `17.jpg#0`."""
    return image_name(regex.sub(r"(?<=\.\p{L}+)#\d+$", "", cell.strip()))


def read_image_lists(path: Path, sentence_count: int) -> list[list[str]]:
    """Reads a file with a line for each sentence, and tabs between its images. An empty line lists none."""
    lists = []
    for line in read_lines(path, split_at_cr=True):
        lists.append([_parse_image_name(cell) for cell in line.split("\t") if cell.strip()])
    # Further lines after the last sentence's are allowed only if they are empty.
    if len(lists) < sentence_count or any(lists[sentence_count:]):
        raise UserError(
            f"{path} has {len(lists):,} lines for {sentence_count:,} sentences. Give each sentence one line."
        )
    return lists[:sentence_count]


def read_captions(path: Path) -> Iterator[BankEntry]:
    """Yields the rows of a table of captions, or of Flickr30k's `.token` file."""
    rows = _flickr_rows(path) if file_format(path) == ".token" else read_table(path, "caption")
    for row, location in rows:
        image = _first_cell(row, _IMAGE_COLUMNS)
        caption = _first_cell(row, _CAPTION_COLUMNS)
        if not (isinstance(image, str | int) and isinstance(caption, str)):
            raise UserError(f"{location} lacks an `image` or the text of a `caption`. Its columns: {row.columns}.")
        yield BankEntry(_parse_image_name(str(image)), " ".join(unicodedata.normalize("NFC", caption).split()))


def _first_cell(row: TableRow, column_names: tuple[str, ...]) -> Any:
    """Returns the cell of the first of these columns that the row has, or None."""
    cells = {normalize_column(key): value for key, value in row.items()}
    return next((cells[name] for name in column_names if name in cells), None)


def _flickr_rows(path: Path) -> Iterator[tuple[TableRow, str]]:
    """Yields each row of a `.token` file, with its location. A line has an image's name, a tab and a caption."""
    for line_number, line in enumerate(read_lines(path, split_at_cr=True), 1):
        if line.strip():
            row = TableRow(zip(("image", "caption"), line.split("\t", 1), strict=False))
            yield row, f"{path}, line {line_number}"


def require_images(source: RegionSource, names: list[str], source_path: Path) -> ImageNames:
    """Returns the `names` as `ImageNames`, and refuses a source that lacks any of them."""
    wanted = ImageNames(names)
    available_keys = {record["image"] for record in source.find(wanted)}
    missing = sorted({name for name in names if wanted.key(name) not in available_keys})
    if missing:
        raise UserError(
            f"{source_path} lacks {len(missing):,} of the images that are named, such as {missing[0]}. Add them."
        )
    return wanted
