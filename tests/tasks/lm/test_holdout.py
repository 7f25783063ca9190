"""With no validation file, a hash chooses the rows to validate on."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.conftest import column, contents, dkd
from tests.formats.write import LORA_ON_A_BASE, MORE, chats_recipe
from tests.tasks.lm.documents import labels_of, prose

ROWS = [{"prompt": f"{term} + 1?", "completion": f"{term + 1}"} for term in range(200)]


@pytest.fixture
def project(fresh):
    """Returns a project with no validation file."""
    (fresh.data / "val.jsonl").unlink()
    return fresh


def splits_of(project, rows, *overrides):
    """Returns the texts or prompts that are trained on, and those that are validated on."""
    project.write_rows("train.jsonl", rows)
    data = project.task(*overrides).data_spec
    return [[row.get("text") or row["messages"][0]["content"] for row in data.read(name)] for name in ("train", "val")]


def test_the_same_rows_are_held_out_of_a_shuffled_file_and_most_of_a_grown_one(project):
    training, validation = splits_of(project, ROWS)
    assert len(validation) == 10 and sorted(training + validation) == sorted(row["prompt"] for row in ROWS)
    assert validation != [row["prompt"] for row in ROWS[:10]]

    assert splits_of(project, random.Random(0).sample(ROWS, len(ROWS)))[1] == validation
    assert len(set(splits_of(project, ROWS[:196])[1]) - set(validation)) <= 1
    assert splits_of(project, ROWS, "data.holdout=3")[1] == validation[:3]


def test_copies_of_a_held_out_row_are_not_trained_on_even_with_overlap_allowed(project):
    training, validation = splits_of(project, ROWS * 2, "data.holdout=4", "data.exclude_overlap=false")
    assert len(set(validation)) == len(validation) == 4
    assert len(training) == 392 and not set(training) & set(validation)
    assert len(splits_of(project, ROWS[:20] * 30)[1]) == 1  # The default is a share of the distinct rows.


@pytest.mark.parametrize("order", ["hash", "first"])
def test_max_examples_reads_only_the_start_of_the_file(project, order):
    overrides = ["data.holdout=3", "data.max_examples=5", f"data.holdout_by={order}"]
    training, validation = splits_of(project, [*ROWS[:8], {"unreadable": 1}], *overrides)
    assert (len(training), len(validation)) == (5, 3)
    assert (validation == [row["prompt"] for row in ROWS[:3]]) == (order == "first")


def test_documents_are_held_out_whole_and_never_one_that_is_much_of_the_corpus(project):
    texts = [prose(1500, seed) for seed in range(40)]
    training, validation = splits_of(project, [{"text": text} for text in texts])
    assert len(validation) == 2 and sorted(training + validation) == sorted(texts)

    # Spacing does not change a text's hash, so this one would be held out again.
    padded = validation[0].replace(" ", " " * 100)
    others = [{"text": text} for text in training]
    assert padded not in splits_of(project, [{"text": padded}, *others])[1]


@pytest.mark.parametrize("lengths", [[2000], [500_000], [30_000, 60_000, 50, 30_000]])
def test_a_few_long_documents_give_excerpts(project, lengths):
    texts = [prose(length, seed) for seed, length in enumerate(lengths)]
    training, validation = splits_of(project, [{"text": text} for text in texts])

    total_length = sum(map(len, texts))
    assert sum(map(len, training + validation)) == total_length
    assert 0.02 < sum(map(len, validation)) / total_length < 0.08
    assert not any(excerpt in passage for excerpt in validation for passage in training)
    assert splits_of(project, [{"text": text} for text in reversed(texts)])[1] == validation


def test_one_text_file_is_all_that_a_run_needs(project):
    (project.data / "train.jsonl").unlink()
    (project.data / "train.txt").write_text(prose(4000))
    overrides = ["data.max_tokens=64", "data.test=[]", "train.steps=1"]
    outcome = project("run", *overrides, "--json")
    assert "excerpts held out of train" in " ".join(outcome.err.split()) and "Left out" not in outcome.err

    (tokens,) = project.cache.glob("tokens-*.val")
    manifest = json.loads((tokens / "manifest.json").read_text())
    validation_labels = manifest["splits"]["val"]["counts"]["predicted tokens"]
    training_labels = labels_of(sample.record for sample in project.samples(*overrides))
    assert len(training_labels) + validation_labels == (project.data / "train.txt").stat().st_size
    assert outcome.json["scores"]["val"]["kl"] > 0


def test_a_cache_with_a_holdout_trains_without_its_corpus_and_gives_way_to_a_validation_file(project):
    project.write_rows("train.jsonl", ROWS[:40])
    overrides = ["data.corpus=null", "data.test=[]", "train.steps=1"]
    assert "2 rows held out of train by hash" in " ".join(project("cache", *overrides).ok().err.split())

    (project.data / "train.jsonl").rename("aside.jsonl")
    project("train", *overrides).ok()

    shutil.copy("aside.jsonl", project.data / "train.jsonl")
    project.write_rows("validation.jsonl", ROWS[-3:])
    parts = project("cache", *overrides, "cache.teacher_records=0", "--json").json["parts"]
    sizes = {name: split["samples"] for part in parts.values() for name, split in part["splits"].items()}
    assert sizes == {"train": 40, "val": 3}


@pytest.mark.parametrize(
    ("rows", "overrides", "phrase"),
    [
        (ROWS[:1], [], "has no rows for the split train, after those that are held out"),
        (ROWS[:3], ["data.holdout=3"], "lower data.holdout"),
        (ROWS, ["data.validation=exam"], "has no exam.json"),
    ],
)
def test_a_holdout_that_leaves_nothing_and_a_mistyped_split_are_refused(project, rows, overrides, phrase):
    project.write_rows("train.jsonl", rows)
    project("cache", *overrides).refused(phrase)


def test_a_released_run_keeps_its_first_rows_and_a_new_run_holds_out_by_hash():
    shutil.unpack_archive(Path(__file__).parents[2] / "formats/2/faulty-chats.tar.xz", ".", filter="data")
    before = contents(Path("caches"))
    command = [*chats_recipe("sound"), *LORA_ON_A_BASE, "--ranks=1"]

    scores = dkd("run", *command, MORE, "--json").json["scores"]
    assert column(Path("run"), "loss") == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-5)
    assert dkd("run", *command, MORE, "--json").json["scores"] == scores  # Its recipe has been written again.
    assert dkd("evaluate", "run", "--json").json["scores"]["val"] == pytest.approx(scores["val"])
    assert contents(Path("caches")) == before

    shutil.rmtree("caches")
    perplexity = dkd("evaluate", "run", "--json").json["scores"]["val"]["perplexity"]
    assert perplexity == pytest.approx(scores["val"]["perplexity"])
    assert "held out of train by hash" in " ".join(dkd("run", *command, "output=new").ok().err.split())


def test_a_fitted_holdout_takes_more_of_a_small_corpus_and_is_another_column(project):
    usual_validation = splits_of(project, ROWS)[1]
    training, validation = splits_of(project, ROWS, "data.holdout=auto")
    assert (len(training), len(validation)) == (150, 50) and validation[:10] == usual_validation

    usual, fitted = (project.task(*change).teacher_spec.columns()[0] for change in ([], ["data.holdout=auto"]))
    assert usual.settings() != fitted.settings()
