"""How a predictor is timed, on a clock that only the predictor moves."""

from types import SimpleNamespace

import pytest
import torch

from dkd.training import speed

METRICS = SimpleNamespace(count_examples=len)
BATCHES = [[{}] * 4] * 5
CPU = torch.device("cpu")


class Machine:
    """A predictor whose first call is slow, and that may wait for a core as long again as it works."""

    def __init__(self, monkeypatch, seconds_per_record, is_busy=False):
        self.seconds_per_record = seconds_per_record
        self.is_busy = is_busy
        self.worked = 0.0
        self.waited = 0.0
        clock = SimpleNamespace(perf_counter=lambda: self.worked + self.waited, process_time=lambda: self.worked)
        monkeypatch.setattr(speed, "time", clock)
        monkeypatch.setattr(speed, "_seconds_waited_for_a_core", lambda: {"main": self.waited})

    def predict(self, records, counts):
        seconds = self.seconds_per_record * len(records) * (1 if self.worked else 3)
        self.worked += seconds
        self.waited += seconds if self.is_busy else 0


def test_the_warm_up_does_not_count_and_a_slow_model_stops_early(monkeypatch):
    measured = speed.measure_speed(Machine(monkeypatch, 1), BATCHES, METRICS, CPU)
    assert (measured.examples_per_second, measured.batches, measured.was_busy) == (1, 3, False)


@pytest.mark.parametrize(("threads", "examples_per_second", "was_busy"), [(1, 100, False), (2, 50, True)])
def test_waiting_for_a_core_is_taken_out_or_else_reported(monkeypatch, threads, examples_per_second, was_busy):
    with speed.using_threads(threads):
        measured = speed.measure_speed(Machine(monkeypatch, 0.01, is_busy=True), BATCHES, METRICS, CPU)
    assert (measured.examples_per_second, measured.was_busy) == (pytest.approx(examples_per_second), was_busy)
