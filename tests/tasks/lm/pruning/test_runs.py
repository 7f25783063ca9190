"""Runs recipes that prune their student, trim its vocabulary and train it for 4 bits."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from dkd.api import UserError, round_to_q4_0
from dkd.tasks.lm.llama_cpp.architectures import Architecture
from dkd.tasks.lm.quantized import GGUF_NAME, QuantizedLmStudent
from tests.conftest import column, contents, dkd, metrics
from tests.faults.jobs import run
from tests.llama_cpp import serve
from tests.sweeps.files import load_sweep
from tests.tasks.lm.pruning.projects import PRUNED, SHORT, TINY, WORDS, new_project
from tests.tasks.lm.stock import stock_replies


@pytest.fixture
def project(tmp_path):
    return new_project(tmp_path / "project")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Returns a project with a finished run, its log, and the weights that its validation scored."""
    project = new_project(tmp_path_factory.mktemp("tiny"))
    predictor = QuantizedLmStudent.predictor

    def note_weights(student):
        project.validated = {name: weight.clone() for name, weight in student.network.model.named_parameters()}
        return predictor(student)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuantizedLmStudent, "predictor", note_weights)
        project.log = project("run", *TINY).ok().err
    return project


def test_the_export_is_a_stock_model_of_the_size_and_of_the_shape_that_was_nearest(tiny):
    student = AutoModelForCausalLM.from_pretrained(tiny.output / "model")
    teacher = AutoModelForCausalLM.from_pretrained(tiny.data / "teacher")
    assert 0.3 < student.num_parameters() / teacher.num_parameters() <= 0.4

    trials = [line for line in tiny.log.splitlines() if " neurons, " in line]
    assert len(trials) >= 2
    assert trials == sorted(trials, key=lambda line: float(line.split()[0]))
    assert f"{student.num_parameters():,} parameters" in trials[0]

    tokenizer = AutoTokenizer.from_pretrained(tiny.output / "model")
    assert student.config.vocab_size == len(tokenizer) < 300
    assert student.generation_config.eos_token_id == [student.config.eos_token_id] == [tokenizer.eos_token_id]


def test_it_is_scored_on_its_own_tokens_for_words_that_training_lacked(tiny):
    folder = tiny.output / "model"
    rows = tiny.rows("test.jsonl")
    prompts = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    predictions = json.loads((tiny.output / "predictions/test.json").read_text())
    assert [(row["reply"], row["ended"]) for row in predictions] == stock_replies(folder, prompts, 6)
    assert [row["reference"] for row in predictions] == [row["completion"] for row in rows]

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    teacher_predictions = json.loads((tiny.output / "predictions/teacher/test.json").read_text())
    label_count = 0
    for row, prompt, prediction in zip(rows, prompts, predictions, strict=True):
        prompt_ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        labels = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        loss = model(torch.tensor([prompt_ids + labels]), labels=torch.tensor([[-100] * len(prompt_ids) + labels])).loss
        assert prediction["nll"] == pytest.approx(loss.item() * len(labels), rel=1e-4)
        label_count += len(labels)

    # Its perplexity is for each of the teacher's tokens, of which there are fewer.
    assert [row["tokens"] for row in predictions] == [row["tokens"] for row in teacher_predictions]
    assert sum(row["tokens"] for row in predictions) < label_count


def test_rows_that_are_not_in_the_cache_have_the_same_perplexity(tiny):
    shutil.copy(tiny.data / "test.jsonl", tiny.data / "other.jsonl")
    scores = dkd("evaluate", tiny.output, "--split=other", "--split=test", "--out=again", "--json").json["scores"]
    assert scores["other"]["perplexity"] == pytest.approx(scores["test"]["perplexity"], rel=1e-4)


def test_a_sweep_ranks_by_a_score_that_every_trial_has(project):
    assert load_sweep(project, *SHORT, "space.train.lr=[0.1,0.2]").metric == "kl"
    assert load_sweep(project, *SHORT, "space.student.prune.vocabulary=[false,true]").metric == "perplexity"
    with pytest.raises(UserError, match="metric is kl"):
        load_sweep(project, *SHORT, "space.student.prune.vocabulary=[false,true]", "metric=kl")


