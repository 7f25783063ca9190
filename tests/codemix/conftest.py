"""Fixtures for the models that mixing needs, which `make` has downloaded."""

import pytest

from dkd.codemix import tagger
from dkd.sdk.models import hub
from tests.conftest import downloaded


@pytest.fixture(scope="session")
def english_model():
    """Returns the folder of spaCy's English model."""
    return downloaded(tagger.locate, tagger.DEFAULT_MODEL)


@pytest.fixture(scope="session")
def mbert():
    """Returns the folder of multilingual BERT."""
    return downloaded(hub.locate, "google-bert/bert-base-multilingual-cased")
