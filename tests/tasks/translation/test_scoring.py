"""The table that ends a run, and any model that is scored beside it, agree with stock `transformers` and sacreBLEU."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import sacrebleu
import torch
from ctranslate2.converters import TransformersConverter
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from dkd.api import UnscoredTeacher, UserError
from dkd.runs.verdict import Verdict
from dkd.tasks.translation.data import sample
from dkd.translate.seq2seq import Seq2Seq
from tests.codemix import models
from tests.conftest import Project, dkd
from tests.tasks.translation.test_holdout import trained_pairs
from tests.tasks.translation.test_layouts import jsonl

CPU = torch.device("cpu")


def stock_translations(name, lines, beam, prefix="", **options):
    """Translates with no code of dkd's."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer([prefix + line for line in lines], padding=True, return_tensors="pt")
    output = model.generate(**inputs, num_beams=beam, **options)
    return [line.strip() for line in tokenizer.batch_decode(output, skip_special_tokens=True)]


def stock_scores(translations, references):
    return {
        "BLEU": sacrebleu.corpus_bleu(translations, [references]).score,
        "chrF": sacrebleu.corpus_chrf(translations, [references]).score,
    }


def stock_size(folder):
    """Returns a model's parameters, and the bytes of its weights."""
    parameters = AutoModelForSeq2SeqLM.from_pretrained(folder).num_parameters()
    return parameters, (folder / "model.safetensors").stat().st_size


def values(row):
    return {name: score.value for name, score in row.scores.items()}


def results_of(project):
    return json.loads((project.output / "results.json").read_text())


def predict(predictor, lines):
    return predictor.predict([{"source": line} for line in lines], Counter())


@pytest.fixture(scope="module")
def stock_teacher(finished, tmp_path_factory):
    """Returns the folder of a model that can translate the sample, and that nothing marks as dkd's."""
    folder = tmp_path_factory.mktemp("stock") / "teacher"
    shutil.copytree(finished.output / "model", folder, ignore=shutil.ignore_patterns("dkd.json"))
    return folder


@pytest.fixture(scope="module")
def taught(stock_teacher):
    """Returns overrides with which `stock_teacher` is the only teacher."""
    teacher = [f"teacher.translator={stock_teacher}", "teacher.prefix=", "teacher.beam=3", "teacher.quantize=null"]
    student = ["student.bidirectional=false", "student.vocabulary_size=420", "train.steps=40", "train.lr=0.01"]
    return [*teacher, *student, "teacher.model=null", "loss.nst=0", "data.max_pairs=200"]


@pytest.fixture(scope="module")
def distilled(taught, tmp_path_factory):
    """Returns a project with a finished student of `stock_teacher`."""
    project = Project(tmp_path_factory.mktemp("distilled"))
    sample.write(project.data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(project.root / "xdg"))
        project("run", *taught).ok()
    return project


def test_the_tables_rows_are_those_of_stock_transformers_and_sacrebleu(distilled, stock_teacher):
    results = results_of(distilled)
    verdict = Verdict.of(results)
    assert (verdict.split, verdict.metric, verdict.reference) == ("test", "BLEU", "gold")
    assert [row.role for row in verdict.rows] == ["teacher", "student"]

    for role, folder, beam in (("teacher", stock_teacher, 3), ("student", distilled.output / "model", 2)):
        row = verdict.row(role)
        translations = stock_translations(folder, distilled.lines("test.en"), beam)
        assert values(row) == pytest.approx(stock_scores(translations, distilled.lines("test.de")))
        assert 0 < row.scores["BLEU"].low < row.scores["BLEU"].value < row.scores["BLEU"].high < 100
        assert (row.parameters, row.bytes) == stock_size(folder)
        assert (row.examples, row.runtime) == (37, f"PyTorch fp32, beam {beam}")

    assert results["teacher_scores"]["test"]["bleu"] == pytest.approx(values(verdict.row("teacher"))["BLEU"])
    validation = (distilled.output / "predictions/teacher/val.de.txt").read_text().splitlines()
    assert validation == stock_translations(stock_teacher, distilled.lines("val.en"), 3)


