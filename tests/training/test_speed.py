"""Checks what a run reports of its speed, and that it never waits needlessly. The benchmarks measure the speed."""

import errno
import json
import re
import time

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from speed import passes

from dkd.cache.reader import SplitReader
from dkd.config.recipe import Train
from dkd.distributed.ranks import Ranks
from dkd.runs.folder import RunFolder
from dkd.sharding.zero_config import deepspeed_config
from dkd.torch_internals import TorchDispatchMode
from dkd.training.loader import copy_on_side_stream, default_workers
from dkd.training.loop import TrainingLoop
from dkd.training.meter import small_batch_warning
from tests.conftest import column, metrics


def test_a_trace_is_written_for_each_chosen_step_and_changes_no_loss(cached, finished):
    stderr = cached("train", "train.steps=5", "train.profile_steps=2,4").ok().err
    traces = sorted((cached.output / "traces").iterdir())
    assert [path.name for path in traces] == ["step-00000002.json", "step-00000004.json"]
    assert str(traces[0]) in stderr
    names = [event["name"] for event in json.loads(traces[0].read_bytes())["traceEvents"]]
    assert names.count("aten::_fused_adamw_") == 1
    assert column(cached.output, "loss") == column(finished.output, "loss")[:5]


def test_the_share_of_the_peak_is_the_rate_over_the_devices_best(cached, monkeypatch):
    monkeypatch.setattr("dkd.training.loop.measure_peak_flops", lambda *_: 2e9)
    monkeypatch.setattr("dkd.tasks.translation.models.student.TranslationStudent.flops", lambda _, batch: 10**9)
    cached("train", "train.steps=4", "train.accumulation=3").ok()
    for row in metrics(cached.output):
        assert row["peak_share"] == pytest.approx(row["gflops"] / 2, rel=1e-2)
        assert 3 * row["tokens_per_second"] / row["gflops"] == pytest.approx(384, abs=48)  # The tokens of a step.


def test_the_wait_for_a_slow_read_is_logged(cached, monkeypatch):
    read = SplitReader.read

    def slow_read(*arguments):
        time.sleep(0.3)
        return read(*arguments)

    monkeypatch.setattr(SplitReader, "read", slow_read)
    cached("train", "train.steps=2", "train.workers=0").ok()
    first = metrics(cached.output)[0]
    seconds = 384 / first["tokens_per_second"]
    assert first["data_wait_share"] < 1
    assert first["data_wait_share"] * seconds > 0.25


def test_a_step_is_sent_only_when_it_is_asked_for():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    requests = []

    def steps():
        for index in range(3):
            requests.append(index)
            yield [torch.tensor(index)]

    received = [(step.item(), step.device.type, len(requests)) for (step,) in copy_on_side_stream(steps(), device)]
    assert received == [(index, device.type, index + 1) for index in range(3)]


def test_deepspeed_does_not_wait_for_the_device_to_time_a_step(cached, monkeypatch):
    started = []
    monkeypatch.setattr(
        "deepspeed.utils.timer.ThroughputTimer.start", lambda timer: started.append(timer.config.enabled)
    )
    cached("train", "train.steps=1").ok()
    assert started == [False]


@pytest.mark.parametrize(
    ("device", "cores", "of_the_job", "workers"),
    [
        ("cpu", 64, None, 1),
        ("cuda", 4, None, 1),
        ("cuda", 16, None, 3),
        ("cuda", 96, None, 8),
        ("cuda", 8, 32, 7),  # srun has bound the rank to its own cores.
        ("cuda", 96, 16, 3),  # Slurm binds nothing, and the job has a part of the node.
    ],
)
def test_a_gpu_gets_its_ranks_spare_cores_to_read_with(monkeypatch, device, cores, of_the_job, workers):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    if of_the_job:
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(of_the_job))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    assert default_workers(torch.device(device)) == workers


class HostReads(TorchDispatchMode):
    """Records each operation whose result would have to come back from a GPU."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        depends_on_values = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        )
        if operation is torch.ops.aten.index.Tensor:  # It always has the tag, but only a mask makes its shape dynamic.
            depends_on_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        if depends_on_values:
            self.events.append(str(operation))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (1, "bf16"), (2, "bf16")])
def test_a_step_reads_the_device_once_and_no_agreement_stands_between_two(cached, monkeypatch, stage, precision):
    """DeepSpeed is the real one. Every step is logged, and only the last is validated and saved."""
    events = []

    def record(owner, name, event):
        function = getattr(owner, name)

        def recording(*args, **kwargs):
            events.append(event)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, recording)

    record(TrainingLoop, "_seed", "step")
    record(Ranks, "max_over_ranks", "agreement")
    record(torch.Tensor, "tolist", "wait")
    record(type(get_accelerator()), "synchronize", "synchronize")
    with HostReads(events):
        layout = [f"train.zero_stage={stage}", f"train.precision={precision}", "train.accumulation=2"]
        cached("train", "train.steps=4", "decode.beam=1", *layout).ok()
    assert " ".join(events).split("step")[2:4] == [" wait ", " wait "]


def test_overlapping_is_off_where_deepspeed_would_wait_for_it():
    for stage, asked, overlaps in [(1, False, False), (2, False, False), (2, True, True), (3, False, True)]:
        train = Train(steps=1, zero_stage=stage, overlap_reduction=asked)
        config = deepspeed_config(train, "bf16", torch.nn.Linear(2, 2), torch.device("cuda"))
        assert config["zero_optimization"]["overlap_comm"] == overlaps


def test_a_line_that_cannot_be_written_stops_the_run_before_any_later_checkpoint(cached, monkeypatch):
    append = RunFolder.append_metrics

    def fail_once(folder, row, durable):
        if row["step"] == 3:
            raise OSError(errno.EIO, "Input/output error", "metrics.jsonl")
        append(folder, row, durable=durable)

    monkeypatch.setattr(RunFolder, "append_metrics", fail_once)
    cached("train", "train.checkpoint_every=2").refused("metrics.jsonl: Input/output error")
    assert (column(cached.output, "step"), RunFolder(cached.output).checkpoints.steps()) == ([1, 2], [2])


def test_a_batch_that_is_far_too_small_for_a_gpu_is_named(finished):
    steps = passes.steps_of(finished.task(), has_fixed_shapes=False, ranks=2)
    operations = max(steps.read(step).flops for step in (1, 2, 3))
    assert small_batch_warning(steps, peak_rate=operations / 0.003) is None
    warning = small_batch_warning(steps, peak_rate=operations / 0.0002)
    assert re.search(r"about (18|19|20)\d tokens at a time, which is 0.2 ms .* Raise train.batch_tokens", warning)
