"""A run never resumes on other data, and the advice that comes with its refusal works."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from dkd.runs.folder import RunFolder
from dkd.training.rescoring import find_training_cache
from tests.conftest import column, contents, dkd, flip_byte, saved_weights
from tests.faults.jobs import new_project, run
from tests.launching import lengthy

TRAINING_FILES = {"translation": "train.de", "lm": "train.jsonl", "vqa": "train.en.jsonl", "blip": "train.en.jsonl"}
STAND_STILL = ["train.lr=1e-30", "train.steps=1"]


def advice(outcome, phrase):
    """Returns the arguments at the end of the line of a refusal that has this phrase."""
    (line,) = (line for line in outcome.err.splitlines() if phrase in line)
    return shlex.split(line.partition(": ")[2])


def edit_corpus(project, task):
    """Edits the training split, in a way that changes a translator's tokens and VQA's answers."""
    name = TRAINING_FILES[task]
    lines = project.lines(name)
    if task == "translation":
        lines = [line.replace("Hund", "Yak") for line in lines]
    elif task == "lm":
        lines = lines[1:]
    else:
        lines = [line.replace('"red"', '"amber"') for line in lines]
    project.write(name, lines)


def row_labels(path):
    folder = RunFolder(path)
    return folder.task().student_spec.row_labels(find_training_cache(folder.task(), folder).assets)


@pytest.mark.parametrize("task", ["translation", "lm", "vqa", pytest.param("blip", marks=lengthy)])
def test_a_new_run_starts_from_an_unfinished_runs_weights_as_advised(tmp_path, task):
    project = new_project(task, tmp_path / "a $project")
    project("run", "train.steps=2").ok()
    (project.output / "results.json").unlink()
    shutil.rmtree(project.output / "model")
    edit_corpus(project, task)

    before = contents(project.root)
    refusal = project("run", "train.steps=2").refused("another corpus or teacher", "the content of", "train")
    assert contents(project.root) == before
    project("run", *advice(refusal, "from its weights"), *STAND_STILL).ok()

    new_run = project.root / "run-2"
    earlier_labels = row_labels(project.output)
    labels = row_labels(new_run)
    assert (labels == earlier_labels) == (task == "lm")
    shared_labels = sorted(set(labels) & set(earlier_labels))
    earlier_weights = saved_weights(project.output)
    for name, weight in saved_weights(new_run).items():
        earlier_weight = earlier_weights[name]
        if labels and len(weight) == len(labels) and len(earlier_weight) == len(earlier_labels):
            weight = weight[[labels.index(label) for label in shared_labels]]
            earlier_weight = earlier_weight[[earlier_labels.index(label) for label in shared_labels]]
        assert weight.numel()
        torch.testing.assert_close(weight, earlier_weight, rtol=0, atol=1e-20, msg=name)


@pytest.mark.parametrize("task", ["translation", *(pytest.param(task, marks=lengthy) for task in ("lm", "vqa"))])
def test_a_run_goes_on_with_its_own_cache_as_advised(tmp_path, task):
    project = new_project(task, tmp_path / "a $project")
    project("run", "train.steps=2").ok()
    shutil.copytree(project.output, "unedited")
    project("train", "train.steps=4", "output=unedited").ok()
    edit_corpus(project, task)
    project("cache").ok()

    _, *arguments = advice(project("train", "train.steps=4").refused("has changed"), "on the earlier data")
    dkd(*arguments, "train.steps=4", "--ranks=1").ok()
    assert column(project.output, "loss") == column(Path("unedited"), "loss")
    dkd("train", project.output / "recipe.yaml", "--ranks=1").refused("has changed")


@pytest.mark.parametrize("task", ["translation", "lm", "vqa"])
def test_an_earlier_run_is_scored_and_compared_after_an_edit(tmp_path, task):
    project = new_project(task, tmp_path)
    project("run", "train.steps=2").ok()
    edit_corpus(project, task)
    project("cache").ok()

    scores = dkd("evaluate", project.output, "--out=again", "--json").json["scores"]
    assert scores == json.loads((project.output / "results.json").read_text())["scores"]
    assert dkd("compare", project.output, "--json").json["systems"][0]["scores"]
    if task == "vqa":  # Only its report reads the cache.
        dkd("analyze", project.output, "--limit=1").ok()


def test_a_changed_setting_is_named_with_the_same_advice(trained):
    refusal = trained("run", "data.max_tokens=40").refused("data.max_tokens was 48 and is now 40")
    assert advice(refusal, "from its weights") == [f"output={trained.output}-2", f"train.start_from={trained.output}"]
    assert "start_from" not in trained("run", "student.layers=3").refused("student.layers").err


def test_a_run_that_has_begun_no_longer_needs_its_start(trained):
    start = [f"train.start_from={trained.output}", "output=new"]
    trained("train", *start, "train.steps=1").ok()
    shutil.rmtree(trained.output)
    assert trained("train", *start, "train.steps=2", "--json").json["steps"] == 2


def test_a_start_that_cannot_work_is_refused(trained):
    start = [f"train.start_from={trained.output}", "output=new"]
    trained("run", f"train.start_from={trained.data}", "output=new").refused("not a run that has checkpoints")
    trained("train", *start, "student.feed_forward=24").refused("has the shape", "train.start_from")

    for path in trained.output.glob("checkpoints/step-*/weights*.safetensors"):
        flip_byte(path, -1)
    trained("train", *start).refused("no checkpoint of that run is whole")
    assert not Path("new/run.json").exists()


def test_two_ranks_at_zero_3_start_from_the_same_weights_as_one(trained):
    edit_corpus(trained, "translation")
    start = [f"train.start_from={trained.output}", *STAND_STILL]
    trained("run", *start, "output=one").ok()
    two_ranks = Path("two").resolve()
    sharded = ["train.zero_stage=3", "train.max_gathered=1000", f"output={two_ranks}"]
    run("train", trained.arguments(*start, *sharded), ranks=2).ok()
    torch.testing.assert_close(saved_weights(two_ranks), saved_weights(Path("one")), rtol=0, atol=1e-6)
