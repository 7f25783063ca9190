"""Writes one shard, and works out its rows of the index."""

import tarfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from webdataset.autodecode import basichandlers
from webdataset.writer import TarWriter

from dkd.cache.format import Field, Shard, index_type
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import atomic
from dkd.sdk.teacher import Sample

Dtypes = Mapping[str, str]


def write_shard(
    path: Path, keys: Sequence[int], samples: list[Sample | None], counts: Counter[str], dtype: str, dtypes: Dtypes
) -> Shard:
    """A sample's key is its record's number in the corpus. Floats get `dtype`, unless `dtypes` names their array."""
    fields: dict[str, Field] = {}
    with atomic(path) as scratch, scratch.open("wb") as file, TarWriter(file, mtime=0) as tar:
        for number, sample in zip(keys, samples, strict=True):
            if sample is None:
                continue
            members: dict[str, object] = {"json": sample.record | {"lengths": sample.lengths}}
            for name, array in sample.arrays.items():
                stored = _as_stored(array, dtypes.get(name), dtype, f"{name} of record {number + 1}")
                members[f"{name}.npy"] = stored
                fields.setdefault(name, Field(dtype=stored.dtype.name, bytes=0)).bytes += stored.nbytes
            tar.write({"__key__": f"{number:010d}", **members})
    return Shard(
        name=path.name,
        sha256=digests.of_file(path),
        bytes=path.stat().st_size,
        records=len(samples),
        samples=sum(sample is not None for sample in samples),
        fields=fields,
        counts=dict(sorted((+counts).items())),
    )


def record_numbers(path: Path) -> list[int]:
    with tarfile.open(path) as tar:
        return sorted({int(name.partition(".")[0]) for name in tar.getnames()})


def _as_stored(array: np.ndarray, declared: str | None, floats: str, what: str) -> np.ndarray:
    dtype = declared or (floats if array.dtype.kind == "f" else array.dtype.name)
    if np.dtype(dtype).kind != "f":
        if not np.array_equal(stored := array.astype(dtype), array):
            raise UserError(f"The teacher's {what} does not fit its declared type, {dtype}. Declare a wider one.")
        return stored
    largest = np.abs(array).max(initial=0)
    if not np.isfinite(largest):
        raise UserError(f"The teacher's {what} is not finite. Check its weights, and its precision.")
    if largest > np.finfo(dtype).max:
        raise UserError(f"The teacher's {what} reaches {largest:g}, beyond {dtype}. Set cache.dtype=float32.")
    return array.astype(dtype)


def index_rows(path: Path, number: int) -> np.ndarray:
    """The rows of a shard that holds at least one sample."""
    rows = []
    with path.open("rb") as file, tarfile.open(fileobj=file) as tar:
        for _, group in groupby(tar.getmembers(), key=lambda member: member.name.partition(".")[0]):
            members = sorted(group, key=lambda member: (not member.name.endswith(".json"), member.name))
            start = min(member.offset for member in members)
            end = max(member.offset_data + member.size for member in members)
            file.seek(start)
            data = file.read(end - start + -end % tarfile.BLOCKSIZE)
            spans = [(member.offset_data - start, member.size) for member in members]
            lengths = basichandlers("json", data[spans[0][0] : sum(spans[0])])["lengths"]
            rows.append((number, start, len(data), zlib.crc32(data), lengths, spans))
    return np.array(rows, dtype=index_type(len(lengths), len(spans) - 1))


def prefix_checksums(path: Path, rows: np.ndarray) -> np.ndarray:
    """samples × members: the CRC-32 of a sample's bytes up to the end of each member, given the shard's index rows."""
    checksums = np.empty(rows["members"].shape[:2], "<u4")
    with path.open("rb") as file:
        for row, of_sample in zip(rows, checksums, strict=True):
            ends, checksum, done = row["members"].sum(axis=1), 0, 0
            file.seek(int(row["offset"]))
            for member in ends.argsort():
                of_sample[member] = checksum = zlib.crc32(file.read(int(ends[member] - done)), checksum)
                done = ends[member]
    return checksums
