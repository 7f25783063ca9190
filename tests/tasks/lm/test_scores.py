"""Each score of replies gives what its definition says, for any text that a model may write."""

import json

import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from dkd.api import UserError
from dkd.tasks.lm.json_fields import fields_of
from dkd.tasks.lm.scores import Chrf, ExactMatch, Example, ExtractedAnswer, JsonF1

LAST_NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def value_of(score, *pairs):
    """Returns a score of pairs of a reply and its reference."""
    return score.reduce(score.rows([Example("", reply, reference) for reply, reference in pairs]))


def test_an_exact_match_passes_over_spacing_and_reasoning_but_not_case():
    pairs = [("a  b\n", "a b"), ("<think>Hm.</think> cafe\u0301", "café"), ("A", "a"), ("", "a")]
    assert value_of(ExactMatch(), *pairs) == 50


def test_chrf_is_sacrebleus_for_the_whole_split():
    pairs = [("The cat sat.", "The cat sat down."), ("", "Nothing"), ("你好", "你好吗"), ("a", "")]
    replies, references = zip(*pairs, strict=True)
    assert value_of(Chrf(), *pairs) == pytest.approx(sacrebleu.corpus_chrf(replies, [references]).score)


def test_the_f1_counts_the_fields_of_the_whole_split():
    pairs = [
        ('```json\n{"intent": "PLAY", "year": 1999, "extra": "x"}\n```', '{"year": "1999", "intent": "Play"}'),
        ('{"songs": ["b", "a", "a"], "by": {"name": "X"}}', '{"songs": ["a", "b"], "name": "X"}'),
        ('{"a": {"intent": "Play"}, "a": {', '{"intent": "Play"}'),
    ]
    # The replies have 3, 4 and no fields, of which 2, 2 and none are right. The references have 2, 3 and 1.
    assert value_of(JsonF1(), *pairs) == pytest.approx(100 * 2 * 4 / (7 + 6))


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ('As [1] says: {"a": 1, "b": 2}', 2),
        ('[sic] {"a": 1}', 1),
        ('[{"a": 1}, {"a": 2}]', 2),
        ('[{"a": 1}, {"a":', 0),
        ('["a", "b", "c"]', 3),
        ("[" * 100_000, 0),
        ("no JSON", 0),
    ],
    ids=range(7),
)
def test_json_is_found_in_prose_but_not_inside_broken_json(reply, count):
    assert fields_of(reply).total() == count


@settings(max_examples=60)
@given(st.dictionaries(st.text(max_size=3), JSON_VALUES, max_size=3), st.text(max_size=20))
def test_any_object_has_the_same_fields_however_it_is_written_and_no_text_fails(value, text):
    fields = fields_of(json.dumps(value))
    rewritten = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
    assert fields and fields_of(f"Here it is:\n```json\n{rewritten}\n```{text}") == fields
    assert not fields_of(json.dumps(value)[:-1])
    assert 0 <= value_of(JsonF1(), (text, json.dumps(value))) <= 100


@pytest.mark.parametrize(
    ("pattern", "reply", "reference", "is_right"),
    [
        ("#### (.+)", "So 3 + 4.\n#### $1,200.00", "600 * 2 = 1200\n#### 1200", True),
        ("#### (.+)", "It is 1200.", "#### 1200", False),
        (LAST_NUMBER, "First 5, and then 18.", "9 * 2 = 18\n#### 18", True),
        (LAST_NUMBER, "First 18, and then 5.", "#### 18", False),
        (LAST_NUMBER, "It is 1,8", "#### 18", False),
        (r"answer is (\w+)", "The answer is paris", "Paris.", True),
    ],
)
def test_the_last_match_is_the_answer(pattern, reply, reference, is_right):
    assert value_of(ExtractedAnswer(pattern), (reply, reference)) == 100 * is_right


def test_a_pattern_that_matches_no_worked_answer_is_refused():
    worked = "She sells 9 eggs for 2 dollars each.\n#### 18"
    with pytest.raises(UserError, match="matches none"):
        ExtractedAnswer(r"Answer: (\d+)").check([Example("", worked, worked)])
