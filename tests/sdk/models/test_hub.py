import shutil
from unittest import mock

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from dkd.cache import build
from dkd.errors import UserError
from dkd.sdk.models import hub
from tests.conftest import contents, flip_byte
from tests.tasks.translation.teachers import save_teacher


@pytest.fixture
def download(fresh, tmp_path, monkeypatch):
    """Gives a function that puts a teacher into a hub cache of the test's own. The hub itself is out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def download(name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        commit = "0" * 40
        snapshot = repository / "snapshots" / commit
        save_teacher(snapshot, "distilbert", fresh.lines("train.en") + fresh.lines("train.de"))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        return snapshot

    return download


def test_a_model_that_is_not_downloaded(fresh, download):
    fresh("cache", "teacher.model=lab/encoder").refused("lab/encoder", "not downloaded", "dkd fetch")
    fresh("fetch", "teacher.model=lab/encoder").refused("Could not download the model lab/encoder")
    fresh("run", "teacher.model=./nowhere").refused("./nowhere does not exist")
    assert contents(fresh.cache) == {}


@pytest.mark.parametrize(
    ("file", "part"),
    [("tokenizer.json", "tokenizer"), ("model.safetensors", "weights"), ("modules.json", "projection")],
)
def test_a_model_that_is_half_downloaded(fresh, download, file, part):
    (download("sentence-transformers/encoder") / file).unlink()
    fresh("cache", "teacher.model=sentence-transformers/encoder").refused(f"lacks its {part}", "dkd fetch")
    fresh("fetch", "teacher.model=sentence-transformers/encoder").refused("Could not download")


def test_training_needs_no_teacher_but_knows_its_name(fresh, download):
    folder = download("lab/encoder")
    fresh("run", "teacher.model=lab/encoder", "--stage=fetch", "--stage=cache").ok()
    shutil.rmtree(folder)
    fresh("train", "teacher.model=lab/other").refused("teacher.model was lab/encoder and is now lab/other")
    assert "not on this machine: teacher.model" in fresh("train", "teacher.model=lab/encoder", "train.steps=1").ok().err


MISTRAL = ["config.json", "tokenizer.json", "model-00001-of-00001.safetensors", "model.safetensors.index.json"]
SECOND_COPIES = ["consolidated.safetensors", "original/model.safetensors", "original/params.json", "metal/model.bin"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([*MISTRAL, *SECOND_COPIES], MISTRAL),
        (["config.json", "tokenizer.json", "consolidated.safetensors"],) * 2,
        ([*MISTRAL[:2], "pytorch_model.bin", *SECOND_COPIES], [*MISTRAL[:2], "pytorch_model.bin"]),
    ],
)
def test_weights_are_downloaded_once(monkeypatch, download, files, expected):
    asked = []
    monkeypatch.setattr(hub, "list_repo_files", lambda _: files)
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, file: asked.append(file))
    with pytest.raises(hub.NotDownloaded):
        hub.fetch("lab/model")
    assert sorted(asked) == sorted(expected)


def test_a_second_copy_of_the_weights_is_not_hashed_or_counted_and_a_released_cache_that_did_still_serves(
    fresh, download
):
    folder = download("lab/encoder")
    teacher = "teacher.model=lab/encoder"
    before = hub.source("lab/encoder", required=True), hub.count_weights("lab/encoder")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    assert (hub.source("lab/encoder", required=True), hub.count_weights("lab/encoder")) == before

    (folder / "trainer_state.json").write_text("{}")
    with hub.earlier_digests(), mock.patch.object(build, "REVISION", 0):
        assert hub.source("lab/encoder", required=True) != before[0]
        fresh("cache", teacher).ok()
    released = contents(fresh.cache)
    fresh("run", teacher, "train.steps=1").ok()
    assert contents(fresh.cache) == released

    flip_byte(folder / "model.safetensors", -1)
    assert "the content of teacher.model has changed. Its new version" in fresh("cache", teacher).ok().err


def test_a_gated_model_names_the_token(monkeypatch, download):
    def refuse(_):
        raise GatedRepoError("401 Client Error", response=mock.Mock(status_code=401, headers={}))

    monkeypatch.setattr(hub, "list_repo_files", refuse)
    with pytest.raises(UserError, match=r"accept its terms.*HF_TOKEN"):
        hub.fetch("lab/gated")
