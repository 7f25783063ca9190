"""Reads the user's captions, and lists of each sentence's images."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

import regex

from dkd.errors import UserError
from dkd.images.names import ImageNames, image_name
from dkd.images.regions import RegionSource
from dkd.io.lines import read_lines
from dkd.io.tables import TableRow, file_format, normalize_column, read_table

_COLUMNS = ("image", "image_name", "filename"), ("caption", "text")


def words(text: str) -> list[str]:
    return regex.findall(r"\p{Han}|[\p{L}\p{M}\p{N}]+", text.casefold())


def letters(text: str) -> str:
    """What a sentence has in common with its tokenised or lower-cased copy."""
    return "".join(words(text))


def _name(written: str) -> str:
    """Flickr30k and Multi30k put a caption's number after its image, as in `17.jpg#0`."""
    return image_name(regex.sub(r"(?<=\.\p{L}+)#\d+$", "", written.strip()))


def read_image_lists(path: Path, sentences: int) -> list[list[str]]:
    """A line for each sentence, with tabs between its images. An empty line is a sentence with none."""
    lists = [[_name(name) for name in line.split("\t") if name.strip()] for line in read_lines(path, split_at_cr=True)]
    if len(lists) < sentences or any(lists[sentences:]):
        raise UserError(f"{path} has {len(lists):,} lines for {sentences:,} sentences. Give each sentence one line.")
    return lists[:sentences]


def read_captions(path: Path) -> Iterator[tuple[str, str]]:
    """Each after its image."""
    for row, place in _flickr_rows(path) if file_format(path) == ".token" else read_table(path, "caption"):
        cells = {normalize_column(key): value for key, value in row.items()}
        image, caption = (next((cells[name] for name in names if name in cells), None) for names in _COLUMNS)
        if not (isinstance(image, str | int) and isinstance(caption, str)):
            raise UserError(f"{place} lacks an `image` or the text of a `caption`. Its columns: {row.columns}.")
        yield _name(str(image)), " ".join(unicodedata.normalize("NFC", caption).split())


def _flickr_rows(path: Path) -> Iterator[tuple[TableRow, str]]:
    for number, line in enumerate(read_lines(path, split_at_cr=True), 1):
        if line.strip():
            yield TableRow(zip(("image", "caption"), line.split("\t", 1), strict=False)), f"{path}, line {number}"


def found_images(source: RegionSource, names: list[str], where: object) -> ImageNames:
    """The `names`, once it is sure that `source` has them all."""
    wanted = ImageNames(names)
    found = {record["image"] for record in source.find(wanted)}
    if missing := sorted({name for name in names if wanted.key(name) not in found}):
        raise UserError(f"{where} lacks {len(missing):,} of the images that are named, such as {missing[0]}. Add them.")
    return wanted
