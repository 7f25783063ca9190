"""A job that has been given GPUs uses them, or says why it cannot."""

import subprocess

import pytest
import torch

from dkd.distributed.devices import GPUS_FROM_RAY, local_device
from dkd.errors import UserError
from tests.conftest import contents, dkd
from tests.launching import DKD, launch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU that works")
NVML = "int nvmlInit(void) { return 0; }\nint nvmlDeviceGetCount_v2(int *count) { *count = 8; return 0; }\n"


@pytest.fixture(autouse=True)
def _no_gpu_is_hidden(monkeypatch):
    """Makes torch look like the CPU build, in a process whose user has not asked for the CPU."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)


@pytest.mark.parametrize(
    ("variable", "value", "giver"),
    [("SLURM_GPUS_ON_NODE", "8", "Slurm"), ("SLURM_JOB_GPUS", "0", "Slurm"), (GPUS_FROM_RAY, "1", "Ray")],
)
def test_allocated_gpus_and_the_cpu_build_are_refused_before_any_work(fresh, monkeypatch, variable, value, giver):
    monkeypatch.setenv(variable, value)
    dkd("run", *fresh.arguments()).refused(f"{giver} gave", "is the CPU build", "CUDA_VISIBLE_DEVICES= (empty)")
    assert contents(fresh.cache) == contents(fresh.output) == {}
    assert "FAILED  devices: " in dkd("doctor").out


@pytest.mark.parametrize("command", ["train", "check-nodes"])
def test_a_rank_on_a_machine_whose_nvml_sees_gpus_exits_2(cached, tmp_path, command):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "libnvidia-ml.so.1"], input=NVML, text=True, check=True)
    job = {"WORLD_SIZE": "1", "RANK": "0", "LD_LIBRARY_PATH": str(tmp_path)}
    launch([*DKD, command, *cached.arguments()], job).refused("NVML sees 8", "torch cannot use them")


def test_an_old_driver_is_named_with_the_install_that_suits_it(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).\nMore.")

    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(UserError, match=r"driver of version 580 or later.*found version 12040.*CUDA=12 make venv"):
        local_device()


@pytest.mark.parametrize("asked", [{"CUDA_VISIBLE_DEVICES": ""}, {"SLURM_GPUS_ON_NODE": "0"}])
def test_the_cpu_can_still_be_asked_for(monkeypatch, asked):
    for variable, value in ({"SLURM_GPUS_ON_NODE": "8"} | asked).items():
        monkeypatch.setenv(variable, value)
    assert local_device() == torch.device("cpu")


@pytest.mark.parametrize(("on_node", "remedy"), [("8", "--gpu-bind=none"), ("1", "Start one rank a GPU")])
def test_fewer_gpus_than_ranks_are_refused_with_the_cause(monkeypatch, on_node, remedy):
    monkeypatch.setattr("dkd.distributed.devices.usable_gpus", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", on_node)
    with pytest.raises(UserError, match=remedy):
        local_device()
