"""`dkd inspect` lists caches with their sizes and runs, and `dkd remove` deletes only what dkd wrote in them."""

import shutil
from pathlib import Path

import pytest

from dkd.cache import notes
from dkd.io import locks
from dkd.tasks.translation.teachers.outputs import TextTeacher
from tests.cache.test_versions import built_folder, edit
from tests.conftest import contents, dkd
from tests.faults.jobs import new_project
from tests.formats.test_later_keys import unpack


def listing(folder):
    return {Path(description["cache"]): description for description in dkd("inspect", folder, "--json").json["caches"]}


def bytes_on_disk(folder):
    statuses = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


@pytest.fixture
def version(cached):
    """Returns a later version of the project's cache, with another test set. Each version has a run."""
    cached("train", "train.steps=1").ok()
    edit(cached, "test.de")
    cached("run", "train.steps=1", "output=far/away").ok()
    return built_folder(cached)


def test_each_version_is_listed_with_its_size_and_runs(cached, version):
    caches = listing(cached.cache)
    assert list(caches) == [cached.cache, version]
    assert caches[cached.cache]["runs"] == [{"run": str(cached.output), "finished": True}]
    assert caches[version]["runs"] == [{"run": str(Path("far/away").resolve()), "finished": True}]
    assert caches[version]["samples"] == 600
    assert caches[version]["corpus"] == ["train.en", "train.de"]
    assert caches[version]["bytes"] == bytes_on_disk(version)
    assert listing(cached.root) == caches

    row = dkd("inspect", cached.root).ok().out.splitlines()[-1]
    assert row.startswith(str(version))
    assert row.endswith("  far/away")

    shutil.rmtree("far")
    assert listing(cached.cache)[version]["runs"] == []


@pytest.mark.parametrize("removes_first", [True, False])
def test_removing_one_version_frees_what_was_promised_and_leaves_the_other_whole(cached, version, removes_first):
    removed = cached.cache if removes_first else version
    kept = version if removes_first else cached.cache
    promised_bytes = listing(cached.cache)[removed]["unshared_bytes"]
    bytes_before = bytes_on_disk(cached.cache)

    result = dkd("remove", removed, "--json").json
    assert 0 < promised_bytes < bytes_before / 10
    assert result["freed_bytes"] == promised_bytes == bytes_before - bytes_on_disk(cached.cache)
    assert result["kept"] == []
    assert list(listing(cached.cache)) == [kept]
    dkd("inspect", cached.cache, "--verify").ok()
    assert ("Writing" in cached("cache").ok().err) != removes_first


def test_removing_every_version_leaves_nothing(cached, version):
    dkd("remove", cached.cache, version).ok()
    assert not cached.cache.exists()


def test_the_users_own_files_are_kept(cached):
    names = ["notes.txt", "pairs/notes.txt", "pairs/assets/mine.json", "app/manifest.json", "pairs/mine-000001.tar"]
    for name in names:
        (cached.cache / name).parent.mkdir(exist_ok=True)
        (cached.cache / name).write_text("{}")
    elsewhere = cached.teacher_column.rename("elsewhere").resolve()
    cached.teacher_column.symlink_to(elsewhere)
    before = contents(elsewhere)

    assert f"did not write all of it: {cached.cache / 'notes.txt'}" in dkd("remove", cached.cache).ok().out
    assert contents(elsewhere) == before
    cached.teacher_column.unlink()
    assert sorted(contents(cached.cache)) == sorted(names)


@pytest.mark.parametrize("name", [".", "data", "run", "cache/pairs", "absent"])
def test_nothing_is_removed_if_any_name_is_no_cache(trained, name):
    before = contents(trained.root)
    dkd("remove", trained.cache, trained.root / name, "--force").refused("is not a cache")
    assert contents(trained.root) == before


def test_a_folder_of_extracted_features_is_no_cache(tmp_path):
    project = new_project("vqa", tmp_path / "project")
    project("cache").ok()
    shutil.copytree(project.cache / "regions", "mine/features")
    dkd("remove", "mine").refused("is not a cache")


def test_a_cache_that_is_being_built_stays(cached):
    for job in (notes.building(cached.cache), locks.locked(cached.teacher_column)):
        with job:
            assert listing(cached.root)[cached.cache]["state"] == "being built"
            dkd("remove", cached.cache, "--force").refused("A job is building")
    dkd("remove", cached.cache).ok()


def test_an_unfinished_runs_cache_needs_a_flag(cached):
    cached("train", "train.steps=1").ok()
    (cached.output / "results.json").unlink()
    dkd("remove", cached.cache).refused(cached.output, "--force")
    dkd("remove", cached.cache, "--force").ok()
    assert not cached.cache.exists()


def test_a_killed_jobs_cache_is_listed_and_removed(fresh, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(TextTeacher, "compute", interrupt)
    assert fresh("cache").code == 130
    assert listing(fresh.root)[fresh.cache]["state"] == "unfinished"
    dkd("remove", fresh.cache).ok()
    assert not fresh.cache.exists()


def test_a_teachers_run_goes_with_its_cache(tmp_path):
    project = new_project("vqa", tmp_path)
    project("cache", "teacher.fine_tune=true", "teacher.train.steps=1").ok()
    description = listing(project.cache)[project.cache]
    assert description["bytes"] == bytes_on_disk(project.cache)
    assert description["runs"] == []
    dkd("remove", project.cache).ok()
    assert not project.cache.exists()


def test_a_released_cache_is_listed_with_the_runs_in_the_usual_folder():
    unpack("sweep")
    Path("runs").mkdir()
    shutil.move("sweep", "runs")
    (cache,) = Path("caches").iterdir()
    trials = {str(path.parent.resolve()) for path in Path("runs").rglob("run.json")}
    assert {run["run"] for run in listing("caches")[cache]["runs"]} == trials != set()

    dkd("remove", "caches").refused("is not a cache")
    dkd("remove", cache).ok()
    assert not cache.exists()
