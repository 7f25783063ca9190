"""A step over a list is a cache column, which resumes, is repaired, and never computes an item twice."""

import signal
from collections import Counter

import pytest

from dkd.codemix.columns import BatchColumn
from dkd.errors import Stopped
from tests.conftest import dkd


class Multiply(BatchColumn):
    """Multiplies numbers, two at a time, and records which of them it was asked for."""

    name = "multiply"
    unit = "numbers"

    def __init__(self, numbers, work_folder, factor=2, stop_at=None):
        super().__init__(list(numbers), 2, work_folder)
        self.factor = factor
        self.stop_at = stop_at
        self.seen = []
        self.num_loads = 0

    def settings(self):
        return {"factor": self.factor}

    def sources(self, *, required):
        return {}

    def load(self, device):
        self.num_loads += 1
        return self.multiply

    def multiply(self, numbers, item_counts):
        self.seen += numbers
        for counts in item_counts:
            counts["items"] += 1
        if self.stop_at in numbers:
            signal.raise_signal(signal.SIGTERM)
        return [self.factor * item for item in numbers]


def test_stopped_work_resumes_from_its_finished_shards(tmp_path):
    stopped = Multiply(range(7), tmp_path, stop_at=3)
    with pytest.raises(Stopped):
        stopped.compute()
    assert stopped.seen == [0, 1, 2, 3]

    resumed = Multiply(range(7), tmp_path)
    counts = Counter()
    assert resumed.compute(counts) == [0, 2, 4, 6, 8, 10, 12]
    assert (resumed.seen, resumed.num_loads, counts) == ([4, 5, 6], 1, {"items": 7})


def test_a_finished_step_is_an_ordinary_column_and_loads_no_model_again(tmp_path):
    Multiply(range(3), tmp_path).compute()
    (folder,) = tmp_path.glob("*/multiply")
    assert "items: 3" in dkd("inspect", folder.parent, "--verify").ok().out

    again = Multiply(range(3), tmp_path)
    assert again.compute() == [0, 2, 4]
    assert again.num_loads == 0


def test_an_edited_list_takes_each_unchanged_item_from_the_earlier_column(tmp_path):
    Multiply(range(6), tmp_path).compute()
    edited = Multiply([9, 0, 1, 2, 30, 5, 4], tmp_path)
    counts = Counter()
    assert edited.compute(counts) == [18, 0, 2, 4, 60, 10, 8]
    assert (edited.seen, counts) == ([9, 30], {"items": 7})

    shorter = Multiply([1, 30, 3], tmp_path)
    assert shorter.compute() == [2, 60, 6]
    assert shorter.num_loads == 0


def test_other_settings_take_nothing(tmp_path):
    Multiply(range(4), tmp_path).compute()
    assert Multiply(range(4), tmp_path, factor=3).compute() == [0, 3, 6, 9]


def test_a_damaged_shard_is_neither_copied_nor_read(tmp_path):
    Multiply(range(4), tmp_path).compute()
    (shard,) = tmp_path.glob("*/multiply/batches-000001.tar")
    shard.write_bytes(shard.read_bytes().replace(b"[4, 6]", b"[4, 7]"))

    longer = Multiply(range(5), tmp_path)
    assert longer.compute() == [0, 2, 4, 6, 8]
    assert {2, 3} <= set(longer.seen)
    assert Multiply(range(4), tmp_path).compute() == [0, 2, 4, 6]


def test_an_empty_list_needs_no_folder(tmp_path):
    assert Multiply([], tmp_path / "work").compute() == []
    assert not (tmp_path / "work").exists()
