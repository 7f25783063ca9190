"""The layout does not change a VQA result either. Every run here is a real `accelerate launch`."""

import json
from functools import cache

import pytest
import torch

from dkd.tasks.vqa.models.predictor import VqaPredictor
from tests import launching
from tests.conftest import column, contents, saved_weights
from tests.launching import ALL, launch_cases, lengthy

LAYOUTS = launching.LAYOUTS if ALL else [(1, 0, 1), (2, 2, 1), (2, 3, 3)]
FIFTY = ["train.steps=50", "train.validate_every=50", "train.checkpoint_every=50", "loss.languages.de=2"]
HALF = ["train.precision=bf16", "student.dropout=0.1", "train.zero_stage=3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, finished, finished_blip):
    root = tmp_path_factory.mktemp("layouts")

    @cache
    def launch(ranks):
        folder = root / str(ranks)

        def train(name, *overrides):
            return ["train", *finished.arguments(f"output={folder / name}", *FIFTY, *overrides)]

        cases = {
            f"{stage}x{parts}": train(f"{stage}x{parts}", f"train.zero_stage={stage}", f"train.accumulation={parts}")
            for number, stage, parts in LAYOUTS
            if number == ranks
        }
        for name, (_, _, *overrides) in list(cases.items()):
            own = overrides[overrides.index(FIFTY[0]) :]
            cases[f"blip {name}"] = ["train", *finished_blip.arguments(f"output={folder / f'blip {name}'}", *own)]
        cases["blip cache"] = ["cache", *finished_blip.arguments(f"cache.dir={folder / 'blip cache'}")]
        cases["cache"] = ["cache", *finished.arguments(f"cache.dir={folder / 'cache'}")]
        images = str(finished.data / "images")
        cases["features"] = ["data", "features", images, f"--out={folder / 'features'}", "--extractor=seeded"]
        if ranks == 2:
            cases["whole"] = train("whole", *HALF, "train.steps=8")
            cases |= {f"parts {steps}": train("parts", *HALF, f"train.steps={steps}") for steps in (5, 8)}
            tuned = ["teacher.fine_tune=true", "teacher.train.steps=4", "teacher.train.zero_stage=3", "train.steps=4"]
            cases["all"] = ["run", *train("all", *tuned, f"cache.dir={folder / 'tuned'}")[1:]]
        if ranks > 1:
            launch(ranks - 1)
        moved = [f"output={root / 'moved'}", f"train.zero_stage={(3, 0, 2)[ranks - 1]}"]
        cases["moved"] = train("moved", *moved, f"train.steps={(20, 40, 50)[ranks - 1]}")
        folder.mkdir()
        assert launch_cases(ranks, cases, folder) == {name: [None] * ranks for name in cases}
        return folder

    return lambda ranks, name: launch(ranks) / name


def assert_same_training(run, reference):
    for key in ("loss", "cls", "object", "pred", "nll"):
        assert column(run, key) == pytest.approx(column(reference, key), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-3)


def assert_frozen_weights_are_whole(run, start):
    step = json.loads((run / "results.json").read_text())["best_step"]
    best = saved_weights(run, step)
    exported = VqaPredictor.load(run / "model", torch.device("cpu")).network.state_dict(prefix="network.")
    assert exported.keys() == best.keys()
    for name, parameter in start.named_parameters():
        assert torch.equal(exported[name], best[name])
        assert torch.equal(exported[name], parameter) or parameter.requires_grad
    assert not torch.equal(exported["network.projection.weight"], start.network.projection.weight)


@pytest.mark.parametrize(("ranks", "stage", "accumulation"), LAYOUTS)
def test_every_layout_gives_the_same_losses_and_keeps_frozen_weights(run, finished, ranks, stage, accumulation):
    folder, reference = run(ranks, f"{stage}x{accumulation}"), run(1, "0x1")
    results = json.loads((folder / "results.json").read_text())
    assert (results["world_size"], results["zero_stage"], column(folder, "step")) == (ranks, stage, [*range(1, 51)])
    assert_same_training(folder, reference)
    assert contents(folder / "predictions") == contents(reference / "predictions")
    assert_frozen_weights_are_whole(folder, finished.student())


@pytest.mark.parametrize(("ranks", "stage", "accumulation"), LAYOUTS)
def test_every_layout_gives_a_student_of_blip_the_same_losses(run, ranks, stage, accumulation):
    folder, reference = run(ranks, f"blip {stage}x{accumulation}"), run(1, "blip 0x1")
    results = json.loads((folder / "results.json").read_text())
    assert (results["world_size"], results["zero_stage"], column(folder, "step")) == (ranks, stage, [*range(1, 51)])
    assert_same_training(folder, reference)
    assert contents(folder / "predictions") == contents(reference / "predictions")


@pytest.mark.parametrize("name", ["cache", "blip cache", "features"])
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=lengthy)])
def test_any_number_of_ranks_writes_the_same_bytes(run, ranks, name):
    assert contents(run(ranks, name)) == contents(run(1, name)) != {}


def test_a_resume_in_bf16_is_bit_exact_and_does_not_round_frozen_weights(run, finished):
    assert column(run(2, "parts"), "loss") == column(run(2, "whole"), "loss")
    assert_frozen_weights_are_whole(run(2, "parts"), finished.student())


@lengthy
def test_a_run_resumes_with_other_ranks_and_stages(run):
    assert_same_training(run(3, "moved").parent.parent / "moved", run(1, "0x1"))


def test_one_launch_takes_every_stage(run):
    (teacher,) = run(2, "tuned").glob("teacher-*.run")
    layouts = [json.loads((folder / "results.json").read_text())["layout"] for folder in (teacher, run(2, "all"))]
    assert layouts == ["2 ranks on CPU, ZeRO-3, fp32", "2 ranks on CPU, ZeRO-2, fp32"]
