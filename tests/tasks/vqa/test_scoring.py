"""`dkd score vqa` on predictions and annotations as people and public data sets write them."""

import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from dkd.tasks.vqa.data.questions.answers import AnswerTargets, commonest_answers
from dkd.tasks.vqa.metrics.accuracy import gold_from
from dkd.tasks.vqa.metrics.results import score_split
from dkd.tasks.vqa.recipe import VqaDataConfig
from tests.conftest import dkd

VOTES = [["cat"] * 8 + ["it's a fox"] * 2, ["4"] * 10]
VOTED = [{"question_id": 1, "answer": "it's a fox"}, {"question_id": 2, "answer": "4"}]  # They earn 60 and 100.
GQA = {
    "1": {"imageId": "n1", "question": "What?", "answer": "cat", "isBalanced": True},
    "2": {"imageId": "n2", "question": "How many?", "answer": "4", "isBalanced": True},
}


def write_file(stem, content):
    """Writes a string as a CSV file, and anything else as JSON. Returns the file's name."""
    if isinstance(content, str):
        Path(f"{stem}.csv").write_text(content)
        return f"{stem}.csv"
    Path(f"{stem}.json").write_text(json.dumps(content))
    return f"{stem}.json"


def score(predictions, gold, *options):
    """Runs `dkd score vqa` on files with this content."""
    return dkd("score", "vqa", write_file("predictions", predictions), write_file("gold", gold), *options, "--json")


def table(cells, column="answers"):
    """Returns the CSV that pandas writes for two questions, with these cells in one column."""
    return pandas.DataFrame({"id": [1, 2], column: cells}).to_csv(index=False)


@pytest.mark.parametrize(
    "predictions",
    [
        "id,answer,prediction\n1,cat,cat\n2,4,5\n",
        "id,answer,Predicted Answer\n1,cat,cat\n2,4,\n",
        "id,gold_answer,answer\n1,cat,['cat']\n2,4,\n",
        [{"questionId": "1", "prediction": "cat"}, {"questionId": "2", "prediction": None, "answer": "4"}],
    ],
)
def test_the_prediction_is_scored_and_never_the_gold_answer_beside_it(predictions):
    assert score(predictions, GQA).json["accuracy"] == 50


def test_a_column_that_may_hold_the_predictions_is_not_passed_over():
    predictions = "id,answer,llava_output\n1,cat,cat\n2,4,5\n"
    score(predictions, GQA).refused("has both answer and llava_output", "--column prediction=NAME")
    assert score(predictions, GQA, "--column=prediction=llava_output").json["accuracy"] == 50
    score(predictions, GQA, "--column=guess=llava_output").refused("ROLE=NAME")


@pytest.mark.parametrize(
    "gold",
    [
        table(VOTES),
        table(VOTES, "answer"),
        table(list(map(json.dumps, VOTES))),
        table([pandas.array(votes, object).to_numpy() for votes in VOTES]),
        table(list(map("|".join, VOTES))),
        table([[{"answer": vote, "answer_id": 1} for vote in votes] for votes in VOTES]),
        {"data": [{"question_id": n, "image_id": "0a", "answers": votes} for n, votes in enumerate(VOTES, 1)]},
    ],
    ids=["python", "answer", "json", "numpy", "bars", "people", "textvqa"],
)
def test_ten_votes_have_the_official_measure_however_they_are_written(gold):
    assert score(VOTED, gold).json["accuracy"] == pytest.approx(80)


def test_vizwiz_goes_by_its_images():
    gold = [
        {"image": f"VizWiz_val_0000000{n}.jpg", "question": "What?", "answers": [{"answer": vote} for vote in votes]}
        for n, votes in enumerate(VOTES)
    ]
    predictions = [{"image": row["image"], "answer": entry["answer"]} for row, entry in zip(gold, VOTED, strict=True)]
    assert score(predictions, gold).json["accuracy"] == pytest.approx(80)


def test_any_acceptable_wording_is_wholly_right():
    wordings = [["fox", "it's a fox"], ["4", "quatre", "quatre chats", "il y en a quatre"]]
    pairs = [{"question_id": n, "question": "?", "answers": answers} for n, answers in enumerate(wordings, 1)]
    maxm = {"split": "fr", "annotations": [{"image_id": "0a", "qa_pairs": pairs}]}
    for gold in (maxm, pairs, table(wordings)):
        assert score(VOTED, gold).json["accuracy"] == 100


def test_lists_that_may_be_votes_or_wordings_are_refused_until_their_column_says():
    lists = [["it's a fox", "b", "c", "d", "e"], ["4", "5", "6", "7", "8"]]
    score(VOTED, table(lists)).refused("may be votes", "accepted_answers")
    assert score(VOTED, table(lists, "accepted_answers")).json["accuracy"] == 100
    assert score(VOTED, table(lists), "--column=votes=answers").json["accuracy"] == pytest.approx(80 / 3)


def test_case_and_spacing_do_not_matter_for_one_gold_answer():
    assert score("id,answer\n1,left  LUNG\n2,No\n", "id,answer\n1,Left lung\n2,no\n").json["accuracy"] == 100
    golds = [gold_from([answer]) for answer in ("Yes", "yes", "yes", "CT", "no", "Left  lung", "left lung")]
    answers = commonest_answers(golds, 1)
    assert answers == ["yes", "Left  lung", "CT", "no"]
    assert [AnswerTargets(answers)(gold) for gold in golds[:2] + golds[5:]] == [[(0, 1)]] * 2 + [[(1, 1)]] * 2


def test_only_gqas_balanced_questions_count():
    gold = GQA | {"3": {"imageId": "n1", "question": "Why?", "answer": "no", "isBalanced": False}}
    for predictions in ("id,answer\n1,cat\n2,4\n", "id,answer\n1,cat\n2,4\n3,yes\n"):
        outcome = score(predictions, gold)
        assert (outcome.json["accuracy"], outcome.json["unbalanced_left_out"]) == (100, 1)
        assert "balanced set" in outcome.err


def test_the_score_that_picks_a_checkpoint_weighs_each_question_alike():
    record = {"questions": [{"id": n, "gold": gold_from(["a"]), "answer_type": None} for n in range(9)]}
    prediction = {
        "en": [{"question_id": n, "answer": "a"} for n in range(9)],
        "de": [{"question_id": 0, "answer": "b"}],
    }
    scores = score_split(VqaDataConfig(corpus="sample", languages=["en", "de"]), [record], [prediction])
    assert (scores["accuracy_trained"], scores["accuracy"]) == (90, 50)


def test_scoring_a_file_imports_no_torch():
    program = "import sys, dkd.tasks.vqa.metrics.scoring; print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "False"