def test_the_model_to_prune_may_lack_its_added_tokens_and_may_move(project, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(project.data / "teacher")
    tokenizer = AutoTokenizer.from_pretrained(project.data / "teacher")
    model.resize_token_embeddings(tokenizer.bos_token_id)  # Every chat begins with that token.
    model.save_pretrained(shutil.copytree(project.data / "teacher", tmp_path / "start"))

    keys = [*SHORT, "student.prune.size=0.5", "cache.teacher_records=0"]
    project("cache", *keys, f"student.model={tmp_path / 'start'}").ok()
    moved = (tmp_path / "start").rename(tmp_path / "moved")
    assert project.student(*keys, f"student.model={moved}").network.model.config.vocab_size == len(tokenizer)


def test_the_4_bit_file_has_the_very_weights_that_validation_scored(tiny):
    folder = tiny.output / "model"
    exported = load_file(folder / "model.safetensors")
    assert exported.keys() == tiny.validated.keys()
    architecture = Architecture.of(AutoModelForCausalLM.from_pretrained(folder).config)
    gguf_names = gguf.get_tensor_name_map(architecture.kind, architecture.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / GGUF_NAME).tensors}
    assert len(tensors) == len(exported)

    for name, weight in tiny.validated.items():
        tensor = tensors[gguf_names.get_name(name, try_suffixes=(".weight",))]
        assert tensor.tensor_type.name == ("Q4_0" if weight.ndim > 1 else "F32")
        expected = architecture.adapt(name, weight.detach().numpy())
        assert gguf.dequantize(tensor.data, tensor.tensor_type).tobytes() == expected.tobytes()
        assert torch.equal(exported[name], weight)

    dkd("export", tiny.output, "--format=gguf", "--out=again.gguf").ok()
    assert Path("again.gguf").read_bytes() == (folder / GGUF_NAME).read_bytes()


def test_llama_cpp_runs_it_with_the_same_tokens_and_nearly_the_same_probabilities(tiny):
    folder = tiny.output / "model"
    text = " ".join(WORDS[:12])
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0, -1].log_softmax(dim=0)

    with serve(folder / GGUF_NAME, "--parallel", 1) as server:
        assert server.post("/tokenize", content=text)["tokens"] == ids
        answer = server.post("/completion", prompt=ids, n_predict=1, n_probs=len(expected), grammar='root ::= "a"')
    candidates = sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda candidate: candidate["id"])
    # Beside Q4_0 weights, llama.cpp rounds the activations to 8 bits.
    assert [candidate["logprob"] for candidate in candidates] == pytest.approx(expected.tolist(), abs=0.15)


def test_a_training_pass_computes_with_the_rounded_weights_and_passes_their_gradient_on(tiny):
    samples = tiny.samples(*TINY)[:4]
    quantized = tiny.student(*TINY).train()
    plain = tiny.student(*PRUNED).train()
    for parameter in plain.parameters():
        if parameter.ndim > 1:
            parameter.data = round_to_q4_0(parameter)

    losses = []
    for student in (quantized, plain):
        terms = student(student.collator()(samples))
        losses.append(0.5 * terms["ce"] + terms["kl"])
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    for actual, expected in zip(quantized.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)


def test_the_rounding_is_that_of_the_gguf_package():
    torch.manual_seed(0)
    weight = (torch.randn(64, 96) * torch.logspace(-7, 2, 64)[:, None]).bfloat16().float()
    weight[3, :32] = 0
    weight[4, :2] = torch.tensor([1.0, -1.0])
    q4_0 = gguf.GGMLQuantizationType.Q4_0

    rounded = round_to_q4_0(weight).numpy()
    assert np.array_equal(rounded, gguf.dequantize(gguf.quantize(weight.numpy(), q4_0), q4_0))
    assert np.array_equal(rounded, gguf.dequantize(gguf.quantize(rounded, q4_0), q4_0))