def test_no_setting_of_the_students_makes_the_teacher_predict_again(distilled, taught, monkeypatch):
    monkeypatch.delattr(Seq2Seq, "load")
    outcome = dkd("evaluate", distilled.output, "decode.beam=1", "--out=greedy", "--json")
    assert outcome.json["teacher_scores"] == results_of(distilled)["teacher_scores"]
    assert Verdict.of(outcome.json).row("student").runtime == "PyTorch fp32, beam 1"


def test_a_teacher_that_cannot_translate_says_why(finished):
    row = Verdict.of(results_of(finished)).row("teacher")
    assert not row.scores and "text encoder" in row.note

    def teacher_of(*overrides):
        return finished.task("loss.nst=0", *overrides).teacher_spec.scored_teacher()

    back_translator = teacher_of("data.back_translate=train", "teacher.back_translator=theirs")
    assert isinstance(back_translator, UnscoredTeacher) and "de back into en" in back_translator.reason
    assert teacher_of() is None
    assert teacher_of("teacher.translator=unused", "data.generated_weight=0") is None


def test_with_only_sources_a_run_is_scored_against_its_teacher(fresh, taught, stock_teacher):
    for name in ("train.de", "val.en", "val.de", "test.de"):
        (fresh.data / name).unlink()
    fresh("run").refused("train.de does not exist")
    fresh("run", *taught, "train.real_only=0.1").refused("train.real_only needs real pairs")

    outcome = fresh("run", *taught).ok()
    assert "train.en has no translations into de" in outcome.err
    results = results_of(fresh)
    verdict = Verdict.of(results)
    assert verdict.reference == "teacher" and not verdict.row("teacher").scores

    sources = fresh.lines("test.en")
    expected = stock_scores(
        stock_translations(fresh.output / "model", sources, 2), stock_translations(stock_teacher, sources, 3)
    )
    assert values(verdict.row("student")) == pytest.approx(expected)
    assert results["scores"]["test"]["bleu"] == pytest.approx(expected["BLEU"]) and expected["BLEU"] > 0

    task = fresh.task(*taught)
    held_out = {record["source"] for record in task.data_spec.read("val")}
    trained_sources = {source for source, _ in trained_pairs(task)}
    assert held_out and len(trained_sources) > 100
    assert held_out | trained_sources <= set(fresh.lines("train.en")[:200])
    assert not held_out & trained_sources

    dkd("analyze", fresh.output).ok()
    compared = dkd("compare", fresh.output, "--json").json["systems"][0]["scores"]
    assert compared["test"]["bleu"]["mean"] == pytest.approx(expected["BLEU"])

    # Gold answers that come later are not mistaken for the split that had none.
    fresh.write("test.de", sources)
    fresh("train", *taught, "output=again").refused("stale", "test.de")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("test.tsv", b"en\nA dog.\nIt rains.\n", None),
        ("test.jsonl", jsonl([{"text": "A dog."}, {"text": "It rains."}]), None),
        ("test.jsonl", jsonl([{"en": "A dog."}, {"en": "A cat.", "de": "Eine Katze."}]), "does not have just en"),
        ("test.jsonl", jsonl([{"en": "A dog.", "gold": "Ein Hund."}]), "has no columns for en and de"),
        ("test.en", b"\n", "has no text"),
    ],
)
def test_a_split_has_only_sources_if_nothing_in_it_could_be_a_translation(fresh, name, text, cause):
    for path in list(fresh.data.glob("test.*")):
        path.unlink()
    (fresh.data / name).write_bytes(text)
    data = fresh.task("teacher.translator=theirs").data_spec
    if cause:
        with pytest.raises(UserError, match=cause):
            list(data.read("test"))
    else:
        assert list(data.read("test")) == [{"source": "A dog."}, {"source": "It rains."}]


