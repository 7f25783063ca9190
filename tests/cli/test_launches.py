"""dkd as users start it: in processes of its own, under a launcher, and on a terminal."""

import json
import os
import pty
import socket
import sys
from contextlib import suppress

import pytest

from tests.conftest import column, metrics
from tests.launching import DKD, ON_CPU, ROOT, accelerate, finish, launch, lengthy, start


def test_help_imports_no_heavy_library():
    outcome = launch([sys.executable, "-X", "importtime", "-m", "dkd", "--help"]).ok()
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "mlflow", "pydantic"}
    assert all(command in outcome.out for command in ("run", "fetch", "cache", "train", "inspect", "translate"))


def test_the_launch_scripts_under_accelerate(fresh, finished):
    summary = launch([*accelerate(2), ROOT / "launch/cache.py", *fresh.arguments(), "--json"]).json
    assert summary["parts"]["pairs"]["splits"]["train"]["samples"] == 600
    flags = [
        "--use_deepspeed",
        "--num_processes=2",
        "--main_process_port=0",
        "--zero_stage=3",
        "--mixed_precision=bf16",
    ]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *flags]
    outcome = launch([*launcher, ROOT / "launch/distill.py", *fresh.arguments(), "--json"])
    assert (outcome.json["world_size"], outcome.json["zero_stage"], outcome.json["precision"]) == (2, 2, "fp32")
    assert "2 ranks on CPU, ZeRO-2, fp32" in outcome.err
    assert "zero_stage=3 is ignored" in outcome.err
    assert "mixed_precision=bf16 is ignored" in outcome.err
    assert column(fresh.output, "loss") == pytest.approx(column(finished.output, "loss"), abs=1e-4)


@lengthy
def test_a_launcher_that_starts_one_process_is_pointed_out(cached):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=2"]
    outcome = launch([*launcher, ROOT / "launch/distill.py", *cached.arguments("train.steps=2"), "--json"])
    assert outcome.json["world_size"] == 1
    assert "--use_deepspeed" in outcome.err


@lengthy
def test_the_multi_node_configuration_with_two_launchers(cached, finished):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        main = ["--main_process_ip=127.0.0.1", f"--main_process_port={probe.getsockname()[1]}"]
    script = [ROOT / "launch/distill.py", *cached.arguments("train.steps=5")]
    commands = ([*accelerate(2, *main, f"--machine_rank={i}", config="multi-node"), *script] for i in (0, 1))
    for node in [start(command, ON_CPU | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}) for command in commands]:
        finish(node).ok()
    assert json.loads((cached.output / "results.json").read_text())["world_size"] == 2
    assert column(cached.output, "loss") == pytest.approx(column(finished.output, "loss")[:5], abs=1e-4)
    assert not os.path.exists(".deepspeed_env")  # noqa: PTH110


def test_a_mistake_on_several_ranks_is_said_once_and_exits_2(fresh):
    outcome = launch([*DKD, "train", *fresh.arguments(), "--ranks=2"]).refused()
    assert outcome.err.count("There is no cache") == 1


@lengthy
def test_a_terminal_gets_a_bar_and_a_pipe_gets_plain_lines(cached):
    terminal, device = pty.openpty()
    job = start([*DKD, "train", *cached.arguments()], ON_CPU | {"TERM": "xterm", "COLUMNS": "100"}, stderr=device)
    os.close(device)
    shown = b""
    with os.fdopen(terminal, "rb", buffering=0) as screen, suppress(OSError):  # Reading fails once the job has gone.
        for chunk in iter(lambda: screen.read(4096), b""):
            shown += chunk
    assert finish(job).code == 0
    assert all(part in shown.decode() for part in ("━", "/60 steps", "/s, ", " s left"))
    piped = cached("train", "train.steps=62").ok().err + (cached.output / "train.log").read_text()
    assert "\x1b" not in piped and "\r" not in piped


STOCK = """
import json, shutil, sys
sys.modules["dkd"] = None
import mlflow, webdataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

pairs, outputs, export, uri, *lines = sys.argv[1:]
def first_sample(shard):
    shutil.copyfile(shard, "shard.tar")  # webdataset expands $ in a path.
    return next(iter(webdataset.WebDataset("shard.tar", shardshuffle=False).decode()))
sample = first_sample(outputs) | first_sample(pairs)
tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModelForSeq2SeqLM.from_pretrained(export)
outputs = model.generate(**tokenizer(lines, padding=True, return_tensors="pt"))
mlflow.set_tracking_uri(uri)
print(json.dumps({
    "source": sample["json"]["source"],
    "shape": sample["source_embeddings.npy"].shape,
    "tokens": len(tokenizer(sample["json"]["source"]).input_ids),
    "translations": tokenizer.batch_decode(outputs, skip_special_tokens=True),
    "text": tokenizer.decode(tokenizer("am Café „Roma“ - U-Bahn").input_ids, skip_special_tokens=True),
    "specials": sum(i < 3 for i in tokenizer("a </s> <pad>").input_ids),
    "loss": mlflow.search_runs(experiment_names=["dkd"])["metrics.loss"].item(),
}))
"""


def test_stock_libraries_open_the_shards_the_export_and_the_run(cached):
    uri = "sqlite:///store.db"
    cached("train", f"tracking.uri={uri}").ok()
    paths = [
        *(column / "train-000000.tar" for column in (cached.cache / "pairs", cached.teacher_column)),
        cached.output / "model",
        uri,
    ]
    seen = launch([sys.executable, "-c", STOCK, *paths, *cached.lines("test.en")]).json
    assert seen["source"] == cached.lines("train.en")[0]
    assert seen["shape"] == [seen["tokens"], 48]
    assert seen["translations"] == (cached.output / "predictions/test.de.txt").read_text().splitlines()
    assert (seen["text"], seen["specials"]) == ("am Café „Roma“ - U-Bahn", 2)
    assert seen["loss"] == metrics(cached.output)[-1]["loss"]


def test_results_are_utf_8_in_any_locale():
    script = "from dkd.cli import app; app.__version__ = 'M\\xe4dchen'; app.main(['--version'])"
    assert launch([sys.executable, "-c", script], {"PYTHONIOENCODING": "ascii"}).ok().out == "Mädchen\n"
