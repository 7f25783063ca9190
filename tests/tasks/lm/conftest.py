import pytest

from dkd.tasks.lm import sample
from tests.conftest import run_on
from tests.tasks.lm.projects import LmProject


@pytest.fixture
def fresh(tmp_path):
    project = LmProject(tmp_path / "a $project's folder")
    sample.write(project.data)
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    return run_on(sample, LmProject(tmp_path_factory.mktemp("lm")))
