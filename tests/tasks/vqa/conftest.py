"""Fixtures for the VQA task. `fresh` and `finished` take the place of those in tests/conftest.py."""

import shutil

import pytest

from dkd.tasks.vqa.data import sample
from tests.conftest import run_on
from tests.tasks.vqa.projects import BlipProject, VqaProject


@pytest.fixture
def fresh(tmp_path):
    """Returns a project that has the sample corpus, and nothing else yet."""
    project = VqaProject(tmp_path / "a $project's folder")
    sample.write(project.data)
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Returns a project with a cache and a finished run, which no test may change. `cached` and `trained` copy it."""
    return run_on(sample, VqaProject(tmp_path_factory.mktemp("finished")))


@pytest.fixture
def exported(finished, tmp_path):
    """Returns a copy of the finished run's export, with no run or cache around it."""
    return shutil.copytree(finished.output / "model", tmp_path / "exported")


@pytest.fixture(scope="session")
def finished_blip(tmp_path_factory):
    """Returns a project with a finished run of the BLIP smoke recipe, which no test may change."""
    return run_on(sample, BlipProject(tmp_path_factory.mktemp("blip")))


@pytest.fixture
def blip(fresh):
    """Returns the `fresh` project, with the BLIP smoke recipe."""
    return BlipProject(fresh.root)
