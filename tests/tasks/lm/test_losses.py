"""The fused output layer and the packed rows, against stock models and plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, kl_div

from dkd import api
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.rows import BatchSize, make_rows
from dkd.tasks.lm.target_format import TARGET_STORE
from dkd.tasks.lm.tokens import predicted_positions

IDS, PROBS = TARGET_STORE.array_names
CPU = torch.device("cpu")
SHAPE = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SHAPE | {"intermediate_size": 32, "num_key_value_heads": 1, "initializer_range": 0.3}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "gemma3_text": LLAMA | {"head_dim": 8, "sliding_window": 3},
    "mistral": LLAMA | {"sliding_window": 5},
    "mixtral": LLAMA | EXPERTS,
    "gpt_oss": LLAMA | EXPERTS | {"head_dim": 8, "sliding_window": 5},
    "phimoe": LLAMA | EXPERTS | {"sliding_window": 5},
    "llama4_text": LLAMA | EXPERTS | {"head_dim": 8, "attention_chunk_size": 5, "intermediate_size_mlp": 8},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"]},
    "stablelm": LLAMA,
    "phi": LLAMA,
    "gpt2": SHAPE,
    "bloom": SHAPE,
    "mamba": {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2},
}
NOT_PACKED = {"phimoe", "llama4_text", "lfm2", "stablelm", "bloom", "mamba"}
RECORDS = [
    {"ids": [3, 9, 4, 7, 7, 1, 8, 5, 2, 11, 30], "spans": [[2, 4], [8, 11]]},
    {"ids": [5, 6, 7], "spans": [[1, 3]]},
    {"ids": [12, 6, 20, 21, 4], "spans": [[3, 5]]},
    {"ids": [8, 1, 9, 9], "spans": [[1, 4]]},
]


def gradients(loss, model):
    """Returns the gradient of every parameter, with zeros for any that the loss does not use."""
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("size", [None, BatchSize(sequences=7, max_length=12, tokens=48, labels=24)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_batch_equals_its_sequences_one_by_one_in_the_stock_model(monkeypatch, family, size):
    monkeypatch.setattr("dkd.sdk.nn.varlen_attention._QUERIES_PER_BLOCK", 4)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **FAMILIES[family], **TOKENS)
    )
    network = CausalModel(copy.deepcopy(model.eval()), family, CPU)
    rows = make_rows(RECORDS, is_packed=network.is_packed, size=size)
    assert (len(rows.input_ids) > 1) == (family in NOT_PACKED)
    found = network.output(network.hidden_states(rows), rows.labels, None, ce=1, kl=0)["ce"]
    expected = 0
    for record in RECORDS:
        ids, places = torch.tensor(record["ids"]), predicted_positions(record)
        expected += cross_entropy(model(ids[None]).logits[0, places - 1], ids[places], reduction="sum")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found, network.model), gradients(expected, model), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("temperature", [1, 2])
@pytest.mark.parametrize("tail", ["whole", "sampled", "bucket", "dropped"])
def test_each_kind_of_target_gives_the_loss_and_gradient_of_its_equation(monkeypatch, tail, temperature):
    monkeypatch.setattr("dkd.sdk.targets.blockwise._CPU_LOGITS_PER_BLOCK", 30)
    torch.manual_seed(0)
    linear, states, labels = torch.nn.Linear(4, 12), torch.randn(7, 4, requires_grad=True), torch.arange(7)
    log_p = torch.randn(7, 10).log_softmax(dim=1)  # The student's output layer is padded.
    ids, probs, entropy = api.sparsify(log_p, 3, 4, seed=0)
    head, rest = probs[:, :3], probs[:, 3:].sum(dim=1)
    arrays = {IDS: ids.numpy(), PROBS: torch.cat([head, rest[:, None], entropy[:, None]], dim=1).numpy()}
    if tail == "whole":
        arrays = {IDS: np.empty((7, 0), int), PROBS: (temperature * log_p).numpy()}
    teacher, bucket = TARGET_STORE.read([arrays], tail=tail, temperature=temperature)
    found = api.OutputLayer(linear)(states, labels, teacher, 0.3, 2, temperature, bucket)

    log_q = (linear(states) / temperature).log_softmax(dim=1)
    at_head = log_q.gather(1, ids[:, :3])
    with_bucket = torch.cat([at_head, (1 - at_head.exp().sum(1, keepdim=True)).log()], dim=1)
    kl = {
        "whole": kl_div(log_q[:, :10], log_p.exp(), reduction="sum"),
        "sampled": -(probs * log_q.gather(1, ids)).sum() - entropy.sum(),
        "bucket": kl_div(with_bucket, torch.cat([head, rest[:, None]], dim=1), reduction="sum"),
        "dropped": kl_div(at_head, head / head.sum(1, keepdim=True), reduction="sum"),
    }[tail]
    expected = {"ce": cross_entropy(linear(states), labels, reduction="sum"), "kl": temperature**2 * kl}
    torch.testing.assert_close(found, expected)
    inputs = [states, *linear.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(0.3 * one["ce"] + 2 * one["kl"], inputs) for one in (found, expected))
    )


def test_with_every_logit_kept_the_loss_is_that_of_a_live_teacher(fresh):
    overrides = ["teacher.top_k=null", "cache.dtype=float32", "data.max_examples=8", "loss.temperature=2"]
    fresh("cache", *overrides).ok()
    samples, student = fresh.samples(*overrides), fresh.student(*overrides)
    teacher, expected = transformers.AutoModelForCausalLM.from_pretrained(fresh.data / "teacher"), 0
    for sample in samples:
        ids, places = torch.tensor([sample.record["ids"]]), predicted_positions(sample.record) - 1
        log_q = (student.network.model(ids).logits[0, places] / 2).log_softmax(dim=1)[:, :258]
        expected += 4 * kl_div(log_q, (teacher(ids).logits[0, places, :258] / 2).softmax(dim=1), reduction="sum")
    torch.testing.assert_close(student(student.collator()(samples))["kl"], expected, rtol=1e-5, atol=0)


def test_the_default_targets_are_unbiased_and_plain_top_k_is_not(fresh):
    def kl(*overrides):
        fresh("cache", *overrides).ok()
        student = fresh.student(*overrides)
        return student(student.collator()(fresh.samples(*overrides)))["kl"].item()

    whole = kl("teacher.top_k=null")
    assert kl() == pytest.approx(whole, rel=0.01)
    assert kl("loss.tail=dropped") != pytest.approx(whole, rel=0.2)


@pytest.mark.parametrize("tail", ["sampled", "bucket"])
def test_in_bf16_the_gradient_is_right_where_the_student_is_sure(tail):
    torch.manual_seed(0)
    logits = torch.randn(32, 64).bfloat16()
    logits[:, 0] += 14
    ids, probs, entropy = api.sparsify((0.8 * logits.float()).log_softmax(dim=1), 3, 4, seed=0)
    values = torch.cat([probs[:, :3], probs[:, 3:].sum(1, keepdim=True), entropy[:, None]], dim=1)
    teacher, tail_mass = TARGET_STORE.read([{IDS: ids.numpy(), PROBS: values.numpy()}], tail=tail)

    def gradient(dtype):
        linear = torch.nn.Linear(64, 64, bias=False, dtype=dtype)
        states = logits.to(dtype).requires_grad_()
        torch.nn.init.eye_(linear.weight)
        loss = api.OutputLayer(linear)(states, ids[:, 0], teacher, 0, 1, rest=tail_mass)["kl"]
        return torch.autograd.grad(loss, states)[0].float()

    exact = gradient(torch.float32)
    assert (gradient(torch.bfloat16) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("dtype", "lengths", "kernel"),
    [
        (torch.bfloat16, [900, *[2] * 50], "_varlen_attn"),
        (torch.float32, [500, 500], "_efficient_attention_forward"),
        (torch.float32, [900, *[2] * 50], None),  # That kernel's backward pass would allocate 51 × 900 tokens.
    ],
)
def test_a_gpu_gets_the_kernel_that_suits_the_batch(monkeypatch, dtype, lengths, kernel):
    config = transformers.LlamaConfig(**LLAMA)
    network = CausalModel(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), "llama", CPU).to("meta")
    rows = make_rows([{"ids": [3] * length, "spans": [[1, 2]]} for length in lengths], is_packed=True)
    monkeypatch.setattr(
        "dkd.sdk.nn.packed_attention._attend_with_stock_function", lambda _, query, *__: query.transpose(1, 2)
    )
    with torch.profiler.profile() as profile:
        network.hidden_states(rows.to(torch.device("meta")))
    used = {event.name.rpartition("::")[2] for event in profile.events()}
    assert used & {"_varlen_attn", "_efficient_attention_forward"} == {kernel} - {None}
