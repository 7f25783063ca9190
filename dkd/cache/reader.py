"""Reads any sample of a finished column with one ranged read, and checks it every time."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from dkd.cache.format import Split, damaged, index_name, prefixes_name
from dkd.cache.remote import Range, Remote
from dkd.sdk.teacher import Sample


class SplitReader:
    def __init__(self, folder: Path, name: str, split: Split, remote: Remote | None = None) -> None:
        """The index is in `folder`, and so are the shards unless they are `remote`."""
        self.folder, self.split, self.remote = folder, split, remote
        self.index = _mapped(folder / index_name(name))
        prefixes = folder / prefixes_name(name)
        self.prefixes = _mapped(prefixes) if prefixes.exists() else None
        self._paths = {shard.name: str(folder / shard.name) for shard in split.shards}

    def read(self, numbers: Sequence[int] | np.ndarray, fields: Sequence[str] = ()) -> list[Sample]:
        """The samples at these rows of the index, with only the arrays in `fields`."""
        in_order = np.sort(np.asarray(numbers, np.int64))
        rows = self.index[in_order]
        members = [0, *(1 + self.split.fields.index(field) for field in fields)]
        sizes, checksums = self._extents(in_order, rows, members)
        names = [self.split.shards[shard].name for shard in rows["shard"].tolist()]
        ranges = list(map(Range, names, rows["offset"].tolist(), sizes.tolist()))
        contents = map(bytearray, self.remote.read(ranges)) if self.remote else self._from_disk(ranges)
        described = ranges, checksums.tolist(), rows["members"][:, members].tolist(), rows["lengths"].tolist()
        samples = {}
        for number, data, where, checksum, places, lengths in zip(in_order.tolist(), contents, *described, strict=True):
            if zlib.crc32(data) != checksum:
                shard = (self.remote or self.folder) / where.name
                raise damaged(shard, f"damaged in the sample at byte {where.start:,}")
            view, (start, size) = memoryview(data), places[0]
            arrays = {field: _array(view, place[0]) for field, place in zip(fields, places[1:], strict=True)}
            samples[number] = Sample(json.loads(str(view[start : start + size], "utf-8")), arrays, tuple(lengths))
        return [samples[number] for number in numbers]

    def _extents(self, numbers: np.ndarray, rows: np.ndarray, members: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """How many of each sample's bytes are read for these members, and their checksum.

        That is up to the end of the last member that is wanted, where the cache has a checksum for so much.
        """
        if self.prefixes is None or len(members) > len(self.split.fields):
            return rows["size"], rows["crc32"]
        ends = rows["members"][:, members].sum(axis=2)
        return ends.max(axis=1), self.prefixes[numbers, np.array(members)[ends.argmax(axis=1)]]

    def _from_disk(self, ranges: list[Range]) -> Iterator[Any]:
        """Each into writable memory of its own, so that its arrays need no copy."""
        for name, group in groupby(ranges, key=lambda one: one.name):
            try:
                descriptor = os.open(self._paths[name], os.O_RDONLY)
            except FileNotFoundError:
                raise damaged(self.folder / name, "missing") from None
            try:
                for one in group:
                    data = np.empty(one.size, np.uint8)
                    yield data[: os.preadv(descriptor, [data.data], one.start)]
            finally:
                os.close(descriptor)


def _mapped(path: Path) -> np.ndarray:
    """As a plain array, which is quicker to index than a `memmap`."""
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _array(data: memoryview, start: int) -> np.ndarray:
    """`np.load`, which would spend half of a loader's time on parsing the same few headers."""
    header = start + np.lib.format.MAGIC_LEN
    values = header + 2 + int.from_bytes(data[header : header + 2], "little")
    shape, is_fortran, dtype = _header(bytes(data[header:values]))
    return np.ndarray(shape, dtype, data, values, order="F" if is_fortran else "C")


@lru_cache(maxsize=4096)
def _header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(BytesIO(text))
    if dtype.hasobject:
        raise ValueError("A cache holds no arrays of Python objects.")
    return shape, is_fortran, dtype
