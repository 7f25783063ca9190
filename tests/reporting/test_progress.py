"""The lines that progress leaves in a log file."""

import re
from types import SimpleNamespace

from dkd.reporting import progress


def test_a_log_file_gets_plain_lines_with_the_rate_and_the_time_left(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    progress.start_logging(speak=True)
    with progress.log_file(tmp_path / "log"), progress.Progress("cache", "records", total=3000, done=1000) as work:
        work.advance(500)
    first, last = (tmp_path / "log").read_text().splitlines()
    assert re.search(r"cache: 1,500/3,000 records, [\d,.]+/s, \d:\d\d:\d\d left$", first)
    assert "cache: 500 records in 0:00:" in last


def test_slow_work_says_how_long_each_piece_takes(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    progress.start_logging(speak=True)
    with progress.log_file(tmp_path / "log"), progress.Progress("sweep", "trials", total=8) as work:
        clock.monotonic = lambda: 90
        work.advance()
    first, last = (tmp_path / "log").read_text().splitlines()
    assert first.endswith("sweep: 1/8 trials, 90.0 s each, 0:10:30 left")
    assert last.endswith("sweep: 1 trial in 0:01:30")
