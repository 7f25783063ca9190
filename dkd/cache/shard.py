"""Writes one shard, and works out its rows of the index."""

import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from webdataset.writer import TarWriter

from dkd.cache.format import FieldStats, Shard, index_type
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import atomic_write
from dkd.sdk.teacher import Sample


def write_shard(
    path: Path,
    keys: Sequence[int],
    samples: list[Sample | None],
    counts: Counter[str],
    float_dtype: str,
    declared_dtypes: Mapping[str, str],
) -> Shard:
    """Writes the samples as a WebDataset tar file, and returns its receipt.

    Args:
        path: The file to write, which appears whole or not at all.
        keys: The index of each sample's record in the corpus, which becomes its WebDataset key.
        samples: The samples, with None for each record that was left out.
        counts: What the preprocessor counted in these records.
        float_dtype: The type to store floats in.
        declared_dtypes: The type to store each named array in, whatever it holds.
    """
    fields: dict[str, FieldStats] = {}
    with atomic_write(path) as scratch, scratch.open("wb") as file, TarWriter(file, mtime=0) as tar:
        for key, sample in zip(keys, samples, strict=True):
            if sample is None:
                continue

            members: dict[str, object] = {"__key__": f"{key:010d}", "json": sample.record | {"lengths": sample.lengths}}
            for name, array in sample.arrays.items():
                default_dtype = float_dtype if array.dtype.kind == "f" else array.dtype.name
                stored_array = _cast(array, declared_dtypes.get(name) or default_dtype, f"{name} of record {key + 1}")
                members[f"{name}.npy"] = stored_array
                stats = fields.setdefault(name, FieldStats(dtype=stored_array.dtype.name, bytes=0))
                stats.bytes += stored_array.nbytes
            tar.write(members)

    return Shard(
        name=path.name,
        sha256=digests.of_file(path),
        bytes=path.stat().st_size,
        records=len(samples),
        samples=sum(sample is not None for sample in samples),
        fields=fields,
        counts={reason: count for reason, count in sorted(counts.items()) if count > 0},
    )


def _cast(array: np.ndarray, dtype: str, description: str) -> np.ndarray:
    """Returns the array in its stored type. Floats may be rounded, but no value may overflow or be cut.

    `description` names the array in an error message, as in "logits of record 7".
    """
    if np.dtype(dtype).kind != "f":
        cast_array = array.astype(dtype)
        if not np.array_equal(cast_array, array):
            raise UserError(
                f"The teacher's {description} does not fit its declared type, {dtype}. Declare a wider one."
            )
        return cast_array

    largest = np.abs(array).max(initial=0)
    if not np.isfinite(largest):
        raise UserError(f"The teacher's {description} is not finite. Check its weights, and its precision.")
    if largest > np.finfo(dtype).max:
        raise UserError(f"The teacher's {description} reaches {largest:g}, beyond {dtype}. Set cache.dtype=float32.")
    return array.astype(dtype)


def _key_of(member: tarfile.TarInfo) -> str:
    """Returns the WebDataset key of the sample that a member belongs to."""
    return member.name.partition(".")[0]


def record_numbers(path: Path) -> list[int]:
    """Returns the index in the corpus of each record that has a sample in the shard."""
    with tarfile.open(path) as tar:
        return sorted({int(_key_of(member)) for member in tar.getmembers()})


def index_rows(path: Path, shard_number: int) -> np.ndarray:
    """Returns a row of `index_type` for each sample of a shard, which must hold at least one."""
    rows = []
    with path.open("rb") as file, tarfile.open(fileobj=file) as tar:
        for _, group in groupby(tar.getmembers(), key=_key_of):
            # The index lists a sample's JSON first, and then its arrays by name.
            members = sorted(group, key=lambda member: (not member.name.endswith(".json"), member.name))
            start = min(member.offset for member in members)
            end = max(member.offset_data + member.size for member in members)
            padding = -end % tarfile.BLOCKSIZE  # The bytes up to the end of the last block.
            file.seek(start)
            data = file.read(end - start + padding)

            # A span is a member's start, counted from the start of its sample, and its size.
            spans = [(member.offset_data - start, member.size) for member in members]
            json_start, json_size = spans[0]
            lengths = json.loads(data[json_start : json_start + json_size])["lengths"]
            rows.append((shard_number, start, len(data), zlib.crc32(data), lengths, spans))
    # All samples have the same number of lengths and of arrays, so the last one gives both. One span is the JSON's.
    return np.array(rows, dtype=index_type(length_count=len(lengths), array_count=len(spans) - 1))


def prefix_checksums(path: Path, rows: np.ndarray) -> np.ndarray:
    """Returns the CRC-32 of each sample's bytes up to the end of each member, given the shard's rows of the index."""
    checksums = np.empty(rows["members"].shape[:2], "<u4")  # [samples, members]
    with path.open("rb") as file:
        for row, sample_checksums in zip(rows, checksums, strict=True):
            member_ends = row["members"].sum(axis=1)  # [members]: start + size
            file.seek(int(row["offset"]))

            checksum = 0
            position = 0
            # The checksum runs through the bytes in the file's order, which may differ from the index's order of
            # members.
            for member_index in member_ends.argsort():
                data = file.read(int(member_ends[member_index] - position))
                checksum = zlib.crc32(data, checksum)
                sample_checksums[member_index] = checksum
                position = member_ends[member_index]
    return checksums
