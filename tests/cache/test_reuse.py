"""The cache job asks a teacher only about the inputs that no nearby cache has an output for."""

import json
import os
import random
import shutil
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from dkd import api
from dkd.cache import keys as keys_module
from dkd.cache.keys import NOWHERE, KeyTable, key_array, key_rows
from dkd.cache.neighbours import nearby_caches
from dkd.config.recipe import Cache
from dkd.sdk.reuse import hash_key
from tests.conftest import contents, flip_byte

SHARD_SIZE = 10


@dataclass
class Words(api.Column, api.ReusingPreprocessor):
    """Stores a number for each word of each line. An empty line is left out."""

    name = "words"
    is_reusable = True

    lines: list[str]
    teacher: str = "first"
    fails_at: str | None = None
    asked: list[str] = field(default_factory=list)

    def settings(self):
        return {"teacher": self.teacher}

    def sources(self, *, required):
        return {"the lines": api.Source(api.digest(self.lines))}

    def teacher_identity(self, device):
        return self.teacher

    def scan(self, assets):
        (assets[self.name] / "teacher.txt").write_text(self.teacher)
        return {"train": api.SplitStats(len(self.lines), members=2, payload_bytes=100)}

    def read(self, split):
        return ({"line": line} for line in self.lines)

    def preprocessor(self, split, assets, device):
        return self

    def inputs(self, records):
        return [record["line"].split() for record in records]

    def compute(self, inputs, counts):
        if self.fails_at in inputs:
            raise api.UserError("The teacher failed.")
        self.asked += inputs
        return [zlib.crc32(f"{self.teacher} {word}".encode()) / 2**32 for word in inputs]

    def samples(self, records, outputs, counts):
        counts["words"] += sum(map(len, outputs))
        return [
            api.Sample(record, {"values": np.array(values, np.float64)}) if values else None
            for record, values in zip(records, outputs, strict=True)
        ]

    def outputs(self, sample):
        return sample.arrays["values"]


def numbered_lines(count, start=0):
    return [f"a{number} b{number}" for number in range(start, start + count)]


def words_of(lines):
    return sorted(" ".join(lines).split())


def build(column, folder, **settings):
    """Builds the column, and returns what its teacher was asked, in sorted order."""
    api.build_cache([column], folder, Cache(shard_size=SHARD_SIZE, **settings))
    return sorted(column.asked)


def assert_as_if_built_at_once(lines, folder, **settings):
    reference = folder.parent / ".apart" / folder.name
    assert build(Words(lines), reference, reuse=False, **settings) == words_of(lines)
    assert contents(folder) == contents(reference)


def is_linked(first, second, shard):
    name = f"words/train-{shard:06d}.tar"
    return (first / name).samefile(second / name)


def test_after_a_shuffle_and_edits_the_teacher_gets_exactly_the_new_inputs(tmp_path, caplog):
    caplog.set_level("DEBUG", "dkd")
    lines = numbered_lines(100)
    build(Words(lines), tmp_path / "first")
    before = contents(tmp_path / "first")

    lines = [*lines[2:], "a0 edited", "", "added"]
    random.Random(1).shuffle(lines)
    assert build(Words(lines), tmp_path / "second") == ["added", "edited"]
    assert "words: reused 197, computed 2" in caplog.text
    assert contents(tmp_path / "first") == before
    assert_as_if_built_at_once(lines, tmp_path / "second")

    shard = webdataset.WebDataset(str(tmp_path / "second/words/train-000000.tar"), shardshuffle=False).decode()
    assert [sample["json"]["line"] for sample in shard] == [line for line in lines[:SHARD_SIZE] if line]


def test_unchanged_shards_and_assets_are_linked(tmp_path):
    build(Words(numbered_lines(25)), tmp_path / "first")
    assert build(Words(numbered_lines(26)), tmp_path / "second") == ["a25", "b25"]
    assert [is_linked(tmp_path / "first", tmp_path / "second", shard) for shard in range(3)] == [True, True, False]
    assert (tmp_path / "second/words/assets/teacher.txt").stat().st_nlink == 2


def test_a_shard_is_linked_although_a_repeated_input_has_other_digits_in_another_shard(tmp_path):
    class Noisy(Words):
        def compute(self, inputs, counts):
            return [value + len(self.asked) / 1000 for value in super().compute(inputs, counts)]

    lines = [f"the {line}" for line in numbered_lines(30)]
    build(Noisy(lines), tmp_path / "first")
    assert build(Noisy([*lines, "the end"]), tmp_path / "second") == ["end"]
    assert all(is_linked(tmp_path / "first", tmp_path / "second", shard) for shard in range(3))


