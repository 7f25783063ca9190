"""`dkd answer`, on one question and on a file, and its pictures of the student's attention."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dkd.tasks.vqa.data.batch import pack_questions, stack_padded
from dkd.tasks.vqa.models.drawing import attention_of, draw_attention
from tests.conftest import dkd, saved_weights
from tests.tasks.vqa.projects import tsv_row

QUESTION = "Welche Farbe hat der Kreis?"


def test_the_export_alone_answers_a_photograph_as_the_best_checkpoint_does(finished, exported):
    student = finished.student()
    record = finished.records("test")[0]
    step = json.loads((finished.output / "results.json").read_text())["best_step"]
    student.load_state_dict(saved_weights(finished.output, step))
    objects = student.network.encode_images(stack_padded([record["features"]]), stack_padded([record["boxes"]]))
    best = student.network(objects, pack_questions([student.tokenizer(QUESTION).input_ids])).logits[0].sigmoid().topk(3)

    photograph = finished.data / "images" / f"{record['image']}.png"
    answers = dkd("answer", exported, photograph, QUESTION, "--top=3", "--json").json["answers"]
    assert [entry["answer"] for entry in answers] == [student.answers[index] for index in best.indices]
    assert [entry["probability"] for entry in answers] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert not [path for path in exported.rglob("*") if path.suffix in (".bin", ".pt", ".pkl")]


def test_stored_features_must_be_of_the_students_kind(fresh, exported):
    features = ["data", "features", fresh.data / "images", "--out=features", "--extractor=seeded", "--ranks=1"]
    dkd(*features).ok()
    photograph, stored = (
        dkd("answer", exported, *image, QUESTION, "--json").json["answers"][0]
        for image in ([fresh.data / "images/3.png"], ["3", "--regions=features"])
    )
    assert stored == photograph | {"probability": pytest.approx(photograph["probability"], abs=1e-3)}
    dkd("answer", exported, "99", QUESTION, "--regions=features").refused("The image 99 is not in those regions")
    fresh.write("same-size.tsv", [tsv_row(3, regions=36, size=32)])
    dkd("answer", exported, "3", QUESTION, f"--regions={fresh.data / 'same-size.tsv'}").refused(
        "trained on a grid of seeded (36 × 32)", "these features are bottom-up (36 × 32)"
    )


def test_a_student_of_bottom_up_features_refuses_a_photograph_and_draws_on_one(fresh):
    fresh("run", fresh.with_tsv(), "train.steps=1").ok()
    photograph = fresh.data / "images/3.png"
    regions = f"--regions={fresh.data / 'regions.tsv'}"
    dkd("answer", fresh.output, photograph, QUESTION).refused("cannot compute from a photograph", "--regions")
    for image, size in ((photograph, (48, 48)), ("3", (640, 480))):
        dkd("answer", fresh.output, image, QUESTION, regions, "--picture=looked.png").ok()
        with Image.open("looked.png") as picture:
            assert picture.size == size


def test_the_picture_is_brightest_where_the_student_looked():
    boxes = np.array([[0, 0, 0, 0], [0, 0, 0.5, 1], [0.5, 0, 1, 0.5]])
    attention = torch.tensor([[[0.5, 0.1, 0.4]]])
    drawn = draw_attention(Image.new("RGB", (40, 40), "white"), boxes, attention_of(attention.log(), None))
    assert [drawn.getpixel(point)[1] for point in ((30, 10), (10, 10), (30, 30))] == [255, 94, 40]


def test_a_patch_that_draws_blips_attention_whatever_is_asked_is_not_drawn():
    neutral = torch.tensor([0.8, 0.1, 0.1]).repeat(12, 1, 1)
    asked = neutral.clone()
    asked[8] = torch.tensor([0.6, 0.3, 0.1])
    assert attention_of(asked.log(), neutral.log()) == pytest.approx([0, 0.2, 0], abs=1e-6)


def test_a_file_of_questions_is_answered_as_the_run_scored_it_and_each_answer_is_drawn(finished, exported):
    images = {row["id"]: row["image"] for row in finished.rows("test.en.jsonl")}
    rows = [f"{row['id']},{images[row['id']]}.png,{row['question']}" for row in finished.rows("test.de.jsonl")[::-1]]
    Path("asked.csv").write_text("\n".join(["id,photo,question", *rows]))
    asking = ["answer", exported, "--questions=asked.csv", f"--images={finished.data / 'images'}"]
    dkd(*asking).refused("asked.csv, line 2 has no image")
    answers = dkd(*asking, "--column=image=photo", "--picture=looked", "--json").json
    scored = json.loads((finished.output / "predictions/test.de.json").read_text())
    assert [(entry["question_id"], entry["answer"]) for entry in answers] == [
        (str(entry["question_id"]), entry["answer"]) for entry in scored[::-1]
    ]
    assert {path.name for path in Path("looked").iterdir()} == {f"{row + 1}.jpg" for row in range(28)}
    dkd(*asking, "--column=image=photo", "--picture=looked").refused("looked is not an empty folder")
    Path("asked.csv").write_text("id,image,question\n1,99.png,Wo?")
    dkd(*asking).refused("asked.csv, line 2: the image 99 has no photograph")
    dkd(*asking, "1.png", QUESTION).refused("or else --questions")
    dkd("answer", exported, "1.png").refused("Give a photograph and a question")


def test_mistakes(finished, exported, tmp_path):
    photograph = finished.data / "images/1.png"
    dkd("answer", exported, "nowhere.jpg", QUESTION).refused("nowhere.jpg")
    dkd("answer", exported, photograph, " ").refused("The question is empty")
    dkd("answer", exported, photograph, QUESTION, f"--picture={photograph}").refused("not the photograph")
    dkd("answer", tmp_path, photograph, QUESTION).refused("not an exported student")
    dkd("translate", exported).refused("is a vqa model")
    assert "over-long" in dkd("answer", exported, photograph, "a " * 21).ok().err
    (exported / "projection.safetensors").write_bytes(b"cut")
    dkd("answer", exported, photograph, QUESTION).refused("Could not load")
