"""`dkd evaluate` and `dkd compare` on a stock BLIP, and on a test set whose only answers are the teacher's."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from dkd.images.blip import load_blip
from dkd.tasks.vqa.models.backbones import load_text_tokenizer
from tests.conftest import dkd
from tests.tasks.vqa.test_blip import TINY, stock_encoding


def answers_in(path):
    return {entry["question_id"]: entry["answer"] for entry in json.loads(path.read_text())}


@torch.no_grad()
def stock_answers(project, rows):
    """Returns what stock BLIP writes for each row's question, by the question's id."""
    model = load_blip(TINY)
    tokenizer = load_text_tokenizer(TINY)
    config = model.config.text_config
    answers = {}
    for row in rows:
        encoded = stock_encoding(model, project.data / f"images/{row['image']}.png", row["question"])
        (token_ids,) = model.text_decoder.generate(
            torch.tensor([[config.bos_token_id]]),
            encoder_hidden_states=encoded.last_hidden_state,
            eos_token_id=config.sep_token_id,
            max_new_tokens=8,
        )
        answers[row["id"]] = tokenizer.decode(token_ids[1:], skip_special_tokens=True)
    return answers


def test_a_stock_blip_gives_its_stock_answers_beside_a_run_of_other_regions(finished):
    run = shutil.copytree(finished.output, Path("a"))
    load_blip(TINY).save_pretrained("stock")
    load_text_tokenizer(TINY).save_pretrained("stock")

    results = dkd("evaluate", "stock", "--on", run, "--split=test", "--out=scored", "--json").json
    rows = finished.rows("test.en.jsonl")
    answers = answers_in(Path("scored/predictions/test.en.json"))
    assert stock_answers(finished, rows[:8]).items() <= answers.items()
    accuracy = 100 * sum(answers[row["id"]] == row["answer"] for row in rows) / len(rows)
    assert results["scores"]["test"]["by_language"]["en"]["accuracy"] == pytest.approx(accuracy)

    ours, theirs = dkd("compare", run, "stock", "--json").json["systems"]
    difference = accuracy - ours["scores"]["test"]["en"]["mean"]
    assert theirs["scores"]["test"]["en"]["difference"] == pytest.approx(difference)
    assert theirs["costs"]["parameters"] == load_blip(TINY).num_parameters()


def test_with_no_gold_answers_the_scores_are_against_the_teachers(blip):
    rows = [{key: row[key] for key in ("id", "image", "question")} for row in blip.rows("test.en.jsonl")]
    blip.write_rows("test.en.jsonl", rows)
    blip("run", "train.steps=2").ok()

    # An outside system gives the teacher's answer to the first half of the questions.
    teacher_answers = answers_in(blip.output / "predictions/teacher/test.en.json")
    answers = []
    for index, row in enumerate(rows):
        answer = teacher_answers[row["id"]] if index < len(rows) // 2 else "something else"
        answers.append({"question_id": row["id"], "answer": answer})
    shutil.copytree(blip.output / "predictions", "half")
    Path("half/test.en.json").write_text(json.dumps(answers))

    for flags in ([], ["--teacher"]):
        result = dkd("compare", blip.output, "half", *flags, "--json").json
        assert (result["baseline"], result["splits"]["test"]["reference"]) == ("run", "teacher")
        assert result["systems"][-1]["scores"]["test"]["en"]["mean"] == pytest.approx(50)
        assert "p" in result["systems"][-1]["scores"]["test"]["en"]
    assert result["systems"][0]["kind"] == "teacher" and result["systems"][0]["scores"] == {}
    assert "test has no gold answers" in dkd("compare", blip.output, "--teacher").ok().out
