"""The pieces that the VQA networks, teachers and metrics share."""

from collections import Counter

import pytest
from torch import nn

from dkd.tasks.vqa.data.batch import examples_of
from dkd.tasks.vqa.metrics.accuracy import ScoredAnswer, gold_from
from dkd.tasks.vqa.metrics.predictions import build_prediction, score_answers
from dkd.tasks.vqa.models.backbones import load_text_tokenizer
from dkd.tasks.vqa.models.base import frozen_part
from dkd.tasks.vqa.models.text import tokenize_in_batches
from dkd.tasks.vqa.teachers.records import AnsweredQuestion, answered_questions

RECORD = {
    "questions": [
        {"id": 7, "gold": list(gold_from(["red"])), "answer_type": "other"},
        {"id": 8, "gold": None, "answer_type": None},
        {"id": 9, "gold": list(gold_from(["ja"])), "answer_type": "yes/no"},
    ],
    "text.en": ["What colour?", "Why?", None],
    "text.de": [None, "Warum?", "Rot?"],
    "text.fr": [None, "Pourquoi ?", None],
}


def test_a_batch_of_questions_names_only_the_images_that_it_asks_about():
    tokenizer = load_text_tokenizer("seeded")
    questions_by_image = [["a", "bb"], [], ["c", "d"], ["e"]]
    first, second = tokenize_in_batches(tokenizer, questions_by_image, batch_size=3, counts=Counter())

    assert first.input_ids + second.input_ids == tokenizer(["a", "bb", "c", "d", "e"]).input_ids
    assert (first.image_indices.tolist(), first.question_images.tolist()) == ([0, 2], [0, 0, 1])
    assert (second.image_indices.tolist(), second.question_images.tolist()) == ([2, 3], [0, 1])


def test_a_prediction_is_scored_only_where_there_are_gold_answers():
    image_examples = examples_of(RECORD, ["en", "de", "fr"])
    prediction = build_prediction(RECORD, image_examples, ["red", "so", "so", "nein", "so"])

    assert prediction["de"] == [{"question_id": 8, "answer": "so"}, {"question_id": 9, "answer": "nein"}]
    assert score_answers([RECORD], [prediction]) == {
        "en": [ScoredAnswer(1, "other")],
        "de": [ScoredAnswer(0, "yes/no")],
    }


def test_a_teacher_is_scored_only_on_english_questions_with_gold_answers():
    assert answered_questions(RECORD) == [AnsweredQuestion(0, "What colour?", gold_from(["red"]))]


@pytest.mark.parametrize(("num_trained", "num_frozen_modules"), [(None, 0), (0, 4), (1, 3), (3, 1), (9, 1)])
def test_the_embedding_is_frozen_unless_the_whole_stack_trains(num_trained, num_frozen_modules):
    embedding = nn.Embedding(2, 2)
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    assert frozen_part([embedding], layers, num_trained) == [embedding, *layers][:num_frozen_modules]
