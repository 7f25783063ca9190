"""After an edit, the same command writes a new version of the cache, and leaves the earlier versions as they are."""

import os
import shutil
from pathlib import Path

import pytest

from dkd import pipeline
from dkd.cache.versions import Placement
from dkd.runs.folder import RunFolder
from dkd.tasks.translation.teachers.outputs import TextTeacher
from tests.conftest import contents, dkd
from tests.faults.jobs import new_project
from tests.formats.test_later_keys import unpack
from tests.formats.write import SWEEP
from tests.sweeps.files import sweep_arguments


def edit(project, name="train.de", last_line="Anders."):
    project.write(name, [*project.lines(name)[:-1], last_line])


def built_folder(project, *overrides):
    """Runs the cache job, and returns the folder of the version that it chose."""
    return Path(project("cache", *overrides, "--json").json["cache"])


def without_versions(cache):
    return {name: content for name, content in contents(cache).items() if not name.startswith("version-")}


def test_an_edit_gives_a_new_version_and_going_back_finds_the_first(cached, finished):
    original_lines = cached.lines("train.de")
    edit(cached)
    outcome = cached("cache", "--json")
    version = Path(outcome.json["cache"])
    assert version.parent == cached.cache
    assert f"the content of train.de has changed. Its new version is {version}" in outcome.err
    assert without_versions(cached.cache) == contents(finished.cache)
    assert (version / "records.val/val-000000.tar").samefile(cached.cache / "records.val/val-000000.tar")

    cached("train", "train.steps=1").ok()
    assert RunFolder(cached.output).cache_folder() == version
    cached.write("train.de", original_lines)
    assert built_folder(cached) == cached.cache


def test_an_edited_test_set_replaces_no_column_and_runs_no_teacher(cached, finished, monkeypatch):
    monkeypatch.delattr(TextTeacher, "compute")
    edit(cached, "test.de")
    version = built_folder(cached)
    assert without_versions(cached.cache) == contents(finished.cache)
    assert (version / "source_embeddings/train-000000.tar").samefile(cached.teacher_column / "train-000000.tar")
    assert contents(version / "records.test") != contents(cached.cache / "records.test")


@pytest.mark.parametrize("overrides", [[], ["cache.dir=null"]], ids=["named by the user", "named by dkd"])
def test_starting_from_a_runs_recipe_nests_no_version(fresh, overrides):
    overrides = [*overrides, "loss.nst=0"]
    first = built_folder(fresh, *overrides)
    edit(fresh, "test.de")
    fresh("run", *overrides, "train.steps=1").ok()
    second = RunFolder(fresh.output).cache_folder()

    edit(fresh, "test.de", "Noch einmal anders.")
    third = Path(dkd("cache", fresh.output / "recipe.yaml", "--ranks=1", "--json").json["cache"])
    assert len({first, second, third}) == 3
    assert third.parent == second.parent
    assert built_folder(fresh, *overrides) == third


def test_a_killed_job_and_then_an_edit(fresh, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TextTeacher, "compute", interrupt)
        assert fresh("cache").code == 130
    edit(fresh)
    version = built_folder(fresh)
    assert contents(version) == contents(built_folder(fresh, "cache.dir=apart/cache"))


@pytest.mark.parametrize("name", ["train.de", "test.de"])
def test_a_job_whose_folder_is_taken_for_other_data_goes_on_in_a_new_version(cached, finished, monkeypatch, name):
    """The job is given the choice that it would have made just before another job filled the folder."""
    early_choices = [Placement(cached.cache)]
    choose_cache = pipeline.choose_cache
    monkeypatch.setattr(
        pipeline, "choose_cache", lambda task: early_choices.pop() if early_choices else choose_cache(task)
    )
    edit(cached, name)
    assert built_folder(cached, "loss.nst=0").parent == cached.cache
    assert without_versions(cached.cache) == contents(finished.cache)


def test_without_the_corpus_the_user_says_which_version_is_meant(cached):
    edit(cached, "test.de")
    version = built_folder(cached)
    cached("train", "train.steps=1").ok()
    shutil.rmtree(cached.data)

    assert cached("train", "train.steps=2", "--json").json["steps"] == 2
    cached("train", "output=new").refused("either could be", cached.cache, version, "cache.pinned=true")
    cached("train", "output=new", "train.steps=1", "cache.pinned=true").ok()
    assert RunFolder(Path("new")).cache_folder() == cached.cache


