"""A data set on the Hub is fetched once, at one commit. A server on this machine stands in for the Hub."""

import shutil
from dataclasses import replace

import pytest

from dkd.config.corpus import CorpusData
from dkd.errors import UserError
from dkd.sdk.corpus.folder import CorpusFolder
from tests.sdk.corpus.published import NAME, SAVED, layouts, serving_hub, write_files

TRAIN = [{"text": f"row {number}"} for number in range(4)]
VALIDATION = [{"text": "scored"}]
LAYOUTS = layouts(TRAIN, VALIDATION)
FOLDER = CorpusFolder(None, scored=["val"], hub=NAME)


@pytest.fixture
def hub():
    with serving_hub() as server:
        yield server


def rows(folder, split="train"):
    return [row for row, _ in folder.rows(split)]


def test_only_the_needed_files_are_downloaded_and_then_nothing_asks_the_hub(hub):
    hub.publish(write_files("published", LAYOUTS["card"][0] | {"weights.bin": ""}))
    folder = replace(FOLDER, subset="main")
    assert not folder.has_table("train")
    assert not folder.lacks_table("val")
    with pytest.raises(UserError, match=r"is not downloaded\. Run `dkd fetch"):
        folder.tables("train")
    assert hub.requests == []

    folder.fetch(["train", "val", "test"])
    assert sorted(hub.downloads) == ["README.md", "main/check.jsonl", "main/learn-a.jsonl", "main/learn-b.jsonl"]
    hub.requests.clear()
    folder.fetch(["train", "val", "test"])
    assert rows(folder) == TRAIN
    assert rows(folder, "val") == VALIDATION
    assert folder.lacks_table("test")
    assert hub.requests == []


def test_a_branch_stays_at_the_commit_that_was_first_fetched_which_the_recipe_names(hub):
    first_commit = hub.publish(write_files("first", {"train.jsonl": TRAIN}))
    assert CorpusData(hub=NAME).flat()["revision"] is None
    FOLDER.fetch(["train"])
    second_commit = hub.publish(write_files("second", {"train.jsonl": VALIDATION}))
    FOLDER.fetch(["train"])
    assert rows(FOLDER) == TRAIN
    assert CorpusData(hub=NAME).flat() == CorpusData(hub=NAME, revision="main").flat()
    assert CorpusData(hub=NAME).flat()["revision"] == first_commit

    hub.publish(write_files("second", {}), "refs/convert/parquet")
    for revision in (second_commit, "refs/convert/parquet"):
        newer = replace(FOLDER, revision=revision)
        newer.fetch(["train"])
        assert rows(newer) == VALIDATION
    assert rows(FOLDER) == TRAIN


def test_a_download_that_broke_off_is_never_read_in_part_and_is_taken_up_again(hub):
    hub.publish(write_files("published", LAYOUTS["folders"][0]))
    hub.withheld = {"train/10.jsonl", "val/a.jsonl"}
    with pytest.raises(UserError, match="Could not download the data set"):
        FOLDER.fetch(["train", "val"])
    assert not FOLDER.has_table("train")
    assert not FOLDER.lacks_table("val")
    with pytest.raises(UserError, match=r"train/10\.jsonl of the data set .* is not downloaded"):
        FOLDER.tables("train")

    hub.withheld = set()
    FOLDER.fetch(["train", "val"])
    assert rows(FOLDER) == TRAIN
    assert len(hub.downloads) == 3


def test_a_saved_folder_is_fetched_split_by_split(hub):
    hub.publish(shutil.copytree(SAVED, "published"))
    FOLDER.fetch(["train", "val"])
    assert [row["id"] for row in rows(FOLDER, "val")] == [6, 7]
    assert not any(name.startswith("test/") for name in hub.downloads)


def test_a_folder_of_images_comes_with_its_table_and_other_files_come_by_name(hub):
    files = ["train/metadata.csv", "train/a/1.png", "test/metadata.csv", "test/2.png", "answers.txt.gz"]
    hub.publish(write_files("published", {name: name for name in files}))
    FOLDER.fetch(["train"], ["answers.txt", "absent"])
    assert sorted(hub.downloads) == ["answers.txt.gz", "train/a/1.png", "train/metadata.csv"]
    assert FOLDER.file("answers.txt").name == "answers.txt.gz"


def test_a_data_set_that_names_no_split_is_all_for_training(hub):
    hub.publish(write_files("published", {"alpaca_cleaned.json": TRAIN, "README.md": "# Hello"}))
    FOLDER.fetch(["train", "val"])
    assert rows(FOLDER) == TRAIN
    assert FOLDER.lacks_table("val")


def test_a_data_set_that_is_only_a_script_points_to_the_hubs_own_copy(hub):
    hub.publish(write_files("published", {"corpus.py": "import datasets"}))
    FOLDER.fetch(["train"])
    with pytest.raises(UserError, match=r"data\.revision=refs/convert/parquet"):
        FOLDER.tables("train")
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hub": "owner/absent"}, "The Hub has no data set owner/absent"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"revision": "0" * 40}, "has no revision 000"),
        ({}, "Set data.subset to one of: main, other"),
    ],
)
def test_a_wrong_name_is_refused(hub, changes, message):
    hub.publish(write_files("published", LAYOUTS["card"][0]))
    with pytest.raises(UserError, match=message):
        replace(FOLDER, **changes).fetch(["train"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hub": NAME, "root": "a"}, "are both set"),
        ({"revision": "main"}, "no effect without data.hub"),
        ({"hub": "https://example.org/datasets/a/b"}, "as OWNER/NAME"),
    ],
)
def test_keys_that_do_not_fit_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        CorpusData(**values)