def test_outputs_are_taken_from_several_caches_at_once(tmp_path):
    build(Words(numbered_lines(15)), tmp_path / "first")
    build(Words(numbered_lines(15, start=15)), tmp_path / "first/version-abc123")
    assert build(Words(numbered_lines(31)), tmp_path / "second") == ["a30", "b30"]
    assert_as_if_built_at_once(numbered_lines(31), tmp_path / "second")


def test_an_input_that_a_shard_has_twice_is_computed_once(tmp_path):
    assert build(Words(["a b a", "b c"]), tmp_path / "cache") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("teacher", "settings"), [("second", {}), ("first", {"reuse": False}), ("first", {"dtype": "float32"})]
)
def test_nothing_is_reused_from_another_teacher_or_with_fewer_digits_or_when_told_not_to(tmp_path, teacher, settings):
    lines = numbered_lines(12)
    build(Words(lines), tmp_path / "first")
    assert build(Words(lines, teacher), tmp_path / "second", **settings) == words_of(lines)
    assert not is_linked(tmp_path / "first", tmp_path / "second", 0)


@pytest.mark.parametrize("damage", ["a byte", "padding", "cut", "deleted"])
def test_a_damaged_shard_is_never_reused(tmp_path, caplog, damage):
    lines = numbered_lines(30)
    build(Words(lines), tmp_path / "first")
    shard = tmp_path / "first/words/train-000001.tar"
    if damage == "deleted":
        shard.unlink()
    elif damage == "cut":
        os.truncate(shard, 3000)
    else:
        flip_byte(shard, 520 if damage == "a byte" else -1)

    lines.append("added")
    assert build(Words(lines), tmp_path / "second") == words_of([*lines[10:20], "added"])
    assert f"{shard} is damaged, and so is not reused" in caplog.text
    assert_as_if_built_at_once(lines, tmp_path / "second")


def test_another_cache_stands_in_for_a_damaged_shard(tmp_path):
    lines = numbered_lines(20)
    build(Words(lines[::-1]), tmp_path / "first")
    build(Words(lines), tmp_path / "second")
    flip_byte(tmp_path / "second/words/train-000000.tar", 520)
    assert build(Words([*lines, "added"]), tmp_path / "third") == ["added"]
    assert_as_if_built_at_once([*lines, "added"], tmp_path / "third")


@pytest.mark.parametrize("name", ["train.keys.npy", "train.index.npy", "manifest.json"])
def test_a_column_with_a_damaged_index_is_not_reused(tmp_path, name):
    build(Words(numbered_lines(12)), tmp_path / "first")
    flip_byte(tmp_path / "first/words" / name, -4)
    assert build(Words(numbered_lines(13)), tmp_path / "second") == words_of(numbered_lines(13))


def test_a_repair_restores_the_keys_without_the_teacher(tmp_path):
    lines = ["", *numbered_lines(25)]
    build(Words(lines), tmp_path / "cache")
    before = contents(tmp_path / "cache")
    (tmp_path / "cache/words/train.keys.npy").unlink()
    assert build(Words(lines), tmp_path / "cache") == []
    assert contents(tmp_path / "cache") == before


def test_the_finished_shards_of_a_stopped_job_serve_an_edited_corpus(tmp_path):
    lines = numbered_lines(50)
    with pytest.raises(api.UserError, match="The teacher failed"):
        build(Words(lines, fails_at="a30"), tmp_path / "first")

    lines = ["added", *lines]
    assert build(Words(lines), tmp_path / "second") == words_of(["added", *lines[31:]])
    assert_as_if_built_at_once(lines, tmp_path / "second")


@pytest.mark.parametrize("changed", ["corpus", "teacher"])
def test_work_is_kept_if_the_corpus_changes_during_the_job_but_not_if_the_teacher_does(tmp_path, changed):
    class Changing(Words):
        def compute(self, inputs, counts):
            if "a10" in inputs and changed == "corpus":
                self.lines = [*self.lines, "added"]
            elif "a10" in inputs:
                self.teacher = "second"
            return super().compute(inputs, counts)

    with pytest.raises(api.UserError, match="changed while"):
        build(Changing(numbered_lines(20)), tmp_path / "first")

    lines = [*numbered_lines(20), "added"]
    assert build(Words(lines), tmp_path / "second") == (["added"] if changed == "corpus" else words_of(lines))
    assert_as_if_built_at_once(lines, tmp_path / "second")


def test_a_source_that_is_deleted_during_the_job_costs_only_time(tmp_path):
    class Deleting(Words):
        def compute(self, inputs, counts):
            shutil.rmtree(tmp_path / "first", ignore_errors=True)
            return super().compute(inputs, counts)

    build(Words(numbered_lines(20)), tmp_path / "first")
    lines = ["added", *numbered_lines(20)]
    assert build(Deleting(lines), tmp_path / "second") == words_of(["added", *lines[SHARD_SIZE:]])
    assert_as_if_built_at_once(lines, tmp_path / "second")


