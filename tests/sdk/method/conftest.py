"""The example tasks, installed by pip beside dkd, where only these tests look."""

import os
import shutil
import sys
from dataclasses import dataclass

import pytest

from dkd.config import files
from tests.conftest import Project
from tests.launching import ROOT, finish, start

EXAMPLE = ROOT / "examples/classify"


@dataclass
class Classifier(Project):
    """The classifier example's smoke recipe, with its corpus, models, cache and run in a folder of their own."""

    recipe = str(EXAMPLE / "smoke.yaml")

    def __post_init__(self):
        super().__post_init__()
        self.data /= "classify-smoke"

    def arguments(self, *overrides):
        teacher = f"teacher.model={self.data / 'teacher'}"
        student = f"student.model={self.data / 'student'}"
        return super().arguments(teacher, student, *overrides)


@pytest.fixture(scope="package", autouse=True)
def installed(tmp_path_factory):
    """Installs the examples into a folder, puts that on the path, and returns it."""
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    finish(start([*pip, "--target", site, *ROOT.glob("examples/*")])).ok()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        files.installed_tasks.cache_clear()
        yield site
    files.installed_tasks.cache_clear()


@pytest.fixture(scope="package")
def finished(installed, tmp_path_factory):
    project = Classifier(tmp_path_factory.mktemp("classify"))
    finish(start([sys.executable, EXAMPLE / "make_smoke.py"], cwd=project.root)).ok()
    project("run").ok()
    return project


@pytest.fixture
def fresh(finished, tmp_path):
    project = Classifier(tmp_path / "a $project's folder")
    shutil.copytree(finished.data, project.data)
    return project
