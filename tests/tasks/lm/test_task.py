"""The `lm` task takes a teacher and chats all the way to an export, its scores and their review."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

from dkd.config.files import shipped_names
from tests.conftest import column, contents, dkd, metrics, saved_weights
from tests.faults.jobs import run

SHORT = ["train.steps=4", "data.max_examples=30"]


def results(run):
    return json.loads((run / "results.json").read_text())


def stock_scores(student_folder, teacher_folder, chats):
    """Computes a student's scores with stock models alone, one chat at a time."""
    vocab_size = 258  # The output layers are padded beyond the tokenizer.
    tokenizer = AutoTokenizer.from_pretrained(student_folder)
    student = AutoModelForCausalLM.from_pretrained(student_folder)
    teacher = AutoModelForCausalLM.from_pretrained(teacher_folder)

    nlls = []
    kls = []
    agreements = []
    for chat in chats:
        input_ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"])
        student_log_probs = student(input_ids[None]).logits[0].log_softmax(1)  # [tokens, outputs]
        teacher_log_probs = teacher(input_ids[None]).logits[0, :, :vocab_size].log_softmax(1)  # [tokens, vocab_size]

        for turn in range(1, len(chat), 2):
            start = len(tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"])
            # Each character of the reply is one token, and the end of the turn is predicted too.
            for position in range(start - 1, start + len(chat[turn]["content"])):
                log_q = student_log_probs[position]
                log_p = teacher_log_probs[position]
                nlls.append(-log_q[input_ids[position + 1]].item())
                kls.append((log_p.exp() * (log_p - log_q[:vocab_size])).sum().item())
                agreements.append(float(log_q.argmax() == log_p.argmax()))

    nll, kl, agreement = torch.tensor([nlls, kls, agreements]).mean(dim=1).tolist()
    return {"perplexity": math.exp(nll), "kl": kl, "agreement": 100 * agreement}


def test_the_scores_are_those_of_the_stock_export_and_the_export_chats(finished):
    chats = [row["messages"] for row in finished.rows("test.jsonl")]
    export = finished.output / "model"
    expected = stock_scores(export, finished.data / "teacher", chats)
    scores = results(finished.output)["scores"]["test"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=2e-3)
    assert column(finished.output, "loss")[-1] < column(finished.output, "loss")[0] * 0.8
    (reply,) = pipeline("text-generation", str(export))(chats[0][:1], max_new_tokens=4)
    assert reply["generated_text"][-1]["role"] == "assistant"
    assert AutoModelForCausalLM.from_pretrained(export).config.num_hidden_layers == 2


def test_runs_are_compared_analyzed_and_scored_again(trained):
    alone = trained.root / "alone"
    trained("train", "loss.kl=0", f"output={alone}").ok()
    assert results(trained.output)["scores"]["test"]["kl"] < results(alone)["scores"]["test"]["kl"]
    assert "perplexity" in dkd("compare", alone, trained.output).ok().out
    assert (
        "The highest perplexities" in Path(dkd("analyze", trained.output, alone, "--json").json["report"]).read_text()
    )
    scores = results(trained.output)["scores"]
    assert dkd("evaluate", trained.output, "--json").json["scores"] == scores
    shutil.copy(trained.data / "test.jsonl", trained.data / "other.jsonl")
    again = dkd("evaluate", trained.output, f"data.root={trained.data}", "data.test=other", "--json").json["scores"][
        "other"
    ]
    without_teacher = ("perplexity", "exact_match", "chrf", "ended")
    assert again == pytest.approx({name: scores["test"][name] for name in without_teacher})


def test_another_student_loss_or_test_set_does_not_run_the_teacher_on_the_training_split(cached):
    def of_training():
        return {path: path.stat().st_mtime_ns for path in cached.cache.glob("*.train/*.tar")}

    before = of_training()
    cached.write_rows("test.jsonl", cached.rows("test.jsonl")[:5])
    cached("run", "train.steps=1", "student.layers=1", "loss.tail=bucket").ok()
    assert of_training() == before != {}


@pytest.mark.parametrize("stage", [0, 3])
def test_lora_trains_adapters_alone_and_exports_them_merged(fresh, stage):
    layout = [f"train.zero_stage={stage}", "train.activation_checkpointing=true", "train.max_gathered=0"]
    fresh("run", *SHORT, "student.lora.rank=2", "train.warmup_steps=0", "score.max_new_tokens=3", *layout).ok()
    assert sum(path.stat().st_size for path in fresh.output.glob("checkpoints/step-*/weights*")) < 20_000
    for name in ("perplexity", "chrf"):
        validated = metrics(fresh.output)[-1][f"val_{name}"]
        assert results(fresh.output)["scores"]["val"][name] == pytest.approx(validated, rel=1e-4)
    model, report = AutoModelForCausalLM.from_pretrained(fresh.output / "model", output_loading_info=True)
    assert not any(report.values())
    frozen = saved_weights(fresh.output)["network.model.model.layers.0.mlp.up_proj.base_layer.weight"]
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, frozen)


