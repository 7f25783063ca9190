"""The LXMERT student: its loss terms, its frozen layers, its scores, and every shipped recipe."""

import json
from dataclasses import replace
from math import exp, log
from pathlib import Path

import pytest
import torch
import transformers
from mlflow import MlflowClient
from safetensors.torch import load_file
from speed import passes
from transformers import AutoModel

from dkd.config.files import shipped_names
from dkd.sdk.registry import load_task
from dkd.tasks.vqa import losses
from dkd.tasks.vqa.data.batch import pack_questions
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.lxmert.network import LxmertNetwork
from dkd.tasks.vqa.models.text import all_hidden_states, encode_text
from tests.conftest import column, dkd, metrics, saved_weights
from tests.tasks.vqa.projects import PLAIN
from tests.tasks.vqa.students import training_samples


def test_mse_by_head_on_a_case_written_out():
    student = torch.tensor([[[[1.0, 3], [0, 0]], [[2, 2], [5, 1]]]])  # One example, two layers, two heads.
    teacher = torch.tensor([[[[0.0, 0], [0, 2]], [[2, 6], [1, 1]]]])
    by_layer_and_head = [[(1 + 9) / 2, (0 + 4) / 2], [(0 + 16) / 2, (16 + 0) / 2]]
    assert losses.mse_by_head(student, teacher, [], []).item() == sum(map(sum, by_layer_and_head))
    assert losses.mse_by_head(student, teacher, [1], []).item() == 5 + 2
    assert losses.mse_by_head(student, teacher, [1, 2], [2]).item() == 2 + 8


def test_bce_on_a_case_written_out():
    logits = torch.tensor([[0, log(3)]])
    targets = torch.tensor([[1, 0.6]])  # Probabilities of 1/2 and 3/4.
    assert losses.bce(logits, targets).item() == pytest.approx(-log(0.5) - 0.6 * log(0.75) - 0.4 * log(0.25))


def test_the_four_terms_of_a_batch_equal_the_papers_equations_one_example_at_a_time(finished):
    overrides = ["loss.languages.de=3", "loss.cls_layers=2", "loss.cls_heads=2", "loss.object_heads=1"]
    student = finished.student(*overrides)
    samples = training_samples(finished, range(20), *overrides)
    samples = [replace(sample, chosen=(6, 1)) for sample in samples if sum(sample.lengths) == 8][:3]

    def cross_entropy(logits, targets):
        probs = (1 / (1 + exp(-logit)) for logit in logits.tolist())
        return -sum(t * log(p) + (1 - t) * log(1 - p) for p, t in zip(probs, targets, strict=True))

    expected = dict.fromkeys(["cls", "object", "pred", "nll"], 0)
    for sample in samples:
        cached = {name: torch.tensor(array).float() for name, array in sample.arrays.items()}
        for language, weight, question in (("de", 3, 2), ("en", 1, 1)):
            ids = student.tokenizer(sample.record[f"text.{language}"][question]).input_ids
            objects = student.network.encode_images(cached["features"][None], cached["boxes"][None])
            cls, scores, logits = (tensor[0].detach() for tensor in student.network(objects, pack_questions([ids])))
            gold = sample.record["questions"][question]["gold"][0]
            terms = {
                "cls": ((cls[1, 16:] - cached["cls"][question, 1, 16:]) ** 2).mean(),
                "object": sum(((scores[i, 0] - cached["scores"][question, i, 0]) ** 2).mean() for i in (0, 1)),
                "pred": cross_entropy(logits, cached["logits"][question].sigmoid().tolist()),
                "nll": cross_entropy(logits, [gold.get(answer, 0) for answer in student.answers]),
            }
            expected = {term: total + weight * float(terms[term]) for term, total in expected.items()}
    sums = student(student.collator()(samples))
    assert {term: value.item() for term, value in sums.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["Bert", "DistilBert", "XLMRoberta"])
