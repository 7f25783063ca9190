"""The reader gives back the arrays that were written, and checks every byte that it reads."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from webdataset.writer import numpy_dumps

from dkd.cache.format import read_manifest
from dkd.cache.reader import SplitReader, _parse_npy
from dkd.cache.shard import prefix_checksums
from dkd.errors import UserError
from tests.conftest import flip_byte
from tests.formats.test_later_keys import unpack

GRID = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "array", [GRID.astype(np.float16), GRID.T, GRID.astype(">f4"), GRID[:0], GRID > 9, np.array(10, np.uint8)]
)
def test_an_array_is_read_as_it_was_written(array):
    read = _parse_npy(memoryview(bytearray(b"before\n" + numpy_dumps(array))), 7)
    np.testing.assert_array_equal(read, array, strict=True)
    assert read.flags.writeable


def test_an_array_of_objects_is_refused():
    with pytest.raises(ValueError, match="Python objects"):
        _parse_npy(memoryview(numpy_dumps(np.array([{}]))), 0)


@pytest.mark.parametrize("fields", [[], ["source_matrices"], ["target_matrices"]])
@pytest.mark.parametrize("has_prefixes", [True, False])
def test_every_byte_that_is_read_is_checked(fields, has_prefixes):
    """A cache of an earlier release has no checksums of prefixes, and is read a whole sample at a time."""
    unpack("translation")
    cache = Path("cache")
    if has_prefixes:
        rows = np.load(cache / "train.index.npy")
        np.save(cache / "train.prefixes.npy", prefix_checksums(cache / "train-000000.tar", rows[rows["shard"] == 0]))
    reader = SplitReader(cache, "train", read_manifest(cache).splits["train"])
    with mock.patch("os.preadv", wraps=os.preadv) as read:
        (sound,) = reader.read([3], fields)
    _, (buffer,), start = read.call_args.args
    size = len(buffer)
    assert (size < reader.index["size"][3], list(sound.arrays)) == (has_prefixes, fields)
    for offset in (start, start + size // 2, start + size - 1):
        flip_byte(cache / "train-000000.tar", offset)
        with pytest.raises(UserError, match=f"damaged in the sample at byte {start:,}"):
            reader.read([3], fields)
        flip_byte(cache / "train-000000.tar", offset)
