"""Questions that have no gold answer, or no English version."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.cache.joined import JoinedReader, check_cache
from dkd.sdk.registry import load_task
from dkd.standalone.extractors import Patches
from dkd.tasks.vqa.data.questions.languages import is_same_language, language_of
from tests.conftest import column, dkd

PSEUDO = "accuracy_with_pseudo_labels"
CHINESE = ["data.languages=en,zh", "data.zero_shot=[]"]
SHAPES = {"circle": "圆形", "square": "正方形"}


def without_answers(rows):
    return [{key: row[key] for key in ("id", "image", "question")} for row in rows]


def add_chinese(project):
    """Adds a Chinese question about each image's shape to the English files, with an id and an answer of its own."""
    for name in ("train.en.jsonl", "test.en.jsonl"):
        rows = project.rows(name)
        chinese_rows = []
        for row in rows:
            if row["answer"] in SHAPES:
                changes = {"id": 1000 + row["id"], "question": "什么形状？", "answer": SHAPES[row["answer"]]}
                chinese_rows.append(row | changes | {"lang": "zh-CN"})
        project.write_rows(name, rows + chinese_rows)


def terms_of(project, chosen, *overrides):
    """Returns the loss terms that are not zero for one example about the first training image."""
    task = project.task(*overrides)
    student = project.student(*overrides)
    columns = check_cache(task)
    (sample,) = JoinedReader(columns, "train", task.student_spec.training_fields(columns.stored_fields("train"))).read(
        [0]
    )
    terms = student(student.collator()([replace(sample, chosen=(chosen,))]))
    return {term for term, value in terms.items() if value}


@pytest.mark.parametrize("recipe", ["vqa/smoke", "vqa/smoke-blip"])
def test_each_example_has_the_terms_for_which_it_has_a_target(fresh, recipe):
    fresh.recipe = recipe
    add_chinese(fresh)
    rows = fresh.rows("train.en.jsonl")
    fresh.write_rows("train.en.jsonl", [row if row["id"] % 10 else without_answers([row])[0] for row in rows])
    output = fresh("cache", *CHINESE).ok().err
    assert "questions without answers: 20" in output and "questions with no English version: 20" in output
    teacher_terms = {"cls", "object", "pred"}
    assert [terms_of(fresh, example, *CHINESE) for example in (0, 1, 4)] == [
        teacher_terms,
        teacher_terms | {"nll"},
        {"nll"},
    ]
    record = fresh.records("train", *CHINESE)[0]
    assert (record["text.en"][4], record["teacher_answers"][4]) == (None, None)
    assert record["text.zh"] == [None, None, None, None, "什么形状？"]


def test_a_language_with_its_own_questions_is_learnt_and_scored_by_its_own_answers(blip):
    add_chinese(blip)
    scores = blip("run", *CHINESE, "loss.languages.zh=5", "train.steps=90", "--json").json["scores"]["test"]
    assert [score["questions"] for score in scores["by_language"].values()] == [28, 7]
    predictions = blip.output / "predictions/test.zh.json"
    assert {row["answer"] for row in json.loads(predictions.read_text())} <= set(SHAPES.values())
    scored = dkd("score", "vqa", predictions, blip.data / "test.en.jsonl", "--json").json
    assert (scored["accuracy"], scored["other_languages_left_out"]) == (scores["by_language"]["zh"]["accuracy"], 28)


def test_a_language_that_the_recipe_lacks_is_named_and_can_be_added_with_no_new_teacher(fresh):
    add_chinese(fresh)
    assert "train.en.jsonl has 25 questions in zh-cn, which data.languages lacks" in fresh("cache").ok().err
    assert fresh("cache", *CHINESE, "translate.model=not/needed").ok().err.count("Writing") == 1


def test_rows_that_share_an_id_are_translations(fresh, finished):
    for split in ("train", "test"):
        german = [row | {"language": "German"} for row in fresh.rows(f"{split}.de.jsonl")]
        fresh.write_rows(f"{split}.en.jsonl", fresh.rows(f"{split}.en.jsonl") + german)
        (fresh.data / f"{split}.de.jsonl").unlink()
    fresh("run", "train.steps=5").ok()
    assert column(fresh.output, "loss") == column(finished.output, "loss")[:5]
    fresh("cache", "data.complete=de", "translate.model=any").refused("Move the translations to train.de.jsonl")
    asked = dkd("answer", fresh.output, f"--questions={fresh.data / 'test.en.jsonl'}", "--json").json
    assert [row.get("language") for row in asked] == [None] * 28 + ["de"] * 28
    rows = fresh.rows("train.en.jsonl")
    for change, cause in (({"answer": "ja"}, "and another answer"), ({"image": 1}, "is about the image 1")):
        fresh.write_rows("train.en.jsonl", [*rows[:-1], rows[-1] | change])
        fresh("cache", "cache.dir=other").refused(f"line {len(rows)}", cause)


