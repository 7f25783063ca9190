"""Stores tensors that several ranks write in pieces, and that any number of ranks can read.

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
from dkd.io.storage import apply_default_permissions, fsync_path
from dkd.reporting.progress import Progress

INDEX = "index.json"
_MAX_FILE_BYTES = 1 << 30
"""The limit on a file's size, since all its tensors are in the host's memory while it is written."""


class Piece(NamedTuple):
    """A contiguous part of a flattened tensor."""

    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: int
    """The index of the piece's first element in the flattened tensor."""
    values: torch.Tensor
    """The piece's elements, in one dimension."""

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Piece":
        return cls(shape=tuple(tensor.shape), start=0, values=tensor.detach().reshape(-1))

    @property
    def range(self) -> slice:
        return slice(self.start, self.start + len(self.values))


Pieces = dict[str, Piece]
"""Maps a tensor's name to the piece of it that one rank has."""


class Index(BaseModel):
    """The content of `index.json`, which says which file holds which piece."""

    shapes: dict[str, tuple[int, ...]] = {}
    ranges: dict[str, dict[str, tuple[int, int]]] = {}
    """The start and stop of each piece, by the name of its file and then of its tensor."""

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.shapes |= part.shapes
            whole.ranges |= part.ranges
        return whole

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Returns a folder's index. A folder with none holds whole tensors, and is indexed by its files' headers."""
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
    """Writes this rank's pieces to files whose names begin with `kind`, flushes them, and returns their index."""
    index = Index(shapes={name: piece.shape for name, piece in pieces.items()})
    groups = list(_group_into_files(pieces))
    is_only_file = len(groups) == 1 and ranks.count == 1

    for group_index, group in enumerate(groups):
        suffix = "" if is_only_file else f"-rank{ranks.index:05d}-{group_index:03d}"
        path = folder / f"{kind}{suffix}.safetensors"
        save_file({name: _tensor_to_store(piece) for name, piece in group.items()}, path)
        apply_default_permissions(folder, [path])
        fsync_path(path)
        index.ranges[path.name] = {name: (piece.range.start, piece.range.stop) for name, piece in group.items()}
    return index


def _tensor_to_store(piece: Piece) -> torch.Tensor:
    """Returns the piece's values. A piece that is a whole tensor keeps its shape."""
    is_whole = len(piece.values) == math.prod(piece.shape)
    return piece.values.view(piece.shape) if is_whole else piece.values


def _group_into_files(pieces: Pieces) -> Iterator[Pieces]:
    """Yields the pieces in groups of up to `_MAX_FILE_BYTES`. A larger piece is a group by itself."""
    group: Pieces = {}
    group_bytes = 0
    for name, piece in pieces.items():
        if group and group_bytes + piece.values.nbytes > _MAX_FILE_BYTES:
            yield group
            group = {}
            group_bytes = 0
        group[name] = piece
        group_bytes += piece.values.nbytes
    if group:
        yield group


class _StoredPiece(NamedTuple):
    start: int
    stop: int
    path: Path


@dataclass(frozen=True)
class StoredTensors:
    """Reads any part of the tensors in a checkpoint, however they were divided when they were written."""

    shapes: Mapping[str, tuple[int, ...]]
    pieces: Mapping[str, list[_StoredPiece]]
    """The pieces of each tensor, in order."""

    @classmethod
    def in_folders(cls, *folders: Path) -> Self:
        """Opens the tensors of several folders. A tensor is taken from the last folder that has it."""
        shapes: dict[str, tuple[int, ...]] = {}
        pieces: dict[str, list[_StoredPiece]] = {}
        for folder in folders:
            index = Index.read(folder)
            folder_pieces = defaultdict(list)
            for file_name, ranges in index.ranges.items():
                for name, (start, stop) in ranges.items():
                    folder_pieces[name].append(_StoredPiece(start, stop, folder / file_name))

            shapes |= index.shapes
            pieces |= {name: sorted(tensor_pieces) for name, tensor_pieces in folder_pieces.items()}
        return cls(shapes, pieces)

    def refuse_other_shapes(self, wanted: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses a student that has a weight which is missing here, or has another shape."""
        for name, shape in wanted.items():
            if self.shapes.get(name) != shape:
                description = f"the shape {list(self.shapes[name])}" if name in self.shapes else "no such weight"
                raise UserError(
                    f"The student's {name} has the shape {list(shape)}, and the run's checkpoint has {description}. "
                    "Restore the models and the code that the run began with, or set output to a new folder."
                )

    def whole(self, name: str) -> torch.Tensor:
        """Returns a copy of a whole tensor, in its shape."""
        return self.read(name, slice(None)).view(self.shapes[name])

    def read(self, name: str, part: slice) -> torch.Tensor:
        """Returns a part of a flattened tensor, from only the files that hold it.

        The result is a copy, since a file that stayed mapped could not be deleted on NFS.
        """
        start, stop, _ = part.indices(math.prod(self.shapes[name]))
        needed_pieces = [piece for piece in self.pieces[name] if piece.start < stop and start < piece.stop]
        if not needed_pieces:  # An empty range still has the tensor's type, which any piece gives.
            needed_pieces = self.pieces[name][:1]

        chunks = []
        for piece in needed_pieces:
            # This is the wanted range, counted from the piece's start. Slicing clips it at the piece's end.
            overlap = slice(max(0, start - piece.start), max(0, stop - piece.start))
            with safe_open(piece.path, "pt") as file:
                chunks.append(file.get_tensor(name).reshape(-1)[overlap])
        # This tells the watchdog that a long load is no stall.
        Progress.moved()
        return torch.cat(chunks)
