"""Tensors that several ranks write in pieces, and that any number of ranks can read.

A piece is a range of a flattened tensor. Each rank writes its pieces as safetensors files, and an index lists them all.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dkd.distributed.ranks import Ranks
from dkd.errors import UserError
from dkd.io.storage import flush, give_usual_mode
from dkd.reporting.progress import Progress

INDEX = "index.json"
_BYTES_A_FILE = 1 << 30
"""A file's tensors are all on the host while it is written."""


class Piece(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int
    values: torch.Tensor
    """Flat."""

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Piece":
        return cls(tuple(tensor.shape), 0, tensor.detach().reshape(-1))

    @property
    def range(self) -> slice:
        return slice(self.start, self.start + len(self.values))


Pieces = dict[str, Piece]


class Index(BaseModel):
    shapes: dict[str, tuple[int, ...]] = {}
    ranges: dict[str, dict[str, tuple[int, int]]] = {}
    """By file and then by tensor: the piece's start and end."""

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.shapes |= part.shapes
            whole.ranges |= part.ranges
        return whole

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Version 1 has whole tensors, and no index."""
        if (folder / INDEX).exists():
            return cls.model_validate_json((folder / INDEX).read_bytes())
        index = cls()
        for path in folder.glob("*.safetensors"):
            with suppress(SafetensorError), safe_open(path, "pt") as file:  # The checksums find a damaged file.
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
                index.shapes |= shapes
                index.ranges[path.name] = {name: (0, math.prod(shape)) for name, shape in shapes.items()}
        return index


def write_pieces(folder: Path, kind: str, pieces: Pieces, ranks: Ranks) -> Index:
    """This rank's files, which are on disk when it returns. A piece that is a whole tensor keeps its shape."""
    groups, index = list(_groups(pieces)), Index(shapes={name: piece.shape for name, piece in pieces.items()})
    for number, group in enumerate(groups):
        suffix = "" if len(groups) == ranks.count == 1 else f"-rank{ranks.index:05d}-{number:03d}"
        path = folder / f"{kind}{suffix}.safetensors"
        save_file({name: _shaped(piece) for name, piece in group.items()}, path)
        give_usual_mode(folder, [path])
        flush(path)
        index.ranges[path.name] = {name: (piece.range.start, piece.range.stop) for name, piece in group.items()}
    return index


def _shaped(piece: Piece) -> torch.Tensor:
    return piece.values.view(piece.shape) if len(piece.values) == math.prod(piece.shape) else piece.values


def _groups(pieces: Pieces) -> Iterator[Pieces]:
    group: Pieces = {}
    size = 0
    for name, piece in pieces.items():
        if group and size + piece.values.nbytes > _BYTES_A_FILE:
            yield group
            group, size = {}, 0
        group[name], size = piece, size + piece.values.nbytes
    if group:
        yield group


@dataclass(frozen=True)
class StoredTensors:
    shapes: Mapping[str, tuple[int, ...]]
    places: Mapping[str, list[tuple[int, int, Path]]]
    """Of each tensor's pieces: start, end and file."""

    @classmethod
    def in_folders(cls, *folders: Path) -> Self:
        """A tensor is taken from the last folder that has it."""
        shapes: dict[str, tuple[int, ...]] = {}
        places: dict[str, list[tuple[int, int, Path]]] = {}
        for folder in folders:
            index, found = Index.of(folder), defaultdict(list)
            for file, ranges in index.ranges.items():
                for name, (start, end) in ranges.items():
                    found[name].append((start, end, folder / file))
            shapes |= index.shapes
            places |= {name: sorted(pieces) for name, pieces in found.items()}
        return cls(shapes, places)

    def refuse_other_shapes(self, wanted: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in wanted.items():
            if self.shapes.get(name) != shape:
                found = f"the shape {list(self.shapes[name])}" if name in self.shapes else "no such weight"
                raise UserError(
                    f"The student's {name} has the shape {list(shape)}, and the run's checkpoint has {found}. "
                    "Restore the models and the code that the run began with, or set output to a new folder."
                )

    def whole(self, name: str) -> torch.Tensor:
        return self.read(name, slice(None)).view(self.shapes[name])

    def read(self, name: str, part: slice) -> torch.Tensor:
        """A flat copy, from only the files that hold it. A file that stayed mapped could not be deleted on NFS."""
        first, last, _ = part.indices(math.prod(self.shapes[name]))
        needed = [(start, end, path) for start, end, path in self.places[name] if start < last and first < end]
        found = []
        for start, _, path in needed or self.places[name][:1]:  # An empty range still has a type.
            with safe_open(path, "pt") as file:
                found.append(file.get_tensor(name).reshape(-1)[max(0, first - start) : max(0, last - start)])
        Progress.moved()
        return torch.cat(found)