@pytest.mark.parametrize(
    ("name", "new_name"),
    [("train.de", "train.ger"), ("train.de", "train_de.txt"), ("train.de", "trian.de"), ("test.de", "test.fr")],
)
def test_a_misnamed_file_of_targets_is_not_taken_for_a_split_of_sources(fresh, taught, name, new_name):
    (fresh.data / name).rename(fresh.data / new_name)
    hint = "though val.de is there" if new_name == "trian.de" else f"If {new_name} has its translations"
    fresh("run", *taught).refused("has no partner that ends in .de", hint)


def test_translations_for_the_scored_splits_alone_are_enough_if_the_recipe_says_so(fresh, taught):
    (fresh.data / "train.de").unlink()
    fresh("cache", *taught).refused("data.real_weight=0")
    fresh("run", *taught, "data.real_weight=0", "train.steps=2").ok()
    assert Verdict.of(results_of(fresh)).reference == "gold"


def test_a_hub_model_is_scored_as_stock_transformers_runs_it(finished, t5):
    name = "google-t5/t5-small"
    lines = ["A dog runs on the beach.", "Two men are talking in front of a red house."]
    # The recipe's prefix is for its own teacher, and T5's files have theirs.
    predictor = finished.task("teacher.translator=theirs", "teacher.prefix=other").student_spec.load_any(name, CPU)
    expected = stock_translations(t5, lines, 2, "translate English to German: ", max_length=100)
    assert predict(predictor, lines) == expected
    assert (predictor.info.parameters, predictor.info.bytes) == (60_506_624, 242_043_056)


def test_a_model_with_language_tokens_is_asked_for_the_recipes_direction(finished, tmp_path):
    model, tokenizer, _, first_token = models.save("nllb", tmp_path / "nllb")
    predictor = finished.task("decode.beam=1").student_spec.load_any(str(tmp_path / "nllb"), CPU)
    inputs = tokenizer("a man sits", return_tensors="pt")
    output = model.generate(**inputs, forced_bos_token_id=first_token, max_length=20)
    start = tokenizer.decode(output[0], skip_special_tokens=True).strip()[:10]
    assert start and predict(predictor, ["a man sits"])[0].startswith(start)


@pytest.mark.parametrize(("options", "number_type"), [([], "fp32"), (["--quantize=int8"], "int8")])
def test_a_conversion_is_scored_under_ctranslate2_with_its_own_size(finished, options, number_type):
    dkd("export", finished.output, "--out=converted", *options).ok()
    predictor = finished.task("decode.beam=3").student_spec.load_any("converted", CPU)
    written = dkd("translate", "converted", finished.data / "test.en", "--beam=3").ok().out.splitlines()
    assert predict(predictor, finished.lines("test.en")) == written

    assert predictor.info.parameters == stock_size(finished.output / "model")[0]
    assert predictor.info.bytes == Path("converted/model.bin").stat().st_size
    assert predictor.info.runtime == f"CTranslate2 {number_type} on the CPU, beam 3"


def test_an_export_is_scored_in_the_recipes_direction(finished):
    spec = finished.task("data.source=de", "data.target=en").student_spec
    written = dkd("translate", finished.output, finished.data / "test.de", "--to=en").ok().out.splitlines()
    assert predict(spec.load_any(str(finished.output / "model"), CPU), finished.lines("test.de")) == written


def test_a_model_that_cannot_do_the_task_is_refused(finished, stock_teacher):
    export = finished.output / "model"
    TransformersConverter(str(export)).convert("foreign")
    for name, overrides, cause in [
        (export, ["data.target=fr"], "does not write fr"),
        (export, ["data.source=fr"], "does not read fr"),
        (stock_teacher, [], "its files name no language"),
        (export / "model.safetensors", [], "is a file"),
        ("foreign", [], "`dkd export` did not write"),
        ("./nowhere", [], "does not exist"),
    ]:
        with pytest.raises(UserError, match=cause):
            finished.task(*overrides).student_spec.load_any(str(name), CPU)
