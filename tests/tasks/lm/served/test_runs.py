"""Whole runs with a served teacher: against the real `llama-server`, and against stand-ins for other servers."""

import json
import shutil
import socket
import sys
import threading

import numpy as np
import pytest
import torch
import transformers

from dkd.tasks.lm import sample
from dkd.tasks.lm.llama_cpp.export import export_gguf
from dkd.tasks.lm.served.teacher import ServedTeacher
from dkd.tasks.lm.tokens import predicted_positions
from tests.conftest import column, dkd
from tests.launching import ON_CPU, start
from tests.llama_cpp import serve
from tests.tasks.lm.served.projects import load_recipe
from tests.tasks.lm.served.servers import HANG_UP, MODEL, Hosted, Relay, Vllm

_LLAMA_OPTIONS = ("--alias", MODEL, "--parallel", 2, "--ctx-size", 512)
_IN_FP32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
_NO_KL = "with no KL term"


@pytest.fixture(scope="session")
def teacher(tmp_path_factory, tokenizer):
    """Returns a tiny model that has learned to end its replies, which have characters of two tokens, and its file."""
    folder = tmp_path_factory.mktemp("served")
    sample.write(folder)
    chats = []
    for number in range(10, 26):
        reply = {"role": "assistant", "content": f"é{number % 7} or à{number % 3}."}
        chats.append([{"role": "user", "content": f"{number}+{number % 7}?"}, reply])
    input_ids = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"]

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "teacher")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "teacher")
    return model.eval(), export_gguf(folder / "teacher", folder / "teacher.gguf", "f32")


def test_a_run_outlasts_a_restart_of_llama_server_and_learns_from_the_models_own_top_k(project, teacher, tokenizer):
    model, file = teacher
    prompts = project.write_prompts(30)
    options = (*_LLAMA_OPTIONS, *_IN_FP32)
    servers = [serve(file, *options)]
    restart = threading.Thread(target=lambda: servers.append(serve(file, *options, port=servers[0].port)))

    def kill_and_restart(index, call):
        if index == 12:
            servers[0].stop()
            restart.start()

    try:
        with Relay(servers[0].port) as relay:
            relay.intercept = kill_and_restart
            overrides = [f"teacher.url={relay.url}", "teacher.concurrency=3", "cache.dtype=float32"]
            log = project("cache", *overrides).ok().err
    finally:
        for server in servers:
            server.stop()
    assert "30 requests" in log
    assert "Trying again" in log
    assert sorted(relay.answered) == sorted(prompts)

    samples = project.samples(*overrides)
    assert len(samples) >= 20
    for stored in samples:
        positions = np.array(predicted_positions(stored.record))
        with torch.no_grad():
            logits = model(torch.tensor([stored.record["ids"]])).logits[0, positions - 1, : len(tokenizer)]
        probs = logits.softmax(dim=1).numpy()
        labels = np.array(stored.record["ids"])[positions]
        assert labels.tolist() == probs.argmax(axis=1).tolist()

        # llama.cpp lists no token that begins a character without ending it.
        has_targets = stored.arrays["target_probs"].any(axis=1)
        assert has_targets.tolist() == [token != "Ã" for token in tokenizer.convert_ids_to_tokens(labels)]
        top_probs = np.take_along_axis(probs, stored.arrays["target_ids"].astype(int), axis=1)[has_targets]
        expected = np.column_stack([top_probs, 1 - top_probs.sum(axis=1)])
        np.testing.assert_allclose(stored.arrays["target_probs"][has_targets, :-1], expected, atol=5e-3)

    project("run", *overrides).ok()  # The server is gone.
    assert all(kl > 0 for kl in column(project.output, "kl"))
    rows = json.loads((project.output / "results.json").read_text())["verdict"]["rows"]
    assert [(row["name"], row["examples"]) for row in rows if row["role"] == "teacher"] == [(MODEL, 4)]


def test_a_job_that_is_killed_on_two_ranks_resumes_on_one_and_asks_for_no_finished_reply_again(project, teacher):
    prompts = project.write_prompts(70)
    rows = project.lines("train.jsonl")
    project.write("train.jsonl", [*rows[:40], *rows[:3], *rows[40:]])  # Both ranks have the first three prompts.
    are_all_held = threading.Event()
    is_killed = threading.Event()

    def hold_after_20(index, call):
        if index == 23:
            are_all_held.set()
        if 20 <= index <= 23:
            is_killed.wait()
            return HANG_UP

    with serve(teacher[1], *_LLAMA_OPTIONS) as server, Relay(server.port) as relay:
        relay.intercept = hold_after_20
        overrides = [f"teacher.url={relay.url}", "teacher.concurrency=4"]
        ranks = start_two_ranks("cache", *project.arguments(*overrides))
        try:
            while not are_all_held.wait(0.1):
                for rank in ranks:
                    assert rank.poll() is None, rank.communicate()[1]
        finally:
            for rank in ranks:
                rank.kill()
                rank.communicate()
            is_killed.set()

        assert len(relay.answered) == 20  # Neither rank has finished a shard.
        assert "50 requests" in project("cache", *overrides).ok().err
    assert sorted(relay.answered) == sorted(prompts)
    assert len(relay.chats) == len(prompts) + 4


