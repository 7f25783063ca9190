"""The corpus piece finds a split's file, holds examples out, and finds overlap."""

from pathlib import Path

import pytest

from dkd.errors import UserError
from dkd.sdk.corpus.folder import CorpusFolder
from dkd.sdk.corpus.holdout import Holdout
from dkd.sdk.corpus.overlap import OverlapKeys, find_overlap


def folder_with(*names):
    for name in names:
        Path(name).touch()
    return CorpusFolder(Path(), remedy="Fetch it.")


def test_a_split_is_found_in_any_case_and_compression():
    folder = folder_with("TRAIN.CSV.GZ", "val.en.zst")
    assert folder.tables("train") == [Path("TRAIN.CSV.GZ")]
    assert folder.file("val.en") == Path("val.en.zst")
    assert folder.find_table("val") is None


def test_a_missing_or_ambiguous_split_is_refused():
    folder = folder_with("train.csv", "train.parquet")
    with pytest.raises(UserError, match="are both the split train"):
        folder.table("train")
    with pytest.raises(UserError, match=r"has no val\.json or .* Fetch it\."):
        folder.table("val")
    with pytest.raises(UserError, match=r"data\.root is not set"):
        CorpusFolder(None).table("val")


def test_a_plain_table_comes_before_its_compressed_copy(monkeypatch):
    warnings = []
    monkeypatch.setattr("dkd.reporting.progress.log.warning", warnings.append)
    folder = folder_with("copied.tsv", "copied.tsv.gz")
    assert folder.table("copied") == folder.table("copied") == Path("copied.tsv")
    assert warnings == ["copied.tsv.gz is not read, since copied.tsv is beside it."]


@pytest.mark.parametrize(
    ("holdout", "size"),
    [
        (Holdout("hash", count=3), 3),
        (Holdout("hash", count=1000, max_share=0.05), 3),
        (Holdout("hash", count=2, max_share=0.05), 2),
        (Holdout("hash", share=0.05), 4),
        (Holdout("hash", share=1e-9), 1),
    ],
)
def test_a_holdout_by_hash_has_its_size_and_does_not_depend_on_the_order(holdout, size):
    examples = [f"example {index}" for index in range(75)]
    held_out = list(holdout.select(examples, total=75))
    assert len(held_out) == size
    assert list(holdout.select(reversed(examples), total=75)) == held_out


def test_a_holdout_of_the_first_examples_reads_no_others():
    examples = iter(range(10))
    assert list(Holdout("first", count=3).select(examples)) == [0, 1, 2]
    assert next(examples) == 3


@pytest.mark.parametrize(("greeting_count", "expected"), [(2, [1, 2, 3]), (10, [1])])
def test_a_weak_key_gives_an_example_away_only_if_it_is_rare(greeting_count, expected):
    training = [OverlapKeys(["unseen"]), OverlapKeys(["other", "scored"])]
    training += [OverlapKeys([index], weak_keys=["greeting"]) for index in range(greeting_count)]
    scored = [OverlapKeys(["scored"], weak_keys=["greeting"])]
    assert find_overlap(training, scored, keys_of=lambda keys: keys).tolist() == expected


def test_copies_take_one_place_in_a_holdout_whatever_their_order_and_growth_moves_few():
    holdout = Holdout("hash", count=20, max_share=0.05)
    examples = list(range(1000))
    held_out = holdout.select_distinct(examples, str)
    assert held_out == [int(text) for text in holdout.select(map(str, examples), total=1000)]
    assert holdout.select_distinct([*reversed(examples), *examples], str) == held_out
    assert len(set(holdout.select_distinct(range(1020), str)) - set(held_out)) <= 2

    # The share is of the distinct examples, so that many copies of a few cannot all be held out.
    assert len(holdout.select_distinct(examples, lambda example: example % 40)) == 2


@pytest.mark.parametrize(("total", "size"), [(2, 1), (12, 3), (200, 50), (1000, 100), (3000, 150), (30_000, 1000)])
def test_a_fitted_holdout_takes_more_of_a_small_corpus_and_less_of_a_large_one(total, size):
    held_out = list(Holdout.of("auto").select(range(total), total))
    assert len(held_out) == size
    assert set(Holdout.of("auto").select_distinct(range(total), int)) == set(held_out)


@pytest.mark.parametrize(("total", "group_size", "size"), [(12, 3, 3), (300, 4, 25), (300, 50, 20), (9000, 4, 250)])
def test_a_fitted_holdout_of_groups_goes_by_their_examples(total, group_size, size):
    assert len(list(Holdout.of("auto", group_size).select(range(total), total))) == size