def test_with_no_gold_answer_at_all_the_teacher_writes_the_list_and_picks_the_checkpoint(blip):
    blip.write_rows("train.en.jsonl", without_answers(blip.rows("train.en.jsonl")))
    blip("run").refused("has no column for the answer")
    overrides = [f"train.metric={PSEUDO}", "train.steps=10"]
    outcome = blip("run", *overrides, "--json")
    assert "has no answers, so the student learns from the teacher alone" in outcome.err
    listed = json.loads((blip.output / "model/answers.json").read_text())
    records = blip.records("val", *overrides)
    assert set(listed) == {text for record in blip.records("train", *overrides) for text in record["free_answers"]}
    assert set(column(blip.output, "nll")) == {0}
    teacher_answers = {}
    for record in records:
        for question, answer in zip(record["questions"], record["teacher_answers"], strict=True):
            teacher_answers[question["id"]] = answer
    given = [
        row for name in ("en", "de") for row in json.loads((blip.output / f"predictions/val.{name}.json").read_text())
    ]
    agreed = 100 * np.mean([row["answer"] == teacher_answers[row["question_id"]] for row in given])
    assert outcome.json["scores"]["val"][PSEUDO] == pytest.approx(agreed)
    assert outcome.json["scores"]["val"]["by_language"]["en"]["questions"] == 20  # The teacher has answered them.
    assert "There is nothing to do" in blip("run", *overrides).ok().err
    blip("run", *overrides, "loss.pred=0", "output=other").refused("No training question has an answer")


def test_a_few_gold_answers_do_not_shrink_the_list_and_no_image_is_encoded_twice(blip, monkeypatch):
    seen = []
    encode = Patches.__call__
    monkeypatch.setattr(Patches, "__call__", lambda self, images: encode(self, (seen.append(0) or i for i in images)))
    rows = blip.rows("train.en.jsonl")
    blip.write_rows("train.en.jsonl", [row if row["answer"] == "red" else without_answers([row])[0] for row in rows])
    blip("cache", f"train.metric={PSEUDO}", "cache.teacher_records=0").ok()
    records = blip.records("train", f"train.metric={PSEUDO}")
    teacher_answers = {text for record in records for text in record["free_answers"]}
    assert (
        set(json.loads((blip.cache / "questions/assets/answers.json").read_text()))
        == teacher_answers | {"red"}
        != {"red"}
    )
    assert len(seen) == 32
    predictions = [{"id": row["id"], "prediction": "red"} for row in rows]
    blip.write_rows("predicted.jsonl", predictions)
    scored = dkd("score", "vqa", blip.data / "predicted.jsonl", blip.data / "train.en.jsonl", "--json").json
    assert (scored["accuracy"], scored["questions"] + scored["unanswered_left_out"]) == (100, 100)


def test_each_teacher_that_adds_to_the_list_has_its_own_cache_which_a_baseline_shares():
    changes = [], ["loss.cls=0", "loss.object=0", "loss.pred=0"], ["teacher.prompt=Q: {question}"]
    first, baseline, prompted = (load_task("vqa/photos", change).teacher_spec.folder() for change in changes)
    assert first == baseline != prompted


def test_a_test_file_in_several_languages_keeps_its_default_cache(fresh):
    add_chinese(fresh)
    fresh("run", *CHINESE, "cache.dir=null", "train.steps=1").ok()
    assert len(list(Path("caches").iterdir())) == 1


def test_a_score_that_no_answered_question_counts_towards_is_refused_before_the_first_step(fresh):
    german = {row["id"] for row in fresh.rows("train.de.jsonl")}
    rows = fresh.rows("train.en.jsonl")
    fresh.write_rows("train.en.jsonl", [without_answers([row])[0] if row["id"] in german else row for row in rows])
    fresh("run", "train.metric=by_language.de.accuracy").refused("counts towards by_language.de.accuracy")
    assert not fresh.output.exists()


def test_with_every_gold_answer_pseudo_labels_change_no_score(blip):
    scores = blip("run", f"train.metric={PSEUDO}", "train.steps=2", "--json").json["scores"]["val"]
    assert scores[PSEUDO] == pytest.approx(scores["accuracy_trained"])


def test_validation_needs_answers_or_pseudo_labels(fresh, finished):
    held_out = {int(record["image"]) for record in finished.records("val")}
    rows = fresh.rows("train.en.jsonl")
    fresh.write_rows("train.en.jsonl", [without_answers([row])[0] if row["image"] in held_out else row for row in rows])
    fresh("run").refused("No validation question has an answer", PSEUDO)


@pytest.mark.parametrize(
    ("cell", "language"),
    [
        *((cell, "en") for cell in (None, "", " EN ", "English", "en-US", "en_gb", "eng_Latn", "en-IN")),
        *((cell, "zh") for cell in ("zh", "zh-CN", "ZH", "Chinese", "zho_Hans")),
        *((cell, "de") for cell in ("de", "de-AT", "Deutsch", "deu")),
        *((cell, "en-de") for cell in ("en-de", "EN-DE")),
        *((cell, None) for cell in ("zh-TW", "en-hi", "Klingon", 7)),
    ],
)
def test_a_languages_usual_spellings(cell, language):
    matches = [code for code in ("en", "zh", "de", "en-de") if is_same_language(language_of(cell), code)]
    assert matches == ([language] if language else [])


@given(st.text(max_size=12) | st.from_regex(r"[a-zA-Z]{2,3}([-_][a-zA-Z]{1,5})?", fullmatch=True))
def test_any_cell_is_at_most_one_language(cell):
    assert sum(is_same_language(language_of(cell), code) for code in ("en", "zh", "de", "en-de")) <= 1