def test_another_layout_trains_the_same_student_and_resumes_to_the_bit(tiny, tmp_path):
    layout = ["train.zero_stage=3", "train.accumulation=2", "train.max_gathered=0", "train.checkpoint_every=3"]
    layout += ["train.activation_checkpointing=true", "train.schedule=constant"]
    arguments = tiny.arguments(*TINY, *layout, f"output={tmp_path / 'two'}")
    run("train", arguments, ranks=2).ok()
    tiny("train", *TINY, "train.schedule=constant", f"output={tmp_path / 'one'}").ok()

    # A difference in the last digit can tip a weight onto the next level, so only the first step must be the same.
    for key in ("ce", "kl", "grad_norm"):
        assert metrics(tmp_path / "two")[0][key] == pytest.approx(metrics(tmp_path / "one")[0][key], rel=1e-4)
        assert column(tmp_path / "two", key) == pytest.approx(column(tmp_path / "one", key), rel=0.02)

    for steps in (3, 6):
        keys = ["train.schedule=constant", "train.export=last", f"train.steps={steps}"]
        tiny("train", *TINY, *keys, f"output={tmp_path / 'resumed'}").ok()
    assert contents(tmp_path / "resumed/model") == contents(tmp_path / "one/model")


def test_another_size_measures_no_importance_again(tiny, tmp_path):
    cache = shutil.copytree(tiny.cache, tmp_path / "cache")
    tiny("cache", *PRUNED, "student.prune.size=0.6", f"cache.dir={cache}").ok()
    assert [len(list(cache.glob(f"{kind}-*"))) for kind in ("importance", "vocabulary", "shape")] == [1, 1, 2]


@pytest.mark.parametrize("top_k", ["6", "null"])
def test_the_cached_targets_serve_a_trimmed_vocabulary(project, top_k):
    keys = [*SHORT, f"teacher.top_k={top_k}", "student.prune.vocabulary=true", "cache.teacher_records=0"]
    project("cache", *keys).ok()
    samples = project.samples(*keys)[:3]
    student = project.student(*keys)
    batch = student.collator()(samples)
    original = project.student(*keys, "student.prune.vocabulary=false").collator()(samples)

    tokens = AutoTokenizer.from_pretrained(project.data / "teacher").convert_ids_to_tokens
    new_tokens = student.tokenizer.convert_ids_to_tokens
    assert new_tokens(batch.rows.input_ids[0].tolist()) == tokens(original.rows.input_ids[0].tolist())
    assert new_tokens(batch.rows.labels.tolist()) == tokens(original.rows.labels.tolist())

    def mass_by_first_character(teacher, tokens_of):
        ids = teacher.ids[0].tolist() or range(teacher.probs.shape[1])
        masses = {}
        for token, prob in zip(tokens_of(ids), teacher.probs[0].tolist(), strict=True):
            masses[token[0]] = masses.get(token[0], 0) + prob
        return masses

    expected = mass_by_first_character(original.teacher, tokens)
    assert mass_by_first_character(batch.teacher, new_tokens) == pytest.approx(expected, abs=1e-6)
    assert student(batch)["kl"].isfinite()


def test_a_student_that_learns_only_text_is_pruned_too(project):
    keys = [*PRUNED, f"student.tokenizer={project.data / 'teacher'}", "loss.kl=0", "student.prune.layers=2"]
    assert "by their cross-entropy" in project("run", *keys, "train.score_before=true").ok().err
    assert AutoModelForCausalLM.from_pretrained(project.output / "model").config.num_hidden_layers == 2


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        (["student.prune.size=0.001"], "No shape of"),
        (["student.prune.heads=3"], "groups of 2"),
        (["student.prune.neurons=40", "student.quantize=q4_0"], "multiple of 32"),
        (["student.prune.neurons=32", "student.layers=[0]"], "set student.prune.layers instead"),
        (["student.prune.vocabulary=true", "loss.tail=bucket"], "choose another loss.tail"),
        (["student.quantize=q4_0", "student.lora.rank=2"], "student.lora.rank=0"),
        (["student.quantize=q4_0", "train.export_precision=bf16"], "train.export_precision=fp32"),
    ],
)
def test_what_cannot_be_had_is_refused_before_the_teacher_runs(project, keys, phrase):
    project("run", *SHORT, *keys).refused(phrase)
    assert not list(project.cache.glob("targets-*"))