def test_packed_questions_get_the_states_that_each_gets_alone(tmp_path, name, attention):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.5}
    AutoModel.from_config(getattr(transformers, f"{name}Config")(vocab_size=50, **sizes)).save_pretrained(tmp_path)
    stock = AutoModel.from_pretrained(tmp_path)
    lxmert = backbones.new_lxmert(transformers.LxmertConfig(vocab_size=1, hidden_size=16, num_attention_heads=2))
    network = LxmertNetwork(lxmert, backbones.load_text_encoder(str(tmp_path), num_layers=2)).eval()
    network.text_encoder.set_attn_implementation(attention)  # A GPU gets sdpa.
    questions = [torch.randint(2, 50, (length,)).tolist() for length in (3, 40, 7, 30, 22, 1, 9)]
    text = pack_questions(questions)
    assert text.input_ids.shape == (2, 64)
    torch.testing.assert_close(
        all_hidden_states(network.text_encoder, text)[-1], encode_text(network.text_encoder, text)
    )
    for states, ids in zip(text.packing.to_grid(network.encode_questions(text)), questions, strict=True):
        alone = stock(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0]
        torch.testing.assert_close(states[: len(ids)], alone, atol=1e-4, rtol=0)


def test_the_papers_freezing_and_the_teachers_object_encoder(fresh):
    overrides = [*fresh.with_stock_teacher(), "student.text_layers=6", "student.text_layers_trained=4"]
    fresh("cache", *overrides).ok()
    network = fresh.student(*overrides, "student.dropout=0.2").network
    stock = transformers.LxmertForQuestionAnswering.from_pretrained(fresh.root / "stock")
    torch.testing.assert_close(*(backbones.object_encoder(model).state_dict() for model in (network.lxmert, stock)))
    stock_weight, student_weight = (
        model.lxmert.encoder.x_layers[0].lang_inter.dense.weight for model in (stock, network.lxmert)
    )
    assert not torch.equal(stock_weight, student_weight)
    assert network.projection.weight.shape == (24, 40)

    def requires_grad(module):
        return {parameter.requires_grad for parameter in module.parameters()}

    def trains(*modules):
        return [requires_grad(module) for module in modules]

    text = network.text_encoder
    objects = network.encoder
    assert trains(text.embeddings, *text.encoder.layer) == [{False}] * 3 + [{True}] * 4
    assert trains(objects.visn_fc, *objects.r_layers) == [{False}, {False}, {True}]
    assert [layer.output.dropout.p for layer in text.encoder.layer] == [0] * 2 + [0.2] * 4


def test_every_trained_weight_gets_a_gradient(finished):
    for overrides in ([], [*PLAIN, "student.text_encoder=null", "student.text_layers_trained=null"]):
        student = finished.student(*overrides)
        samples = training_samples(finished, [0, 1], *overrides)
        sum(student(student.collator()(samples)).values()).backward()
        assert [name for name, p in student.named_parameters() if p.requires_grad and p.grad is None] == []


def test_results_and_predictions_by_language(finished):
    scores = json.loads((finished.output / "results.json").read_text())["scores"]["test"]
    by_language = scores["by_language"]
    assert {language: summary["zero_shot"] for language, summary in by_language.items()} == {
        "en": False,
        "de": False,
        "en-de": True,
    }
    assert scores["accuracy"] == pytest.approx(sum(summary["accuracy"] for summary in by_language.values()) / 3)
    assert scores["accuracy_trained"] == pytest.approx(
        (by_language["en"]["accuracy"] + by_language["de"]["accuracy"]) / 2
    )
    for language, reported in by_language.items():
        file = finished.output / f"predictions/test.{language}.json"
        assert {(*row, type(row["question_id"])) for row in json.loads(file.read_text())} == {
            ("question_id", "answer", int)
        }
        again = dkd("score", "vqa", file, finished.data / "test.en.jsonl", "--json").json
        assert again | {"zero_shot": reported["zero_shot"]} == reported


def test_an_epoch_counts_the_examples_of_the_trained_languages(cached):
    cached("train", "train.epochs=2", "train.batch_size=10").ok()
    assert column(cached.output, "epoch") == [1] * 14 + [2] * 14  # 80 in English and 60 in German.


def test_a_run_does_not_count_frozen_parameters_as_trained(cached):
    log_text = cached("train", "train.steps=1").ok().err
    weights = saved_weights(cached.output)
    moments = load_file(next(cached.output.glob("checkpoints/*/optimizer*")))
    whole = sum(map(torch.numel, weights.values()))
    trained = sum(map(torch.numel, moments.values())) // 2
    assert f"Training {trained:,} of {whole:,} parameters" in log_text


