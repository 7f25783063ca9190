import pytest

from dkd.codemix import tagger
from dkd.sdk.models import hub
from tests.conftest import downloaded


@pytest.fixture(scope="session")
def english_model():
    return downloaded(tagger.locate, tagger.USUAL)


@pytest.fixture(scope="session")
def mbert():
    return downloaded(hub.locate, "google-bert/bert-base-multilingual-cased")
