"""Tests `dkd export --format gguf` as a command: its files, its refusals, and `dkd evaluate` of the result."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from dkd.api import UserError
from dkd.tasks.lm.llama_cpp.server import LlamaServer
from tests.conftest import dkd
from tests.llama_cpp import llama_program, put_llama_cpp_on_path
from tests.tasks.lm.llama_cpp.students import TOKENIZERS, save_student

_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def student():
    """Saves a Llama in the folder `student`, and returns the model."""
    return save_student(Path("student"), "llama", TOKENIZERS["smollm"]())


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def change_weight(name, value):
    weights = load_file("student/model.safetensors")
    weights[name][0, 0] = value
    save_file(weights, "student/model.safetensors", {"format": "pt"})


def refused_with_no_file(*phrases, options=()):
    dkd("export", "student", *options).refused(*phrases)
    assert [path.name for path in Path().iterdir() if "gguf" in path.name] == []


@pytest.mark.parametrize("quantization", ["f16", "bf16", "q8_0", "q4_0"])
def test_each_type_has_the_bytes_that_llama_cpps_own_quantizer_gives(student, quantization):
    full = dkd("export", "student", "--format=gguf", "--quantize=f32", "--json").json["model"]
    result = dkd("export", "student", "--format=gguf", f"--quantize={quantization.upper()}", "--json").json
    path = Path(f"student-{quantization}.gguf").resolve()
    assert result == {"model": str(path), "format": "gguf", "bytes": path.stat().st_size}

    options = ["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"] if quantization == "q4_0" else []
    command = [llama_program("llama-quantize"), *options, full, "theirs.gguf", quantization, "1"]
    subprocess.run(command, check=True, capture_output=True)
    ours = tensors_of(path)
    theirs = tensors_of("theirs.gguf")
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.tensor_type == theirs[name].tensor_type, name
        assert np.array_equal(tensor.data, theirs[name].data), name


def test_rows_that_are_not_whole_blocks_stay_in_f16():
    save_student(Path("student"), "llama", TOKENIZERS["smollm"](), intermediate_size=40)
    assert "3 matrices stay in f16" in dkd("export", "student", "--quantize=q4_0").ok().err
    tensors = tensors_of("student-q4_0.gguf")
    assert [tensors[f"blk.0.ffn_{name}.weight"].tensor_type.name for name in ("up", "down")] == ["Q4_0", "F16"]


def test_a_stock_folder_in_shards_gives_the_same_file(student):
    shutil.copytree("student", "stock", ignore=shutil.ignore_patterns("dkd.json", "*.safetensors"))
    student.save_pretrained("stock", max_shard_size="100KB")
    assert len(list(Path("stock").glob("*.safetensors"))) > 1

    dkd("export", "student").ok()
    dkd("export", "stock").refused("not an exported student")
    dkd("export", "stock", "--format=gguf").ok()
    assert Path("stock-f16.gguf").read_bytes() == Path("student-f16.gguf").read_bytes()


def test_nothing_of_the_users_is_replaced(student):
    for _ in range(2):
        dkd("export", "student", "--out=small.gguf").ok()
    before = Path("small.gguf").read_bytes()

    dkd("export", "student", "--out=small.gguf", "--quantize=q8_0").refused("would be lost")
    change_weight("lm_head.weight", 3.0)
    dkd("export", "student", "--out=small.gguf").refused("would be lost")
    dkd("export", "student", "--out=student").refused("one file")
    assert Path("small.gguf").read_bytes() == before


def test_options_of_another_task_are_refused(student):
    refused_with_no_file("give gguf", options=["--format=ctranslate2", "--out=converted"])
    refused_with_no_file("q8_0", "llama-quantize", options=["--quantize=int8"])


def test_weights_that_the_file_cannot_hold_leave_no_file(student):
    change_weight("lm_head.weight", 1e5)
    refused_with_no_file("output.weight", "--quantize bf16")
    change_weight("lm_head.weight", float("nan"))
    refused_with_no_file("output.weight is not finite", options=["--quantize=bf16"])


def test_damaged_weights_are_refused(student):
    path = Path("student/model.safetensors")
    weights = load_file(path)
    del weights["model.norm.weight"]
    save_file(weights, path)
    refused_with_no_file("lack a model.norm.weight")
    path.write_bytes(path.read_bytes()[:-100])
    refused_with_no_file("Could not load")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gpt_neox", {}, "it is a gpt_neox"),
        ("llama", {"hidden_act": "relu"}, "its activation is relu"),
        ("llama", {"rope_parameters": _ROPE | {"rope_type": "dynamic"}}, "rope_type is dynamic"),
        ("llama", {"eos_token_id": [40, 41, 42]}, "only three end tokens"),
        ("qwen2", {"rope_parameters": _ROPE | {"rope_type": "yarn", "beta_fast": 8}}, "beta_fast=8"),
        ("qwen2", {"head_dim": 8}, "not as wide"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding window"),
        ("gemma3_text", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}, "every Nth"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 3}, "needs one that does"),
    ],
)
def test_a_network_that_llama_cpp_would_run_otherwise_is_refused(family, settings, reason):
    save_student(Path("student"), family, TOKENIZERS["smollm"](), **settings)
    refused_with_no_file(reason, "convert_hf_to_gguf.py")


def _lower_the_case(backend):
    backend.normalizer = normalizers.Lowercase()


def _split_at_punctuation(backend):
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), backend.pre_tokenizer])


def _skip_the_merges(backend):
    backend.model.ignore_merges = True


def _strip_after_a_token(backend):
    backend.add_tokens([AddedToken("<turn>", rstrip=True)])


def _take_whole_words(backend):
    backend.model = models.WordLevel(backend.get_vocab(), unk_token="<|im_end|>")


def _forget_a_merge(backend):
    pipeline = json.loads(backend.to_str())
    del pipeline["model"]["merges"][0]
    backend.model = Tokenizer.from_str(json.dumps(pipeline)).model


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("smollm", _lower_the_case, "Lowercase"),
        ("smollm", _split_at_punctuation, "Punctuation"),
        ("smollm", _skip_the_merges, "splits words as none of"),
        ("smollm", _strip_after_a_token, "'<turn>' has rstrip"),
        ("smollm", _take_whole_words, "is a WordLevel"),
        ("llama-2", _lower_the_case, "Lowercase"),
        ("llama-2", _forget_a_merge, "llama.cpp would join"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused(name, change, reason):
    tokenizer = TOKENIZERS[name]()
    change(tokenizer.backend_tokenizer)
    save_student(Path("student"), "llama", tokenizer)
    refused_with_no_file(reason, "convert_hf_to_gguf.py")


def test_a_file_is_scored_on_the_data_of_its_run_with_the_exports_replies(finished, monkeypatch):
    put_llama_cpp_on_path(monkeypatch)
    children = psutil.Process().children()
    dkd("export", finished.output, "--quantize=f32", "--out=student.gguf").ok()
    outcome = dkd("evaluate", "student.gguf", "--split=test", "--out=scored", "--json")
    assert "llama.cpp f32" in json.dumps(outcome.json)

    def replies(folder):
        predictions = json.loads((folder / "predictions/test.json").read_text())
        return [(prediction["reply"], prediction["ended"]) for prediction in predictions]

    # This student writes a few replies that are not UTF-8, which the server withholds.
    expected = [("", False) if "\ufffd" in reply else (reply, ended) for reply, ended in replies(finished.output)]
    assert replies(Path("scored")) == expected
    assert any(ended for _, ended in expected)
    assert "not UTF-8" in outcome.err
    assert psutil.Process().children() == children


def test_the_server_that_dkd_starts_answers_no_one_else(student, monkeypatch):
    put_llama_cpp_on_path(monkeypatch)
    monkeypatch.setenv("LLAMA_API_KEY", "for-the-users-own-servers")
    dkd("export", "student").ok()
    with LlamaServer(Path("student-f16.gguf"), ["--threads", 1]) as server:
        assert server.post("/tokenize", content="Hello")["tokens"]
        assert server.key not in " ".join(psutil.Process(server.process.pid).cmdline())

        server.key = ""
        with pytest.raises(UserError, match="Invalid API Key"):
            server.post("/completion", prompt="Hello", n_predict=1)


def test_a_file_that_cannot_be_scored_is_refused(finished, student, monkeypatch):
    def evaluate(file):
        return dkd("evaluate", file, "--on", finished.output, "--out=scored")

    dkd("export", "student").ok()
    evaluate("student-f16.gguf").refused("other tokens")

    dkd("export", finished.output, "--out=whole.gguf").ok()
    Path("cut.gguf").write_bytes(Path("whole.gguf").read_bytes()[:-1000])
    evaluate("cut.gguf").refused("not a whole GGUF model")
    monkeypatch.setenv("PATH", "")
    evaluate("whole.gguf").refused("`llama-server` on the PATH")