def test_a_new_student_whose_output_layer_has_another_padding(fresh):
    config = {"model_type": "gpt2", "vocab_size": 320, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 2048}
    (fresh.root / "new.json").write_text(json.dumps(config))
    fresh("run", *SHORT, "student.layers=[]", f"student.config={fresh.root / 'new.json'}").ok()
    export = AutoModelForCausalLM.from_pretrained(fresh.output / "model")
    assert (export.config.vocab_size, export.generation_config.eos_token_id) == (320, [1])


def student_of_another_family(project, family, **settings):
    """Saves a tiny model of this family with the teacher's tokenizer, and returns the override that trains it."""
    shape = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "head_dim": 8}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 8, "num_experts_per_tok": 1}
    folder = shutil.copytree(project.data / "teacher", project.root / family)
    config = AutoConfig.for_model(family, eos_token_id=7, pad_token_id=0, **shape, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.5}')
    return f"student.model={folder}"


def test_a_base_mixture_of_experts_with_lora_exports_and_ends_its_replies(fresh):
    fresh("run", *SHORT, student_of_another_family(fresh, "qwen3_moe", num_experts=2), "student.lora.rank=2").ok()
    assert AutoModelForCausalLM.from_pretrained(fresh.output / "model").generation_config.eos_token_id == [7, 1]


def test_layers_that_would_not_load_again_are_refused(fresh):
    student = student_of_another_family(fresh, "glm4_moe", n_routed_experts=2, first_k_dense_replace=2)
    assert "a layer's kind follows" in dkd("doctor", *fresh.arguments(student)).out
    fresh("run", *SHORT, student).refused("a layer's kind follows")


def test_another_tokenizer_is_refused_by_its_first_difference_before_the_teacher_runs(fresh):
    student = shutil.copytree(fresh.data / "teacher", fresh.root / "other")
    tokenizer = json.loads((student / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update(a=vocabulary["b"], b=vocabulary["a"])
    (student / "tokenizer.json").write_text(json.dumps(tokenizer))
    for command in ("run", "cache"):
        fresh(command, f"student.model={student}").refused(f"token {vocabulary['b']} is 'b', and the teacher's is 'a'")
    assert not list(fresh.cache.glob("targets*"))


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["loss.temperature=2"], "cannot serve loss.temperature=2"),
        (["teacher.tail_samples=0"], "needs teacher.tail_samples"),
        (["student.layers=0,3"], "are 0 to 2"),
        (["data.max_tokens=5000"], "reads 2048"),
        (["data.max_tokens=5"], "begins within data.max_tokens"),
    ],
)
def test_what_cannot_work_is_refused_before_the_teacher_runs(fresh, overrides, phrase):
    fresh("run", *overrides).refused(phrase)
    assert not list(fresh.cache.glob("targets*"))


def test_a_term_whose_targets_the_cache_lacks_is_refused_before_step_1(fresh):
    fresh("cache", "loss.kl=0").ok()
    fresh("train").refused("dkd cache")


def test_a_teacher_with_no_tokenizer_is_refused(fresh):
    (fresh.data / "teacher/tokenizer.json").unlink()
    fresh("run").refused("lacks its tokenizer")


