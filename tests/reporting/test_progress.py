"""The lines that progress leaves in a log file."""

import logging
import re
from types import SimpleNamespace

from dkd.reporting import progress


def test_a_log_file_gets_plain_lines_with_the_rate_and_the_time_left(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    progress.start_logging(speak=True)
    with progress.log_file(tmp_path / "log"), progress.Progress("cache", "records", total=3000, done=1000) as work:
        work.advance(500)
    first, last = (tmp_path / "log").read_text().splitlines()
    assert re.search(r"cache: 1,500/3,000 records, [\d,.]+/s, [\d.]+ s left$", first)
    assert "cache: 500 records in " in last


def test_slow_work_says_how_long_each_piece_takes(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    progress.start_logging(speak=True)
    with progress.log_file(tmp_path / "log"), progress.Progress("sweep", "trials", total=8) as work:
        clock.monotonic = lambda: 90
        work.advance()
    first, last = (tmp_path / "log").read_text().splitlines()
    assert first.endswith("sweep: 1/8 trials, 90.0 s each, 10 min left")
    assert last.endswith("sweep: 1 trial in 90 s")


def lines_of(path):
    return [line.split(" ", 2)[2] for line in path.read_text().splitlines()]


def test_only_long_work_that_is_no_part_of_other_work_says_how_long_it_took(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.delenv(progress.VERBOSE)
    progress.start_logging(speak=True)
    with progress.log_file(tmp_path / "log"), progress.Progress.expected():
        with progress.Progress("check", "shards") as quick:
            quick.advance()
        with progress.Progress("train", "steps") as outer, progress.Progress("val", "records") as inner:
            clock.monotonic = lambda: 20
            inner.advance()
            outer.advance()
    assert lines_of(tmp_path / "log") == ["train: 1 step in 20 s"]


def test_lines_come_less_often_as_work_goes_on_but_every_five_minutes(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    progress.start_logging(speak=True)
    with progress.log_file(tmp_path / "log"), progress.Progress("train", "steps") as work:
        for second in range(1, 7501):
            clock.monotonic = lambda now=second: now
            work.advance()

    *lines, summary = lines_of(tmp_path / "log")
    seconds = [int(line.split()[1].replace(",", "")) for line in lines]
    assert seconds[:2] == [30, 60] and seconds[-1] - seconds[-2] == 300
    assert summary == "train: 7,500 steps in 2 h 5 min"


def test_deepspeeds_notice_of_the_cpu_is_left_out_and_its_other_warnings_are_not():
    progress.start_logging(speak=True)
    logger = logging.getLogger("DeepSpeed")
    messages = ["Setting accelerator to CPU. If you have GPU or other accelerator", "Out of memory"]
    assert [bool(logger.filter(logging.makeLogRecord({"msg": message}))) for message in messages] == [False, True]
