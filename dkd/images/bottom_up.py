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
from dkd.images.regions import FeatureKind, ImageRecord, Loader, Regions, RegionSource
from dkd.io import digests
from dkd.io.lines import read_lines
from dkd.reporting.progress import Progress, format_count, log

_FLOAT = np.dtype("<f4")
_COLUMN_COUNTS = (6, 10)
"""Both layouts begin with the image's id and its two sides, and end with the number of regions, boxes and features."""
_ROWS_THAT_SHOW_THE_SIZE = 5
_MAX_CUT_ROWS = 100
"""A file with more truncated rows than this is refused without reading the rest."""


class _Row(NamedTuple):
    """One line of a TSV file, which is decoded only on demand."""

    image_name: str
    cells: list[str]
    location: str

    def regions(self) -> Regions:
        """Decodes the row, and refuses one that is damaged."""
        cells = self.cells
        if len(cells) not in _COLUMN_COUNTS:
            raise self._damage_error(f"it should have 6 or 10 columns, with tabs between, and has {len(cells)}")
        try:
            # Both layouts begin with the id and the image's two sides, and end with the count, boxes and features.
            width = _parse_int(cells[1])
            height = _parse_int(cells[2])
            num_regions = _parse_int(cells[-3])
            boxes = _decode_floats(cells[-2])
            features = _decode_floats(cells[-1])
        except ValueError:
            raise self._damage_error("a size is not a whole number, or an array is not whole base64") from None
        if len(cells) == 10:  # LXMERT's files have the height first.
            height = _parse_int(cells[1])
            width = _parse_int(cells[2])

        # Each region has a box of 4 coordinates, and the same number of features.
        is_empty = min(width, height, num_regions, features.size) < 1
        if is_empty or boxes.size != 4 * num_regions or features.size % num_regions:
            raise self._damage_error(f"its size, boxes and features do not fit {num_regions} regions")
        if not (np.isfinite(features).all() and np.isfinite(boxes).all()):
            raise self._damage_error("a value is not finite")

        relative_boxes = boxes.reshape(num_regions, 4) / np.array([width, height, width, height], _FLOAT)
        return Regions(features.reshape(num_regions, -1), relative_boxes, width, height)

    @property
    def features_length(self) -> int:
        """Returns the number of base64 characters in the features, without copying that long cell."""
        cell = self.cells[-1]
        length = len(cell)
        # The usual extraction script wraps the cell in b'…', which does not count.
        if cell.startswith("b'"):
            length -= 2
        if cell.endswith("'"):
            length -= 1
        return length

    def _damage_error(self, reason: str) -> UserError:
        return UserError(
            f"{self.location} is cut off or damaged: {reason}. Copy the file again, whole and with no header."
        )


class _FirstRow(NamedTuple):
    """The first whole row, whose shape every other row must have."""

    num_regions: int
    feature_size: int
    location: str


def _parse_int(cell: str) -> int:
    return int(cell.removesuffix(".0"))  # pandas may write an integer so.


def _decode_floats(cell: str) -> np.ndarray:
    # The usual extraction script writes b'…' when it is run with Python 3.
    encoded = cell.removeprefix("b'").removesuffix("'")
    return np.frombuffer(base64.b64decode(encoded, validate=True), _FLOAT)


