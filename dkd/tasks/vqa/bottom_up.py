"""Streams bottom-up features from TSV files, in LXMERT's ten columns or Anderson et al.'s six."""

import base64
import hashlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dkd import digests
from dkd.errors import UserError
from dkd.lines import read_lines
from dkd.progress import Progress
from dkd.task import Record, Source
from dkd.tasks.vqa.questions import image_key
from dkd.tasks.vqa.regions import Kind, Loader, Regions, RegionSource

_FLOAT = np.dtype("<f4")


class _Row(NamedTuple):
    cells: list[str]
    place: str

    def regions(self) -> Regions:
        if len(self.cells) not in (6, 10):
            raise self._damaged(f"it should have 6 or 10 columns, with tabs between, and has {len(self.cells)}")
        try:
            width, height = map(int, self.cells[1:3] if len(self.cells) == 6 else self.cells[2:0:-1])
            count, boxes, features = int(self.cells[-3]), _floats(self.cells[-2]), _floats(self.cells[-1])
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


def _floats(cell: str) -> np.ndarray:
    # The usual extraction script writes b'…' when it is run with Python 3.
    return np.frombuffer(base64.b64decode(cell.removeprefix("b'").removesuffix("'"), validate=True), _FLOAT)


@dataclass
class BottomUp(RegionSource):
    paths: list[Path]
    name: str

    def source(self) -> dict[str, Source]:
        return {"data.regions": Source(digests.of_values(digests.remembered(path, _of_rows) for path in self.paths))}

    def check(self, wanted: Container[str]) -> tuple[Kind, set[str]]:
        places: dict[str, str] = {}
        first: tuple[tuple[int, ...], str] | None = None
        with Progress("read", "images") as progress:
            for image, row in self._rows():
                # A file that was cut off is damaged whichever images are wanted, so every row is read.
                shape = row.regions().features.shape
                first = first or (shape, row.place)
                if shape != first[0]:
                    raise UserError(
                        f"{row.place} has {shape[0]} × {shape[1]} features, and {first[1]} has {first[0][0]} × "
                        f"{first[0][1]}. One is cut off, or the file has no fixed number of regions, as dkd needs."
                    )
                if image in wanted and places.setdefault(image, row.place) != row.place:
                    raise UserError(f"{row.place}: the image {image} is repeated from {places[image]}. Keep one row.")
                progress.advance()
        if first is None:
            raise UserError(f"{self.paths[0]} is empty. Check that it is the right file.")
        return Kind(name=self.name, regions=first[0][0], size=first[0][1]), set(places)

    def find(self, wanted: Container[str]) -> Iterator[Record]:
        return ({"image": image, "row": row} for image, row in self._rows() if image in wanted)

    def loader(self, device: torch.device) -> Loader:
        def load(records: Sequence[Record]) -> list[Regions]:
            return [record.pop("row").regions() for record in records]

        return load

    def one(self, image: str) -> tuple[Kind, Regions] | None:
        """Reads no further than that image, and decodes no other."""
        for record in self.find({image}):
            regions = record["row"].regions()
            return Kind(name=self.name, regions=len(regions.features), size=regions.features.shape[1]), regions
        return None

    def _rows(self) -> Iterator[tuple[str, _Row]]:
        for path in self.paths:
            for number, line in enumerate(read_lines(path), 1):
                if line := line.strip():
                    cells = line.split("\t")
                    yield image_key(cells[0]), _Row(cells, f"{path}, line {number}")


def _of_rows(path: Path) -> str:
    digest = hashlib.sha256()
    for line in filter(None, map(str.strip, read_lines(path))):
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()