@pytest.mark.parametrize("line_count", [20, 5])
def test_another_cache_that_takes_a_sources_folder_during_the_job_is_not_mistaken_for_it(tmp_path, line_count):
    class Replacing(Words):
        def compute(self, inputs, counts):
            if "added" in inputs:
                shutil.rmtree(tmp_path / "first")
                (tmp_path / ".other").rename(tmp_path / "first")
            return super().compute(inputs, counts)

    build(Words(numbered_lines(line_count, start=50)), tmp_path / ".other")
    build(Words(numbered_lines(20)), tmp_path / "first")
    lines = ["added", *numbered_lines(20)]
    assert build(Replacing(lines), tmp_path / "second") == words_of(["added", *lines[SHARD_SIZE:]])
    assert_as_if_built_at_once(lines, tmp_path / "second")


def test_a_column_with_no_keys_serves_through_the_inputs_that_it_holds(tmp_path):
    class Released(Words):
        is_reusable = False

    @dataclass
    class StoredWords(api.EarlierOutputs):
        stored: api.StoredColumn

        def keys(self, split):
            for record in self.stored.records(split):
                yield [None if word == "b3" else word for word in record["line"].split()]

        def outputs(self, sample):
            return sample.arrays["values"]

    class Current(Words):
        def earlier_outputs(self, stored, device):
            return StoredWords(stored) if stored.settings["teacher"] == self.teacher else None

    build(Released(numbered_lines(20)), tmp_path / "first")
    build(Released(numbered_lines(21), "another"), tmp_path / "other")
    assert build(Current(numbered_lines(21)), tmp_path / "second") == ["a20", "b20", "b3"]
    assert_as_if_built_at_once(numbered_lines(21), tmp_path / "second")


def test_a_plain_preprocessor_gets_only_the_new_records(tmp_path):
    given_lines = []

    class Lengths(api.Preprocessor):
        def process(self, records, counts):
            given_lines.extend(record["line"] for record in records)
            return [api.Sample(record, lengths=(len(record["line"]),)) for record in records]

    class Plain(Words):
        def preprocessor(self, split, assets, device):
            return Lengths()

    build(Plain(numbered_lines(20)), tmp_path / "first")
    given_lines.clear()
    lines = ["added", *reversed(numbered_lines(20))]
    build(Plain(lines), tmp_path / "second")
    assert given_lines == ["added"]
    build(Plain(lines), tmp_path / "at once", reuse=False)
    assert contents(tmp_path / "second") == contents(tmp_path / "at once")


def test_other_programs_folders_nearby_are_passed_over(tmp_path):
    for name, text in [("app", json.dumps({"name": "app"})), ("new", '{"format_version": 99}'), ("text", "[")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "manifest.json").write_text(text)
    assert build(Words(["a"]), tmp_path / "cache") == ["a"]


def test_in_a_folder_that_anyone_can_write_to_only_the_users_own_caches_count(tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert tmp_path / "theirs" in nearby_caches(tmp_path / "mine")
    tmp_path.chmod(0o1777)
    assert nearby_caches(tmp_path / "mine") == [tmp_path / "mine"]


def test_the_digest_of_a_key_is_pinned_and_tells_types_apart():
    assert hash_key("teacher", ["text", [1, 2]]).hex() == "f1cee58d0c631f18b3ebed491fc5f769"
    keys = ["1", 1, [1], b"1", np.array([1]), np.array([[1]]), np.array([1], np.uint64), {"a": 1}]
    assert len({hash_key("teacher", key) for key in keys}) == len(keys)


# NumPy drops the zero bytes at the end of a string, so keys that differ only there are the hard case.
KEYS = st.lists(st.binary(max_size=2).map(lambda start: start.ljust(16, b"\0")), max_size=12)


@given(wanted=KEYS, sources=st.lists(KEYS, max_size=3), absent=KEYS)
def test_the_table_finds_the_first_output_for_each_key(wanted, sources, absent):
    table = KeyTable(key_array(wanted).copy())
    expected = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys_module, "_KEYS_PER_CHUNK", 5)
        for number, source in enumerate(sources):
            table.add_source(number, key_rows([key] for key in source), np.ones(len(source), bool))
            for row, key in enumerate(source):
                if key in wanted:
                    expected.setdefault(key, (number, row, 0))

    keys = wanted + absent
    locations = table.find(key_array(keys)).tolist()
    assert {key: location for key, location in zip(keys, locations, strict=True) if location[0] != NOWHERE} == expected
