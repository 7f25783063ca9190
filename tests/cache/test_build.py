"""The cache job builds, resumes and repairs a cache, and never lets a stale or damaged one be trained on."""

import gzip
import json
import os
import re
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dkd.cache.format import read_manifest
from dkd.cache.reader import SplitReader
from dkd.cache.shard import write_shard
from dkd.errors import UserError
from dkd.io import locks
from dkd.sdk.teacher import Sample
from dkd.tasks.translation.teachers.outputs import TextTeacher
from dkd.tasks.translation.teachers.pairs import PairsColumn
from tests.conftest import contents, dkd, flip_byte


def shard_bytes(cache):
    return sum(path.stat().st_size for path in cache.rglob("*.tar"))


def test_it_says_how_much_disk_it_needs(fresh):
    sizes = re.findall(r"needs about ([\d.]+) ([kM])B", fresh("cache").ok().err)
    assert sum(float(size) * {"k": 1e3, "M": 1e6}[unit] for size, unit in sizes) == pytest.approx(
        shard_bytes(fresh.cache), rel=0.1
    )


def test_it_refuses_a_disk_without_room(fresh, monkeypatch):
    usage = shutil.disk_usage(fresh.root)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    fresh("cache").refused("needs about", "1.0 MB free")
    assert contents(fresh.teacher_column) == {}


def test_the_index_is_small(finished):
    index = np.load(finished.cache / "pairs/train.index.npy")
    assert len(index) == 600
    assert index.itemsize + np.load(finished.cache / "pairs/train.prefixes.npy")[0].nbytes < 100


def test_a_finished_cache_is_left_alone(cached, monkeypatch):
    monkeypatch.delattr(TextTeacher, "compute")
    before = contents(cached.cache)
    assert "finished and intact" in cached("cache", "loss.nst=9", "student.width=64", "seed=5").ok().err
    assert contents(cached.cache) == before


@pytest.mark.parametrize(
    "harm",
    [
        lambda cache: flip_byte(cache / "train-000001.tar", 70_000),
        lambda cache: os.truncate(cache / "train-000001.tar", 70_000),
        lambda cache: (cache / "train-000001.tar").unlink(),
    ],
)
def test_a_bad_shard_is_named_never_trained_on_and_rebuilt_alone(cached, finished, harm):
    harm(cached.teacher_column)
    dkd("inspect", cached.cache, "--verify").refused("train-000001.tar")
    cached("train").refused("train-000001.tar", "dkd cache")
    assert "Writing 1 of 5 shards" in cached("cache").ok().err
    assert contents(cached.cache) == contents(finished.cache)


@pytest.mark.parametrize("name", ["train.index.npy", "train.prefixes.npy", "assets/embedding.npy"])
def test_a_bad_index_or_asset_is_named_and_rebuilt(cached, finished, name):
    flip_byte(cached.cache / "pairs" / name, -1)
    cached("train").refused(name, "dkd cache")
    assert "Writing 0 of 5 shards" in cached("cache").ok().err
    assert contents(cached.cache) == contents(finished.cache)


def test_outputs_are_tied_to_their_input_and_not_to_a_position(cached):
    first, second = (cached.teacher_column / f"train-00000{index}.tar" for index in (0, 1))
    first.write_bytes(second.read_bytes())
    with pytest.raises(UserError, match=r"train-000000\.tar is damaged"):
        SplitReader(cached.teacher_column, "train", read_manifest(cached.teacher_column).splits["train"]).read([5])


def test_an_interrupted_job_resumes_from_its_finished_shards(fresh, finished, monkeypatch):
    process = TextTeacher.compute
    calls = []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return process(*arguments)

    monkeypatch.setattr(TextTeacher, "compute", interrupted)
    assert fresh("cache").code == 130
    fresh("train").refused("unfinished", "dkd cache")
    dkd("inspect", fresh.cache).refused("unfinished")
    before = contents(fresh.cache)
    fresh("train", "cache.dtype=float32").refused("stale")
    assert contents(fresh.cache) == before
    assert "Writing 2 of 5 shards" in fresh("cache").ok().err
    assert contents(fresh.cache) == contents(finished.cache)


