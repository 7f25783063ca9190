"""Tries the ways of training a large student on small ones, in this process. `test_layouts.py` has several ranks."""

import json
import threading
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from speed import passes
from transformers import AutoModelForSeq2SeqLM

from dkd.config.recipe import Train
from dkd.distributed.ranks import Ranks
from dkd.runs.checkpoint import Checkpoints
from dkd.runs.shards import INDEX, Index, Piece, StoredTensors, write_pieces
from dkd.sdk.nn.layers import enable_checkpointing
from dkd.sdk.student import ParameterCount
from dkd.tasks.translation.models import network
from dkd.training import memory
from dkd.training.loop import TrainingLoop
from tests.conftest import column, contents, dkd, flip_byte, saved_weights
from tests.faults.jobs import new_project

LIKE_A_LARGE_ONE = ["train.zero_stage=3", "train.max_gathered=0"]


def before_each_step(monkeypatch, callback):
    """Makes the training loop call `callback(step)` as it begins each step."""
    seed = TrainingLoop._seed

    def seed_and_call_back(loop, step):
        seed(loop, step)
        callback(step)

    monkeypatch.setattr(TrainingLoop, "_seed", seed_and_call_back)


@pytest.mark.parametrize("task", ["translation", "vqa", "blip"])
def test_the_ways_to_save_memory_change_no_result(tmp_path, task):
    project = new_project(task, tmp_path)
    common = ["train.steps=4", "student.dropout=0.1"]
    project("run", *common, "train.zero_stage=0").ok()
    recomputed = tmp_path / "recomputed"
    large = tmp_path / "large"
    project("train", *common, "train.zero_stage=0", "train.activation_checkpointing=true", f"output={recomputed}").ok()
    assert column(recomputed, "loss") == pytest.approx(column(project.output, "loss"), abs=1e-5)
    project("train", *common, *LIKE_A_LARGE_ONE, "train.activation_checkpointing=true", f"output={large}").ok()
    assert column(large, "loss") == pytest.approx(column(project.output, "loss"), abs=1e-4)
    assert contents(large / "predictions") == contents(project.output / "predictions")


@pytest.mark.parametrize("task", ["translation", "vqa", "blip"])
def test_activation_checkpointing_keeps_less_for_the_backward_pass(tmp_path, task):
    project = new_project(task, tmp_path)
    project("cache").ok()
    steps = passes.steps_of(project.task(), has_fixed_shapes=False)

    def saved_bytes():
        sizes = []

        def record(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            steps.student(steps.read(1).micro_batches[0].batch)
        return sum(sizes)

    before = saved_bytes()
    enable_checkpointing(steps.student)
    assert saved_bytes() < before / 2


def test_training_goes_on_while_a_checkpoint_is_written(cached, monkeypatch):
    """The files of step 20 are held back until step 25 has begun, and must still have step 20's weights."""
    has_gone_on = threading.Event()
    save = Checkpoints.save

    def release_at_step_25(step):
        if step == 25:
            has_gone_on.set()

    def save_once_released(*arguments):
        if has_gone_on.wait(60):
            save(*arguments)

    before_each_step(monkeypatch, release_at_step_25)
    monkeypatch.setattr(Checkpoints, "save", save_once_released)
    cached("train", "train.steps=28").ok()
    cached("train", "train.steps=20", f"output={cached.root / 'short'}").ok()
    torch.testing.assert_close(saved_weights(cached.output, 20), saved_weights(cached.root / "short"), rtol=0, atol=0)


def test_with_no_memory_to_spare_training_waits_for_each_checkpoint(cached, monkeypatch):
    monkeypatch.setattr("dkd.training.saving.free_host_memory", lambda: 0)
    monkeypatch.setattr("dkd.training.saving._copy_to_host", None)
    checkpoint = cached.output / "checkpoints/step-00000020"
    exists_at_step = {}
    before_each_step(monkeypatch, lambda step: exists_at_step.update({step: checkpoint.exists()}))
    cached("train", "train.steps=22").ok()
    assert (exists_at_step[20], exists_at_step[21]) == (False, True)


def test_damaged_frozen_weights_are_refused_and_nothing_is_touched(cached):
    cached("train", "train.steps=2", "student.freeze_embedding=true").ok()
    path = cached.output / "checkpoints/frozen/weights.safetensors"
    flip_byte(path, -1)
    before = contents(cached.output)
    cached("train", "train.steps=4", "student.freeze_embedding=true").refused(path, "every checkpoint needs it")
    assert contents(cached.output) == before


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_finished_run_exports_again_in_another_type_and_in_shards(trained, monkeypatch, precision, dtype):
    monkeypatch.setattr("dkd.sdk.models.saving._LARGEST_FILE", "20KB")
    before = load_file(trained.output / "model/model.safetensors")
    trained("train", f"train.export_precision={precision}").ok()
    assert len(list(trained.output.glob("model/model-*.safetensors"))) > 1
    assert not (trained.output / "model/model.safetensors").exists()
    weights = AutoModelForSeq2SeqLM.from_pretrained(trained.output / "model").state_dict()
    assert all(torch.equal(weights[name], weight.to(dtype)) for name, weight in before.items())
    dkd("export", trained.output, "--out=converted").ok()


def test_unsharded_weights_that_no_record_lists_do_not_hide_a_new_sharded_export(trained, monkeypatch):
    """A run of an earlier release is like this, since it has no `export.json`."""
    monkeypatch.setattr("dkd.sdk.models.saving._LARGEST_FILE", "20KB")
    (trained.output / "export.json").unlink()
    trained("train", "train.steps=61", "train.export=last").ok()
    assert [path.parent.name for path in trained.output.rglob("model.safetensors")] == ["1"]


def test_layers_in_nested_lists_and_called_by_keyword_are_recomputed_with_the_same_dropout():
    def block():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5), torch.nn.Tanh())

    layers = torch.nn.ModuleList([torch.nn.ModuleList([block(), block()])])
    x = torch.ones(9, 4, requires_grad=True)

    def gradient():
        torch.manual_seed(0)
        return torch.autograd.grad(layers[0][1](input=layers[0][0](input=x)).sum(), x)[0]

    expected = gradient()
    assert enable_checkpointing(layers) == 2
    assert torch.equal(gradient(), expected)


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), None])
def test_running_out_of_memory_names_the_keys_that_are_left_to_change(cached, monkeypatch, fault):
    def allocate(*_):
        if fault:
            raise fault
        torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(network, "encode", allocate)
    outcome = cached("train", "train.activation_checkpointing=true", "train.accumulation=2")
    message = outcome.err.splitlines()[-1]
    assert outcome.code == 1 and "Out of memory" in message and "train.accumulation=4" in message
    assert "train.zero_stage=3" in message and "activation_checkpointing" not in message


