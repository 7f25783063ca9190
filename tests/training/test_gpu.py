"""The same test runs on a CPU too, so that a fault in the test itself shows without a GPU."""

import json

import pytest
import torch
from speed import packing

from dkd.sdk.batching.packed import Packer
from tests.conftest import column
from tests.launching import ON_CPU, launch_cases, lengthy

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and this machine has none")


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        pytest.param("CPU", "fp32", marks=lengthy),
        *(pytest.param("CUDA", precision, marks=needs_gpu) for precision in ("fp32", "bf16", "fp16")),
    ],
)
def test_cache_training_and_resume_on_every_device(fresh, finished, device, precision):
    layouts = {f"zero-{stage}": [f"train.zero_stage={stage}"] for stage in range(4)}
    layouts["offload"] = ["train.offload_optimizer=true"]
    if device == "CUDA":  # On a CPU, tests/device compiles.
        layouts["compiled"] = ["train.compile=true"]
        layouts["compiled zero-3"] = ["train.compile=true", "train.zero_stage=3", "train.activation_checkpointing=true"]
        layouts["graphs"] = ["train.compile=true", "train.cuda_graphs=true"]
    cases = {"cache": ["cache", *fresh.arguments()]}
    for name, layout in layouts.items():
        for steps in (30, 60):
            overrides = [f"output={fresh.root / name}", f"train.precision={precision}", f"train.steps={steps}"]
            cases[f"{name} {steps}"] = ["train", *fresh.arguments(*overrides, *layout)]
    ranks = torch.cuda.device_count() if device == "CUDA" else 1
    env = {} if device == "CUDA" else ON_CPU
    assert launch_cases(ranks, cases, fresh.root, env) == {name: [None] * ranks for name in cases}
    # fp16 skips a few updates while it finds its loss scale.
    tolerance = {"fp32": 0.01, "bf16": 0.1, "fp16": 0.3}[precision]
    for name in layouts:
        assert column(fresh.root / name, "loss") == pytest.approx(column(finished.output, "loss"), rel=tolerance)
        assert json.loads((fresh.root / name / "results.json").read_text())["precision"] == precision
        assert f"on {device}" in (fresh.root / name / "train.log").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_each_attention_kernel_gives_a_packed_batch_the_stock_gradient(device):
    for name, case in packing.errors(torch.device(device), is_tiny=True).items():
        assert case["error"] <= case["tolerance"], name


def test_attention_across_sequences_would_be_noticed(monkeypatch):
    def one_sequence(packer):
        is_the_trial = len(set(packer.lengths)) == 1
        return offsets(packer) if is_the_trial else torch.tensor([0, packer.size.tokens], dtype=torch.int32)

    offsets = Packer.offsets
    monkeypatch.setattr(Packer, "offsets", one_sequence)
    assert all(case["error"] > case["tolerance"] for case in packing.errors(torch.device("cpu"), is_tiny=True).values())