@dataclass
class BottomUp(RegionSource):
    """Reads regions from TSV files. `name` is what the user calls their kind of features."""

    paths: list[Path]
    name: str

    def digest(self) -> str:
        return digests.of_values(digests.cached_file_digest(path, _of_rows) for path in self.paths)

    def check(self, wanted: ImageNames) -> tuple[FeatureKind, set[str]]:
        """Reads every row, since a file that was cut off is damaged whichever images are wanted.

        A cut row does no harm where its image has a whole row too, as in the published test2014 file.
        """
        locations_by_key: dict[str, str] = {}
        whole_images = set()
        cut_row_errors = []
        cut_row_images = []
        first_row = None
        with Progress("read", "images") as progress:
            for row in self._rows():
                try:
                    first_row = self._check_row(row, first_row)
                except UserError as error:
                    if not self._is_cut(row):
                        raise
                    cut_row_images.append(row.image_name)
                    cut_row_errors.append(error.with_traceback(None))  # A traceback would keep the row in memory.
                    if len(cut_row_errors) > _MAX_CUT_ROWS:
                        raise cut_row_errors[0] from None
                    continue

                whole_images.add(row.image_name)
                key = wanted.find(row.image_name)
                if key is not None:
                    # `setdefault` returns an earlier location if the image has been seen before.
                    first_location = locations_by_key.setdefault(key, row.location)
                    if first_location != row.location:
                        raise UserError(
                            f"{row.location}: the image {key} is repeated from {first_location}. Keep one row."
                        )
                progress.advance()

        # An image's whole row may come after its cut one, so the cut rows are judged only after the last row.
        for name, cut_row_error in zip(cut_row_images, cut_row_errors, strict=True):
            if name not in whole_images:
                raise cut_row_error
        if first_row is None:
            raise UserError(f"{self.paths[0]} is empty. Check that it is the right file.")
        if cut_row_errors:
            cut_rows = format_count(len(cut_row_errors), "cut rows")
            log.info(f"Skipped {cut_rows} of features: each one's image has a whole row too.")

        kind = FeatureKind(name=self.name, regions=first_row.num_regions, size=first_row.feature_size)
        return kind, set(locations_by_key)

    def _check_row(self, row: _Row, first_row: _FirstRow | None) -> _FirstRow:
        """Refuses a row that is damaged or of another shape than the first whole row, and returns that first row.

        `first_row` is None until a whole row has been seen. This row then becomes the first, unless it is cut.
        """
        num_regions, feature_size = row.regions().features.shape
        if first_row is None:
            if not self._is_cut(row):
                return _FirstRow(num_regions, feature_size, row.location)
            comparison = "a later row has more"
        else:
            if num_regions == first_row.num_regions and feature_size == first_row.feature_size:
                return first_row
            comparison = f"{first_row.location} has {first_row.num_regions} × {first_row.feature_size}"
        raise UserError(
            f"{row.location} has {num_regions} × {feature_size} features, and {comparison}. One is cut off, or the "
            "file has no fixed number of regions, as dkd needs."
        )

    @cached_property
    def _whole_features_length(self) -> int:
        """Returns the `features_length` of a whole row, which is taken to be the longest among the first rows."""
        return max((row.features_length for row in islice(self._rows(), _ROWS_THAT_SHOW_THE_SIZE)), default=0)

    def _is_cut(self, row: _Row) -> bool:
        """Returns whether the row is truncated: it has the wrong number of cells, or its features are too short."""
        return len(row.cells) not in _COLUMN_COUNTS or row.features_length < self._whole_features_length

    def find(self, wanted: ImageNames) -> Iterator[ImageRecord]:
        for row in self._rows():
            key = wanted.find(row.image_name)
            if key is not None and not self._is_cut(row):
                yield {"image": key, "row": row}

    def loader(self, device: torch.device) -> Loader:
        def load(records: Sequence[ImageRecord]) -> list[Regions]:
            # The row is removed, so that its long text is freed once it is decoded.
            return [record.pop("row").regions() for record in records]

        return load

    def read_image(self, image: str) -> tuple[FeatureKind, Regions] | None:
        """Reads the files no further than that image, and decodes no other."""
        for record in self.find(ImageNames([image])):
            regions = record["row"].regions()
            num_regions, feature_size = regions.features.shape
            return FeatureKind(name=self.name, regions=num_regions, size=feature_size), regions
        return None

    def _rows(self) -> Iterator[_Row]:
        for path in self.paths:
            for line_number, line in enumerate(read_lines(path), 1):
                line = line.strip()
                if line:
                    cells = [cell.strip('"') for cell in line.split("\t")]
                    yield _Row(image_name(cells[0]), cells, f"{path}, line {line_number}")


def _of_rows(path: Path) -> str:
    """Returns a digest of the file's rows, which its compression, line ends and blank lines do not change."""
    digest = hashlib.sha256()
    for line in read_lines(path):
        line = line.strip()
        if line:
            digest.update(f"{line}\n".encode())
    return digest.hexdigest()
