"""The layout does not change the result. Every run here is a real `accelerate launch`."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM

from dkd.cache.format import read_manifest
from dkd.tasks.translation.data import sample
from dkd.translate.line_translator import LINES_PER_CHUNK
from tests.conftest import Project, column, contents, flip_byte, metrics, saved_weights
from tests.launching import ALL, LAYOUTS, launch_cases, lengthy

RANKS = (1, 2, 3)
STAGES = (0, 1, 2, 3)
OFFLOADED = list(product(RANKS, (2, 3))) if ALL else [(2, 2)]
"""These pairs of a number of ranks and a stage are tried with the optimizer offloaded."""
SEVERAL = (2, 3) if ALL else (2,)

FIFTY = ["train.steps=50", "train.validate_every=50", "decode.beam=1"]
FROZEN = ["student.freeze_embedding=true", "student.nst_head=true", "train.steps=20"]
# The learning rate is constant, so a run that is given more steps should equal one that had them all along.
DROPOUT = ["student.dropout=0.2", "train.checkpoint_every=5", "train.validate_every=50"]
ELASTIC = ["student.freeze_embedding=true", "train.steps=50", "train.validate_every=20", "decode.beam=1"]
# These keys treat the student as too large for a rank: it is built deferred, and loads weights as it predicts.
LARGE = [
    "train.zero_stage=3",
    "train.max_gathered=0",
    "train.activation_checkpointing=true",
    "train.accumulation=2",
    "train.offload_parameters=true",
    "train.offload_optimizer=true",
    "decode.validation_beam=2",
]

RESUMED = {"offload": ["train.offload_optimizer=true", *DROPOUT]} | {
    f"{stage}-{precision}": [f"train.zero_stage={stage}", f"train.precision={precision}", *DROPOUT]
    for stage, precision in product(STAGES, ("fp32", "bf16"))
}
if not ALL:
    RESUMED = {"3-bf16": RESUMED["3-bf16"]}


def sample_project(folder):
    project = Project(folder)
    sample.write(project.data)
    return project


class Lab:
    """Runs every case for a number of ranks in one launch, the first time that a test asks for any of them."""

    def __init__(self, root, finished, translator_keys):
        self.root = root
        self.finished = finished
        self.translator_keys = translator_keys

        # This project has two shards of unequal size, and will have batches of one or two sentences.
        self.scarce = sample_project(root / "scarce")
        for name in ("train.en", "train.de"):
            self.scarce.write(name, self.scarce.lines(name)[:11])
        self.scarce("cache", "cache.shard_size=8").ok()

        self.damaged = Project(root / "damaged")
        shutil.copytree(finished.cache, self.damaged.cache)
        flip_byte(self.damaged.teacher_column / "train-000002.tar", 100_000)

        # This one has more test sentences than a rank takes at a time, and their number is prime.
        self.long = sample_project(root / "long")
        for language in ("en", "de"):
            self.long.write(f"test.{language}", self.long.lines(f"train.{language}")[:571])
        self.long("cache").ok()

        # In this one's validation, one rank has a full chunk of sentences, the second has three, and a third has none.
        self.uneven = sample_project(root / "uneven")
        for language in ("en", "de"):
            repeated_lines = self.uneven.lines(f"val.{language}") * LINES_PER_CHUNK
            self.uneven.write(f"val.{language}", repeated_lines[: LINES_PER_CHUNK + 3])
        self.uneven("cache").ok()

    def folder(self, ranks, name):
        return self.root / f"{ranks} ranks" / name

    def run(self, ranks, name):
        """Returns the output folder of a case, which must have succeeded on every rank."""
        no_failures = [None] * ranks
        assert self.failures(ranks).get(name, no_failures) == no_failures
        return self.folder(ranks, name)

    @cache  # noqa: B019
    def failures(self, ranks):
        """Launches the cases for this many ranks. Returns each rank's error message or None, by case."""
        if ranks > 1:  # Some cases resume what fewer ranks began.
            self.failures(ranks - 1)

        cases = {"cache": ["cache", *self.finished.arguments(f"cache.dir={self.folder(ranks, 'cache')}")]}
        cases |= self._layout_cases(ranks)
        if ranks == 1 or ranks in SEVERAL:
            cases |= self._feature_cases(ranks)
        cases |= self._edge_cases(ranks)
        if ranks == 2:
            cases |= self._resume_cases(ranks)
        cases |= self._elastic_cases(ranks)

        self.folder(ranks, "").mkdir()
        return launch_cases(ranks, cases, self.folder(ranks, ""))

    def _train(self, ranks, name, *overrides, project=None):
        """Returns the arguments of a `dkd train` command whose output is the case's folder."""
        project = project or self.finished
        return ["train", *project.arguments(f"output={self.folder(ranks, name)}", *overrides)]

    def _layout_cases(self, ranks):
        cases = {}
        for layout_ranks, stage, accumulation in LAYOUTS:
            if layout_ranks == ranks:
                name = f"{stage}x{accumulation}"
                layout = [f"train.zero_stage={stage}", f"train.accumulation={accumulation}"]
                cases[name] = self._train(ranks, name, *FIFTY, *layout)
        for layout_ranks, stage in OFFLOADED:
            if layout_ranks == ranks:
                name = f"offload-{stage}"
                layout = [f"train.zero_stage={stage}", "train.offload_optimizer=true", "train.accumulation=2"]
                cases[name] = self._train(ranks, name, *FIFTY, *layout)
        return cases

    def _feature_cases(self, ranks):
        """Returns cases that several ranks run at ZeRO-3, and that one rank runs as their reference."""
        stage = "train.zero_stage=0" if ranks == 1 else "train.zero_stage=3"
        large_layout = ["decode.validation_beam=2"] if ranks == 1 else LARGE
        with_translator = [*self.translator_keys, f"cache.dir={self.folder(ranks, 'taught cache')}", "train.steps=20"]
        return {
            "frozen": self._train(ranks, "frozen", *FROZEN, stage),
            "long": self._train(ranks, "long", "train.steps=40", "train.zero_stage=3", project=self.long),
            "large": self._train(ranks, "large", *FROZEN, "train.steps=30", *large_layout, project=self.uneven),
            "taught cache": ["cache", *self.finished.arguments(*with_translator)],
            "taught": self._train(ranks, "taught", *with_translator, stage, f"train.accumulation={ranks}"),
        }

    def _edge_cases(self, ranks):
        scarce = ["cache.shard_size=8", "train.batch_tokens=30", "train.epochs=2", "train.zero_stage=3"]
        return {
            "scarce": self._train(ranks, "scarce", *scarce, "train.accumulation=2", project=self.scarce),
            "diverged": self._train(ranks, "diverged", "train.lr=1e30", "train.checkpoint_every=1"),
            "damaged": self._train(ranks, "damaged", project=self.damaged),
        }

    def _resume_cases(self, ranks):
        """Returns cases that take 12 steps at once, and the same 12 in two parts."""
        cases = {}
        for name, overrides in RESUMED.items():
            cases[f"whole {name}"] = self._train(ranks, f"whole {name}", *overrides, "train.steps=12")
            cases[f"begun {name}"] = self._train(ranks, f"parts {name}", *overrides, "train.steps=7")
            cases[f"ended {name}"] = self._train(ranks, f"parts {name}", *overrides, "train.steps=12")
        return cases

    def _elastic_cases(self, ranks):
        """Returns cases that go on with a run that another number of ranks began."""
        cases = {}
        if ALL:  # One run goes from 1 rank to 2 and then to 3, each time at another stage.
            stage = {1: 2, 2: 0, 3: 3}[ranks]
            steps = {1: 15, 2: 30, 3: 50}[ranks]
            overrides = [f"output={self.root / 'moved'}", f"train.zero_stage={stage}", f"train.steps={steps}"]
            cases["moved"] = self._train(ranks, "moved", *FIFTY, *overrides)
        if ranks == 2:
            cases["grown"] = self._train(ranks, "grown", *ELASTIC, "train.steps=20")
        if ranks == 3:
            output = self.root / "grown"
            shutil.copytree(self.folder(2, "grown"), output)
            cases["grown"] = self._train(ranks, "grown", *ELASTIC, f"output={output}", "train.zero_stage=3")
        return cases


