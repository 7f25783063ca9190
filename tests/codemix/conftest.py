import pytest

from dkd.codemix import tagger
from dkd.models import hub

HOW = "`dkd fetch vqa/smoke data.languages=en,en-fr translate.model=google-t5/t5-small` gets it"


def downloaded(locate, name):
    try:
        return locate(name)
    except hub.NotDownloaded:
        pytest.skip(f"{name} is not downloaded: {HOW}")


@pytest.fixture(scope="session")
def english_model():
    return downloaded(tagger.locate, tagger.USUAL)


@pytest.fixture(scope="session")
def t5():
    return downloaded(hub.locate, "google-t5/t5-small")


@pytest.fixture(scope="session")
def mbert():
    return downloaded(hub.locate, "google-bert/bert-base-multilingual-cased")
