"""Reads any sample of a finished column with one ranged read, and checks it every time."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dkd.cache.format import Split, damage_error, index_name, prefixes_name
from dkd.cache.remote import ByteRange, Remote
from dkd.sdk.teacher import Sample

_HEADER_SIZE_BYTES = 2
"""A header of version 1.0 of the `.npy` format begins with its own size, in this many bytes."""


class SplitReader:
    """Reads one split of one column. The shards are in `folder` unless they are `remote`.

    The index is in `folder` too. An unfinished column has none yet, and is read with the `index` that is given.
    """

    def __init__(
        self, folder: Path, split_name: str, split: Split, remote: Remote | None = None, index: np.ndarray | None = None
    ) -> None:
        self.folder = folder
        self.split = split
        self.remote = remote
        self.index = _memory_map(folder / index_name(split_name)) if index is None else index
        prefixes_path = folder / prefixes_name(split_name)
        self.prefix_checksums = _memory_map(prefixes_path) if index is None and prefixes_path.exists() else None
        self._shard_paths = {shard.name: str(folder / shard.name) for shard in split.shards}

    def read(self, rows: Sequence[int] | np.ndarray, fields: Sequence[str] = ()) -> list[Sample]:
        """Returns the samples at these rows of the index, with only the arrays that `fields` names."""
        # In sorted order, each shard is opened once, and read from front to back.
        sorted_rows = np.sort(np.asarray(rows, np.int64))
        index_entries = self.index[sorted_rows]  # `index_type` describes the fields of an entry.
        members = [0, *(1 + self.split.fields.index(field) for field in fields)]  # Member 0 is the JSON.
        sizes, checksums = self._sizes_and_checksums(sorted_rows, index_entries, members)

        shard_names = [self.split.shards[shard].name for shard in index_entries["shard"].tolist()]
        ranges = list(map(ByteRange, shard_names, index_entries["offset"].tolist(), sizes.tolist()))
        buffers = map(bytearray, self.remote.read(ranges)) if self.remote else self._read_from_disk(ranges)

        # The index is converted to lists all at once, which is much quicker than indexing NumPy for each sample.
        samples_by_row = {}
        # `spans` has the start and size, within `buffer`, of the JSON and then of each wanted array.
        for row, buffer, byte_range, checksum, spans, lengths in zip(
            sorted_rows.tolist(),
            buffers,
            ranges,
            checksums.tolist(),
            index_entries["members"][:, members].tolist(),
            index_entries["lengths"].tolist(),
            strict=True,
        ):
            if zlib.crc32(buffer) != checksum:
                shard = (self.remote or self.folder) / byte_range.name
                raise damage_error(shard, f"damaged in the sample at byte {byte_range.start:,}")

            data = memoryview(buffer)
            json_start, json_size = spans[0]
            record = json.loads(str(data[json_start : json_start + json_size], "utf-8"))
            arrays = {field: _parse_npy(data, start) for field, (start, _) in zip(fields, spans[1:], strict=True)}
            samples_by_row[row] = Sample(record, arrays, tuple(lengths))
        return [samples_by_row[row] for row in rows]

    def _sizes_and_checksums(
        self, rows: np.ndarray, entries: np.ndarray, members: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many of each sample's bytes to read for these members, and the checksum of those bytes.

        Reading stops at the end of the last wanted member, if the column has checksums of prefixes.

        `entries` is the index at `rows`. In `members`, 0 stands for a sample's JSON, and its arrays count from 1.
        """
        # A sample has one member more than the split has fields, which is its JSON.
        wants_every_member = len(members) > len(self.split.fields)
        if self.prefix_checksums is None or wants_every_member:
            return entries["size"], entries["crc32"]

        member_ends = entries["members"][:, members].sum(axis=2)  # [samples, members]: start + size
        last_members = np.array(members)[member_ends.argmax(axis=1)]  # [samples]
        return member_ends.max(axis=1), self.prefix_checksums[rows, last_members]

    def _read_from_disk(self, ranges: list[ByteRange]) -> Iterator[Any]:
        """Reads each range into writable memory of its own, so that the sample's arrays need no copy."""
        for name, shard_ranges in groupby(ranges, key=lambda byte_range: byte_range.name):
            try:
                descriptor = os.open(self._shard_paths[name], os.O_RDONLY)
            except FileNotFoundError:
                raise damage_error(self.folder / name, "missing") from None

            try:
                for byte_range in shard_ranges:
                    buffer = np.empty(byte_range.size, np.uint8)
                    bytes_read = os.preadv(descriptor, [buffer.data], byte_range.start)
                    # A shard that was cut short gives fewer bytes, which then fail the caller's checksum.
                    yield buffer[:bytes_read]
            finally:
                os.close(descriptor)


def _memory_map(path: Path) -> np.ndarray:
    """Maps a `.npy` file as a plain array, which is quicker to index than a `memmap`."""
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


def _parse_npy(data: memoryview, start: int) -> np.ndarray:
    """Returns a view of the `.npy` array that begins at `start`.

    It stands in for `np.load`, which would spend half of a loader's time on parsing the same few headers.
    """
    header_start = start + np.lib.format.MAGIC_LEN
    header_size = int.from_bytes(data[header_start : header_start + _HEADER_SIZE_BYTES], "little")
    values_start = header_start + _HEADER_SIZE_BYTES + header_size

    header = _parse_npy_header(bytes(data[header_start:values_start]))
    return np.ndarray(header.shape, header.dtype, data, values_start, order="F" if header.is_fortran_order else "C")


@lru_cache(maxsize=4096)
def _parse_npy_header(text: bytes) -> _NpyHeader:
    header = _NpyHeader(*np.lib.format.read_array_header_1_0(BytesIO(text)))
    if header.dtype.hasobject:
        raise ValueError("A cache holds no arrays of Python objects.")
    return header
