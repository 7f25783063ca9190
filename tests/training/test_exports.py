"""A run exports the step that its recipe chooses, and loses nothing of an earlier export that matters."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dkd.runs.checkpoint import CheckpointInfo
from dkd.runs.metrics_file import ValidationCurve
from dkd.training.loop import TrainingLoop
from tests.conftest import contents, dkd, flip_byte, metrics

EVERY_2 = ["train.validate_every=2", "train.keep_checkpoints=1", "--json"]


@pytest.fixture
def scripted(cached, monkeypatch):
    """Gives a cached project whose validation scores are scripted: BLEU is best after step 2, and chrF after step 4."""
    scores_by_step = {2: {"bleu": 9.0, "chrf": 1.0}, 4: {"bleu": 5.0, "chrf": 8.0}}

    def score(*_):
        step = len(metrics(cached.output)) + 1
        return scores_by_step.get(step, {"bleu": 1.0, "chrf": 2.0})

    monkeypatch.setattr(type(cached.task().metrics_spec), "score", score)
    return cached


def is_the_export_of(run, step):
    """Returns whether the run's export has exactly the weights of this step's checkpoint."""
    saved = load_file(run / f"checkpoints/step-{step:08d}/weights.safetensors")
    exported = load_file(run / "model/model.safetensors")
    return all(torch.equal(tensor, saved[f"translator.{name}"]) for name, tensor in exported.items())


@pytest.mark.parametrize(("more", "step"), [([], 2), (["train.metric=chrf"], 4), (["train.export=last"], 6)])
def test_a_recipe_chooses_the_step(scripted, more, step):
    assert scripted("train", "train.steps=6", *EVERY_2, *more).json["best_step"] == step
    assert is_the_export_of(scripted.output, step)


def test_a_finished_run_exports_its_last_step_without_training_and_a_sweep_scores_that(scripted):
    scripted("train", "train.steps=6", *EVERY_2).ok()
    before = metrics(scripted.output)
    assert scripted("train", "train.steps=6", "train.export=last", *EVERY_2).json["best_step"] == 6
    assert is_the_export_of(scripted.output, 6) and metrics(scripted.output) == before
    assert [ValidationCurve(scripted.output, "bleu", by).read() for by in ("bleu", "chrf", None)] == [
        [9, 9, 9],
        [9, 5, 5],
        [9, 5, 1],
    ]


def test_an_unknown_score_is_refused_at_once(fresh):
    fresh("run", "train.metric=comet").refused("train.metric is comet", "bleu, bleu_lc_tok, chrf")


@pytest.mark.parametrize("has_record", [True, False], ids=["version-2", "version-1"])
def test_a_better_export_stays_when_its_checkpoint_is_gone(scripted, has_record):
    scripted("train", "train.steps=6", *EVERY_2).ok()
    weights = (scripted.output / "model/model.safetensors").read_bytes()
    shutil.rmtree(scripted.output / "checkpoints/step-00000002")
    if not has_record:
        (scripted.output / "export.json").unlink()
    results = scripted("train", "train.steps=8", *EVERY_2).json
    assert (results["steps"], results["best_step"]) == (8, 2)
    assert (scripted.output / "model/model.safetensors").read_bytes() == weights


def test_extending_a_run_keeps_what_the_user_put_in_its_export_or_its_report(trained):
    model = trained.output / "model"
    report = trained.output / "analysis"
    dkd("analyze", trained.output).ok()
    (model / "onnx").mkdir()
    files = {"onnx/model.onnx": "converted", "README.md": "my card", "config.json": "{}", "../analysis/notes.csv": "1"}
    for name, text in files.items():
        (model / name).write_text(text)
    (model / "link").symlink_to("nowhere")
    trained("train", "train.steps=62", "train.export=last").ok()
    dkd("analyze", trained.output).ok()
    assert is_the_export_of(trained.output, 62) and (model / "link").is_symlink()
    assert ((model / "onnx/model.onnx").read_text(), (report / "notes.csv").read_text()) == ("converted", "1")
    assert contents(trained.output / "replaced") == {"1/README.md": b"my card", "1/config.json": b"{}"}
    trained("train", "train.steps=64", "train.export=last").ok()
    assert len(contents(trained.output / "replaced")) == 2


@pytest.mark.parametrize("is_finished", [True, False])
def test_fewer_steps_than_were_taken_are_refused(trained, is_finished):
    if not is_finished:
        (trained.output / "results.json").unlink()
        shutil.rmtree(trained.output / "model")
    before = contents(trained.output)
    trained("train", "train.steps=5").refused("already trained for 60 steps", "asks for 5")
    assert contents(trained.output) == before


@pytest.mark.parametrize(("schedule", "rows"), [("constant", 1), ("linear", 2)])
def test_a_run_whose_schedule_changed_on_the_way_is_no_seed_of_a_whole_one(cached, schedule, rows):
    settings = [f"train.schedule={schedule}", "train.warmup_steps=0"]
    for output, seed, steps in (("a", 1, 2), ("a", 1, 4), ("b", 2, 4)):
        cached("train", *settings, f"output={output}", f"seed={seed}", f"train.steps={steps}").ok()
    assert len(dkd("compare", "a", "b", "--json").json["systems"]) == rows


def test_a_checkpoint_of_version_1_has_its_best_score_measured_again(trained):
    path = trained.output / "checkpoints/step-00000060/state.json"
    state = CheckpointInfo.read(path)
    score = state.standing.best_score
    state.format_version = 1
    state.standing.best_score = 99.0
    state.checksum = state.digest()
    state.write(path)
    trained("train", "train.steps=61").ok()
    standing = json.loads((trained.output / "checkpoints/step-00000061/state.json").read_text())["standing"]
    assert standing["best_score"] == max(score, metrics(trained.output)[-1]["val_bleu"])


def test_weights_can_be_read_by_whoever_the_umask_allows(cached):
    usual = os.umask(0o027)
    try:
        cached("train", "train.steps=1").ok()
    finally:
        os.umask(usual)
    assert [path.stat().st_mode & 0o777 for path in cached.output.rglob("*.safetensors")] == [0o640] * 3


@pytest.mark.parametrize("killed_at", [".model.partial", ".model.replaced"], ids=["between", "after"])
def test_a_kill_as_the_folders_are_swapped_loses_none_of_the_users_files(trained, monkeypatch, killed_at):
    users_files = {
        "notes.txt": b"mine",
        "awq/model-00001-of-00002.safetensors": b"1",
        "awq/model.safetensors.index.json": b"2",
    }
    (trained.output / "model/awq").mkdir()
    for name, content in users_files.items():
        (trained.output / "model" / name).write_bytes(content)
    rename = Path.rename

    def killed(path, target):
        if path.name == killed_at:
            raise OSError("killed")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", killed)
        assert trained("train", "train.steps=62", "train.export=last").code
    trained("train", "train.steps=62", "train.export=last").ok()
    assert is_the_export_of(trained.output, 62)
    assert users_files.items() <= contents(trained.output / "model").items()
    assert not list(trained.output.glob(".model*")) and not list(trained.output.glob("replaced/*/awq"))


@pytest.mark.parametrize("harm", ["delete the weights", "cut the weights", "delete the tokenizer"])
def test_a_damaged_export_is_made_again(trained, harm):
    before = contents(trained.output / "model")
    path = trained.output / "model" / ("tokenizer.json" if "tokenizer" in harm else "model.safetensors")
    if "cut" in harm:
        path.write_bytes(path.read_bytes()[:-9])
    else:
        path.unlink()
    assert "exported again" in trained("train").ok().err
    assert contents(trained.output / "model") == before
    assert "nothing to do" in trained("train").ok().err


def test_frozen_weights_that_are_damaged_while_it_trains_are_not_exported(cached, monkeypatch):
    train = TrainingLoop.train

    def train_and_damage(*arguments):
        train(*arguments)
        flip_byte(cached.output / "checkpoints/frozen/weights.safetensors", -1)

    monkeypatch.setattr(TrainingLoop, "train", train_and_damage)
    cached("train", "train.steps=2", "student.freeze_embedding=true").refused("frozen", "every checkpoint needs it")
    assert not (cached.output / "model").exists()
