"""Streams bottom-up features from TSV files, in LXMERT's ten columns or Anderson et al.'s six."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dkd.errors import UserError
from dkd.images.names import ImageNames, image_name
from dkd.images.regions import FeatureKind, Loader, Regions, RegionSource
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.lines import read_lines
from dkd.reporting.progress import Progress, counted, log
from dkd.sdk.data import Record

_FLOAT = np.dtype("<f4")
_ROWS_THAT_SHOW_THE_SIZE, _MOST_CUT_ROWS = 5, 100
_First = tuple[tuple[int, ...], str]


class _Row(NamedTuple):
    cells: list[str]
    place: str

    def regions(self) -> Regions:
        if len(self.cells) not in (6, 10):
            raise self._damaged(f"it should have 6 or 10 columns, with tabs between, and has {len(self.cells)}")
        try:
            width, height = map(_whole_number, self.cells[1:3] if len(self.cells) == 6 else self.cells[2:0:-1])
            count, boxes, features = _whole_number(self.cells[-3]), _floats(self.cells[-2]), _floats(self.cells[-1])
        except ValueError:
            raise self._damaged("a size is not a whole number, or an array is not whole base64") from None
        if min(width, height, count, features.size) < 1 or boxes.size != 4 * count or features.size % count:
            raise self._damaged(f"its size, boxes and features do not fit {count} regions")
        if not (np.isfinite(features).all() and np.isfinite(boxes).all()):
            raise self._damaged("a value is not finite")
        shares = boxes.reshape(count, 4) / np.array([width, height] * 2, _FLOAT)
        return Regions(features.reshape(count, -1), shares, width, height)

    def _damaged(self, how: str) -> UserError:
        return UserError(f"{self.place} is cut off or damaged: {how}. Copy the file again, whole and with no header.")


def _base64_length(row: _Row) -> int:
    """Of its features."""
    cell = row.cells[-1]
    return len(cell) - cell.startswith("b'") * len("b'") - cell.endswith("'")


def _whole_number(cell: str) -> int:
    return int(cell.removesuffix(".0"))  # As pandas may write it.


def _floats(cell: str) -> np.ndarray:
    # The usual extraction script writes b'…' when it is run with Python 3.
    return np.frombuffer(base64.b64decode(cell.removeprefix("b'").removesuffix("'"), validate=True), _FLOAT)


@dataclass
class BottomUp(RegionSource):
    paths: list[Path]
    name: str

    def source(self) -> dict[str, Source]:
        return {"data.regions": Source(digests.of_values(digests.remembered(path, _of_rows) for path in self.paths))}

    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        """A file that was cut off is damaged whichever images are wanted, so every row is read.

        A cut row does no harm where its image has a whole one too, as in the published test2014 file.
        """
        places, whole, cut = dict[str, str](), set[str](), list[tuple[str, UserError]]()
        first: _First | None = None
        with Progress("read", "images") as progress:
            for name, row in self._rows():
                try:
                    first = self._check_row(row, first)
                except UserError as error:
                    if not self._is_cut(row):
                        raise
                    cut.append((name, error.with_traceback(None)))
                    if len(cut) > _MOST_CUT_ROWS:
                        raise cut[0][1] from None
                    continue
                whole.add(name)
                if (key := wanted.find(name)) is not None and places.setdefault(key, row.place) != row.place:
                    raise UserError(f"{row.place}: the image {key} is repeated from {places[key]}. Keep one row.")
                progress.advance()
        if lost := [error for name, error in cut if name not in whole]:
            raise lost[0]
        if first is None:
            raise UserError(f"{self.paths[0]} is empty. Check that it is the right file.")
        if cut:
            log.info(f"Skipped {counted(len(cut), 'cut rows')} of features: each one's image has a whole row too.")
        return FeatureKind(name=self.name, regions=first[0][0], size=first[0][1]), set(places)

    def _check_row(self, row: _Row, first: _First | None) -> _First:
        """Returns the shape and the place of the first whole row."""
        shape = row.regions().features.shape
        if first and shape == first[0]:
            return first
        if not first and not self._is_cut(row):
            return shape, row.place
        other = f"{first[1]} has {first[0][0]} × {first[0][1]}" if first else "a later row has more"
        raise UserError(
            f"{row.place} has {shape[0]} × {shape[1]} features, and {other}. One is cut off, or the file has no fixed "
            "number of regions, as dkd needs."
        )

    @cached_property
    def _features_length(self) -> int:
        """Of a whole row."""
        return max((_base64_length(row) for _, row in islice(self._rows(), _ROWS_THAT_SHOW_THE_SIZE)), default=0)

    def _is_cut(self, row: _Row) -> bool:
        return len(row.cells) not in (6, 10) or _base64_length(row) < self._features_length

    def find(self, wanted: ImageNames) -> Iterator[Record]:
        for name, row in self._rows():
            if (key := wanted.find(name)) is not None and not self._is_cut(row):
                yield {"image": key, "row": row}

    def loader(self, device: torch.device) -> Loader:
        def load(records: Sequence[Record]) -> list[Regions]:
            return [record.pop("row").regions() for record in records]

        return load

    def one(self, image: str) -> tuple[FeatureKind, Regions] | None:
        """Reads no further than that image, and decodes no other."""
        for record in self.find(ImageNames([image])):
            regions = record["row"].regions()
            return FeatureKind(name=self.name, regions=len(regions.features), size=regions.features.shape[1]), regions
        return None

    def _rows(self) -> Iterator[tuple[str, _Row]]:
        for path in self.paths:
            for number, line in enumerate(read_lines(path), 1):
                if line := line.strip():
                    cells = [cell.strip('"') for cell in line.split("\t")]
                    yield image_name(cells[0]), _Row(cells, f"{path}, line {number}")


def _of_rows(path: Path) -> str:
    digest = hashlib.sha256()
    for line in filter(None, map(str.strip, read_lines(path))):
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()