@pytest.fixture(scope="module")
def lab(tmp_path_factory, finished, student_as_teacher_overrides):
    return Lab(tmp_path_factory.mktemp("layouts"), finished, student_as_teacher_overrides)


def assert_same_training(run, reference):
    """Checks that two runs logged the same losses, gradient norms and learning rates at every step."""
    for key in ("loss", "ce", "nst", "ce_reverse", "nst_reverse"):
        assert column(run, key) == pytest.approx(column(reference, key), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-3)
    assert column(run, "lr") == column(reference, "lr")


@pytest.mark.parametrize(("ranks", "stage", "accumulation"), LAYOUTS)
def test_every_layout_gives_the_same_losses_norms_and_rates(lab, ranks, stage, accumulation):
    run = lab.run(ranks, f"{stage}x{accumulation}")
    results = json.loads((run / "results.json").read_text())
    assert (results["world_size"], results["zero_stage"]) == (ranks, stage)
    assert column(run, "step") == list(range(1, 51))
    assert column(run, "loss")[-1] < column(run, "loss")[0] / 2
    assert_same_training(run, lab.run(1, "0x1"))


@pytest.mark.parametrize(("ranks", "stage"), OFFLOADED)
def test_offloading_the_optimizer_changes_nothing(lab, ranks, stage):
    assert_same_training(lab.run(ranks, f"offload-{stage}"), lab.run(1, "0x1"))


