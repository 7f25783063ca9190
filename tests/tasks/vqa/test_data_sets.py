"""Recipes on data sets in their published layouts, with their own columns, folders and splits."""

import json
import shutil

import numpy as np
import pytest

from dkd.cache.format import read_manifest
from dkd.cache.layout import cache_folder
from tests.conftest import contents, dkd
from tests.tasks.vqa.projects import PLAIN

ENGLISH_ONLY = ["data.languages=en", "data.zero_shot=[]"]


def write_json(project, name, content):
    (project.data / name).write_text(json.dumps(content))


def question_ids(task, split):
    """Returns the sorted ids of a split's questions."""
    questions_by_image = task.data_spec.corpus.splits[split]
    return sorted(question.id for questions in questions_by_image.values() for question in questions)


def slake_rows(row):
    """Returns a sample's row as SLAKE would have it: once in English, and once in Chinese under another id."""
    common = {
        "img_id": row["image"],
        "img_name": f"xmlab{row['image']}/source.png",
        "question": row["question"],
        "answer": row["answer"],
    }
    return [common | {"qid": row["id"], "q_lang": "en"}, common | {"qid": row["id"] + 1000, "q_lang": "zh"}]


@pytest.fixture
def cases(fresh):
    """Lays the sample out as SLAKE is, with the same file names in a folder for each case, and returns overrides."""
    for image_id in range(1, 33):
        folder = fresh.data / f"imgs/xmlab{image_id}"
        folder.mkdir(parents=True)
        shutil.copy(fresh.data / f"images/{image_id}.png", folder / "source.png")
        shutil.copy(fresh.data / "images/1.png", folder / "mask.png")

    rows = fresh.rows("train.en.jsonl") + fresh.rows("test.en.jsonl")
    for name, images in {"train": range(12, 33), "validate": range(8, 12), "test": range(1, 8)}.items():
        split_rows = []
        for row in rows:
            if row["image"] in images:
                split_rows += slake_rows(row)
        write_json(fresh, f"{name}.json", split_rows)

    files = ["data.train=train.json", "data.validation=validate.json", "data.test=test.json", "data.images=imgs"]
    return [*files, *ENGLISH_ONLY, *PLAIN]


