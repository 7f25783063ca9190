"""Keeps the tests of a served teacher from the keys and the addresses in the developer's environment."""

import os

import pytest

from dkd.api import load_tokenizer
from dkd.tasks.lm import sample
from tests.tasks.lm.served.projects import ServedProject


@pytest.fixture(autouse=True)
def _no_openai_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OPENAI_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """Returns the sample teacher's tokenizer, which has a token for each byte."""
    folder = tmp_path_factory.mktemp("tokenizer")
    sample.write(folder)
    return load_tokenizer(folder / "teacher")


@pytest.fixture
def project(tmp_path):
    project = ServedProject(tmp_path)
    sample.write(project.data)
    return project
