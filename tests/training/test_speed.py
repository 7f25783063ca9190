"""What a run says about its own speed. How fast it is belongs in the benchmarks."""

import json
import time

import pytest
import torch

from dkd.cache.reader import SplitReader
from dkd.tasks.translation import batch as translation
from dkd.tasks.vqa import batch as vqa
from dkd.training.loader import default_workers, sent_ahead
from tests.conftest import column, metrics


def test_a_trace_is_written_for_each_chosen_step_and_changes_no_loss(cached, finished):
    said = cached("train", "train.steps=5", "train.profile_steps=2,4").ok().err
    traces = sorted((cached.output / "traces").iterdir())
    assert [path.name for path in traces] == ["step-00000002.json", "step-00000004.json"]
    assert str(traces[0]) in said
    names = [event["name"] for event in json.loads(traces[0].read_bytes())["traceEvents"]]
    assert names.count("aten::_fused_adamw_") == 1
    assert column(cached.output, "loss") == column(finished.output, "loss")[:5]


def test_the_share_of_the_peak_is_the_rate_over_the_devices_best(cached, monkeypatch):
    monkeypatch.setattr("dkd.training.loop.peak_rate", lambda *_: 2e9)
    monkeypatch.setattr("dkd.tasks.translation.student.TranslationStudent.operations", lambda _, batch: 10**9)
    cached("train", "train.steps=4", "train.accumulation=3").ok()
    for row in metrics(cached.output):
        assert row["peak_share"] == pytest.approx(row["gflops"] / 2, rel=1e-2)
        assert 3 * row["tokens_per_second"] / row["gflops"] == pytest.approx(384, abs=48)  # The tokens of a step.


def test_the_wait_for_a_slow_read_is_logged(cached, monkeypatch):
    read = SplitReader.read
    monkeypatch.setattr(SplitReader, "read", lambda *given: time.sleep(0.3) or read(*given))
    cached("train", "train.steps=2", "train.workers=0").ok()
    first = metrics(cached.output)[0]
    seconds = 384 / first["tokens_per_second"]
    assert first["data_wait_share"] < 1
    assert first["data_wait_share"] * seconds > 0.25


def test_each_step_is_sent_before_the_one_ahead_of_it_is_used():
    device, asked = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
    steps = (asked.append(number) or [torch.tensor(number)] for number in range(3))
    used = [(step.item(), step.device.type, len(asked)) for (step,) in sent_ahead(steps, device)]
    assert used == [(0, device.type, 2), (1, device.type, 3), (2, device.type, 3)]


@pytest.mark.parametrize(("pack", "tensors"), [(translation.pack, 6), (vqa.pack, 9)])
def test_no_copy_of_a_batch_makes_the_host_wait(monkeypatch, pack, tensors):
    batch, copies = pack([[1, 2, 3], [4, 5]]), []
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking=False: copies.append(non_blocking))
    list(sent_ahead(iter([batch]), torch.device("cpu")))
    assert copies == [True] * tensors


def test_deepspeed_does_not_wait_for_the_device_to_time_a_step(cached, monkeypatch):
    started = []
    monkeypatch.setattr(
        "deepspeed.utils.timer.ThroughputTimer.start", lambda timer: started.append(timer.config.enabled)
    )
    cached("train", "train.steps=1").ok()
    assert started == [False]


@pytest.mark.parametrize(
    ("device", "cores", "workers"), [("cpu", 64, 1), ("cuda", 4, 1), ("cuda", 16, 3), ("cuda", 96, 8)]
)
def test_a_gpu_gets_its_ranks_spare_cores_to_read_with(monkeypatch, device, cores, workers):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    assert default_workers(torch.device(device)) == workers