def test_evaluate_adds_a_language_and_refuses_other_features(trained):
    stored_scores = json.loads((trained.output / "results.json").read_text())["scores"]
    assert dkd("evaluate", trained.output, "--json").json["scores"] == stored_scores
    trained.write_rows("test.fr.jsonl", [{"id": 10, "question": "De quelle couleur ?"}])
    command = ["evaluate", trained.output, f"data.root={trained.data}", "--split=test"]
    by_language = dkd(*command, "data.zero_shot=fr", "--json").json["scores"]["test"]["by_language"]
    assert (by_language["de"], by_language["fr"]["questions"], by_language["fr"]["zero_shot"]) == (
        stored_scores["test"]["by_language"]["de"],
        1,
        True,
    )
    dkd(*command, trained.with_tsv()).refused("trained on a grid of seeded", "these features are bottom-up")
    dkd(*command, "data.languages=en,de,en-de", "data.zero_shot=[]").refused("was trained on en, de")


def test_evaluate_refuses_a_test_set_of_images_that_were_trained_on(trained):
    image = trained.records("train")[0]["image"]
    trained.write_rows("other.jsonl", [{"id": 7777, "image": image, "question": "Is it red?", "answer": "no"}])
    command = ["evaluate", trained.output, f"data.root={trained.data}", "data.zero_shot=[]"]
    other_test_set = ["data.test=other.jsonl", "data.test_translations=other.{language}.jsonl", "--split=test"]
    dkd(*command, *other_test_set).refused(f"The split test has the image {image}, which the student was trained on")
    assert dkd(*command, "--split=train", "--json").json["scores"]["train"]["by_language"]["en"]["questions"] == 80


def test_a_language_with_no_test_questions_is_named(fresh):
    (fresh.data / "test.de.jsonl").unlink()
    warning = f"de is left out of the test's scores and averages: there are no questions in {fresh.data}/test.de.jsonl"
    assert warning in fresh("cache", fresh.with_tsv()).ok().err
    assert warning in fresh("train", fresh.with_tsv(), "train.steps=1").ok().err
    assert warning in dkd("evaluate", fresh.output, f"data.root={fresh.data}").ok().err


def test_mlflow_takes_any_name_of_an_answer_type(fresh):
    for name in ("train.en.jsonl", "test.en.jsonl"):
        fresh.write_rows(name, [row | {"answer_type": "yes/no (closed)/"} for row in fresh.rows(name)])
    uri = f"sqlite:///{Path.cwd() / 'mlflow.db'}"
    scores = fresh("run", fresh.with_tsv(), "train.steps=2", f"tracking.uri={uri}", "--json").json["scores"]
    (run,) = MlflowClient(uri).search_runs(["1"])
    logged = run.data.metrics["final.test.by_language.de.by_answer_type.yes/no _closed__"]
    assert (run.info.status, logged) == ("FINISHED", scores["test"]["by_language"]["de"]["accuracy"])


def test_idle_micro_batches_are_named(cached):
    assert "so some are idle" in cached("train", "train.steps=1", "train.accumulation=9").ok().err
    assert "so some are idle" not in cached("train", "train.steps=2").ok().err


def test_a_test_set_without_answers_is_predicted_for_the_server(fresh):
    fresh.write_rows("test.en.jsonl", [row | {"answer": None} for row in fresh.rows("test.en.jsonl")])
    results = fresh("run", fresh.with_tsv(), "train.steps=2", "--json").json
    assert (results["scored_against_teacher"], results["verdict"]["reference"]) == (["test"], "teacher")
    assert len(json.loads((fresh.output / "predictions/test.de.json").read_text())) == 28


def test_language_weights_are_checked_and_bind_a_run(trained):
    trained("train", "loss.languages.fr=2").refused("loss.languages has fr")
    trained("train", "loss.languages.de=-1").refused("loss.languages.de is '-1'")
    trained("train", "loss.languages=2").refused("loss.languages.NAME=VALUE")
    trained("train", "loss.languages.de=2").refused("loss.languages.de was None")