def test_a_corpus_that_changes_during_the_job_spoils_no_cache(fresh, finished, monkeypatch):
    read = PairsColumn.read
    original = fresh.lines("train.de")

    def edit_corpus_and_read(*arguments):
        fresh.write("train.de", ["Neu.", *original[1:]])
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PairsColumn, "read", edit_corpus_and_read)
        fresh("cache").refused("changed while")
    fresh.write("train.de", original)
    assert contents(Path(fresh("cache", "--json").json["cache"])) == contents(finished.cache)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "the content of train.de has changed"),
        ("cache.dtype=float32", "cache.dtype was float16 and is now float32"),
        ("teacher.seeded.layers=1", "teacher.seeded.layers was 2 and is now 1"),
        ("data.max_tokens=20", "data.max_tokens was 48 and is now 20"),
    ],
)
def test_a_stale_cache_is_never_trained_on_and_is_left_alone(cached, finished, change, cause):
    if change is None:
        cached.write("train.de", [*cached.lines("train.de")[:-1], "Anders."])
    cached("train", *filter(None, [change])).refused("stale", cause, "dkd cache")
    assert contents(cached.cache) == contents(finished.cache)


def test_without_its_sources_training_goes_by_the_manifest_and_says_so(cached):
    shutil.rmtree(cached.data)
    assert "Going by the cache's manifest" in cached("train", "train.steps=2").ok().err


def test_there_is_no_training_without_a_cache(fresh):
    fresh("train").refused("There is no cache", "dkd cache")


def test_a_folder_of_other_files_is_not_taken_for_a_column(fresh):
    shutil.copytree(fresh.data, fresh.cache / "records.val")
    fresh("cache").refused("is not a cache")
    assert contents(fresh.cache / "records.val") == contents(fresh.data)


def test_many_jobs_can_check_one_finished_cache(cached):
    with locks.locked(cached.teacher_column):
        assert "finished and intact" in cached("cache").ok().err


def test_a_newer_format_is_refused(cached):
    path = cached.teacher_column / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    cached("train").refused("format version 99", "Upgrade dkd")


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them_give_the_same_cache(fresh, finished, how):
    for path in list(fresh.data.iterdir()):
        data = SAVED_AS[how](path.read_text())
        path.unlink()
        suffix = ".gz" if how == "gzip" else ""
        path.with_name(path.name + suffix).write_bytes(data)
    fresh("cache").ok()
    assert contents(fresh.cache) == contents(finished.cache)


def test_empty_and_long_lines_are_counted_and_left_out_of_training_only(fresh):
    english = fresh.lines("train.en")
    # The whole of the second shard is empty.
    fresh.write("train.en", ["", " \t", "dog " * 99, *english[3:128], *[""] * 128, *english[256:]])
    fresh.write("test.en", ["", "dog " * 99, *fresh.lines("test.en")[2:]])
    outcome = fresh("run", "train.epochs=1").ok()
    counts = {"pairs left out for an empty side": 130, "pairs left out for their length": 1}
    splits = read_manifest(fresh.cache / "pairs").splits | read_manifest(fresh.cache / "records.test").splits
    assert (splits["train"].samples, splits["train"].counts, splits["test"].samples) == (469, counts, 37)
    assert all(f"{reason}: {count}" in outcome.err for reason, count in counts.items())
    predictions = (fresh.output / "predictions/test.de.txt").read_text().split("\n")
    assert (len(predictions), predictions[0]) == (38, "")


@pytest.mark.parametrize(("value", "cause"), [(1e5, "cache.dtype=float32"), (np.nan, "not finite")])
def test_overflow_is_refused(tmp_path, value, cause):
    with pytest.raises(UserError, match=cause):
        write_shard(tmp_path / "a.tar", [0], [Sample({}, {"states": np.array([1, value])})], Counter(), "float16", {})
    assert contents(tmp_path) == {}


def test_inspect(finished):
    summary = dkd("inspect", finished.cache, "--verify", "--json").json
    splits = {}
    for column, column_summary in summary["parts"].items():
        for name, split in column_summary["splits"].items():
            splits[column, name] = split

    training = {(column, "train"): 600 for column in ("pairs", "source_embeddings", "target_embeddings")}
    expected = training | {("records.val", "val"): 31, ("records.test", "test"): 37}
    assert {key: split["samples"] for key, split in splits.items()} == expected
    assert sum(split["bytes"] for split in splits.values()) == shard_bytes(finished.cache)
    assert "train: 600 samples in 5 shards" in dkd("inspect", finished.cache).ok().out