def test_a_pinned_cache_is_only_read_and_its_settings_still_count(cached):
    cached("cache", "cache.pinned=true").refused("only read")
    cached("run", "cache.pinned=true", "data.max_tokens=20").refused("data.max_tokens was 48 and is now 20")


def test_a_read_only_cache_says_what_to_do(cached, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not (path == cached.cache and mode == os.W_OK))
    edit(cached)
    cached("cache").refused("train.de has changed", f"{cached.cache} is read-only", "Set cache.dir")
    assert not any(cached.cache.glob("version-*"))


def test_a_released_single_folder_serves_every_edit_of_its_test_set(monkeypatch):
    unpack("translation")
    monkeypatch.delattr(TextTeacher, "compute")
    dkd("data", "sample", "corpus").ok()
    for line_count in (4, 3):
        for path in Path("corpus/translation").glob("test.*"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:line_count]))
        dkd("run", "run/recipe.yaml", f"output=new-{line_count}", "--ranks=1").ok()
        assert len(Path(f"new-{line_count}/predictions/test.de.txt").read_text().splitlines()) == line_count

    (version,) = Path("cache").glob("version-*")
    assert (version / "train-000000.tar").samefile("cache/train-000000.tar")
    assert dkd("inspect", "cache", "--verify", "--json").json["parts"].keys() == {"", "records.test"}


def test_a_released_single_folder_stays_when_its_training_split_is_edited():
    unpack("translation")
    dkd("data", "sample", "corpus").ok()
    before = contents(Path("cache"))
    path = Path("corpus/translation/train.de")
    path.write_text(path.read_text().replace("Hund", "Fuchs"))

    dkd("run", "run/recipe.yaml", "--ranks=1").refused("train.de has changed", "train.start_from")
    dkd("run", "run/recipe.yaml", "output=new", "train.start_from=run", "--ranks=1").ok()
    assert RunFolder(Path("new")).cache_folder().parent == Path("cache").resolve()
    assert without_versions(Path("cache")) == before


def test_a_fine_tuned_teacher_is_trained_again_only_when_its_own_data_has_changed(tmp_path):
    project = new_project("vqa", tmp_path)
    fine_tuning = ["teacher.fine_tune=true", "teacher.train.steps=3"]
    project("cache", *fine_tuning).ok()
    first_version = contents(project.cache)

    project.write("train.de.jsonl", project.lines("train.de.jsonl")[1:])
    stderr = project("cache", *fine_tuning).ok().err
    assert "is not trained again" in stderr
    assert "train: 3 steps" not in stderr

    project.write("train.en.jsonl", [line.replace('"red"', '"amber"') for line in project.lines("train.en.jsonl")])
    assert "train: 3 steps" in project("run", *fine_tuning, "train.steps=1").ok().err
    assert len(list(project.cache.glob("version-*/teacher-*.run"))) == 2
    assert without_versions(project.cache) == first_version


def test_a_new_version_links_the_shared_folders_and_takes_them_along_when_removed(tmp_path):
    project = new_project("vqa", tmp_path)
    generated = Path("made/fr.0123456789ab/train.jsonl")
    (project.cache / generated).parent.mkdir(parents=True)
    (project.cache / generated).write_text("{}")
    project("cache").ok()

    project.write("train.de.jsonl", project.lines("train.de.jsonl")[1:])
    version = built_folder(project)
    assert (version / generated).samefile(project.cache / generated)
    dkd("remove", version).ok()
    assert not version.exists()


def test_after_an_edit_a_sweep_builds_each_of_its_caches_again_and_keeps_the_first(cached):
    arguments = sweep_arguments(cached, "space.data.max_tokens=[48,40]")

    def submit():
        return [job["stage"] for job in dkd("submit", *arguments, "--dry-run", "--json").json["jobs"]]

    def build(*recipe_names):
        for name in recipe_names:
            dkd("cache", cached.output / "slurm" / name, "--ranks=1").ok()

    assert submit() == ["cache-2", "sweep"]
    build("recipe-2.yaml")
    edit(cached)
    assert submit() == ["cache", "cache-2", "sweep"]
    build("recipe.yaml", "recipe-2.yaml")
    assert submit() == ["sweep"]
    assert len(dkd("inspect", cached.root, "--json").json["caches"]) == 4


def test_a_sweep_never_resumes_on_other_data():
    unpack("sweep")
    dkd("data", "sample", "corpus").ok()
    path = Path("corpus/translation/train.de")
    path.write_text(path.read_text().replace("Hund", "Fuchs"))
    dkd("sweep", *SWEEP, "data.root=corpus/translation").refused("a sweep on other data", "train.de has changed")
