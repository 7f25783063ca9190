"""What `dkd doctor` says about a sound machine, and about each kind of fault."""

import json
import sys
from pathlib import Path

import pytest

from dkd.sdk.student import ParameterCount
from dkd.training.fitting import MemoryEstimate
from tests.conftest import dkd


def test_a_sound_machine_passes_and_is_left_as_it_was(fresh):
    before = set(Path().rglob("*"))
    checks = dkd("doctor", *fresh.arguments("tracking.uri=sqlite:///mlflow.db"), "--json").json
    assert {checks[name]["status"] for name in ("devices", "DeepSpeed", "data and models", "tracking store")} == {"ok"}
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("override", "check", "code", "remedy"),
    [
        ("output=file/run", "disk for the run", 1, "Set output"),
        ("cache.dir=file/cache", "disk for the cache", 1, "Set cache.dir"),
        ("teacher.model=some/model", "data and models", 0, "dkd fetch"),
        ("tracking.uri=sqlite:///file", "tracking store", 1, "tracking.uri=none"),
    ],
)
def test_a_fault_comes_with_its_remedy(fresh, override, check, code, remedy):
    Path("file").write_text("neither a folder nor a database")
    outcome = dkd("doctor", *fresh.arguments(override), "--json")
    diagnosis = json.loads(outcome.out)[check]
    assert (outcome.code, diagnosis["status"]) == (code, "FAILED" if code else "warning")
    assert remedy in diagnosis["found"] + diagnosis["remedy"]


@pytest.mark.parametrize(
    ("ranks", "free_gigabytes", "local_ranks", "status"),
    [(1, 10, 1, "ok"), (4, 10, 4, "warning"), (4, 24, 4, "ok"), (64, 48, 8, "ok"), (64, 47, 8, "warning")],
)
def test_ranks_on_a_cpu_share_the_free_memory(fresh, monkeypatch, ranks, free_gigabytes, local_ranks, status):
    six_gigabytes = MemoryEstimate(
        ParameterCount(1), state=3 * 10**9, activations=10**9, overhead=10**9, offloaded=10**9, checkpoint_copy=0
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr("dkd.training.fitting.estimate_memory", lambda *_: six_gigabytes)
    monkeypatch.setattr("dkd.training.memory.free_host_memory", lambda: free_gigabytes * 10**9)

    diagnosis = dkd("doctor", *fresh.arguments(), f"--ranks={ranks}", "--json").json["memory"]

    assert diagnosis["status"] == status
    assert f"taken to be {local_ranks} " in diagnosis["found"]


def test_with_no_recipe_it_asks_for_no_data():
    assert "data and models" not in dkd("doctor", "--json").json


def test_a_missing_compiler_and_a_broken_deepspeed_are_both_reported(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    outcome = dkd("doctor")
    assert outcome.code == 1
    assert "warning compiler: There is no no-such-compiler." in outcome.out
    assert "FAILED  DeepSpeed: It cannot be imported" in outcome.out


def test_it_reads_the_files(fresh):
    assert "train has 600, val has 31" in dkd("doctor", *fresh.arguments()).ok().out
    fresh.write("train.de", fresh.lines("train.de")[1:])
    outcome = dkd("doctor", *fresh.arguments())
    assert (outcome.code, "train.de has 599" in outcome.out) == (1, True)
