"""A method's released cache and run still open, also when dkd or the method has gained a key since."""

import json
import shutil
from pathlib import Path

import pytest

from dkd import api
from dkd.cache import build
from dkd.cache.layout import cache_folder
from dkd.io.delimited import DelimitedFile
from dkd.sdk.method import teacher
from dkd.sdk.registry import load_task
from tests.conftest import column, contents, dkd
from tests.formats.test_later_keys import unpack, with_key
from tests.formats.write import MORE, PLUGIN


def task(*overrides):
    return load_task(str(PLUGIN[0]), [*PLUGIN[1:], *overrides])


def add_key(monkeypatch, key):
    task_type = type(task())
    monkeypatch.setattr(task_type, "recipe_type", with_key(task_type.recipe_type, key))


@pytest.mark.parametrize("key", [None, "data.later", "teacher.later"])
def test_the_cache_is_found_and_the_run_resumes_as_it_did(monkeypatch, key):
    unpack("plugin")
    before = contents(Path("caches"))
    if key:
        add_key(monkeypatch, key)
    dkd("run", *PLUGIN, MORE, "--ranks=1").ok()
    assert contents(Path("caches")) == before
    assert column(Path("run"), "loss") == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-5)


def test_a_repair_keeps_the_fingerprint_and_another_value_is_another_cache(monkeypatch):
    unpack("plugin")
    add_key(monkeypatch, "data.later")
    (folder,) = Path("caches").resolve().iterdir()
    (folder / "train-000001.tar").unlink()
    assert "Writing 1 of" in dkd("run", *PLUGIN, MORE, "--ranks=1").ok().err
    assert cache_folder(task("data.later=8")) != folder
    outcome = dkd("cache", *PLUGIN, "data.later=8", f"cache.dir={folder}", "--ranks=1").ok()
    assert "data.later was None and is now 8. Its new version" in outcome.err


def test_a_later_key_of_dkds_own_changes_no_new_cache_until_it_is_set(monkeypatch):
    unpack("plugin")
    shutil.rmtree("caches")
    dkd("cache", *PLUGIN, "--ranks=1").ok()
    before = contents(Path("caches"))
    shutil.rmtree("caches")
    add_key(monkeypatch, "teacher.later")
    monkeypatch.setattr(teacher, "Teacher", with_key(api.Teacher, "later"))
    dkd("cache", *PLUGIN, "--ranks=1").ok()
    assert contents(Path("caches")) == before
    dkd("cache", *PLUGIN, "teacher.later=8", "cache.dir=other", "--ranks=1").ok()
    outcome = dkd("cache", *PLUGIN, "cache.dir=other", "--ranks=1").ok()
    assert "teacher.later was 8 and is now the default. Its new version" in outcome.err


def test_a_cache_whose_cells_an_earlier_release_changed_is_refused(fresh, monkeypatch):
    header, first, *others = fresh.lines("train.csv")
    fresh.write("train.csv", [header, f"    {first}", *others])
    read_cells = DelimitedFile.rows

    def without_indents(*arguments):
        return (([cell.lstrip() for cell in cells], place) for cells, place in read_cells(*arguments))

    with monkeypatch.context() as as_released:
        as_released.setattr(DelimitedFile, "rows", without_indents)
        as_released.setattr(build, "REVISION", 0)
        fresh("cache").ok()
    fresh("run").refused("dkd 0.2", "other text than row 1")