@pytest.mark.parametrize("name", [name for name in shipped_names() if name.startswith("vqa/") and "smoke" not in name])
def test_every_shipped_recipe_runs_at_a_small_size(fresh, name):
    recipe = load_task(name).recipe
    scored = [*recipe.data.languages, *recipe.data.zero_shot]
    for language in scored:
        for split in ("train", "test"):
            source = fresh.rows(f"{split}.en.jsonl")
            fresh.write_rows(f"{split}.{language}.jsonl", source)
    files = [f"data.{split}={split}.en.jsonl" for split in ("train", "test")]
    files += [f"data.{split}_translations={split}.{{language}}.jsonl" for split in ("train", "test")]
    small = ["teacher.model=seeded", "teacher.tokenizer=null", "teacher.seeded.width=24", "teacher.seeded.heads=12"]
    small += ["teacher.seeded.feed_forward=8", "teacher.train.steps=2", "train.steps=2", "data.answers=null"]
    small.append("student.checkpoint=null")
    if recipe.student.text_encoder:
        small.append("student.text_encoder=seeded")
    if recipe.student.answer_embedding:
        small += ["teacher.answer_embedding=seeded", "student.answer_embedding=seeded"]
    is_of_blip = "blip" in recipe.teacher.model
    small += ["student.blip.bridge_steps=1"] if recipe.blip else ["data.extractor=seeded"]
    small += ["teacher.model=seeded-blip", "data.holdout_from=null"] if is_of_blip else [fresh.with_tsv()]
    arguments = fresh.arguments(*files, *small, "data.complete=[]")[1:]
    results = dkd("run", name, *arguments, "--ranks=1", "--json").json
    assert list(results["scores"][recipe.data.test_name]["by_language"]) == scored
    is_baseline = any(word in name for word in ("lxmert", "visualbert", "vl-bert", "no-teacher")) and not is_of_blip
    assert ("pred" in metrics(fresh.output)[0], bool(list(fresh.cache.glob("teacher-*")))) == (not is_baseline,) * 2


@pytest.mark.parametrize("stage", [2, 3])
def test_cached_text_states_give_the_losses_of_the_live_encoder_which_then_only_scores(fresh, monkeypatch, stage):
    frozen = ["student.text_layers_trained=0", "cache.dtype=float32", "train.steps=12", f"train.zero_stage={stage}"]
    fresh("run", *frozen, "output=live").ok()
    fresh("train", *frozen, "cache.text_states=true").refused("states-", "dkd cache")
    fresh("cache", *frozen, "cache.text_states=true").ok()
    calls = []

    def recording_encode_text(*args):
        calls.append(torch.is_grad_enabled())
        return encode_text(*args)

    monkeypatch.setattr("dkd.tasks.vqa.models.lxmert.network.encode_text", recording_encode_text)
    fresh("train", *frozen, "cache.text_states=true").ok()
    assert set(calls) == {False}
    assert column(fresh.output, "loss") == pytest.approx(column(Path("live"), "loss"), abs=1e-4)
    fresh("train", "cache.text_states=true").refused("text_layers_trained=0")


@pytest.mark.parametrize("overrides", [[], ["student.architecture=visualbert", "loss.cls=0", "loss.object=0"]])
def test_a_head_starts_from_the_words_of_its_answers(fresh, overrides):
    (fresh.data / "answers.json").write_text(json.dumps(["red", "left", "felt", "yes"]))
    overrides = [*overrides, "data.answers=answers.json"]
    fresh("cache", *overrides).ok()
    plain, started = (
        torch.nn.functional.normalize(fresh.student(*overrides, *more).network.answer_layer.weight.detach())
        for more in ([], ["student.answer_embedding=seeded"])
    )
    assert started[1] @ started[2] == pytest.approx(1)  # That encoder reads bytes, and these two have the same.
    assert max(plain[1] @ plain[2], started[1] @ started[0], started[1] @ started[3]) < 0.7


def test_a_sample_is_read_only_in_the_languages_of_its_chosen_examples(fresh):
    overrides = ["student.text_layers_trained=0", "cache.text_states=true", "train.examples_per_image=1"]
    fresh("cache", *overrides).ok()
    steps = passes.steps_of(fresh.task(*overrides), has_fixed_shapes=False)
    picks = steps.plan.batch(1)
    trimmed, whole = (
        steps.reader.read(picks.rows.tolist(), None, picks.groups, *unused)
        for unused in ([steps.collator.unused_columns], [])
    )
    languages = [[code for code in ("en", "de") if f"states_{code}" in sample.arrays] for sample in trimmed]
    assert languages == [["en"] if sample.chosen[0] < sample.lengths[0] else ["de"] for sample in trimmed]
    assert languages == [[code for code in ("en", "de") if f"text.{code}" in sample.record] for sample in trimmed]
    for batch in (steps.collator(trimmed), steps.read(1).micro_batches[0].batch):
        assert torch.equal(batch.states, steps.collator(whole).states)
