"""The language model task reads data sets as they are published, and mixes several of them."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from dkd.cache.joined import check_cache
from tests.conftest import column, contents
from tests.sdk.corpus.published import NAME, SAVED, layouts, serving_hub, write_files

SMALL = ["data.corpus=null", "data.test=[]", "data.max_scored=2"]


def pairs(word, count):
    return [{"prompt": f"{word} {index}?", "completion": word} for index in range(count)]


def test_every_layout_gives_the_same_examples(fresh):
    records_by_layout = {}
    for name, (files, keys) in layouts(pairs("a", 6), pairs("b", 2)).items():
        data = fresh.task(*SMALL, f"data.root={write_files(name, files)}", *keys).data_spec
        data.check_columns()
        records_by_layout[name] = [[record["messages"] for record in data.read(split)] for split in ("train", "val")]

    expected = records_by_layout["one file"]
    assert list(map(len, expected)) == [6, 2]
    assert records_by_layout == dict.fromkeys(records_by_layout, expected)


def test_a_folder_from_save_to_disk_is_cached(fresh):
    overrides = [*SMALL, f"data.root={SAVED}", "data.columns.text=question"]
    assert "data-00000-of-00003.arrow and 2 more" in " ".join(fresh("cache", *overrides).ok().err.split())
    tokenizer = fresh.student(*overrides).tokenizer
    texts = [tokenizer.decode(sample.record["ids"]) for sample in fresh.samples(*overrides)]
    assert texts == [f"Is {number} odd?<|end|>" for number in range(6)]


@pytest.mark.parametrize("has_validation", [True, False])
def test_a_hub_data_set_is_fetched_by_the_run_and_its_cache_trains_without_it(fresh, has_validation):
    files = {"data/train-00000-of-00001.parquet": pairs("a", 20), "data/more-00000-of-00001.parquet": pairs("m", 3)}
    if has_validation:
        files["data/validation-00000-of-00001.parquet"] = pairs("b", 2)
    overrides = [*SMALL, "data.root=null", f"data.hub={NAME}", "data.corpora.more=2", "train.steps=1"]

    with serving_hub() as hub:
        hub.publish(write_files("published", files))
        log = " ".join(fresh("run", *overrides).ok().err.split())
        assert ("1 row held out of train" in log) != has_validation
        assert len(fresh.samples(*overrides)) == (23 if has_validation else 22)

        hub.requests.clear()
        shutil.rmtree("hub-cache")
        fresh("train", *overrides, "output=new").ok()
        assert hub.requests == []


@pytest.mark.parametrize("generate", [0, 2])
def test_each_sample_has_the_weight_of_its_corpus_though_rows_are_left_out(fresh, generate):
    too_long = {"prompt": "?" * 300, "completion": "no"}
    fresh.write_rows("train.jsonl", [too_long, *pairs("a", 3)])
    fresh.write_rows("news.jsonl", [*pairs("n", 2), too_long, too_long])
    fresh.write_rows("books.jsonl", pairs("b", 4))
    weights = ["data.corpora.news=0.5", "data.corpora.books=2", "data.corpora.train=3"]
    overrides = [*SMALL, *weights, "data.max_tokens=200", f"teacher.generate={generate}"]
    fresh("cache", *overrides).ok()

    task = fresh.task(*overrides)
    repeats = task.student_spec.repeats(check_cache(task).assets)
    tokenizer = fresh.student(*overrides).tokenizer
    words = [tokenizer.decode(sample.record["ids"]).split()[1] for sample in fresh.samples(*overrides)]
    assert Counter(zip(words, repeats.tolist(), strict=True)) == {("a", 3): 3, ("n", 0.5): 2, ("b", 2): 4}


def test_weights_and_their_order_shape_the_epoch_and_not_the_cache(fresh):
    for name, count in {"train": 3, "blogs": 4, "books": 2}.items():
        fresh.write_rows(f"{name}.jsonl", pairs(name, count))
    one_at_a_time = [*SMALL, "train.epochs=1", "train.batch_tokens=33"]  # Every example has 33 tokens.
    fresh("run", *one_at_a_time, "data.corpora.blogs=1", "data.corpora.books=1").ok()
    before = contents(fresh.cache)

    other = fresh.root / "other"
    fresh("run", *one_at_a_time, "data.corpora.books=3", "data.corpora.blogs=2", f"output={other}").ok()
    assert contents(fresh.cache) == before
    assert (len(column(fresh.output, "loss")), len(column(other, "loss"))) == (3 + 4 + 2, 3 + 8 + 6)


@pytest.mark.parametrize(
    ("name", "phrase"), [("val", "is also in data.validation or data.test"), ("absent", "has no absent.json")]
)
def test_a_corpus_that_is_scored_or_missing_is_refused(fresh, name, phrase):
    fresh("cache", f"data.corpora.{name}=1").refused(phrase)


@pytest.mark.parametrize("rank", [0, 2], ids=["whole", "lora"])
@pytest.mark.parametrize("source", ["export", "checkpoint"])
def test_a_new_run_starts_from_a_runs_weights(fresh, rank, source):
    shared = [*SMALL, "data.max_examples=8", "train.steps=2", "train.warmup_steps=0", f"student.lora.rank={rank}"]
    first_scores = fresh("run", *shared, "--json").json["scores"]

    new = fresh.root / "new"
    start = [f"student.model={fresh.output / 'model'}", "student.layers=[]"]
    if source == "checkpoint":
        start = [f"train.start_from={fresh.output}"]
    scores = fresh("run", *shared, *start, f"output={new}", "train.lr=1e-12", "--json").json["scores"]
    assert scores["val"] == pytest.approx(first_scores["val"], rel=1e-4)
    torch.testing.assert_close(*(load_file(run / "model/model.safetensors") for run in (new, fresh.output)))
    assert json.loads((new / "model/config.json").read_text())["num_hidden_layers"] == 2