def start_two_ranks(*arguments):
    """Starts a command's ranks with no launcher, so that both can be killed at once."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = ON_CPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [
        start([sys.executable, "-m", "dkd", *arguments], shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]


def test_llama_cpps_files_of_one_name_and_size_are_told_apart_by_their_paths(teacher, tmp_path):
    def identity(file):
        with serve(file, *_LLAMA_OPTIONS) as server:
            return ServedTeacher(load_recipe(f"teacher.url={server.url}"), is_training=True).sources(required=True)

    _, file = teacher
    assert identity(shutil.copy(file, tmp_path)) != identity(file)


def test_a_job_that_gives_up_keeps_its_replies_and_writes_the_key_nowhere(project, monkeypatch):
    key = "sk-0f3a9-secret"
    monkeypatch.setenv("TEACHER_API_KEY", key)
    prompts = project.write_prompts(20)
    with Hosted() as server:
        overrides = [f"teacher.url={server.url}", "teacher.key_variable=TEACHER_API_KEY", "teacher.patience=1"]
        submitted = dkd("submit", *project.arguments(*overrides), "--dry-run").ok()
        server.intercept = lambda index, call: HANG_UP if index >= 9 else None
        failed = project("run", *overrides)
        assert failed.code == 1
        assert "teacher.patience" in failed.err

        # The server fails once more while it answers the scored rows, which costs the run only a row of its table.
        server.intercept = lambda index, call: HANG_UP if call.body["messages"][-1]["content"] == prompts[-1] else None
        resumed = project("cache", *overrides).ok()
        assert "11 requests" in resumed.err
        assert _NO_KL in resumed.err

        server.intercept = lambda index, call: None
        finished = project("run", *overrides, f"tracking.uri=sqlite:///{project.root}/mlflow.db").ok()
    assert sorted(server.answered) == sorted(prompts)

    assert list(project.root.rglob("*.sbatch"))
    assert b"TEACHER_API_KEY" in (project.root / "mlflow.db").read_bytes()
    assert key not in submitted.out + submitted.err + failed.err + resumed.err + finished.err + finished.out
    assert not [path for path in project.root.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_a_student_with_other_ids_gets_the_text_and_no_targets_with_the_server_gone(project, tokenizer):
    project.write_prompts(8)
    project.write_rows("train.jsonl", [{"prompt": "1+1?", "completion": "Two."}, *project.rows("train.jsonl")])
    with Vllm(tokenizer) as server:
        url = f"teacher.url={server.url}"
        assert _NO_KL not in project("cache", url).ok().err
    assert [stored.arrays["target_probs"].any(axis=1).mean() for stored in project.samples(url)] == [0] + [1] * 8

    # The two vocabularies agree on every token of the replies, and not on their alternatives.
    path = project.data / "teacher/tokenizer.json"
    content = json.loads(path.read_text())
    vocab = content["model"]["vocab"]
    vocab.update(q=vocab["z"], z=vocab["q"])
    path.write_text(json.dumps(content))

    assert "another tokenizer than the student" in project("cache", url).ok().err
    (version,) = project.cache.glob("version-*")
    samples = project.samples(url, f"cache.dir={version}")
    assert len(samples) == 9
    assert not any(stored.arrays["target_probs"].any() for stored in samples)
    project("cache", url, "loss.ce=0", "data.max_tokens=99").refused("loss.ce is 0")


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("loss.tail=sampled", "loss.tail=bucket"),
        ("loss.temperature=2", "loss.temperature=1"),
        ("teacher.top_k=null", "teacher.top_k"),
        ("teacher.replies.max_tokens=0", "teacher.replies.max_tokens"),
        ("teacher.url=localhost:8000", "such as http://"),
    ],
)
def test_what_a_server_cannot_give_is_refused_before_any_request(project, override, phrase):
    with Hosted() as server:
        project("run", f"teacher.url={server.url}", override).refused(phrase)
    assert not server.calls