@pytest.mark.parametrize(
    ("settings", "precision", "expected"),
    [
        ({"zero_stage": 0}, "fp32", (16, 0)),
        ({"zero_stage": 2}, "bf16", (2 + 16 / 8, 0)),
        ({"zero_stage": 3}, "bf16", (18 / 8, 0)),
        ({"zero_stage": 3, "offload_optimizer": True}, "bf16", (2 / 8, 16 / 8)),
        ({"zero_stage": 3, "offload_optimizer": True, "offload_parameters": True}, "bf16", (0, 18 / 8)),
    ],
)
def test_the_bytes_that_a_parameter_takes_on_each_of_eight_ranks(settings, precision, expected):
    state = memory.estimate_state_bytes(ParameterCount(800), Train(steps=1, **settings), precision, world_size=8)
    assert (state.device / 800, state.offloaded / 800) == expected


def test_the_doctor_estimates_memory_before_there_is_a_cache(fresh, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(memory, "free_host_memory", lambda: 32 * 10**9)
    large = ["student.width=8192", "student.layers=40", "student.feed_forward=32768", "train.zero_stage=3"]
    few, many = (
        json.loads(dkd("doctor", *fresh.arguments(*large), f"--ranks={ranks}", "--json").out)["memory"]
        for ranks in (1, 1000)
    )
    assert (few["status"], many["status"]) == ("warning", "ok")
    assert "1.2 TB for the weights" in few["found"] and "1.2 GB for the weights" in many["found"]
    assert "train.offload_optimizer=true" in few["remedy"] and not fresh.cache.exists()


@pytest.mark.parametrize(("limit", "stat"), [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")])
def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch, limit, stat):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    (tmp_path / limit).write_text("5000\n")
    (tmp_path / "memory.stat").write_text(f"file 3000\n{stat} 1000\n")
    assert memory.free_host_memory() == 4000


@settings(max_examples=25)
@given(st.lists(st.integers(0, 60), max_size=4), st.integers(0, 70), st.integers(0, 70))
def test_any_range_of_a_tensor_is_read_from_any_pieces(tmp_path_factory, cuts, start, length):
    folder = tmp_path_factory.mktemp("pieces")
    whole = torch.arange(60.0)
    boundaries = sorted({0, 60, *cuts})
    indices = []
    for rank, (first, last) in enumerate(pairwise(boundaries)):
        ranks = Ranks(rank, len(boundaries) - 1, *[None] * 5)
        indices.append(write_pieces(folder, "weights", {"w": Piece((6, 10), first, whole[first:last])}, ranks))
    (folder / INDEX).write_text(Index.joined(indices).model_dump_json())
    stored = StoredTensors.in_folders(folder)
    assert torch.equal(stored.read("w", slice(start, start + length)), whole[start : start + length])
    assert torch.equal(stored.whole("w"), whole.view(6, 10))
