"""Checks what DeepSpeed is made to do with a student's weights, buffers and gradients."""

import errno
import os
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch

from dkd.config.recipe import Timeouts, Train
from dkd.distributed.ranks import join
from dkd.io.storage import discard_folder
from dkd.sharding.step import MicroBatch, StepInputs
from dkd.sharding.zero import ZeroEngine
from dkd.sharding.zero_config import deepspeed_config
from dkd.training.loop import TrainingLoop
from dkd.weights.on_demand import extract_weights


class Toy(torch.nn.Module):
    """Has one loss term, whose gradient for each element of `odd` is the batch, a scalar."""

    def __init__(self):
        super().__init__()
        self.odd = torch.nn.Parameter(torch.ones(3129))
        self.after = torch.nn.Parameter(torch.ones(8, 8))
        self.register_buffer("frequencies", torch.tensor([1 / 3]))

    def forward(self, batch):
        return {"term": (self.odd.float() * batch).sum() + 0 * self.after.float().sum()}


@pytest.fixture(autouse=True)
def _restore_environment():
    """Undoes the engine's changes to the environment variables."""
    with mock.patch.dict(os.environ):
        yield


def under_zero(student, **settings):
    """Returns a context that gives an engine for the student, in bf16 and with these keys of `train`."""
    train = Train(steps=1, clip_norm=0, **settings)
    ranks = join()
    config = deepspeed_config(train, "bf16", student, ranks.device)
    load_weight = extract_weights(student)

    def read_range(name, elements):
        return load_weight(name).flatten()[elements]

    return closing(ZeroEngine(student, read_range, config, train, "bf16", ranks))


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (3, False), (1, True), (2, True)])
def test_bf16_adds_up_gradients_in_fp32_and_leaves_buffers_alone(stage, offload):
    """A sum in bf16 would stay at 256, because there 256 + 1 is 256."""
    student = Toy()
    batches = [256.0, *[1.0] * 32]
    micro_batches = [MicroBatch(torch.tensor(value), is_filler=False) for value in batches]
    step = StepInputs(micro_batches, weights={"term": 1}, counts={"term": 1}, examples=1, tokens=1, flops=0)
    with under_zero(student, zero_stage=stage, offload_optimizer=offload, accumulation=len(batches)) as zero:
        for _ in range(2):
            norm = zero.finish_step(step, zero.start_step(step, lr=0), []).grad_norm
            assert norm == pytest.approx(288 * 3129**0.5, rel=1e-2)
        assert zero.engine.communication_data_type == torch.float32
        student = zero.student
        assert (student.odd.dtype, student.frequencies.item()) == (torch.bfloat16, pytest.approx(1 / 3, rel=1e-7))


@pytest.mark.parametrize("stage", [1, 2])
def test_an_odd_bias_misaligns_no_weight(stage):
    with under_zero(Toy(), zero_stage=stage) as zero:
        assert [parameter.data_ptr() % 16 for parameter in zero.student.parameters()] == [0, 0]


def test_no_collective_times_out_before_the_watch_names_a_rank():
    with under_zero(Toy()) as zero:
        backend = zero.engine.data_parallel_group._get_backend(join().device)
        assert zero.engine.data_parallel_group is join().training
        assert backend.options._timeout > timedelta(seconds=100 * Timeouts().stall)


def test_deepspeed_tries_no_compiler(monkeypatch):
    import deepspeed.ops

    monkeypatch.delitem(vars(deepspeed.ops), "__compatible_ops__", raising=False)
    monkeypatch.delattr(deepspeed.ops, "_probe_compatible_ops")
    with under_zero(Toy()):
        assert not deepspeed.ops.__compatible_ops__


def test_a_resumed_run_keeps_no_checkpoint_mapped_or_open(trained, monkeypatch):
    is_held_at_each_step = []
    seed = TrainingLoop._seed

    def check_and_seed(loop, step):
        open_files = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
        mapped_files = Path("/proc/self/maps").read_text()
        is_held_at_each_step.append(str(trained.output / "checkpoints") in " ".join([mapped_files, *open_files]))
        seed(loop, step)

    monkeypatch.setattr(TrainingLoop, "_seed", check_and_seed)
    trained("train", "train.steps=62").ok()
    assert is_held_at_each_step == [False, False]


def test_a_file_that_nfs_keeps_does_not_stop_a_deletion(tmp_path, monkeypatch):
    folder = tmp_path / "step-1"
    folder.mkdir()
    (folder / ".nfs0001").touch()
    unlink = os.unlink

    def unlink_all_but_nfs_files(path, **options):
        if Path(path).name.startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", unlink_all_but_nfs_files)
    discard_folder(folder)
    assert [path.name for path in tmp_path.iterdir()] == [".step-1.discarded"]
