"""What a language model's job holds in memory, and what it is told when that is too much."""

import gc
import json
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from dkd import api
from dkd.distributed.ranks import join
from dkd.tasks.lm import loading
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.token_column import TokensColumn
from dkd.training import job
from tests.conftest import column, contents, dkd, metrics
from tests.faults.jobs import run
from tests.launching import ON_CPU, ROOT, launch, lengthy

LONG = 32_768


def replace_teacher(project, **changes):
    """Replaces the project's teacher with a seeded model whose configuration has these changes."""
    config = AutoConfig.from_pretrained(project.data / "teacher", **changes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(project.data / "teacher")


def largest_memory(project, command, measure, *overrides):
    """Runs a command in a process of its own, and returns each stage's largest `peak` or `growth` in bytes."""
    script = [sys.executable, "-m", "tests.tasks.lm.peaks", command, *project.arguments(*overrides)]
    launch(script, ON_CPU | {"PYTHONPATH": str(ROOT)}).ok()
    by_stage = json.loads(Path("peaks.json").read_text())

    largest = {}
    for stage, calls in by_stage.items():
        if calls:
            largest[stage] = max(call[measure] for call in calls)
    return largest


def test_short_sequences_beside_a_long_one_take_no_more_memory(fresh):
    replace_teacher(fresh, max_position_embeddings=LONG, num_hidden_layers=1, num_key_value_heads=1)
    batches = [f"{key}={2 * LONG}" for key in ("teacher.batch_tokens", "train.batch_tokens", "train.validation_tokens")]
    keys = [*batches, f"data.max_tokens={LONG}", "data.test=[]", "student.layers=[]", "train.steps=1"]

    peaks = {}
    for name, lengths in {"alone": [LONG - 1], "shared": [9, LONG - 1, 20]}.items():
        fresh.write_rows("train.jsonl", [{"text": "a" * length} for length in lengths])
        fresh.write_rows("val.jsonl", [{"text": "b" * length} for length in lengths])
        peaks[name] = largest_memory(
            fresh, "run", "peak", *keys, f"cache.dir={name}-cache", "cache.reuse=false", f"output={name}"
        )
    assert metrics(Path("shared"))[0]["epoch"] == 1 and peaks["alone"].keys() == {"cache", "training", "validation"}
    for stage, alone in peaks["alone"].items():
        assert peaks["shared"][stage] <= 1.25 * alone < LONG**2 * 1.25, stage


@lengthy
def test_the_cache_job_does_not_grow_with_the_tokens_of_a_shard(fresh):
    replace_teacher(fresh, vocab_size=150_000, hidden_size=8, head_dim=4, num_hidden_layers=1)
    tokenizer = json.loads((fresh.data / "teacher/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"word{number}": number for number in range(len(vocabulary), 150_000)}
    (fresh.data / "teacher/tokenizer.json").write_text(json.dumps(tokenizer))
    fresh.write_rows("val.jsonl", [{"text": "b"}])

    peaks = []
    for rows in (10, 80):
        fresh.write_rows("train.jsonl", [{"text": "a" * (60 + row)} for row in range(rows)])
        keys = [
            "cache.shard_size=100",
            "student.layers=[]",
            "data.test=[]",
            f"cache.dir=cache-{rows}",
            "cache.reuse=false",
        ]
        peaks.append(largest_memory(fresh, "cache", "peak", *keys)["cache"])
    # The heap may keep a few blocks of logits, of 34 MB each. The second shard's logits take 4.8 GB in all.
    assert peaks[1] - peaks[0] <= 8 * 34e6


@pytest.mark.parametrize("limit", [60, 400])
def test_validation_is_batched_by_tokens_which_changes_no_score(trained, monkeypatch, limit):
    batches = []
    hidden_states = CausalModel.hidden_states

    def recording(network, rows, **options):
        if not options:
            batches.append((rows.token_count, int(rows.offsets.diff().count_nonzero())))
        return hidden_states(network, rows, **options)

    monkeypatch.setattr(CausalModel, "hidden_states", recording)
    scores = dkd("evaluate", trained.output, f"train.validation_tokens={limit}", "--json").json["scores"]
    assert scores["val"] == pytest.approx(json.loads((trained.output / "results.json").read_text())["scores"]["val"])
    assert all(tokens <= limit or sequences == 1 for tokens, sequences in batches)
    assert max(sequences for _, sequences in batches) > 1 or limit == 60


@pytest.mark.parametrize("layout", [["train.zero_stage=2"], ["train.zero_stage=3", "train.max_gathered=0"]])
def test_validation_can_take_the_16_bit_weights_as_it_does_on_a_gpu(cached, monkeypatch, layout):
    keys = ["train.precision=bf16", "train.steps=3", *layout]
    cached("train", *keys, "output=widened").ok()

    seen = []
    predict = LmPredictor.predict
    monkeypatch.setattr("dkd.training.loop.validation_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(
        LmPredictor, "predict", lambda *given: seen.append(given[0].network.model.dtype) or predict(*given)
    )
    cached("train", *keys).ok()
    assert seen[0] == torch.bfloat16
    assert metrics(cached.output)[-1]["val_kl"] == pytest.approx(metrics(Path("widened"))[-1]["val_kl"], rel=0.02)


def test_the_teacher_is_gone_and_the_gpus_cache_emptied_before_training_starts(fresh, monkeypatch):
    teachers, emptied = [], []
    load_teacher, train_student = loading.load_teacher, job.train_student

    def load(*arguments):
        teacher = load_teacher(*arguments)
        teacher.__dict__["cycle"] = teacher  # As the hooks of a device map make one.
        teachers.append(weakref.ref(teacher))
        if len(teachers) == 1:
            time.sleep(1.5 * join().watchdog.interval)  # So that a heartbeat looks at this frame.
        return teacher

    def train(*arguments, **options):
        assert teachers and emptied[-1] == "with no teacher"
        return train_student(*arguments, **options)

    def empty_cache():
        emptied.append("too early" if any(teacher() for teacher in teachers) else "with no teacher")

    monkeypatch.setattr("dkd.tasks.lm.target_column.load_teacher", load)
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    monkeypatch.setattr(job, "train_student", train)
    gc.disable()
    try:
        fresh("run", "train.steps=1").ok()
    finally:
        gc.enable()


def test_each_rank_tokenizes_its_share_and_the_cache_is_the_same(fresh, finished):
    column = fresh.task().teacher_spec.columns()[0]
    assert isinstance(column, TokensColumn)
    assert [sum(column.scan_share(rank, 3).sequence_counts) for rank in range(3)] == [80, 80, 80]

    fresh.write_rows("test.jsonl", fresh.rows("test.jsonl")[:2])  # One rank has no share of it.
    run("cache", fresh.arguments(), ranks=3).ok()
    assert contents(fresh.cache / column.name) == contents(finished.cache / column.name) != {}


def test_a_fault_in_another_ranks_share_is_refused_before_the_teacher_runs(fresh):
    rows = fresh.rows("train.jsonl")
    rows[7]["messages"][-1]["reasoning_content"] = "The template drops this, which only tokenizing shows."
    fresh.write_rows("train.jsonl", rows)
    run("cache", fresh.arguments(), ranks=2).refused("line 8", "reasoning_content")
    assert not list(fresh.cache.glob("targets*"))


def test_an_fp8_teacher_is_dequantized_even_on_a_gpu_and_so_needs_no_kernel_from_the_hub(fresh, monkeypatch):
    folder = fresh.data / "teacher"
    weights = load_file(folder / "model.safetensors")
    expected = {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 8).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 / 8)
        expected[name] = weights[name].float() / 8
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))

    with monkeypatch.context() as as_on_an_h100:
        as_on_an_h100.setattr(torch.cuda, "is_available", lambda: True)
        as_on_an_h100.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        model = api.load_model(AutoModelForCausalLM, folder)
    torch.testing.assert_close({name: model.get_parameter(name).data for name in expected}, expected)

    fresh("run", "train.steps=2").ok()
    assert "quantization_config" not in (fresh.output / "model/config.json").read_text()
    assert column(fresh.output, "loss")[-1] > 0


def test_an_mxfp4_teacher_is_asked_for_dequantized(fresh, monkeypatch):
    config = json.loads((fresh.data / "teacher/config.json").read_text())
    (fresh.data / "teacher/config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    asked = []
    validate = "transformers.quantizers.quantizer_mxfp4.Mxfp4HfQuantizer.validate_environment"
    monkeypatch.setattr(validate, lambda quantizer, **_: asked.append(quantizer.quantization_config.dequantize))
    api.load_model(AutoModelForCausalLM, fresh.data / "teacher")
    assert asked and all(asked)
