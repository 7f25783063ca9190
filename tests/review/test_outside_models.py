"""`dkd evaluate` and `dkd compare` on a hub model, a folder and a CTranslate2 export, which are all translators."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import ctranslate2
import pytest
from huggingface_hub import constants
from sacrebleu import corpus_bleu
from tokenizers import Tokenizer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from dkd.sdk.models import hub
from dkd.sdk.models.origins import note_origin
from dkd.training import rescoring
from tests.conftest import contents, dkd

HUB_NAME = "lab/translator"


@pytest.fixture(autouse=True)
def _own_hub_cache(tmp_path, monkeypatch):
    """Gives the test an empty hub cache. The hub itself is out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def put_in_hub_cache(export):
    """Makes a copy of an export the downloaded hub model `HUB_NAME`, and returns its folder."""
    repository = Path(constants.HF_HUB_CACHE, f"models--{HUB_NAME.replace('/', '--')}")
    commit = "0" * 40
    snapshot = shutil.copytree(export, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return snapshot


@pytest.fixture
def run(finished):
    """Returns a copy of the finished run, which still reads that run's corpus and cache."""
    return shutil.copytree(finished.output, Path("a"))


@pytest.fixture
def folder(finished):
    """Returns a copy of the finished run's export, with no run around it."""
    return shutil.copytree(finished.output / "model", Path("shipped"))


@pytest.fixture
def scored_models(monkeypatch):
    """Returns a list that gains a model's name whenever the model is run."""
    names = []
    score_model = rescoring.score_model

    def recording_score_model(task, model, *arguments):
        names.append(Path(model).name)
        return score_model(task, model, *arguments)

    monkeypatch.setattr(rescoring, "score_model", recording_score_model)
    return names


def stock_translations(folder, lines):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    inputs = tokenizer(lines, return_tensors="pt", padding=True)
    return tokenizer.batch_decode(model.generate(**inputs, num_beams=2), skip_special_tokens=True)


def ctranslate2_translations(folder, lines):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    description = json.loads((folder / "dkd.json").read_text())
    results = ctranslate2.Translator(str(folder), intra_threads=1).translate_batch(
        [tokenizer.encode(line).tokens for line in lines],
        [["<2de>"]] * len(lines),
        beam_size=2,
        length_penalty=description["length_penalty"],
        max_decoding_length=description["max_tokens"] - 1,
    )
    return [tokenizer.decode([tokenizer.token_to_id(token) for token in result.hypotheses[0]]) for result in results]


def test_a_hub_model_and_an_int8_export_have_their_stock_scores_and_are_run_once(finished, run, scored_models):
    snapshot = put_in_hub_cache(run / "model")
    dkd("export", run, "--quantize=int8", "--out=converted").ok()
    int8 = Path("converted").rename("my-int8")
    models_before = [contents(snapshot), contents(int8)]

    evaluated = dkd("evaluate", int8, "--split=test", "--json").json
    assert evaluated["run"] == str(run.resolve())
    assert evaluated["verdict"]["subject"] == "model"
    systems = dkd("compare", run, int8, HUB_NAME, "--json").json["systems"]
    assert [(system["name"], system["kind"]) for system in systems] == [
        ("a", "run"),
        ("my-int8", "model"),
        (HUB_NAME, "model"),
    ]

    sources = finished.lines("test.en")
    references = [finished.lines("test.de")]
    _, int8_bleu, hub_bleu = (system["scores"]["test"]["bleu"] for system in systems)
    assert hub_bleu["mean"] == pytest.approx(corpus_bleu(stock_translations(snapshot, sources), references).score)
    assert int8_bleu["mean"] == pytest.approx(corpus_bleu(ctranslate2_translations(int8, sources), references).score)
    assert int8_bleu["mean"] == pytest.approx(evaluated["scores"]["test"]["bleu"])
    assert min(hub_bleu["mean"], int8_bleu["mean"]) > 1
    assert int8_bleu["low"] <= int8_bleu["difference"] <= int8_bleu["high"]

    _, int8_costs, hub_costs = (system["costs"] for system in systems)
    assert hub_costs["parameters"] == AutoModelForSeq2SeqLM.from_pretrained(snapshot).num_parameters()
    assert hub_costs["bytes"] == (snapshot / "model.safetensors").stat().st_size
    assert int8_costs["bytes"] == (int8 / "model.bin").stat().st_size
    assert hub_costs["runtime"].startswith("PyTorch fp32") and int8_costs["runtime"].startswith("CTranslate2 int8")
    assert min(hub_costs["examples_per_second"], int8_costs["examples_per_second"]) > 0

    # With no run among the systems, the export's own run has the data.
    rows = list(csv.DictReader(io.StringIO(dkd("compare", HUB_NAME, int8, "--format=csv").ok().out)))
    assert (rows[-1]["run"], rows[-1]["runtime"]) == ("my-int8", int8_costs["runtime"])
    assert int8_costs["runtime"] in dkd("compare", run, int8).ok().out
    assert scored_models == ["my-int8", "translator"]
    assert [contents(snapshot), contents(int8)] == models_before


def test_stored_predictions_are_not_taken_for_another_model_beam_or_split(run, folder, scored_models):
    def bleu(*arguments):
        (*_, system) = dkd("compare", run, folder, *arguments, "--json").json["systems"]
        return next(iter(system["scores"].values()))["bleu"]["mean"]

    first_bleu = bleu()
    dkd("evaluate", folder, "decode.beam=1", "--on", run, "--split=test").ok()
    assert bleu() == first_bleu
    assert len(scored_models) == 2

    bleu("--split=val")
    with (folder / "config.json").open("a") as file:
        file.write("\n")
    bleu()
    assert len(scored_models) == 4


def test_models_with_one_name_keep_their_own_predictions(finished, run):
    for parent in ("x", "y"):
        shutil.copytree(finished.output / "model", f"{parent}/same")
    systems = dkd("compare", run, "x/same", "y/same", "--json").json["systems"]
    assert [system["name"] for system in systems] == ["a", "x/same", "y/same"]
    assert systems[1]["runs"] != systems[2]["runs"]


def test_a_recipe_supplies_the_data_where_there_is_no_run(fresh, finished, folder, scored_models):
    recipe, *overrides = fresh.arguments()
    expected = json.loads((finished.output / "results.json").read_text())["scores"]["test"]
    results = dkd("evaluate", folder, *overrides, "--on", recipe, "--split=test", "--json").json
    assert results["scores"] == {"test": expected}
    assert [path.name for path in fresh.output.iterdir()] == ["evaluation"]

    def bleu():
        (system,) = dkd("compare", folder, *overrides, "--on", recipe, "--json").json["systems"]
        return system["scores"]["test"]["bleu"]["mean"]

    assert bleu() == pytest.approx(expected["bleu"])
    assert len(scored_models) == 1
    fresh.write("test.de", fresh.lines("test.de")[::-1])
    assert bleu() < expected["bleu"]


def test_a_model_is_compared_on_the_runs_own_split_after_the_corpus_has_changed(cached, folder):
    cached("train", "train.steps=2").ok()
    cached.write("test.de", cached.lines("test.de")[::-1])
    dkd("compare", cached.output, folder).ok()

    shutil.rmtree(cached.cache)
    dkd("compare", cached.output, folder).refused("different data")
    for language in ("en", "de"):
        cached.write(f"test.{language}", cached.lines(f"test.{language}")[:4])
    dkd("compare", cached.output, folder).refused("test has 4 records now", "data.root")


def test_a_runs_export_and_an_evaluation_are_compared_without_running_a_model(run, scored_models):
    greedy = dkd("evaluate", run / "model", "decode.beam=1", "--split=val", "--out=greedy", "--json").json
    systems = dkd("compare", "greedy", run / "model", "--json").json["systems"]
    assert [system["name"] for system in systems] == ["greedy", "a"]
    assert systems[0]["scores"]["val"]["bleu"]["mean"] == pytest.approx(greedy["scores"]["val"]["bleu"])
    assert len(scored_models) == 1
    dkd("compare", run, "greedy").refused("greedy was not scored on test")


def test_a_folder_of_predictions_is_no_model_for_having_a_config(run, scored_models):
    shutil.copytree(run / "predictions", "theirs")
    Path("theirs/config.json").write_text("{}")
    assert dkd("compare", run, "theirs", "--json").json["systems"][1]["kind"] == "predictions"
    assert scored_models == []


def test_a_run_that_cannot_be_written_gets_no_files(run, folder, scored_models, monkeypatch):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).resolve() != run.resolve() and access(path, mode))
    before = contents(run)
    for _ in range(2):
        dkd("compare", run, folder).ok()
    assert contents(run) == before
    assert len(scored_models) == 1


