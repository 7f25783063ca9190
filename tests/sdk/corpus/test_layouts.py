"""A split is found in each layout that data sets are published in, and a doubtful folder is refused."""

import json
import random
import shutil
import tempfile
from pathlib import Path

import pyarrow.feather
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dkd.config.corpus import TextCorpusData
from dkd.config.files import parse_overrides, validate
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.listing import KnownListing, Listing
from dkd.io.tables import read_table
from dkd.reporting.progress import log, warn_once
from dkd.sdk.corpus.card import read_card
from dkd.sdk.corpus.folder import CorpusFolder
from tests.sdk.corpus.published import CARD, SAVED, SAVED_PAIRS, layouts, write_files

TRAIN = [{"text": f"row {number}"} for number in range(4)]
VALIDATION = [{"text": "scored"}]
LAYOUTS = layouts(TRAIN, VALIDATION)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def corpus(contents, *overrides, root="corpus", scored=("val",)):
    settings = parse_overrides([f"root={write_files(root, contents)}", *(o.removeprefix("data.") for o in overrides)])
    return CorpusFolder.of(validate(TextCorpusData, settings, "the test"), "train", scored)


def rows(folder, split="train", **options):
    return [row for row, _ in folder.rows(split, **options)]


def names(folder, split="train"):
    return [str(path.relative_to(folder.root)) for path in folder.tables(split)]


@pytest.fixture
def warnings(monkeypatch):
    warn_once.cache_clear()
    messages = []
    monkeypatch.setattr(log, "warning", messages.append)
    return messages


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_rows_in_order(layout):
    contents, overrides = LAYOUTS[layout]
    folder = corpus(contents, *overrides)
    assert rows(folder) == TRAIN
    assert rows(folder, "val") == VALIDATION
    assert folder.lacks_table("test")


def test_a_row_names_its_own_file_and_line():
    folder = corpus(LAYOUTS["folders"][0])
    assert [location for _, location in folder.rows("train")][-1] == f"{folder.root}/train/10.jsonl, line 2"


def test_one_file_has_the_digest_of_its_bytes_and_several_follow_each_file_and_their_order():
    folder = corpus({"train.jsonl": TRAIN, "a.jsonl": TRAIN[:2], "b.jsonl": TRAIN[2:]})
    assert folder.source("train").digest == digests.of_file(folder.root / "train.jsonl")
    assert folder.source("val", required=False).is_absent

    digest = corpus({}, "files.train=a.jsonl,b.jsonl").source("train")
    assert digest == corpus({}, "files.train=[ab].jsonl").source("train")
    assert digest != corpus({}, "files.train=[b.jsonl, a.jsonl]").source("train")
    assert digest != corpus({"b.jsonl": TRAIN[3:]}, "files.train=[ab].jsonl").source("train")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train.csv", "train_0.csv", "train.txt", "train/a.csv"], ["train.csv"]),
        (["train-00000-of-00001-a09b74b3.parquet", "train_2016.csv"], ["train-00000-of-00001-a09b74b3.parquet"]),
        (["c4-train.1-of-2.json.gz", "c4-train.2-of-2.json.gz"], None),
        (["wiki.train.txt", "train_val.csv", "pretrain.csv"], ["wiki.train.txt"]),
        (["data/train/metadata.csv", "data/train/a.png", "data/train/.hidden.csv"], ["data/train/metadata.csv"]),
        (["metadata.jsonl", "a.png"], ["metadata.jsonl"]),
        (["train/a.csv", "train/a.csv.gz", "train/b/c.csv", "train/notes.txt"], ["train/a.csv", "train/b/c.csv"]),
    ],
)
def test_a_split_is_known_by_its_name(files, expected):
    assert names(corpus(dict.fromkeys(files, ""))) == (expected or files)


@pytest.mark.parametrize(
    ("contents", "overrides", "message"),
    [
        (["data/train-00000-of-00003.csv", "data/train-00002-of-00003.csv"], [], "2 are here: 1 is missing"),
        (["train/a-00001-of-00002.csv"], [], "one of 2 shards"),
        (["train-00000-of-00001-ab.csv", "train-00000-of-00001-cd.csv"], [], "are the same shard"),
        (["train-00000-of-00001.csv", "train-00000-of-00002.csv"], [], "could each be of the split train"),
        (["train_0.csv", "train_2.csv"], [], "none with the number 1"),
        (["train_0.csv", "train/a.csv"], [], "could each be of the split train"),
        (["a_train.csv", "b_train.csv"], [], "could each be of the split train"),
        (["train.csv", "valid.csv", "dev.csv"], [], "has the splits valid and dev"),
        (["en/train.csv", "de/train.csv"], [], "Set data.subset to: de, en"),
        (["en/train.csv"], ["subset=fr"], "no subset fr.* Its subsets: en"),
        (["train.csv"], ["files.train=part*"], r"part\*, which matches nothing"),
        (["a.csv", "b.png"], ["files.train=a.csv,b.png"], "b.png, which matches no .json"),
        (["train.csv", "b.png"], ["files.train=b.png"], "data.files.train matches no table"),
        (["val.csv"], ["files.train=val.csv"], "is in both train and val"),
        ({"README.md": CARD}, [], "lists several subsets. Set data.subset to one of: main, other"),
        ({"README.md": CARD}, ["subset=mian"], "has no subset mian"),
        ({"README.md": "---\nconfigs:\n- data_files: ../a.csv\n---\n"}, [], "outside the data set"),
        ({"README.md": "---\nconfigs: [\n---\n"}, [], "`configs` in its header cannot be read"),
        ({"train_0.jsonl": TRAIN, "train_1.jsonl": LFS_POINTER}, [], r"train_1\.jsonl is only a Git LFS pointer"),
        (
            {"train_0.csv": "a,b\n1,2\n", "train_1.csv": "a,c\n1,2\n"},
            [],
            "has the columns a, c, and train_0.csv has a, b",
        ),
        ({"train/a.parquet": TRAIN, "train/b.jsonl": [{"body": "x"}]}, [], "has the columns body"),
        (["train_0.jsonl", "train_1.jsonl"], [], "have no rows"),
    ],
)
def test_a_doubtful_folder_is_refused_before_the_first_row(contents, overrides, message):
    if isinstance(contents, list):
        contents = dict.fromkeys(contents, "")
    with pytest.raises(UserError, match=message):
        next(corpus(contents, *overrides).rows("train"))


