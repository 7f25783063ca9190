"""The official VQA accuracy, and `dkd score vqa` on files in the official format."""

import json
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.tasks.vqa.data.questions.answers import AnswerTargets
from dkd.tasks.vqa.metrics.accuracy import gold_from, normalize
from tests.conftest import dkd


@pytest.mark.parametrize(("times", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_an_answer_given_so_many_times_in_ten(times, score):
    assert gold_from(["cat"] * times + ["dog"] * (10 - times)).score("cat") == score


@given(st.lists(st.sampled_from(["cat", "dog", "fox"]), min_size=4, max_size=12))
def test_the_closed_form_equals_leaving_out_each_person(answers):
    left_out = [answers[:person] + answers[person + 1 :] for person in range(len(answers))]
    assert gold_from(answers).score("cat") == pytest.approx(fmean(min(1, votes.count("cat") / 3) for votes in left_out))


@pytest.mark.parametrize(
    ("answer", "normal"),
    [
        ("The Two dogs.", "2 dogs"),
        ("t-shirt", "t shirt"),
        ("red - t-shirt", "red tshirt"),
        ("1,000.5", "1000.5"),
        ("none", "0"),
        ("dont\tknow", "don't know"),
        ("couldn'tve", "couldn't've"),
        ("well, its 3:00", "well its 3:00"),
    ],
)
def test_normalization(answer, normal):
    assert normalize(answer) == normal


def test_answers_are_normalized_only_where_people_differ():
    assert gold_from(["cat"] * 10).score("Cat") == 0
    assert gold_from(["cat"] * 9 + ["dog"]).score("A Cat") == 1
    assert [gold_from(["t-shirt"]).score(answer) for answer in ("t-shirt ", "t shirt")] == [1, 0]


def test_training_aims_at_what_each_listed_answer_would_earn():
    gold = gold_from(["two"] * 5 + ["T-Shirt"] * 2 + ["owl"] * 3)
    assert AnswerTargets(["cat", "2", "two", "t-shirt"])(gold) == [(1, 1), (3, 0.6)]


@pytest.fixture
def score_command(tmp_path):
    """Writes three annotated questions, and returns a function that writes predictions and gives the command."""

    def annotation(question_id, answer_type, answers):
        votes = [{"answer": answer} for answer in answers]
        return {"question_id": question_id, "answer_type": answer_type, "answers": votes}

    annotations = [
        annotation(1, "yes/no", ["yes"] * 10),
        annotation(2, "number", ["2"] * 3 + ["3"] * 7),
        annotation(3, "number", ["2"] + ["3"] * 9),
    ]
    (tmp_path / "gold.json").write_text(json.dumps({"info": {}, "annotations": annotations}))

    def write_predictions(*ids_and_answers):
        rows = [{"question_id": question_id, "answer": answer} for question_id, answer in ids_and_answers]
        (tmp_path / "predictions.json").write_text(json.dumps(rows))
        return "score", "vqa", tmp_path / "predictions.json", tmp_path / "gold.json"

    return write_predictions


def test_score_vqa(score_command):
    assert dkd(*score_command((1, "yes"), ("2", "two"), (3, 2)), "--json").json == {
        "accuracy": pytest.approx(220 / 3),
        "by_answer_type": {"number": 60, "yes/no": 100},
        "questions": 3,
    }


def test_predictions_must_match_the_annotations_one_to_one(score_command):
    dkd(*score_command((1, "yes"))).refused("no answer to 2 questions", "--partial")
    assert dkd(*score_command((1, "yes")), "--partial", "--json").json["questions"] == 1
    dkd(*score_command((1, "yes"), (1, "no"))).refused("item 2: the id 1 is repeated")
    dkd(*score_command((9, "yes"))).refused("the id 9 is not in")
    command = score_command((1, "yes"))
    dkd(*command[:2], command[3], command[2]).refused("has no column of predictions", "Give the predictions first")
