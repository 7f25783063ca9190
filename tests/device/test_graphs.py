"""Each of a student's layers is one graph, and so is its whole pass, of a few shapes."""

import copy
import json

import pytest
import torch
from speed import passes

from dkd.sdk.nn.layers import enable_checkpointing
from dkd.sdk.registry import load_task
from dkd.tasks.translation import losses
from dkd.tasks.translation.models import network
from dkd.training.loader import to_device
from tests.conftest import column, dkd
from tests.device.conftest import VARIANTS
from tests.launching import lengthy

MOST_SHAPES = 16
PADDED = [name for name in VARIANTS if name != "retrieval"]


def task_of(arguments, *overrides):
    """Loads the task that a run's command-line arguments describe."""
    recipe, *run_overrides = arguments
    return load_task(recipe, [*run_overrides, *overrides])


def on_the_meta_device(runs, name):
    """Returns a student and a step of each shape. The meta device takes the branches that are not the CPU's."""
    meta = torch.device("meta")
    dropout = [] if name == "lm" else ["student.dropout=0.1"]
    steps = passes.steps_of(task_of(runs[name], *dropout))
    student = passes.with_a_gpus_attention(steps.student).to(meta).train()
    return student, [to_device(step, meta) for step in passes.a_step_of_each_shape(steps)]


def gradients(student):
    return [parameter.grad for parameter in student.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("name", PADDED)
def test_every_shape_traces_as_one_graph_on_a_gpus_path(runs, name):
    student, each_shape = on_the_meta_device(runs, name)
    if name == "lm":  # In fp32, a batch of very unequal lengths is attended to one sequence at a time.
        passes.with_weights_in(student, torch.bfloat16)
    tracer = passes.Tracer(student, traces_backward=False, is_whole=True)
    assert tracer.graph_breaks(each_shape) == 0
    assert tracer.compilations <= 2


@pytest.mark.parametrize(
    ("name", "dtype", "kinds_of_layer"),
    [
        ("lm", torch.bfloat16, 1),
        ("lm", torch.float32, 1),
        ("translation", torch.bfloat16, 2),
        ("vqa", torch.bfloat16, 7),
        ("blip", torch.bfloat16, 6),
    ],
)
def test_a_checkpointed_layer_is_one_graph_that_serves_all_its_kind_and_every_shape(
    runs, monkeypatch, name, dtype, kinds_of_layer
):
    monkeypatch.setattr("dkd.sdk.nn.varlen_attention._MAX_PADDING_RATIO", 1000)  # So that fp32 takes its kernel.
    student, each_shape = on_the_meta_device(runs, name)
    enable_checkpointing(student)
    tracer = passes.Tracer(passes.with_weights_in(student, dtype), traces_backward=False)
    assert tracer.graph_breaks(each_shape) == 0
    assert 1 <= tracer.compilations <= kinds_of_layer


@pytest.mark.parametrize("name", ["translation-matrices", "vqa", "lm"])
def test_the_traced_passes_give_the_eager_gradients(runs, name):
    steps = passes.steps_of(task_of(runs[name]))
    tracer = passes.Tracer(copy.deepcopy(steps.student), traces_backward=True)
    assert tracer.graph_breaks([steps.read(1)]) == 0
    passes.forward_and_backward(steps.student, steps.read(1))
    torch.testing.assert_close(gradients(tracer.student), gradients(steps.student))


def test_a_planted_graph_break_is_counted(runs, monkeypatch):
    monkeypatch.setattr(losses, "nst", lambda student, teacher: student.sum() if student.sum() > 0 else -student.sum())
    steps = passes.steps_of(task_of(runs["translation-matrices"], "loss.ce=0"))
    assert passes.Tracer(steps.student, traces_backward=False, is_whole=True).graph_breaks([steps.read(1)]) > 0


def test_a_planted_graph_break_in_a_layer_is_counted(runs, monkeypatch):
    monkeypatch.setattr(network, "_feed_forward", lambda layer, x: x if x.sum() > 0 else -x)
    steps = passes.steps_of(task_of(runs["translation-matrices"]))
    assert passes.Tracer(steps.student, traces_backward=False).graph_breaks([steps.read(1)]) > 0


@pytest.mark.parametrize("name", PADDED)
def test_padding_changes_no_term_no_gradient_and_no_count_of_operations(runs, name):
    padded, plain = (passes.steps_of(task_of(runs[name]), has_fixed_shapes=fixed) for fixed in (True, False))
    for step in range(1, 6):
        steps = padded.read(step), plain.read(step)
        assert passes.shape_of(steps[0].micro_batches) != passes.shape_of(steps[1].micro_batches)
        assert steps[0].flops == steps[1].flops
        torch.testing.assert_close(*map(passes.forward_and_backward, (padded.student, plain.student), steps))
    torch.testing.assert_close(gradients(padded.student), gradients(plain.student), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("translation", ["train.batch_tokens=100", "train.steps=700", "train.nst_decay=0.3"]),
        ("vqa", []),
        ("lm", []),
    ],
)
def test_an_epoch_has_few_shapes_also_beyond_those_that_they_were_fitted_to(runs, name, overrides):
    steps = passes.steps_of(task_of(runs[name], *overrides), rank=1, ranks=2)
    assert all(1 <= len(passes.a_step_of_each_shape(steps, epoch)) <= MOST_SHAPES for epoch in (0, 1, 2, 11))


def assert_same_losses(arguments, *layout):
    """Trains a finished run again with these overrides, and compares the losses. Returns the new run's layout."""
    dkd("train", *arguments, "output=other", "train.steps=20", *layout, "--ranks=1").ok()
    reference_run = task_of(arguments).recipe.output
    new_run = task_of(arguments, "output=other").recipe.output
    expected = column(reference_run, "loss")[:20]
    assert column(new_run, "loss")[: len(expected)] == pytest.approx(expected, abs=1e-4)
    return json.loads((new_run / "results.json").read_text())["layout"]


@pytest.mark.parametrize("name", ["translation", "vqa", "lm"])
def test_a_run_with_fixed_shapes_has_the_same_losses(runs, name):
    layout = assert_same_losses(runs[name], "train.fixed_shapes=true", "train.accumulation=2", "train.zero_stage=3")
    assert "fixed shapes" in layout


@lengthy
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("name", ["translation", "vqa", "blip", "lm"])
def test_a_compiled_run_has_the_same_losses(runs, name, stage):
    layout = [f"train.zero_stage={stage}", f"train.activation_checkpointing={stage > 0}"]
    torch._dynamo.utils.counters.clear()
    assert "fixed shapes, compiled" in assert_same_losses(runs[name], "train.compile=true", *layout)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.compile=true", "train.cuda_graphs=true", "train.zero_stage=3"], "cuda_graphs needs train.zero_stage"),
        (["train.cuda_graphs=true"], "train.cuda_graphs needs train.compile=true"),
    ],
)
def test_what_cannot_be_compiled_is_refused(runs, overrides, cause):
    dkd("train", *runs["vqa"], *overrides).refused(cause)