def test_a_glob_leaves_out_scored_files_also_through_a_link_and_says_so(warnings):
    folder = corpus({"a.jsonl": TRAIN, "validation.jsonl": VALIDATION}, "files.train=**")
    (folder.root / "link.jsonl").symlink_to("validation.jsonl")
    (folder.root / "loop").symlink_to(".")
    assert rows(folder) == TRAIN
    assert warnings == ["The split train is read without these files, which are scored: link.jsonl, validation.jsonl."]


def test_a_glob_that_takes_an_unscored_test_file_or_only_some_shards_or_an_empty_one_warns(warnings):
    contents = {"a-00000-of-00009.jsonl": TRAIN, "b.jsonl": "", "test.jsonl": VALIDATION}
    assert rows(corpus(contents, "files.train=*.jsonl")) == TRAIN + VALIDATION
    for phrase in ("one of 9 shards", "1 of 3 files have no rows", "named like a scored split: test.jsonl"):
        assert phrase in "\n".join(warnings)


def test_shards_beside_a_file_of_the_splits_own_name_are_not_passed_over_in_silence(warnings):
    assert rows(corpus({"train.jsonl": TRAIN, "train_1.jsonl": VALIDATION})) == TRAIN
    assert "train_1.jsonl" in warnings[0]


def test_a_misspelt_split_in_data_files_is_not_passed_over_in_silence(warnings):
    assert rows(corpus({"train.jsonl": TRAIN, "a.jsonl": VALIDATION}, "files.trian=a.jsonl")) == TRAIN
    assert "data.files has trian, and not train" in warnings[0]


def test_a_name_that_is_scored_itself_does_not_stand_for_val():
    assert corpus({"train.csv": "", "dev.csv": ""}, scored=("val", "dev")).lacks_table("val")


def test_the_plain_layout_sees_only_a_file_of_the_splits_own_name():
    folder = corpus({"train.csv": "", "dev.csv": "", "val/a.csv": ""}, "layout=plain")
    assert names(folder) == ["train.csv"]
    assert folder.lacks_table("val")


def test_a_task_may_choose_the_subset_and_ask_for_files_by_their_ending():
    root = write_files("corpus", dict.fromkeys(["de-en/train.1.en", "de-en/train.2.en", "de-en/train.1.de"], ""))
    folder = CorpusFolder(root, choose_subset=max)
    assert names(folder.with_ending(".en")) == ["de-en/train.1.en", "de-en/train.2.en"]
    assert folder.find_tables("train") == []


def test_a_json_file_may_hold_an_object_a_line():
    lines = "".join(f"{json.dumps(row)}\n" for row in TRAIN)
    assert rows(corpus({"train.json": lines})) == TRAIN


# Folders that `datasets` saved


def test_a_saved_dictionary_gives_its_splits_with_every_feature():
    folder = CorpusFolder(SAVED, scored=["val", "test"])
    assert [row["id"] for row in rows(folder)] == list(range(6))
    row = rows(folder, "val")[1]
    assert row.pop("image")["bytes"].startswith(b"\x89PNG")
    assert row == {"id": 7, "question": "Is 7 odd?", "answer": 1, "tags": [1]}
    assert rows(CorpusFolder(SAVED_PAIRS), "val")[1] == {"id": 7, "translation": {"en": "Number 7.", "de": "Nummer 7."}}

    named_row = rows(folder, "val", name_labels=True, skip_columns=["image"])[1]
    assert named_row == row | {"answer": "yes", "tags": ["odd"]}


