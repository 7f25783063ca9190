"""Gives the language model's tests their own `fresh` and `finished` projects."""

import pytest

from dkd.tasks.lm import sample
from tests.conftest import run_on
from tests.tasks.lm.projects import LmProject


@pytest.fixture
def fresh(tmp_path):
    """Returns a project with a corpus and a teacher, and nothing else yet."""
    project = LmProject(tmp_path / "a $project's folder")
    sample.write(project.data)
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Returns a project with a cache and a finished run, which no test may change."""
    return run_on(sample, LmProject(tmp_path_factory.mktemp("lm")))
