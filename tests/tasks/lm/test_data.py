"""Which tokens count, and the files that they come from."""

import gzip
import json
from collections import Counter

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.tokens import Encoder, predicted

CHAT = [{"role": role, "content": text} for role, text in [("user", "4"), ("assistant", "4")] * 2]
PAIRS = [{"q": f"{number} + 1?\u2028", "a": f"It is\r{number + 1}."} for number in range(12)]
MAPPED = ["data.columns.prompt=q", "data.columns.completion=a", "data.test=[]", "data.holdout=2"]


@pytest.fixture(scope="module")
def tokenizer(finished):
    return AutoTokenizer.from_pretrained(finished.data / "teacher")


def counted(tokenizer, record, counts=None, **settings):
    encoded = Encoder(tokenizer, LmDataConfig(**settings))(
        {"key": ""} | record, Counter() if counts is None else counts
    )
    return tokenizer.decode(encoded["ids"]), tokenizer.decode([encoded["ids"][place] for place in predicted(encoded)])


@given(
    st.lists(
        st.tuples(st.text(max_size=8), st.text(st.characters(codec="utf-8", exclude_characters="\ue000"))),
        min_size=1,
        max_size=3,
    )
)
def test_only_a_chats_replies_and_their_ends_count(tokenizer, turns):
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    whole, replies = counted(tokenizer, {"messages": messages, "first": 0})
    assert whole + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)
    assert replies == "".join(f"{reply}<|end|>" for _, reply in turns)


def test_plain_text_and_a_plain_completion(tokenizer):
    assert counted(tokenizer, {"text": "abc"}) == ("abc<|end|>", "bc<|end|>")
    pair = {"messages": CHAT[:2], "first": 1, "is_text": True}
    assert counted(tokenizer, pair, as_chat=False) == ("44<|end|>", "4<|end|>")
    assert counted(tokenizer, {"messages": CHAT, "first": 3})[1] == "4<|end|>"


def test_a_template_that_rewrites_earlier_replies(finished):
    tokenizer = AutoTokenizer.from_pretrained(finished.data / "teacher")
    tokenizer.chat_template = (
        "{% for one in messages %}[{{ one.role }}]{{ one.content if loop.last else one.content.split('|')[-1] }}"
        " <|end|>{% endfor %}"
    )
    messages = [one | {"content": "think|say"} for one in CHAT]
    assert counted(tokenizer, {"messages": messages, "first": 0})[1] == "say <|end|>think|say <|end|>"


def test_all_that_follows_the_prompt_counts_and_the_date_is_fixed(finished):
    tokenizer = AutoTokenizer.from_pretrained(finished.data / "teacher")
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{{ tools | length }}{% for one in messages %}[{{ one.role }}]"
        "{{ '(think)' if one.role == 'assistant' }}{{ one.content }}{{ one.tool_calls or '' }}<|end|>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [7]}
    whole, replies = counted(tokenizer, {"messages": [CHAT[0], call], "first": 0, "tools": [{"name": "add"}]})
    assert (whole[:5], replies) == ("20251", "(think)[7]<|end|>")


def test_what_is_cut_is_counted(tokenizer):
    assert counted(tokenizer, {"text": "abcdef"}, counts := Counter(), max_tokens=4) == ("abcd", "bcd")
    assert +counts == {"tokens cut at data.max_tokens": 3, "examples cut at data.max_tokens": 1}


def test_every_file_format_gives_the_same_examples(fresh):
    fresh.write_rows("train.jsonl", PAIRS)
    fresh("cache", *MAPPED).ok()
    expected, lines = [sample.record for sample in fresh.samples(*MAPPED)], "\r\n".join(map(json.dumps, PAIRS))
    (fresh.data / "zipped.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), fresh.data / "table.parquet")
    for name in ("zipped", "table"):
        fresh("cache", *MAPPED, f"data.train={name}").ok()
        assert [sample.record for sample in fresh.samples(*MAPPED, f"data.train={name}")] == expected
    assert len(expected) == 10


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"question": "?"}, "It has: question. Name its columns in data.columns"),
        ({"messages": CHAT[:1]}, "has no reply"),
        ({"prompt": "?"}, "has no reply"),
        ({"messages": [{"from": "human", "value": "?"}]}, "each with a `role` and a `content`"),
        ({"prompt": "?", "completion": float("nan")}, "completion should be text"),
        ({"messages": "?"}, "should be a list"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_before_the_teacher_runs(fresh, row, phrase):
    fresh.write_rows("test.jsonl", [*fresh.rows("test.jsonl"), row])
    fresh("cache").refused("test.jsonl, line 21", phrase)
    assert not list(fresh.cache.glob("targets*"))


def test_empty_and_over_long_examples_are_counted_and_a_scored_prompt_is_not_trained_on(fresh):
    long, scored = {"prompt": "?" * 300, "completion": "no"}, fresh.rows("test.jsonl")[0]
    scored["messages"][0]["content"] += " "
    fresh.write_rows("train.jsonl", [*fresh.rows("train.jsonl")[:9], {"text": ""}, long, scored])
    said = fresh("run", "data.max_tokens=200", "train.steps=1").ok().err
    assert "examples left out, with no token to predict: 2" in said and "Left out 1 training example" in said