def test_a_saved_dataset_is_the_training_split_in_the_order_of_its_state():
    shutil.copytree(SAVED / "train", "corpus")
    state = json.loads(Path("corpus/state.json").read_text())
    state["_data_files"].reverse()
    folder = corpus({"state.json": json.dumps(state), "cache-1a2b.arrow": b"left by a map", "README.md": CARD})
    assert [row["id"] for row in rows(folder)] == [4, 5, 2, 3, 0, 1]
    assert folder.lacks_table("val")

    folder.tables("train")[1].unlink()
    with pytest.raises(UserError, match=r"00001-of-00003\.arrow is missing"):
        folder.tables("train")


def test_a_saved_dictionary_that_lost_a_split_is_refused():
    shutil.copytree(SAVED, "corpus", ignore=shutil.ignore_patterns("validation"))
    with pytest.raises(UserError, match=r"validation is missing, though dataset_dict\.json lists it"):
        corpus({}).lacks_table("val")


def test_data_files_may_name_a_saved_folder_or_all_that_is_in_it():
    for pattern in (SAVED / "test", SAVED / "test/*"):
        assert [row["id"] for row in rows(corpus({"a.csv": ""}, f"files.train={pattern}"))] == [8, 9]
    with pytest.raises(UserError, match="holds several splits"):
        corpus({}, f"files.train={SAVED}").tables("train")


def test_a_feather_file_is_read_too():
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(TRAIN), "train.arrow")
    assert rows(corpus({}, root=".")) == TRAIN


def test_a_damaged_arrow_file_gives_rows_or_a_users_error_and_a_cut_one_is_refused():
    content = (SAVED / "test/data-00000-of-00001.arrow").read_bytes()
    path = Path("a.arrow")
    for length in (0, 5, len(content) - 8, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match="not a whole Arrow file"):
            list(read_table(path))

    generator = random.Random(0)
    refused_count = 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[generator.randrange(len(content))] = generator.randrange(256)
        path.write_bytes(damaged)
        try:
            list(read_table(path, name_labels=True))
        except UserError:
            refused_count += 1
    assert refused_count > 50


# Text files


@pytest.mark.parametrize(
    ("sample_by", "texts", "last_place"),
    [
        ("document", [" One\ntwo\n \n\nthree"], ""),
        ("paragraph", [" One\ntwo", "three"], ", line 5"),
        ("line", [" One", "two", "three"], ", line 5"),
    ],
)
def test_a_text_file_is_a_document_or_its_paragraphs_or_its_lines(sample_by, texts, last_place):
    folder = corpus({"train.txt": "\ufeff One\rtwo\r\n \r\n\r\nthree\r\n"}, f"sample_by={sample_by}")
    assert [row["text"] for row in rows(folder)] == texts
    assert list(folder.rows("train"))[-1][1] == f"{folder.root}/train.txt{last_place}"


def test_how_a_text_file_is_read_is_in_its_fingerprint_and_a_task_may_read_none():
    folder = corpus({"train/a.csv": "text\na\n", "b.txt": "b"}, "files.train=train,b.txt")
    assert folder.source("train") != corpus({}, "files.train=train,b.txt", "sample_by=line").source("train")
    assert CorpusFolder(write_files("texts", {"train.txt": "a"})).lacks_table("train")


@given(st.lists(st.text(" ab\té\u2028", max_size=3), max_size=8).filter(lambda lines: "".join(lines).strip()))
def test_paragraphs_and_lines_lose_only_blank_lines(lines):
    path = Path("a.txt")
    path.write_text("".join(f"{line}\n" for line in lines))
    for sample_by in ("paragraph", "line"):
        texts = [row["text"] for row, _ in read_table(path, sample_by=sample_by)]
        assert "\n".join(texts).split("\n") == [line for line in lines if line.strip()]


# Globs and cards


@given(
    st.sets(st.from_regex(r"([ab]/){0,2}[ab][0-9]{0,2}\.c", fullmatch=True), max_size=6),
    st.lists(st.sampled_from(["*", "a", "?", "[b-c]", "**"]), max_size=2),
    st.sampled_from(["*", "a*.c", "?[0-4].c", "b.c"]),
)
def test_a_glob_matches_as_pathlib_does_on_a_disk_and_in_a_list_of_names(files, folders, last_part):
    pattern = "/".join([*folders, last_part])
    with tempfile.TemporaryDirectory() as directory:
        root = write_files(directory, dict.fromkeys(files, ""))
        matches = Listing(root).glob(pattern)
        assert sorted(matches) == sorted(set(root.glob(pattern)))
        assert KnownListing(root, files).glob(pattern) == matches


CARD_KEYS = st.sampled_from(["config_name", "data_files", "data_dir", "default", "split", "path"])
CARD_VALUES = st.recursive(
    st.none() | st.text("a*/.", max_size=4), lambda inner: st.lists(inner) | st.dictionaries(CARD_KEYS, inner)
)


@given(CARD_VALUES)
def test_any_header_gives_subsets_inside_the_data_set_or_a_users_error(configs):
    readme = Path("README.md")
    readme.write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    try:
        subsets = read_card(readme)
    except UserError as error:
        assert "cannot be read" in str(error)
        return
    for subset in subsets:
        for patterns in subset.patterns.values():
            assert all(Path(subset.folder, pattern).resolve().is_relative_to(Path.cwd()) for pattern in patterns)
