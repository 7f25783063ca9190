"""Holds the real `llama-server`, with a GGUF file of each family, to `transformers` with the export."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from dkd.tasks.lm.llama_cpp.export import export_gguf
from dkd.tasks.lm.responder import Responder
from tests.llama_cpp import serve
from tests.tasks.lm.llama_cpp.students import AWKWARD_TEXTS, TOKENIZERS, save_student

_FULL_PRECISION = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--parallel", 1]
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
_REPLY_TOKENS = 8

CASES = {
    "SmolLM2": ("llama", "smollm", {"tie_word_embeddings": True}),
    "Llama 3": ("llama-scaled", "llama-3", {}),
    "Llama 3 with no template": ("llama-scaled", "llama-3", {"as_chat": False}),
    "Llama 2": ("llama", "llama-2", {"rope_parameters": _LINEAR_ROPE}),
    "Llama 2 with a space first": ("llama", "llama-2-first", {"head_dim": 8}),
    "Llama 2 with spaces always": ("llama", "llama-2-always", {}),
    "Llama with biases": ("llama", "gpt2", {"attention_bias": True, "mlp_bias": True}),
    "Qwen 2.5": ("qwen2", "qwen", {}),
    "Qwen 3": ("qwen3", "qwen", {"head_dim": 32, "tie_word_embeddings": True}),
    "Gemma 3": ("gemma3_text", "gemma", {"query_pre_attn_scalar": 24, "final_logit_softcapping": 5.0}),
    "Gemma 3 with images": ("gemma3_text", "gemma", {"reads_images": True, "layer_types": ["full_attention"] * 3}),
}


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    """Returns a student under `transformers`, and a server that has its GGUF file."""
    family, tokenizer_name, settings = CASES[request.param]
    folder = tmp_path_factory.mktemp("student") / "model"
    tokenizer = TOKENIZERS[tokenizer_name]()
    model = save_student(folder, family, tokenizer, **settings)
    responder = Responder.load(str(folder), as_chat=None, max_new_tokens=_REPLY_TOKENS)

    with serve(export_gguf(folder, quantization="f32"), *_FULL_PRECISION) as server:
        yield SimpleNamespace(
            model=model, tokenizer=tokenizer, tokenizer_name=tokenizer_name, responder=responder, server=server
        )


def chat_of(text):
    return [{"role": "user", "content": text}]


def record_of(text):
    return {"messages": chat_of(text), "loss_start": 1, "has_text_prompt": True}


def random_texts(count):
    """Returns seeded texts that join scraps of the awkward ones."""
    rng = random.Random(0)
    source = "".join(AWKWARD_TEXTS)
    texts = []
    for _ in range(count):
        starts = [rng.randrange(len(source)) for _ in range(6)]
        texts.append("".join(source[start : start + rng.randint(1, 9)] for start in starts))
    return texts


def test_a_request_becomes_the_tokens_that_training_gave_it(served):
    for text in AWKWARD_TEXTS + random_texts(30):
        if served.tokenizer_name == "llama-2-always":  # A documented limit: llama.cpp would double such a space.
            text = text.replace("> ", ">")
        prompt = served.server.post("/apply-template", messages=chat_of(text))["prompt"]
        ids = served.server.post("/tokenize", content=prompt, add_special=True)["tokens"]
        assert ids == served.responder.encoder.prompt(record_of(text)), text


def test_the_next_tokens_have_the_same_probabilities(served):
    vocab_size = len(served.tokenizer)
    ids = served.tokenizer(" ".join(AWKWARD_TEXTS))["input_ids"][:100]  # Past the windows and the unscaled positions.
    assert len(ids) == 100
    with torch.no_grad():
        expected = served.model(torch.tensor([ids])).logits[0, -1, :vocab_size].log_softmax(dim=0)

    answer = served.server.post("/completion", prompt=ids, n_predict=1, n_probs=2 * vocab_size)
    candidates = answer["completion_probabilities"][0]["top_logprobs"]
    log_probs = [candidate["logprob"] for candidate in sorted(candidates, key=lambda candidate: candidate["id"])]
    # llama.cpp looks Gemma's GELU up in a table of 16-bit numbers.
    assert log_probs == pytest.approx(expected.tolist(), abs=0.01)


def test_a_chat_gets_the_exports_greedy_reply_by_default(served):
    texts = AWKWARD_TEXTS[:4]
    expected_replies = served.responder.reply([record_of(text) for text in texts], Counter())
    for text, expected in zip(texts, expected_replies, strict=True):
        answer = served.server.post("/v1/chat/completions", messages=chat_of(text), max_tokens=_REPLY_TOKENS)
        assert answer["choices"][0]["message"]["content"].strip() == expected


def test_a_reply_ends_at_each_stop_token_and_at_no_other(served):
    def finish_reason(token_id):
        answer = served.server.post(
            "/v1/chat/completions", messages=chat_of("Hello"), max_tokens=3, logit_bias=[[token_id, 1000]]
        )
        return answer["choices"][0]["finish_reason"]

    stop_token_ids = served.responder.encoder.stop_token_ids
    assert {finish_reason(token_id) for token_id in stop_token_ids} == {"stop"}
    assert finish_reason(served.tokenizer.convert_tokens_to_ids("a")) == "length"
    assert finish_reason(11) == "length"  # This id is llama.cpp's end token for a file that names none.
