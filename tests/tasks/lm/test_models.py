"""Runs teachers and students of the model families that people have."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dkd import api
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.token_rows import TokenRows
from tests.conftest import metrics
from tests.tasks.lm import templates
from tests.tasks.lm.families import tiny_model

SHORT = ["train.steps=2", "data.max_examples=8", "data.max_scored=3", "data.max_tokens=128", "student.layers=[]"]
CPU = torch.device("cpu")


def save_tiny_model(project, family, name="teacher", **settings):
    """Saves a model of this family in the project's data, with the teacher's tokenizer, and returns its folder."""
    folder = project.data / name
    if not folder.exists():
        shutil.copytree(project.data / "teacher", folder)
    tiny_model(family, **settings).save_pretrained(folder)
    return folder


def assert_export_is_what_was_validated(project):
    """Checks that the exported model has the perplexity that the last validation logged."""
    scores = json.loads((project.output / "results.json").read_text())["scores"]
    assert scores["val"]["perplexity"] == pytest.approx(metrics(project.output)[-1]["val_perplexity"], rel=1e-4)


@pytest.mark.parametrize("is_packed", [True, False])
def test_with_longrope_a_sequence_has_its_own_logits_whatever_is_beside_it(is_packed):
    model = tiny_model("phi3-longrope")
    sequences = [list(range(2, 2 + length)) for length in (9, 40, 17, 18)]
    with torch.no_grad():
        alone = [model(torch.tensor([ids[:-1]])).logits[0] for ids in sequences]
        network = CausalModel(model, "phi3", CPU)
        assert network.is_packed
        if not is_packed:
            network.is_packed = False
            model.set_attn_implementation("sdpa")
        together = dict(network.logits([{"ids": ids, "spans": [[1, len(ids)]]} for ids in sequences], CPU, 1000))
    torch.testing.assert_close([together[index] for index in range(4)], alone, atol=1e-4, rtol=1e-4)


def test_with_longrope_a_generated_reply_is_that_of_its_prompt_alone(fresh):
    save_tiny_model(fresh, "phi3-longrope", original_max_position_embeddings=40)
    rows = [{"prompt": "?" * length} for length in (1, 3, 16, 60)]
    replies = []
    for number, some in enumerate([rows, rows[:1], rows[2:3]]):
        fresh.write_rows("train.jsonl", some)
        overrides = [*SHORT, "teacher.generate=8", "loss.kl=0", f"cache.dir=cache-{number}", "cache.reuse=false"]
        fresh("cache", *overrides).ok()
        replies.append([sample.record["ids"] for sample in fresh.samples(*overrides)])
    assert replies[0][::2] == replies[1] + replies[2]


def test_a_generated_reply_ends_with_the_turn_though_the_teachers_settings_lack_that_token(fresh):
    tokenizer = templates.tokenizer_for(templates.PLAIN)
    tokenizer.save_pretrained(fresh.data / "teacher")
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    model = tiny_model("phi", eos_token_id=tokenizer.eos_token_id)
    model.lm_head.bias.data[end] = 100
    model.save_pretrained(fresh.data / "teacher")

    fresh("cache", *(overrides := [*SHORT, "teacher.generate=8", "loss.kl=0"])).ok()
    assert {tuple(one.record["ids"][slice(*one.record["spans"][0])]) for one in fresh.samples(*overrides)} == {(end,)}


def test_a_teacher_that_gives_nan_writes_no_reply(fresh):
    weights = load_file(path := fresh.data / "teacher/model.safetensors")
    weights["model.embed_tokens.weight"][100:] = torch.nan
    weights["model.embed_tokens.weight"][20:30] = torch.nan
    save_file(weights, path)
    fresh("cache", *SHORT, "teacher.generate=4", "loss.kl=0").refused("are not finite")
    assert not list(fresh.cache.rglob("*.tar"))


def test_prompts_alone_train_and_are_validated_on_the_teachers_replies(fresh):
    for path in fresh.data.glob("*.jsonl"):
        path.unlink()
    fresh.write_rows("train.jsonl", [{"prompt": f"{number}+1?"} for number in range(8)])
    overrides = [*SHORT, "teacher.generate=5", "data.holdout=2", "data.test=[]", "data.corpus=null"]
    assert fresh("run", *overrides, "--json").json["scores"]["val"]["agreement"] > 0

    (fresh.data / "train.jsonl").unlink()
    fresh("train", *overrides, "output=without-the-corpus").ok()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama4_text", ["student.lora.rank=2"]),
        ("mistral3", ["student.layers=0,2"]),
        ("qwen2_5_vl", ["student.lora.rank=2", "teacher.generate=3"]),
        ("gemma4_text", ["student.lora.rank=2"]),
    ],
)
def test_a_family_trains_on_text(fresh, family, overrides):
    save_tiny_model(fresh, family)
    fresh("run", *SHORT, *overrides).ok()
    assert_export_is_what_was_validated(fresh)


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text"])
def test_layers_that_cannot_be_taken_apart_are_refused_before_the_teacher_runs(fresh, family):
    save_tiny_model(fresh, family)
    fresh("run", *SHORT, "student.layers=0,1").refused("student.layers")
    assert not list(fresh.cache.rglob("*.tar"))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_student_that_lacks_the_tokenizers_last_added_token_trains(fresh, stage):
    tokenizer = transformers.AutoTokenizer.from_pretrained(fresh.data / "teacher")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(fresh.data / "teacher")
    student = save_tiny_model(fresh, "gemma3_text", "student", vocab_size=len(tokenizer) - 1, pad_token_id=0)
    fresh("run", *SHORT, f"student.model={student}", f"train.zero_stage={stage}", "train.max_gathered=0").ok()
    assert_export_is_what_was_validated(fresh)


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes"])
def test_a_quantized_teacher_names_what_to_install_before_any_work(fresh, method):
    config = json.loads((path := fresh.data / "teacher/config.json").read_text())
    settings = {"load_in_4bit": True} if method == "bitsandbytes" else {"bits": 4, "group_size": 128}
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": method, **settings}}))
    fresh("run").refused(f"is quantized with {method}", "install")
    assert not list(fresh.cache.rglob("*.tar"))


@pytest.mark.parametrize(("family", "stage"), [("gemma3_text", 2), ("llama", 3)])
def test_lora_on_a_base_model_trains_the_rows_of_the_templates_tokens(fresh, family, stage):
    base = save_tiny_model(fresh, family, "base", eos_token_id=7)
    lora = [f"student.model={base}", "student.lora.rank=2", "train.warmup_steps=0", f"train.zero_stage={stage}"]
    fresh("run", *SHORT, *lora, "train.max_gathered=0").ok()
    assert_export_is_what_was_validated(fresh)

    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (base, fresh.output / "model"))
    for table in ("get_input_embeddings", "get_output_embeddings"):
        changed = (getattr(before, table)().weight != getattr(after, table)().weight).any(dim=1)
        assert changed.nonzero().flatten().tolist() == [0, 1]


def test_the_fused_loss_with_trained_rows_has_the_gradient_of_the_plain_one():
    model = tiny_model("llama").requires_grad_(False)
    rows = TokenRows(model, [1, 5])
    torch.nn.init.normal_(rows.of_output.changes)
    states, labels = torch.randn(7, model.config.hidden_size), torch.tensor([1, 2, 5, 5, 9, 1, 0])

    added = rows.of_output.token_ids, rows.of_output(states)
    fused = api.OutputLayer(model.lm_head)(states, labels, None, 1, 0, added_logits=added)["ce"]
    plain = torch.nn.functional.cross_entropy(model.lm_head(states), labels, reduction="sum")
    gradients = [torch.autograd.grad(loss, rows.of_output.changes)[0] for loss in (fused, plain)]
    torch.testing.assert_close((fused, gradients[0]), (plain, gradients[1]))


def test_the_output_layers_terms_may_be_weighed_otherwise_than_it_was_told():
    head = torch.nn.Linear(8, 20)
    states, labels = torch.randn(6, 8, requires_grad=True), torch.arange(6)
    log_p = torch.randn(6, 20).log_softmax(dim=1)
    terms = api.OutputLayer(head)(states, labels, api.sparsify(log_p, None, 0, 0), 1, 1)

    log_q = head(states).log_softmax(dim=1)
    plain = {"ce": -log_q[range(6), labels].sum(), "kl": (log_p.exp() * (log_p - log_q)).sum()}
    found, expected = (
        torch.autograd.grad(0.1 * one["ce"] + 3 * one["kl"], [states, head.weight]) for one in (terms, plain)
    )
    torch.testing.assert_close(found, expected)
