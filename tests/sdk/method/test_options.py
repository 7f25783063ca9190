"""What a method may add to its hooks: tokens, scores of the corpus, stored types and files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from speed import passes

from dkd import api
from dkd.cache.format import read_manifest
from tests.conftest import column, dkd, metrics
from tests.launching import DKD, lengthy, needs_root
from tests.namespace import namespace
from tests.sdk.method.conftest import EXAMPLE


@pytest.fixture
def method(cached):
    return type(cached.task())


def words(_, record):
    return len(record["text"].split())


@pytest.mark.parametrize("batch", ["train.batch_size=32", "train.batch_tokens=100"])
def test_a_term_is_divided_by_the_tokens_of_the_global_batch(cached, method, monkeypatch, batch):
    usual = method.losses

    def losses(self, student, inputs, taught):
        """Each word costs 3, so the mean is 3 only by the right count."""
        terms = usual(self, student, inputs, taught)
        return terms | {"hidden": 0 * terms["hidden"] + 3 * (inputs["attention_mask"].sum(1) - 2)}

    monkeypatch.setattr(method, "losses", losses)
    monkeypatch.setattr(method, "token_terms", ("hidden",))
    cached("run", batch).refused("count_tokens")
    monkeypatch.setattr(method, "count_tokens", words)
    monkeypatch.setattr(method, "teacher", lambda _: pytest.fail("The teacher was loaded."))
    for output, accumulation in (("one", 1), ("three", 3)):
        cached("run", batch, "train.steps=5", f"train.accumulation={accumulation}", f"output={output}").ok()
        assert column(Path(output), "hidden") == pytest.approx([3] * 5)
    assert column(Path("one"), "loss") == pytest.approx(column(Path("three"), "loss"), abs=1e-5)
    sizes = [passes.steps_of(cached.task(batch)).read(step) for step in (1, 2, 3)]
    by_tokens = [abs(step.counts["hidden"] - 100) <= 6 for step in sizes]
    assert all(by_tokens) if "tokens" in batch else all(30 <= step.examples <= 32 for step in sizes)


def outcomes(record, prediction):
    return [record["label"] == "positive", prediction == "positive"]


SCORES = {
    "f1": api.Metric(outcomes, lambda rows: 100 * f1_score(*rows.T)),
    "errors": api.Metric(outcomes, lambda rows: np.sum(rows[:, 0] != rows[:, 1]), higher_is_better=False),
}


def test_there_are_several_scores_and_the_lowest_may_be_best(cached, method, monkeypatch):
    monkeypatch.setattr(method, "corpus_metrics", SCORES)
    results = cached("train", "train.metric=errors", "train.validate_every=4", "--json").json
    errors = {row["step"]: row["val_errors"] for row in metrics(cached.output) if "val_errors" in row}
    assert errors[results["best_step"]] == min(errors.values()) == results["scores"]["val"]["errors"] < errors[4]
    assert results["scores"]["test"].keys() == {"accuracy", "f1", "errors"}
    Path("constant.json").write_text(json.dumps(["positive"] * 50))
    theirs = dkd("compare", cached.output, "constant.json", "--json").json["systems"][1]["scores"]["test"]
    positives = sum(line.endswith("positive") for line in cached.lines("test.csv"))
    assert theirs["f1"]["mean"] == pytest.approx(200 * positives / (50 + positives))
    assert theirs["errors"]["mean"] == 50 - positives
    cached("train", "train.metric=recall", "output=other").refused("accuracy, f1, errors")


@needs_root
@lengthy
def test_a_sweep_ranks_the_lowest_first(cached, installed, monkeypatch, tmp_path):
    site = Path(shutil.copytree(installed, tmp_path / "site"))
    errors = 'api.Metric(lambda one, said: [one["label"] != said], lambda rows: rows.sum(), higher_is_better=False)'
    with (site / "dkd_classify.py").open("a") as file:
        file.write(f"Classify.metric, Classify.corpus_metrics = 'errors', {{'errors': {errors}}}\n")
    monkeypatch.setenv("PYTHONPATH", str(site))
    space = ["space.loss.hidden=null", "space.train.lr=[1e-9]", "--json"]
    with namespace(tmp_path) as closed:
        ranking = closed.run(*DKD, "sweep", EXAMPLE / "sweep.yaml", *cached.arguments()[1:], *space).json["ranking"]
    assert [row["values"]["train.lr"] for row in ranking] == [1e-2, 1e-9]
    assert ranking[0]["score"] < ranking[1]["score"]


def test_outputs_are_stored_in_their_declared_types_and_the_teacher_is_loaded_once(fresh, monkeypatch):
    method, loads = type(fresh.task()), []
    teach, teacher = method.teach, method.teacher
    monkeypatch.setattr(method, "teacher", lambda self: loads.append(1) or teacher(self))
    monkeypatch.setattr(method, "teach", lambda *a: [one | {"ids": torch.tensor([70_000])} for one in teach(*a)])
    monkeypatch.setattr(method, "output_types", {"logits": torch.float32, "ids": torch.int32})
    fresh("cache").ok()
    fields = read_manifest(fresh.cache / "teacher").shards()[0].fields
    assert {name: one.dtype for name, one in fields.items()} == {
        "logits": "float32",
        "hidden": "float16",
        "ids": "int32",
    }
    assert len(loads) == 1
    monkeypatch.setattr(method, "output_types", {"ids": torch.int16})
    fresh("cache", "cache.dir=narrow").refused("does not fit its declared type, int16")


def test_a_method_names_the_files_that_its_teacher_reads(fresh, monkeypatch):
    picture = fresh.root / "elsewhere.bin"
    picture.write_bytes(b"one")
    monkeypatch.setattr(type(fresh.task()), "input_files", lambda *_: [picture])
    fresh("cache").ok()
    picture.write_bytes(b"two")
    fresh("train").refused("the files that the training rows name has changed")


def test_another_test_set_reruns_no_teacher(cached, method, monkeypatch):
    monkeypatch.setattr(method, "teacher", lambda _: pytest.fail("The teacher was loaded."))
    cached.write("test.csv", cached.lines("test.csv")[:-3])
    cached("run", "train.steps=1").ok()
    for name in ("test.json", "teacher/test.json"):
        assert len(json.loads((cached.output / "predictions" / name).read_text())) == 47
