"""A photograph's regions are computed once, whatever it is called and whichever folder of features had them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dkd.cache.stored import open_column
from dkd.images import photographs
from dkd.io import storage
from dkd.standalone.extractors import Grid
from tests.conftest import contents, dkd


@pytest.fixture
def extracted(monkeypatch):
    """Returns the list of the photographs that the extractor is given."""
    given = []
    extract = Grid.__call__

    def recording_extract(self, images):
        images = list(images)
        given.extend(images)
        return extract(self, images)

    monkeypatch.setattr(Grid, "__call__", recording_extract)
    return given


def write_features(project, folder, extractor="seeded"):
    return dkd("data", "features", project.data / "images", f"--out={folder}", f"--extractor={extractor}", "--ranks=1")


def features_in(folder):
    return {record["image"]: record["features"] for record in open_column(folder).records("images", ["features"])}


def test_a_folder_of_features_follows_its_photographs(fresh, extracted, monkeypatch):
    folder = fresh.root / "out/features"
    images = fresh.data / "images"
    write_features(fresh, folder).ok()
    (folder / "notes.txt").write_text("mine")

    Image.new("RGB", (48, 48), "pink").save(images / "new.png")
    Image.new("RGB", (48, 48), "grey").save(images / "2.png")
    (images / "3.png").rename(images / "renamed.png")
    (images / "4.png").unlink()
    extracted.clear()
    opened = set()
    open_photograph = photographs.open_photograph
    monkeypatch.setattr(photographs, "open_photograph", lambda path: opened.add(path.name) or open_photograph(path))

    assert "reused 30, computed 2" in write_features(fresh, folder).ok().err
    assert len(extracted) == 2
    assert opened == {"new.png", "2.png"}
    assert (folder / "notes.txt").read_text() == "mine"
    assert [path.name for path in folder.parent.iterdir()] == ["features"]
    assert not list(folder.glob("version-*"))

    at_once = fresh.root / "elsewhere/features"
    write_features(fresh, at_once).ok()
    expected = features_in(at_once)
    actual = features_in(folder)
    assert list(actual) == list(expected)
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), rtol=2e-3, atol=1e-4)

    write_features(fresh, folder, extractor="seeded-blip").refused("the extractor", "Give --out a new folder")


def test_a_job_that_dies_while_it_replaces_the_folder_loses_nothing(fresh, extracted, monkeypatch):
    folder = fresh.root / "features"
    write_features(fresh, folder).ok()
    before = contents(folder)
    Image.new("RGB", (48, 48), "pink").save(fresh.data / "images/new.png")

    replace_folder = storage._replace_folder

    def die_between_the_renames(old_folder, replacement):
        if old_folder != folder:
            return replace_folder(old_folder, replacement)
        old_folder.rename(storage._backup_path(old_folder))
        raise OSError("The job is killed.")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "_replace_folder", die_between_the_renames)
        assert write_features(fresh, folder).code != 0
    assert before.items() <= contents(storage._backup_path(folder)).items()

    extracted.clear()
    write_features(fresh, folder).ok()
    assert not extracted
    assert len(features_in(folder)) == 33


@pytest.mark.parametrize("release", [1, 2])
@pytest.mark.parametrize(("name", "num_extracted"), [("new.png", 1), ("2.png", 32)])
def test_a_released_cache_serves_unless_one_of_its_photographs_changed(fresh, extracted, release, name, num_extracted):
    shutil.unpack_archive(Path(__file__).parents[2] / f"formats/{release}/vqa.tar.xz", fresh.root, filter="data")
    Image.new("RGB", (48, 48), "pink").save(fresh.data / "images" / name)
    write_features(fresh, fresh.root / "features").ok()
    assert len(extracted) == num_extracted