def test_a_conversion_warns_of_what_its_run_was_trained_on_and_forgets_a_run_that_trained_again(fresh, run, folder):
    note_origin(folder, run / "model")
    for language in ("en", "de"):
        fresh.write(f"news.{language}", fresh.lines(f"train.{language}")[:3])
    assert "scores flatter it" in dkd("evaluate", folder, f"data.root={fresh.data}", "--split=news").ok().err

    (run / "model/model.safetensors").write_bytes(b"other weights")
    dkd("evaluate", folder).refused("no run that it came from", "--on RUN")


def test_the_hub_is_contacted_only_with_fetch_and_never_for_a_mistyped_path(finished, run, scored_models, monkeypatch):
    fetched = []

    def fetch(name, *, tokenizer):
        fetched.append(name)
        put_in_hub_cache(finished.output / "model")

    monkeypatch.setattr(hub, "fetch", fetch)
    for command in (["compare", run], ["evaluate", "--on", run, "--split=test"]):
        dkd(*command, HUB_NAME).refused(f"{HUB_NAME} does not exist as a path", "--fetch")
        for path in ("a/modle", "./lab/translator", "x/y/z", "/nowhere"):
            dkd(*command, path, "--fetch").refused(f"{path} does not exist. Check the path.")
    dkd("compare", run, HUB_NAME, "a/modle").refused("does not exist")
    assert fetched == scored_models == []

    dkd("compare", run, HUB_NAME, "--fetch").ok()
    assert fetched == [HUB_NAME]


def test_what_cannot_be_scored_is_refused_before_a_model_runs(finished, run, folder, scored_models):
    dkd("compare", folder).refused("no run that it came from", "--on")
    dkd("compare", run, folder, "--on", run).refused("--on would have no effect")
    dkd("compare", run, folder, "--split=dev").refused("one of: val, test")
    dkd("compare", run, folder, "--teacher").refused("no predictions of a teacher", "cannot translate")
    dkd("compare", run, folder, "decode.beam=1").refused("decode.beam would have no effect")
    dkd("evaluate", folder, "--on", finished.data).refused("is not a run")
    dkd("evaluate", folder, "--on", run, "train.steps=3").refused("train.steps would have no effect")
    dkd("evaluate", folder, "--on", run, "--out", run).refused("results would be lost")
    assert scored_models == []
