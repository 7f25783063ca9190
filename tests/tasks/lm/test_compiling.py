"""Compiled layers under real ZeRO. The quick tests trace and partition them, and leave out only the generated code."""

from functools import partial
from pathlib import Path

import pytest
import torch

from dkd.sdk.nn import layers
from dkd.sharding import compiling
from dkd.tasks.lm.network import CausalModel
from tests.conftest import column
from tests.faults.jobs import run
from tests.launching import lengthy

SHORT = ["train.steps=4", "student.layers=[]"]
LORA = ["student.lora.rank=2", "train.warmup_steps=0"]


@pytest.fixture
def traced(monkeypatch):
    """Makes `train.compile` trace and partition the layers, without generating code for them."""
    backend = "aot_eager_decomp_partition"
    monkeypatch.setattr(compiling, "compile_by_layer", partial(compiling.compile_by_layer, backend=backend))
    torch._dynamo.utils.counters.clear()


def assert_same_steps(run_folder, expected_folder):
    for key in ("loss", "grad_norm"):
        assert column(run_folder, key) == pytest.approx(column(expected_folder, key), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("stage", "student", "compilations"),
    [(0, [], 1), (2, [], 1), (3, [], 1), (3, LORA, 2)],  # Under LoRA, the first layer's input needs no gradient.
)
def test_checkpointed_layers_compile_once_and_give_the_eager_steps(cached, traced, stage, student, compilations):
    cached("train", *SHORT, *student, "output=eager").ok()
    layout = [f"train.zero_stage={stage}", "train.activation_checkpointing=true", "train.accumulation=2"]
    cached("train", *SHORT, *student, *layout, "train.compile=true").ok()
    assert_same_steps(cached.output, Path("eager"))
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == compilations and not counters["graph_break"]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_at_zero_3_a_compiled_layer_keeps_no_gathered_weight_for_the_backward_pass(
    cached, traced, monkeypatch, is_checkpointed
):
    """ZeRO-3 frees a weight by swapping its parameter's data, which a saved view of that data would outlive."""
    saved_weights = []
    run_layer = layers._LayerForward.__call__

    def watching(forward, *arguments, **keywords):
        output = run_layer(forward, *arguments, **keywords)
        weights = {weight.data_ptr() for weight in forward.layer.parameters() if weight.ndim == 2}
        saved_weights.extend(saved for saved in output.grad_fn.saved_tensors if saved.data_ptr() in weights)
        return output

    monkeypatch.setattr(layers._LayerForward, "__call__", watching)
    layout = ["train.zero_stage=3", f"train.activation_checkpointing={is_checkpointed}", "train.compile=true"]
    cached("train", *SHORT, *layout).ok()
    assert saved_weights and all(isinstance(saved, torch.nn.Parameter) for saved in saved_weights)


@lengthy
def test_two_ranks_at_zero_3_with_inductor_give_the_eager_steps(cached):
    cached("train", *SHORT, "output=eager").ok()
    run("train", cached.arguments(*SHORT, "train.zero_stage=3", "train.compile=true"), ranks=2).ok()
    assert_same_steps(cached.output, Path("eager"))


def test_at_zero_3_a_layers_parts_can_still_be_called_from_outside_it(cached, traced, monkeypatch):
    hidden_states = CausalModel.hidden_states

    def with_a_part(network, rows, **options):
        return network.model.model.layers[0].mlp(hidden_states(network, rows, **options))

    monkeypatch.setattr(CausalModel, "hidden_states", with_a_part)
    monkeypatch.setattr(CausalModel, "_try_packing", lambda *_: False)
    cached("train", *SHORT, "output=eager").ok()
    cached("train", *SHORT, "train.zero_stage=3", "train.compile=true").ok()
    assert_same_steps(cached.output, Path("eager"))
