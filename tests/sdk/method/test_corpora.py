"""A method holds out by hash, mixes corpora by weight, and reads a data set from the Hub."""

import random
import shutil
from pathlib import Path

import pytest
import yaml

from dkd.cache.joined import check_cache
from dkd.sdk.registry import load_task
from dkd.training.leakage import overlapping_rows
from tests.conftest import contents, dkd
from tests.formats.test_later_keys import unpack
from tests.formats.write import PLUGIN
from tests.sdk.corpus.published import NAME, serving_hub
from tests.sdk.method.conftest import EXAMPLE


def held_out(task):
    return [record["record"] for record in task.data_spec.read("val")]


@pytest.mark.parametrize("has_keys", [True, False])
def test_without_a_validation_file_examples_are_held_out_by_hash_with_their_copies(fresh, monkeypatch, has_keys):
    if not has_keys:
        monkeypatch.setattr(type(fresh.task()), "example_key", lambda *_: None)
    (fresh.data / "val.csv").unlink()
    chosen = held_out(fresh.task("data.holdout=2"))
    header, *lines = fresh.lines("train.csv")
    fresh.write("train.csv", [header, *random.Random(0).sample(lines * 2, 2 * len(lines))])
    assert held_out(fresh.task("data.holdout=2")) == chosen

    results = fresh("run", "data.holdout=2", "train.steps=1", "--json").json
    task = fresh.task("data.holdout=2")
    copies = [index for index, record in enumerate(task.data_spec.read("train")) if record["record"] in chosen]
    assert len(chosen) == 2
    assert results["held_out_examples"] == len(copies) >= 4
    assert overlapping_rows(task, check_cache(task)).tolist() == copies

    teacher_files = contents(fresh.cache / "teacher")
    assert "teacher: reused" not in fresh("cache", "data.holdout=3").ok().err
    assert contents(fresh.cache / "teacher") == teacher_files


def test_a_validation_split_that_the_user_names_is_never_held_out(fresh):
    fresh("cache", "data.validation=vall").refused("has no vall.json")


def test_corpora_come_as_often_as_their_weights_say_and_weights_do_not_shape_the_cache(fresh):
    header, *lines = fresh.lines("train.csv")
    fresh.write("news.csv", [header, *lines[:3]])
    fresh.write("blogs.csv", [header, *lines[:2]])
    fresh("run", "data.corpora.news=2", "data.corpora.blogs=1", "train.steps=1").ok()

    task = fresh.task("data.corpora.blogs=0.5", "data.corpora.news=3", "data.corpora.train=2")
    repeats = task.student_spec.repeats(check_cache(task).assets)
    assert repeats.tolist() == [2] * len(lines) + [0.5] * 2 + [3] * 3
    fresh("cache", "data.corpora.test=1").refused("the training split test is also in")


def test_a_hub_data_set_trains_offline_once_fetched_and_the_run_names_its_commit(fresh):
    published = Path("published/data")
    published.mkdir(parents=True)
    for name, published_name in {"train": "train-00000-of-00001", "val": "validation", "test": "test"}.items():
        shutil.copy(fresh.data / f"{name}.csv", published / f"{published_name}.csv")
    overrides = ["data.root=null", f"data.hub={NAME}", "train.steps=1"]

    with serving_hub() as hub:
        commit = hub.publish(published.parent)
        assert commit in fresh("fetch", *overrides).ok().err
        hub.requests.clear()
        assert fresh("run", *overrides, "--json").json["held_out_examples"] == 0
        fresh("run", *overrides, "train.steps=2").ok()
        assert hub.requests == []
    assert yaml.safe_load((fresh.output / "recipe.yaml").read_text())["data"]["revision"] == commit


def test_a_run_of_an_earlier_release_keeps_its_layout_and_a_new_one_does_not():
    unpack("plugin")
    recipe, *overrides = PLUGIN
    assert load_task(recipe, overrides).recipe.data.layout == "plain"
    assert load_task("run/recipe.yaml").recipe.data.layout == "plain"
    assert load_task("run/recipe.yaml", ["output=new"]).recipe.data.layout == "auto"
    dkd("run", *PLUGIN, "data.layout=auto", "--ranks=1").refused("data.layout was plain and is now auto")


def test_a_methods_own_key_keeps_its_meaning_if_dkd_has_one_by_that_name(fresh):
    task = fresh.task()

    class OwnData(type(task.recipe.data)):
        subset: str = "medical"
        revision: int = 3

    class OwnRecipe(type(task.recipe)):
        data: OwnData

    own_recipe = OwnRecipe.model_validate(task.recipe.model_dump(exclude={"data": {"subset", "revision"}}))
    own_data = type(task)(own_recipe).data_spec
    assert own_data.settings() == task.data_spec.settings() | {"data.subset": "medical", "data.revision": 3}
    assert list(own_data.read("train")) == list(task.data_spec.read("train"))


def test_a_methods_schedule_and_holdout_fit_the_corpus_unless_the_recipe_says_otherwise():
    recipe = load_task(str(EXAMPLE / "sentiment.yaml")).recipe
    assert (recipe.train.warmup_steps, recipe.train.validate_every, recipe.data.holdout) == ("auto", "auto", "auto")
    train = load_task(str(EXAMPLE / "sentiment.yaml"), ["train.warmup_ratio=0.1"]).recipe.train
    assert (train.warmup_steps, train.warmup_ratio) == (0, 0.1)
