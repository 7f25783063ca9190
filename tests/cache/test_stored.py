"""A task builds columns with `build_cache`, and reads them back with `open_column`."""

from dataclasses import dataclass

import numpy as np
import pytest

from dkd.cache.build import build_cache
from dkd.cache.stored import open_column
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.teacher import Column, ParallelScanColumn, Preprocessor, Sample, SplitStats


@dataclass
class Squares(Column, Preprocessor):
    """Stores the square of each number below five."""

    name = "squares"

    fails_at: int | None = None

    def settings(self):
        return {}

    def sources(self, *, required):
        return {"numbers": Source("five")}

    def scan(self, assets):
        (assets[self.name] / "note.txt").write_text("squares")
        return {"all": SplitStats(records=5, members=2, payload_bytes=100)}

    def read(self, split):
        return ({"value": value} for value in range(5))

    def preprocessor(self, split, assets, device):
        return self

    def process(self, records, counts):
        if records[0]["value"] == self.fails_at:
            raise UserError("The teacher failed.")
        return [Sample(record, {"square": np.array([record["value"] ** 2])}) for record in records]


def test_a_built_column_is_read_back(tmp_path):
    summary = build_cache([Squares()], tmp_path, Cache(shard_size=2))
    assert summary["parts"]["squares"]["splits"]["all"]["shards"] == 3

    column = open_column(tmp_path / "squares")
    assert column.is_finished
    assert column.sources == {"numbers": Source("five")}
    assert (column.assets / "note.txt").read_text() == "squares"
    assert [record["value"] for record in column.records("all")] == [0, 1, 2, 3, 4]
    assert [record["square"].item() for record in column.records("all", ["square"])] == [0, 1, 4, 9, 16]


def test_an_unfinished_column_has_sources_and_refuses_to_be_read(tmp_path):
    assert open_column(tmp_path / "squares").sources == {}

    with pytest.raises(UserError, match="The teacher failed"):
        build_cache([Squares(fails_at=4)], tmp_path, Cache(shard_size=2))

    column = open_column(tmp_path / "squares")
    assert not column.is_finished
    assert column.sources == {"numbers": Source("five")}
    with pytest.raises(UserError, match="is unfinished"):
        column.records("all")


class SquaresScannedInShares(Squares, ParallelScanColumn):
    """Counts its records in shares, and reads as many as its scan noted."""

    def scan_share(self, index, count):
        return len(range(index, 3, count))

    def scan_from_shares(self, shares, assets):
        (assets[self.name] / "count.txt").write_text(str(sum(shares)))
        return {"all": SplitStats(records=sum(shares), members=2, payload_bytes=100)}

    def read_scanned(self, split, assets):
        record_count = int((assets[self.name] / "count.txt").read_text())
        return ({"value": -value} for value in range(record_count))


def test_a_parallel_scan_takes_the_place_of_scan_and_read(tmp_path):
    build_cache([SquaresScannedInShares()], tmp_path)
    assert [record["value"] for record in open_column(tmp_path / "squares").records("all")] == [0, -1, -2]
