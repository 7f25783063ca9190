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
FIFTY_STEPS = ["train.steps=50", "train.validate_every=50", "train.checkpoint_every=50", "loss.languages.de=2"]
BF16_AT_ZERO_3 = ["train.precision=bf16", "student.dropout=0.1", "train.zero_stage=3"]
MOVED_RUN_OVERRIDES = {
    1: ["train.zero_stage=3", "train.steps=20"],
    2: ["train.zero_stage=0", "train.steps=40"],
    3: ["train.zero_stage=2", "train.steps=50"],
}
"""One run is resumed with more ranks each time. These are its overrides, by the number of ranks."""


def commands_for(ranks, folder, project, blip_project):
    """Returns the commands to run on this many ranks, by name. Each writes to the folder of its name in `folder`."""

    def training_arguments(project, name, *overrides):
        return project.arguments(f"output={folder / name}", *FIFTY_STEPS, *overrides)

    commands = {}
    for layout_ranks, zero_stage, accumulation in LAYOUTS:
        if layout_ranks == ranks:
            name = f"{zero_stage}x{accumulation}"
            layout = [f"train.zero_stage={zero_stage}", f"train.accumulation={accumulation}"]
            commands[name] = ["train", *training_arguments(project, name, *layout)]
            commands[f"blip {name}"] = ["train", *training_arguments(blip_project, f"blip {name}", *layout)]

    commands["blip cache"] = ["cache", *blip_project.arguments(f"cache.dir={folder / 'blip cache'}")]
    commands["cache"] = ["cache", *project.arguments(f"cache.dir={folder / 'cache'}")]
    images = str(project.data / "images")
    commands["features"] = ["data", "features", images, f"--out={folder / 'features'}", "--extractor=seeded"]

    if ranks == 2:
        commands["whole"] = ["train", *training_arguments(project, "whole", *BF16_AT_ZERO_3, "train.steps=8")]
        for steps in (5, 8):  # The second command resumes the first one's run.
            arguments = training_arguments(project, "parts", *BF16_AT_ZERO_3, f"train.steps={steps}")
            commands[f"parts {steps}"] = ["train", *arguments]

        tuned = ["teacher.fine_tune=true", "teacher.train.steps=4", "teacher.train.zero_stage=3", "train.steps=4"]
        commands["all"] = ["run", *training_arguments(project, "all", *tuned, f"cache.dir={folder / 'tuned'}")]

    # This one run is shared by all the launches, and so lies beside their folders.
    moved = [f"output={folder.parent / 'moved'}", *MOVED_RUN_OVERRIDES[ranks]]
    commands["moved"] = ["train", *training_arguments(project, "moved", *moved)]
    return commands


@pytest.fixture(scope="module")
def run(tmp_path_factory, finished, finished_blip):
    """Returns a function that gives the folder of a named case. All the cases of one world size share one launch."""
    root = tmp_path_factory.mktemp("layouts")

    @cache
    def launch(ranks):
        if ranks > 1:  # The run `moved` continues from the launch with one rank fewer.
            launch(ranks - 1)
        folder = root / str(ranks)
        folder.mkdir()

        cases = commands_for(ranks, folder, finished, finished_blip)
        assert launch_cases(ranks, cases, folder) == {name: [None] * ranks for name in cases}
        return folder

    return lambda ranks, name: launch(ranks) / name


def assert_same_training(run, reference):
    """Asserts that two runs logged the same loss terms and gradient norms at every step."""
    for key in ("loss", "cls", "object", "pred", "nll"):
        assert column(run, key) == pytest.approx(column(reference, key), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-3)


def assert_frozen_weights_are_whole(run, untrained_student):
    """Asserts that the export has the best checkpoint's weights, and that its frozen ones are exactly as they began."""
    best_step = json.loads((run / "results.json").read_text())["best_step"]
    best_weights = saved_weights(run, best_step)
    network = VqaPredictor.load(run / "model", torch.device("cpu")).network
    exported_weights = network.state_dict(prefix="network.")

    assert exported_weights.keys() == best_weights.keys()
    for name, parameter in untrained_student.named_parameters():
        assert torch.equal(exported_weights[name], best_weights[name])
        if not parameter.requires_grad:
            assert torch.equal(exported_weights[name], parameter)
    assert not torch.equal(network.projection.weight, untrained_student.network.projection.weight)


@pytest.mark.parametrize(("ranks", "stage", "accumulation"), LAYOUTS)
def test_every_layout_gives_the_same_losses_and_keeps_frozen_weights(run, finished, ranks, stage, accumulation):
    folder = run(ranks, f"{stage}x{accumulation}")
    reference = run(1, "0x1")
    results = json.loads((folder / "results.json").read_text())
    assert (results["world_size"], results["zero_stage"], column(folder, "step")) == (ranks, stage, [*range(1, 51)])
    assert_same_training(folder, reference)
    assert contents(folder / "predictions") == contents(reference / "predictions")
    assert_frozen_weights_are_whole(folder, finished.student())


@pytest.mark.parametrize(("ranks", "stage", "accumulation"), LAYOUTS)
def test_every_layout_gives_a_student_of_blip_the_same_losses(run, ranks, stage, accumulation):
    folder = run(ranks, f"blip {stage}x{accumulation}")
    reference = run(1, "blip 0x1")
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