def test_the_teacher_can_write_the_replies(fresh):
    prompts = ["1+1?", "How much is 20+30?", "7?"]
    fresh.write_rows("train.jsonl", [{"prompt": prompt} for prompt in prompts])
    stderr = fresh("run", "teacher.generate=6", "train.steps=1").ok().err
    teacher = pipeline("text-generation", str(fresh.data / "teacher"))
    for prompt, sample in zip(prompts, fresh.samples("teacher.generate=6"), strict=True):
        (stock,) = teacher([{"role": "user", "content": prompt}], max_new_tokens=6, do_sample=False)
        ((start, end),) = sample.record["spans"]
        reply = teacher.tokenizer.decode(sample.record["ids"][start:end], skip_special_tokens=True)
        assert (reply, end - start) == (stock["generated_text"][-1]["content"], 6)
    assert "replies cut before their end: 3" in stderr


def test_the_teacher_can_be_read_from_a_disk(cached, tmp_path):
    cached(
        "cache",
        "cache.device_map=auto",
        "cache.max_host_memory=0",
        f"cache.dir={tmp_path / 'streamed'}",
        "cache.reuse=false",
    ).ok()
    assert contents(tmp_path / "streamed") == contents(cached.cache)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ["train.zero_stage=0", "train.workers=2"]),
        (1, ["train.zero_stage=3"]),
        (3, ["train.zero_stage=0"]),
        (
            3,
            [
                "train.zero_stage=3",
                "train.accumulation=2",
                "train.max_gathered=0",
                "train.activation_checkpointing=true",
            ],
        ),
    ],
)
def test_the_layout_changes_no_loss_and_no_score(cached, finished, ranks, layout):
    """Some batches have fewer examples than there are micro-batches, and one rank has nothing to score."""
    run("train", cached.arguments(*layout, "train.steps=30"), ranks).ok()
    for key in ("ce", "kl", "grad_norm", "lr"):
        assert column(cached.output, key) == pytest.approx(column(finished.output, key)[:30], abs=1e-4, rel=1e-4)
    rows = [metrics(run)[29] for run in (cached.output, finished.output)]
    for key in ("val_perplexity", "val_chrf", "val_ended"):
        assert rows[0][key] == pytest.approx(rows[1][key], rel=1e-4)
    samples = [(run / "samples/step-00000030.txt").read_text() for run in (cached.output, finished.output)]
    assert samples[0] == samples[1] and "reply: " in samples[0]


@pytest.mark.parametrize("name", [name for name in shipped_names("lm") if "smoke" not in name and "snips" not in name])
def test_each_shipped_recipe_runs_at_a_small_size(fresh, name):
    """The recipes for SNIPS need its files, and are in test_snips.py."""
    small = [
        "student.model=null",
        "student.layers=0",
        "data.max_tokens=256",
        "train.batch_tokens=512",
        "data.holdout=4",
        "score.max_new_tokens=4",
    ]
    dkd("run", name, *fresh.arguments(*SHORT, *small)[1:], "--ranks=1").ok()
    assert results(fresh.output)["scores"]["val"]["kl"] > 0


def test_the_teacher_can_be_divided_between_memory_and_a_disk(cached, tmp_path):
    limits = ["cache.device_map=auto", "cache.max_host_memory=130KB"]
    stderr = cached("cache", *limits, f"cache.dir={tmp_path / 'divided'}", "cache.reuse=false").ok().err
    assert "The teacher's weights are on: cpu, disk." in stderr
    assert contents(tmp_path / "divided") == contents(cached.cache)


def test_a_model_that_cannot_be_packed_is_not_padded_beyond_its_positions(fresh):
    config = {"model_type": "mpt", "vocab_size": 264, "d_model": 16, "n_layers": 1, "n_heads": 2, "max_seq_len": 40}
    (fresh.root / "new.json").write_text(json.dumps(config))
    new = ["student.layers=[]", f"student.config={fresh.root / 'new.json'}"]
    stderr = fresh("run", *SHORT, *new, "data.max_tokens=41", "train.fixed_shapes=true").ok().err
    assert "cannot be packed" in stderr and "fixed shapes" not in results(fresh.output)["layout"]
