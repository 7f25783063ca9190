"""No sentence of a validation or test set is trained on."""

import json
from pathlib import Path

import numpy as np
import pytest
from speed import passes

from dkd.cache.joined import check_cache
from dkd.sdk.corpus.overlap import find_overlap
from dkd.sdk.student import ByTokens
from dkd.tasks.translation.data import overlap
from dkd.training.plan import BatchPlan
from tests.conftest import column, contents, dkd
from tests.formats.test_later_keys import unpack


@pytest.fixture
def leaky(fresh):
    """Three training pairs give away scored ones: whole, by the source alone, and by the target in other spelling."""
    sources = fresh.lines("train.en")
    targets = fresh.lines("train.de")
    sources[0] = ""  # This pair is left out of the cache, so that rows and lines differ.
    sources[5] = fresh.lines("val.en")[0]
    targets[5] = fresh.lines("val.de")[0]
    sources[200] = fresh.lines("test.en")[1]
    targets[599] = fresh.lines("test.de")[2].lower().replace(" ", "  ")
    fresh.write("train.en", sources)
    fresh.write("train.de", targets)
    return fresh


def rows_of_an_epoch(plan):
    steps = range(1, plan.steps_in(1) + 1)
    return sorted(pick.row for step in steps for pick in plan.batch(step))


def test_the_stored_hashes_find_what_the_declared_keys_do(leaky):
    data = leaky.task().data_spec
    training = list(data.read("train"))
    scored = [*data.read("val"), *data.read("test"), {"source": training[9]["target"], "target": "Swapped sides."}]
    np.save("hashes.npy", overlap.pair_hashes(training))

    from_hashes = overlap.find_stored_overlap(Path("hashes.npy"), scored)
    assert from_hashes.tolist() == find_overlap(training, scored, data.overlap_keys).tolist() == [5, 200, 599]


def test_they_are_in_the_cache_and_in_no_batch_and_are_counted(leaky):
    outcome = leaky("run", "train.steps=1", "--json")
    assert outcome.json["overlapping_examples_left_out"] == 3
    assert "Left out 3 training examples" in outcome.err
    assert rows_of_an_epoch(passes.steps_of(leaky.task()).plan) == sorted(set(range(599)) - {4, 199, 598})
    assert len(rows_of_an_epoch(passes.steps_of(leaky.task("data.exclude_overlap=false")).plan)) == 599


def test_a_shard_may_be_left_out_whole():
    plan = BatchPlan(np.full((9, 2), 4), [3, 3, 3], ByTokens(8), window=1, seed=1, left_out=np.array([3, 4, 5, 8]))
    assert rows_of_an_epoch(plan) == [0, 1, 2, 6, 7]


def test_a_corpus_with_nothing_else_is_refused(fresh):
    for language in ("en", "de"):
        fresh.write(f"train.{language}", fresh.lines(f"val.{language}"))
    fresh("run").refused("Every training example is also in", "data.exclude_overlap=false")


def test_a_run_of_version_1_keeps_its_batches(leaky):
    for name, overrides in (("old", []), ("new", []), ("whole", ["data.exclude_overlap=false"])):
        if name == "old":
            Path(name).mkdir()
            leaky("cache").ok()
            fingerprint = check_cache(leaky.task()).fingerprint
            Path("old/run.json").write_text(json.dumps({"id": "1", "cache_fingerprint": fingerprint}))
        for steps in (2, 4):
            leaky("train", f"output={name}", f"train.steps={steps}", *overrides).ok()
    assert column(Path("old"), "loss") == column(Path("whole"), "loss") != column(Path("new"), "loss")


def test_evaluate_says_when_a_later_test_set_was_trained_on(trained):
    for language in ("en", "de"):
        trained.write(f"news.{language}", [*trained.lines(f"train.{language}")[:2], *trained.lines(f"val.{language}")])
    output = dkd("evaluate", trained.output, f"data.root={trained.data}", "--split=news").ok().err
    assert "trained on 2 examples whose text is also in news" in output


def test_a_released_cache_serves_a_new_run_and_is_repaired_with_its_own_tokenizer():
    unpack("translation")
    assets = contents(Path("cache/assets"))
    dkd("data", "sample", "corpus").ok()
    Path("cache/train-000000.tar").unlink()
    dkd("run", "run/recipe.yaml", "output=new", "--ranks=1").ok()
    assert contents(Path("cache/assets")) == assets
    assert column(Path("new"), "loss") == pytest.approx(column(Path("run"), "loss"), rel=0.01)
    Path("cache/assets/tokenizer.json").write_text("{}")
    dkd("cache", "run/recipe.yaml", "--ranks=1").refused("assets is damaged", "Restore it")
