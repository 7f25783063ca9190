"""Checks the benchmarks' own machinery. It measures no speed."""

import json
import math
import sys
from importlib import import_module

import psutil
import pytest
import scale
from speed import ours
from speed.checks import REPORT, Report
from speed.turns import Side, take_turns

from tests.conftest import column, dkd
from tests.launching import ROOT, launch, lengthy

COUNTER = """
import sys, time
while True:
    time.sleep(0.05)
    with open("order", "a") as order:
        print(sys.argv[1], file=order)
    print(sys.argv[1], flush=True)
"""


def side(folder, name, script=COUNTER):
    """Returns a side that runs a Python script, and has finished a piece each time that it has printed its name."""
    log = folder / f"{name}.log"

    def finished_pieces():
        return [1] * log.read_text().count(f"{name}\n")

    return Side(name, [sys.executable, "-c", script, name], log, finished_pieces, pieces_a_turn=3)


def test_the_sizes_of_a_cache_count_only_its_training_shards(finished):
    recipe, *overrides = finished.arguments()
    job = ours.Job(setting=None, recipe=recipe, overrides=overrides)
    assert list(finished.cache.glob("records.*/val-*.tar"))  # This column has no training split.

    training_bytes = sum(path.stat().st_size for path in finished.cache.glob("*/train-*.tar"))
    assert job.bytes_an_example() == pytest.approx(training_bytes / len(job.reader()))
    assert 0 < sum(scale.bytes_a_sample_by_column(job).values()) <= job.bytes_an_example()


@pytest.mark.parametrize("script", sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py")))
def test_each_benchmark_can_be_imported(script):
    import_module(script)


def test_sides_run_only_in_their_turns_and_none_is_left_behind(tmp_path):
    sides, before = [side(tmp_path, "a"), side(tmp_path, "b")], psutil.Process().children()
    take_turns(sides, rounds=2)
    order = (tmp_path / "order").read_text().split()
    assert "".join(name for name, last in zip(order, [None, *order], strict=False) if name != last) == "ababa"
    assert [len(one.rates) for one in sides] == [2, 2]
    assert psutil.Process().children() == before


def test_a_side_that_fails_ends_the_benchmark_with_its_words(tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)no luck.*b ended early, with code 1"):
        take_turns([side(tmp_path, "b", "exit('no luck')")], rounds=1)


def test_a_side_that_hangs_ends_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr("speed.turns._SECONDS_TO_HANG", 0.2)
    with pytest.raises(SystemExit, match="b hung"):
        take_turns([side(tmp_path, "b", "import signal; signal.pause()")], rounds=1)


def test_a_check_that_crashes_or_hangs_costs_only_itself_and_each_is_written_as_it_ends(tmp_path):
    report, before = Report(tmp_path, tmp_path, deadline=math.inf), psutil.Process().children(recursive=True)

    def written():
        return [json.loads(line) for line in (tmp_path / REPORT).read_text().splitlines()]

    report.make("crash", lambda attempt: attempt.run(["sh", "-c", "echo no luck; kill -SEGV $$"]), 60)
    report.make("bug", lambda _: 1 / 0, 60)
    report.make("hang", lambda attempt: attempt.run(["sh", "-c", "setsid sleep 600 & wait"]), 0.5)
    report.make("sound", lambda attempt: attempt.figures.update(earlier=len(written())), 60)
    report.deadline = 0
    report.make("late", lambda _: None, 60)
    rows = written()
    assert [row["status"] for row in rows] == ["failed", "failed", "timed out", "ok", "not run"]
    assert "no luck" in rows[0]["fault"] and "ZeroDivisionError" in rows[1]["fault"] and rows[3]["earlier"] == 3
    assert psutil.Process().children(recursive=True) == before


@lengthy
def test_the_throughput_benchmark_runs_with_toy_models():
    options = ["--quick", "--tiny", "--no-peer", "--json"]
    figures = launch([sys.executable, ROOT / "benchmarks/throughput.py", *options]).json
    for name in ("translation_vs_plain", "vqa_vs_plain", "translation_bytes_an_example", "lm_a_second"):
        assert figures[name] > 0


@lengthy
def test_the_gpu_checks_run_on_a_cpu_with_toy_models(fresh):
    for name in ("test_2016_flickr", "test_2017_flickr"):
        for language in ("en", "de"):
            fresh.write(f"{name}.{language}", fresh.lines(f"test.{language}"))
    checks = ["multi30k", "precisions", "resuming", "lm-packing", "lm-cache", "vqa-zero"]  # One of each quick kind.
    options = [f"--data={fresh.data}", "--device=cpu", "--tiny", "--json", *(f"--only={name}" for name in checks)]
    report = launch([sys.executable, ROOT / "benchmarks/gpus.py", *options]).json
    assert [report[name]["status"] for name in checks] == ["ok"] * len(checks)
    assert {f"ZeRO-{stage}" for stage in (1, 2, 3)} < report["vqa-zero"].keys()


@lengthy
def test_the_papers_steps_make_no_wait_and_no_graph_break_in_few_shapes():
    by_task = launch([sys.executable, ROOT / "benchmarks/device_step.py", "--json"]).json
    assert by_task["lm"]["compiled_elementwise_mb_a_token"] <= by_task["lm"]["eager_elementwise_mb_a_token"] / 3
    for figures in by_task.values():
        assert (figures["host_waits"], figures["graph_breaks"]) == (0, 0)
        assert figures["operations"] > 1000 and figures["shapes"] <= 16


@lengthy
def test_a_live_teacher_gives_the_losses_of_its_whole_vocabulary_from_the_cache(tmp_path):
    shared = ["lm/smoke", "tracking.uri=none", "train.steps=5"]
    launch([sys.executable, ROOT / "benchmarks/live_teacher.py", *shared, "output=live"]).ok()
    dkd("run", *shared, "teacher.top_k=null", "cache.dtype=float32", "output=cached", "--ranks=1").ok()
    assert column(tmp_path / "live", "kl") == pytest.approx(column(tmp_path / "cached", "kl"), abs=1e-4)
