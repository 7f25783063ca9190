"""A method's teacher is given only the records that are new, and the method does nothing for that."""

import json
import random
import shutil
from pathlib import Path

import pytest

from dkd.sdk.registry import load_task
from tests.conftest import column, dkd
from tests.formats.test_later_keys import unpack
from tests.formats.write import PLUGIN
from tests.sdk.method.test_formats import add_key


def record_teacher(monkeypatch, method):
    """Returns the list to which each text that the method's teacher is given will be added."""
    texts = []
    usual = method.teach

    def teach(self, teacher, records, counts):
        texts.extend(record["text"] for record in records)
        return usual(self, teacher, records, counts)

    monkeypatch.setattr(method, "teach", teach)
    return texts


def test_an_edited_corpus_costs_its_new_rows_and_trains_as_if_built_at_once(fresh, monkeypatch):
    fresh("cache").ok()
    header, *rows = fresh.lines("train.csv")
    label = rows[0].rpartition(",")[2]
    new_texts = [f"a new text {number}" for number in range(8)]
    rows = [*rows[8:], *(f"{text},{label}" for text in new_texts)]
    random.Random(1).shuffle(rows)
    fresh.write("train.csv", [header, *rows])

    texts = record_teacher(monkeypatch, type(fresh.task()))
    assert f"teacher: reused {len(rows) - 8}, computed 8" in fresh("run", "train.steps=6").ok().err
    assert sorted(texts) == new_texts

    fresh("run", "train.steps=6", "cache.reuse=false", "cache.dir=apart/cache", "output=apart/run").ok()
    assert len(texts) > 100
    assert column(fresh.output, "loss") == pytest.approx(column(Path("apart/run"), "loss"), rel=1e-3)


def test_another_batch_size_or_file_format_costs_nothing_and_another_setting_everything(fresh, monkeypatch):
    fresh("cache").ok()
    rows = [row for row, _ in fresh.task().data_spec.rows("train")]
    (fresh.data / "train.csv").unlink()
    fresh.write("train.jsonl", map(json.dumps, rows))

    texts = record_teacher(monkeypatch, type(fresh.task()))
    fresh("cache", "teacher.batch_size=3", "cache.shard_size=70").ok()
    assert texts == []

    labels = fresh.task().recipe.data.labels
    fresh("cache", f"data.labels={','.join(reversed(labels))}").ok()
    assert set(texts) == {row["text"] for row in rows}


def test_only_the_row_whose_image_changed_is_computed_again(fresh, monkeypatch):
    (fresh.data / "photos").mkdir()
    label = fresh.lines("train.csv")[1].rpartition(",")[2]
    fresh.write("train.csv", ["text,label,photo", *(f"text {name},{label},{name}.png" for name in "abc")])
    for name in "abc":
        (fresh.data / f"photos/{name}.png").write_text(name)
    fresh("cache").ok()

    (fresh.data / "photos/b.png").write_text("retouched")
    texts = record_teacher(monkeypatch, type(fresh.task()))
    fresh("cache").ok()
    assert texts == ["text b"]


@pytest.mark.parametrize("is_released", [True, False])
@pytest.mark.parametrize("added_key", [None, "teacher.later"])
def test_an_earlier_cache_serves_also_after_the_method_has_gained_a_key(monkeypatch, is_released, added_key):
    unpack("plugin")
    if not is_released:
        shutil.rmtree("caches")
        dkd("cache", *PLUGIN, "--ranks=1").ok()
    if added_key:
        add_key(monkeypatch, added_key)

    path = Path("data/classify-smoke/train.csv")
    header, first_row, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, f"quite new {first_row}", *reversed(rows)]))

    texts = record_teacher(monkeypatch, type(load_task(str(PLUGIN[0]), PLUGIN[1:])))
    dkd("cache", *PLUGIN, "--ranks=1").ok()
    assert texts == [f"quite new {first_row.rpartition(',')[0]}"]