def test_each_question_gets_its_own_cases_image(fresh, finished, cases):
    features = {
        record["image"]: record["features"] for split in ("train", "val", "test") for record in finished.records(split)
    }
    folder = fresh.root / "features"
    dkd("data", "features", fresh.data / "imgs", f"--out={folder}", "--extractor=seeded", "--ranks=1").ok()
    for more in ([], [f"data.regions={folder}", "cache.dir=stored", "output=stored-run"]):
        results = fresh("run", *cases, *more, "train.steps=1", "--json").json
        assert [scores["by_language"]["en"]["questions"] for scores in results["scores"].values()] == [16, 28]
        for record in fresh.records("train", *cases, *more):
            image_id = str(record["questions"][0]["id"] // 10)
            assert record["image"] == f"xmlab{image_id}/source"
            assert np.allclose(record["features"], features[image_id], rtol=2e-3, atol=1e-3)
    scored = dkd("score", "vqa", fresh.output / "predictions/test.en.json", fresh.data / "test.json", "--json").json
    assert (scored["questions"], scored["other_languages_left_out"]) == (28, 28)
    text = (fresh.data / "train.json").read_text()
    (fresh.data / "train.json").write_text(text.replace("xmlab12/source", "xmlab12/mask"))
    assert "the content of data.images has changed" in fresh("cache", *cases).ok().err


@pytest.mark.parametrize("other", ["a/scan.png", "scan.png"])
def test_a_missing_image_is_not_replaced_by_another_cases(fresh, other):
    (fresh.data / "images/a").mkdir()
    for name in (other, "a/x.png"):
        shutil.copy(fresh.data / "images/1.png", fresh.data / "images" / name)
    row = {"id": 1, "image": "b/scan.png", "question": "Why?", "answer": "no"}
    fresh.write_rows("train.en.jsonl", [*fresh.rows("train.en.jsonl"), row])
    fresh("cache").refused("the image b/scan has no photograph")
    assert "b/scan has no photograph" in dkd("doctor", *fresh.arguments()).out


@pytest.mark.parametrize("pattern", ["images/{}.png", "/home/me/photos/{}.png", "C:\\photos\\{}.png"])
def test_a_path_to_a_flat_folder_makes_no_other_cache(cached, pattern):
    for name in ("train.en.jsonl", "test.en.jsonl"):
        cached.write_rows(name, [row | {"image": pattern.format(row["image"])} for row in cached.rows(name)])
    assert "Writing" not in cached("cache").ok().err
    assert "FAILED" not in dkd("doctor", *cached.arguments()).out


@pytest.fixture
def one_file(fresh):
    """Lays the sample out as VQA-RAD is, and returns overrides.

    The test set is marked in the one file, and has a question about most of the images.
    """
    rows = []
    for row in fresh.rows("train.en.jsonl"):
        is_test = row["id"] % 10 == 3 and row["image"] < 28
        rows.append(
            {
                "qid": row["id"],
                "image_name": f"{row['image']}.png",
                "question": row["question"],
                "answer": row["answer"].title() if row["image"] % 2 else row["answer"],
                "answer_type": "CLOSED ",
                "phrase_type": "test_freeform" if is_test else "freeform",
            }
        )
    write_json(fresh, "public.json", rows)
    return ["data.train=public.json", "data.test=public.json", *ENGLISH_ONLY, *PLAIN, "train.steps=1"]


def test_an_official_split_that_shares_images_can_be_kept(fresh, one_file):
    assert "60 of 80 training questions" in fresh("cache", *one_file).ok().err
    by_question = [*one_file, "data.split_by=question", "cache.dir=kept"]
    task = fresh.task(*by_question)
    results = fresh("run", *by_question, "--json").json
    assert (len(question_ids(task, "train") + question_ids(task, "val")), len(question_ids(task, "test"))) == (80, 20)
    assert list(results["scores"]["test"]["by_language"]["en"]["by_answer_type"]) == ["CLOSED"]
    assert len(json.loads((fresh.output / "model/answers.json").read_text())) == 10
    assert read_manifest(cache_folder(task) / "questions").format_version == 2
    assert dkd("evaluate", fresh.output, f"data.root={fresh.data}", "--json").json["scores"] == results["scores"]
    scored = dkd("score", "vqa", fresh.output / "predictions/test.en.json", fresh.data / "public.json", "--json").json
    assert scored["accuracy"] == results["scores"]["test"]["accuracy"]


def test_a_validation_file_is_used_with_its_translations_and_is_not_trained_on(fresh):
    english = fresh.rows("train.en.jsonl")
    german = fresh.rows("train.de.jsonl")
    fresh.write_rows("val.en.jsonl", english[4:10])
    fresh.write_rows("val.de.jsonl", german[:6])
    fresh.write_rows("train.de.jsonl", german[6:])
    overrides = ["data.validation=val.en.jsonl", "data.validation_translations=val.{language}.jsonl", *PLAIN]
    scores = fresh("run", *overrides, "train.steps=1", "--json").json["scores"]["val"]["by_language"]
    assert (scores["en"]["questions"], scores["de"]["questions"]) == (6, 6)
    assert question_ids(fresh.task(*overrides), "train") == [row["id"] for row in english[:4] + english[12:]]


def test_columns_can_be_mapped_and_all_that_are_missing_are_named_at_once(cached, finished):
    names = {"id": "Nr", "image": "Photo File", "question": "Text", "answer": "Truth"}
    for name in ("train", "test"):
        rows = cached.rows(f"{name}.en.jsonl")
        cached.write_rows(f"{name}.en.jsonl", [{names.get(key, key): row[key] for key in row} for row in rows])
    missing = ["train.en.jsonl has no column for the id", "the image", "the question", "the answer", "test.en.jsonl"]
    cached("run", "teacher.model=not/downloaded").refused(*missing, "Its columns are: Nr, Text, Photo File, Truth")
    assert "FAILED  data files" in dkd("doctor", *cached.arguments()).out
    mapped = [f"data.columns.{role}={name}" for role, name in names.items()]
    cached("cache", *mapped, "data.columns.answer=Thruth").refused("data.columns.answer is Thruth")
    cached("cache", "data.columns.photo=Photo").refused("data.columns.photo")
    cached("cache", *mapped).ok()
    assert contents(cached.cache) == contents(finished.cache)
