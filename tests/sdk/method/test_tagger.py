"""The worked example of the four specs, which the manual goes through."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from dkd.sdk.registry import load_task
from tests.conftest import column, dkd
from tests.launching import DKD, ROOT, launch

EXAMPLE = ROOT / "examples/tagger"
SMOKE = [EXAMPLE / "smoke.yaml", "tracking.uri=none"]


def sentences(split):
    lines = Path(f"data/tagger-smoke/{split}.csv").read_text().splitlines()[1:]
    return [line.split(",")[0] for line in lines]


def test_a_tagger_learns_from_its_teacher_alone_on_any_layout_and_brings_a_command():
    launch([sys.executable, EXAMPLE / "make_smoke.py"]).ok()
    results = dkd("run", *SMOKE, "--json").json
    assert results["scores"]["test"]["accuracy"] > 99
    assert results["teacher_scores"]["test"]["accuracy"] > 99
    teacher, student = results["verdict"]["rows"]
    assert teacher["runtime"] == student["runtime"] == "PyTorch fp32"

    scored_sentences = {*sentences("val"), *sentences("test")}
    leaks = sum(sentence in scored_sentences for sentence in sentences("train"))
    assert results["overlapping_examples_left_out"] == leaks > 0

    run = Path("runs/tagger-smoke")
    layout = ["train.fixed_shapes=true", "train.accumulation=2", "train.zero_stage=3", "train.steps=10"]
    dkd("train", *SMOKE, *layout, "output=padded").ok()
    assert column(Path("padded"), "loss") == pytest.approx(column(run, "loss")[:10], abs=1e-5)

    tagged = launch([*DKD, "tag", run, "ada met alan in oslo", "--json"]).ok()
    assert json.loads(tagged.out) == {"tags": ["PERSON", "O", "PERSON", "O", "PLACE"]}


def test_a_sentence_that_the_teacher_cuts_is_left_out_and_counted():
    launch([sys.executable, EXAMPLE / "make_smoke.py"]).ok()
    task = load_task(str(SMOKE[0]))
    runner = task.teacher_spec.columns()[0].preprocessor("train", {}, torch.device("cpu"))
    runner.tokenizer.model_max_length = 4
    counts = Counter()

    short, long = runner.process([{"words": ["ada", "left"]}, {"words": ["ada", "left", "oslo"]}], counts)
    assert short.arrays["logits"].shape == (2, 3)
    assert long is None
    assert counts.total() == 1
