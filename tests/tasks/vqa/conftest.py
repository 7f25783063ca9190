import shutil

import pytest

from dkd.tasks.vqa.data import sample
from tests.conftest import run_on
from tests.tasks.vqa.projects import BlipProject, VqaProject


@pytest.fixture
def fresh(tmp_path):
    project = VqaProject(tmp_path / "a $project's folder")
    sample.write(project.data)
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A cache and a finished run, which no test may change. `cached` and `trained` copy them."""
    return run_on(sample, VqaProject(tmp_path_factory.mktemp("finished")))


@pytest.fixture
def exported(finished, tmp_path):
    """The export alone."""
    return shutil.copytree(finished.output / "model", tmp_path / "exported")


@pytest.fixture(scope="session")
def finished_blip(tmp_path_factory):
    return run_on(sample, BlipProject(tmp_path_factory.mktemp("blip")))


@pytest.fixture
def blip(fresh):
    return BlipProject(fresh.root)