@pytest.mark.parametrize("ranks", RANKS)
def test_a_cache_is_the_same_bytes_from_any_number_of_ranks(lab, ranks):
    assert contents(lab.run(ranks, "cache")) == contents(lab.run(1, "cache"))
    assert read_manifest(lab.run(ranks, "cache") / "pairs").splits["train"].samples == 600


@pytest.mark.parametrize("ranks", SEVERAL)
def test_a_translators_columns_and_its_term_do_not_depend_on_the_layout(lab, ranks):
    assert contents(lab.run(ranks, "taught cache")) == contents(lab.run(1, "taught cache"))
    assert_same_training(lab.run(ranks, "taught"), lab.run(1, "taught"))
    assert column(lab.run(ranks, "taught"), "kd") == pytest.approx(column(lab.run(1, "taught"), "kd"), abs=1e-4)


@pytest.mark.parametrize("ranks", [2, 3])
def test_fewer_shards_and_sentences_than_ranks(lab, ranks):
    assert 11 / column(lab.run(ranks, "scarce"), "epoch").count(1) < 3
    assert_same_training(lab.run(ranks, "scarce"), lab.run(1, "scarce"))


@pytest.mark.parametrize("ranks", SEVERAL)
def test_zero_3_exports_tied_and_frozen_weights_whole(lab, ranks):
    run = lab.run(ranks, "frozen")
    plain = lab.run(1, "frozen")
    model, report = AutoModelForSeq2SeqLM.from_pretrained(run / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.manual_seed(1)
    start = lab.finished.task(*FROZEN).student_spec.build(lab.finished.assets).translator
    assert torch.equal(model.lm_head.weight, start.lm_head.weight)
    assert not torch.equal(model.model.encoder.layers[0].fc1.weight, start.model.encoder.layers[0].fc1.weight)
    ids = torch.tensor([[1, 20, 30, 40, 2]])
    expected = AutoModelForSeq2SeqLM.from_pretrained(plain / "model")(ids, decoder_input_ids=ids).logits
    torch.testing.assert_close(model(ids, decoder_input_ids=ids).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("ranks", SEVERAL)
def test_beam_search_under_zero_3_scores_each_example_once_and_in_order(lab, ranks):
    lines, alone = ((lab.run(n, "long") / "predictions/test.de.txt").read_text().splitlines() for n in (ranks, 1))
    assert len(lines) == 571
    assert len(set(lines)) > 3
    assert lines == alone


@pytest.mark.parametrize("ranks", SEVERAL)
def test_a_student_that_no_rank_holds_trains_validates_and_is_scored_as_a_whole_one(lab, ranks):
    run = lab.run(ranks, "large")
    plain = lab.run(1, "large")
    assert_same_training(run, plain)
    assert metrics(run)[-1]["val_chrf"] == pytest.approx(metrics(plain)[-1]["val_chrf"]) != 0
    assert contents(run / "predictions") == contents(plain / "predictions")


@pytest.mark.parametrize("ranks", SEVERAL)
def test_each_rank_saves_its_own_part_and_frozen_weights_are_saved_once(lab, ranks):
    checkpoints = lab.run(ranks, "frozen") / "checkpoints"
    files = [load_file(path) for path in checkpoints.glob("step-00000020/weights-*")]
    sizes = [sum(map(torch.numel, file.values())) for file in files]
    assert len(files) == ranks and max(sizes) < 1.1 * min(sizes)
    frozen = {name for path in checkpoints.glob("frozen/*.safetensors") for name in load_file(path)}
    assert frozen == {"translator.model.shared.weight"} and not frozen & files[0].keys()


@pytest.mark.parametrize("ranks", RANKS)
def test_a_loss_that_is_not_finite_stops_every_rank_and_keeps_the_last_good_checkpoint(lab, ranks):
    failures = lab.failures(ranks)["diverged"]
    run = lab.folder(ranks, "diverged")
    last = max((run / "checkpoints").iterdir())
    assert len(set(failures)) == 1
    assert f"stopped at step {len(column(run, 'step')) + 1}" in failures[0]
    assert f"last good checkpoint is {last}" in failures[0]
    assert all(tensor.isfinite().all() for tensor in saved_weights(run).values())
    assert not (run / "results.json").exists()


@pytest.mark.parametrize("ranks", RANKS)
def test_a_damaged_sample_on_one_rank_stops_all_before_its_step(lab, ranks):
    failures = lab.failures(ranks)["damaged"]
    assert len(set(failures)) == 1
    assert "train-000002.tar is damaged" in failures[0]
    losses = column(lab.folder(ranks, "damaged"), "loss")
    assert losses == pytest.approx(column(lab.run(1, "0x1"), "loss")[: len(losses)], abs=1e-4)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_is_bit_exact_with_dropout(lab, name):
    whole = lab.run(2, f"whole {name}")
    parts = lab.run(2, f"parts {name}")
    assert column(parts, "step") == list(range(1, 13))
    assert column(parts, "loss") == column(whole, "loss")
    checksums = [
        json.loads((run / "checkpoints/step-00000012/state.json").read_text())["files"] for run in (parts, whole)
    ]
    assert checksums[0] == checksums[1] and len(checksums[0]) == 5


@lengthy
def test_a_run_resumes_with_other_ranks_and_stages(lab):
    lab.run(3, "moved")
    assert_same_training(lab.root / "moved", lab.run(1, "0x1"))


def test_two_ranks_at_zero_2_resume_on_three_at_zero_3_and_on_one(lab):
    lab.run(3, "grown")
    shutil.copytree(lab.run(2, "grown"), lab.root / "shrunk")
    for name in ("shrunk", "unbroken"):
        lab.finished("train", *ELASTIC, f"output={lab.root / name}").ok()
    standings = []
    for run in (lab.root / name for name in ("grown", "shrunk", "unbroken")):
        assert_same_training(run, lab.root / "unbroken")
        standings.append(json.loads((run / "checkpoints/step-00000050/state.json").read_text())["standing"])
    assert standings == [standings[0]] * 3
