"""A task from another package gets all of the engine."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import webdataset
from mlflow import MlflowClient
from speed import passes

from dkd.sharding.compiling import warm_up
from tests.conftest import column, contents, dkd, untimed_results
from tests.device.simulated import STAGES, faults
from tests.launching import DKD, finish, launch_cases, lengthy, needs_root
from tests.namespace import namespace
from tests.sdk.method.conftest import EXAMPLE, Classifier


def rows(project, split):
    with (project.data / f"{split}.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_cache_holds_the_teachers_outputs(finished):
    teacher = transformers.pipeline("text-classification", str(finished.data / "teacher"))
    samples = webdataset.WebDataset(str(finished.cache / "teacher/train-000000.tar"), shardshuffle=False).decode()
    for sample, row in zip(samples, rows(finished, "train")[:100], strict=True):
        out = teacher.model(**teacher.tokenizer(row["text"], return_tensors="pt"), output_hidden_states=True)
        assert sample["json"]["record"] == row
        assert sample["logits.npy"] == pytest.approx(out.logits[0].detach().numpy(), abs=1e-4)
        assert sample["hidden.npy"] == pytest.approx(out.hidden_states[-1][0, 0].detach().numpy(), abs=2e-3)


def test_it_learns_and_stock_transformers_repeats_its_predictions(finished):
    student, asked = (
        transformers.pipeline("text-classification", str(finished.output / "model")),
        rows(finished, "test"),
    )
    said = [one["label"] for one in student([row["text"] for row in asked])]
    assert said == json.loads((finished.output / "predictions/test.json").read_text())
    assert said == [row["label"] for row in asked]
    assert dkd("evaluate", finished.output, "--out=again", "--json").json["scores"]["test"] == {"accuracy": 100}


def test_two_ranks_at_each_stage_and_a_resume_give_one_ranks_losses(fresh, finished):
    cases = {"cache": ["cache", *fresh.arguments()]}
    layouts = {"zero-0": [], "zero-2": ["train.accumulation=3"], "zero-3": []}
    for name, more in layouts.items():
        for steps in (15, 40):
            overrides = [f"output={fresh.root / name}", f"train.zero_stage={name[-1]}", f"train.steps={steps}", *more]
            cases[f"{name} {steps}"] = ["train", *fresh.arguments(*overrides)]
    assert launch_cases(2, cases, fresh.root) == {name: [None, None] for name in cases}
    assert contents(fresh.cache) == contents(finished.cache)
    for name in layouts:
        assert column(fresh.root / name, "loss") == pytest.approx(column(finished.output, "loss"), abs=1e-4)
        assert untimed_results(fresh.root / name)["verdict"] == untimed_results(finished.output)["verdict"]


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (0, "bf16"), (2, "bf16"), (3, "fp32")])
def test_a_term_that_is_off_leaves_weights_unused(cached, stage, precision):
    for steps in (2, 4):
        layout = [f"train.zero_stage={stage}", f"train.precision={precision}", f"train.steps={steps}"]
        cached("train", "loss.hidden=0", *layout).ok()
    both = [sum(terms) for terms in zip(column(cached.output, "labels"), column(cached.output, "logits"), strict=True)]
    assert (len(both), column(cached.output, "loss")) == (4, pytest.approx(both))


@needs_root
def test_a_sweep_is_tracked_and_compared(cached, tmp_path):
    uri, overrides = f"sqlite:///{tmp_path / 'mlflow.db'}", cached.arguments()[1:]
    with namespace(tmp_path) as closed:
        finish(closed.start(*DKD, "sweep", EXAMPLE / "sweep.yaml", *overrides, f"tracking.uri={uri}")).ok()
    systems = dkd("compare", cached.output, "--json").json["systems"]
    assert len(systems) == 2
    for trial in (cached.output / "trials").iterdir():
        assert json.loads((trial / "results.json").read_text())["teacher_scores"].keys() == {"val", "test"}
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("dkd").experiment_id])
    assert sorted(float(run.data.params["loss.hidden"]) for run in runs if "loss" in run.data.metrics) == [0, 1]


def test_an_outside_system_is_compared_and_a_run_is_analyzed(trained):
    Path("constant.json").write_text(json.dumps(["positive"] * 50))
    _, theirs = dkd("compare", trained.output, "constant.json", "--json").json["systems"]
    right = 2 * sum(row["label"] == "positive" for row in rows(trained, "test"))
    assert theirs["scores"]["test"]["accuracy"]["difference"] == pytest.approx(right - 100)
    assert theirs["scores"]["test"]["accuracy"]["p"] < 0.001
    Path("short.json").write_text('["positive"]')
    dkd("compare", trained.output, "short.json").refused("short.json should be a list of 50")
    report = Path(dkd("analyze", trained.output, "--json").json["report"]).read_text()
    assert rows(trained, "test")[0]["text"] in report
    assert "Where the student and its teacher disagree most" in report
    assert "100.00" not in report
    assert "| val | accuracy | 50 of 50 |" in (trained.output / "model/README.md").read_text()


def test_slurm_gets_a_job_for_each_stage(fresh):
    jobs = dkd("submit", *fresh.arguments(), "--dry-run", "--json").json["jobs"]
    assert [job["stage"] for job in jobs] == ["cache", "train"]


def test_a_cache_is_stale_once_the_corpus_or_the_method_changes(cached, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(cached.task()), "version", 2)
        cached("train").refused("the task's version was 1 and is now 2")
    cached.write("train.csv", cached.lines("train.csv")[:-1])
    cached("train").refused("the content of train has changed")


@pytest.mark.parametrize(
    ("name", "lines", "phrase"),
    [
        ("val.csv", ["text,label", "so fine,good"], "val.csv, line 2: the label 'good' is not in data.labels"),
        ("val.csv", ["sentence,label", "so fine,positive"], "val.csv, line 2 has no 'text'. It has: sentence, label"),
        ("val.csv", ["sentence,class", "so fine,positive"], "has no 'text' and no 'label'. It has: sentence, class"),
        ("val.jsonl", ["{}"], "are both the split val"),
    ],
)
def test_a_fault_in_the_corpus_is_named(fresh, name, lines, phrase):
    fresh.write(name, lines)
    fresh("cache").refused(phrase)


def test_mistakes_in_a_method_are_named(cached, monkeypatch):
    method, losses = type(cached.task()), type(cached.task()).losses
    monkeypatch.setattr(method, "losses", lambda *given: {k: v.mean() for k, v in losses(*given).items()})
    cached("train").refused("one value for each example")
    monkeypatch.setattr(method, "grade", lambda *_: -12.5)
    cached("train", "output=graded").refused("`grade` gave -12.5", "0 to 1")
    assert not Path("graded").exists()


def test_a_student_that_adds_a_buffer_to_its_states_trains_in_bf16(cached, monkeypatch):
    method, seen = type(cached.task()), set()
    new = method.student

    def student(*given):
        model = new(*given)
        model.bert.embeddings.register_buffer("table", torch.tensor([1 / 3]), persistent=False)
        model.bert.embeddings.register_forward_hook(
            lambda own, _, x: seen.add((x.dtype, own.table.item())) or x + own.table
        )
        return model

    monkeypatch.setattr(method, "student", student)
    cached("train", "train.precision=bf16", "train.steps=2").ok()
    assert (torch.bfloat16, torch.tensor(1 / 3).item()) in seen


def test_its_step_traces_as_one_graph_of_few_shapes(finished):
    steps = passes.steps_of(finished.task("train.compile=true"))
    each_shape = passes.a_step_of_each_shape(steps)
    assert len(each_shape) <= 3
    warm_up(steps.student, steps.warmup_batch())
    assert passes.Tracer(steps.student.train(), traces_backward=False, is_whole=True).graph_breaks(each_shape) == 0


@lengthy
def test_a_compiled_run_has_the_same_losses(cached, finished):
    cached("train", "train.compile=true", "train.steps=10").ok()
    assert column(cached.output, "loss") == pytest.approx(column(finished.output, "loss")[:10], abs=1e-4)


def test_on_a_simulated_device_it_equals_the_cpu(finished, tmp_path):
    project = Classifier(shutil.copytree(finished.root, tmp_path / "copy"))
    cases = {f"{stage} {kind}": [project.arguments(), stage, kind] for stage in STAGES for kind in ("fp32", "bf16")}
    assert faults(cases, tmp_path) == dict.fromkeys(cases)
