"""Tests of which tokens count in the loss, and of the files that they come from."""

import gzip
import json
from collections import Counter

import pyarrow.parquet
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.tokens import Encoder, predicted_positions
from tests.conftest import contents, dkd
from tests.faults.jobs import run
from tests.tasks.lm import templates

CHAT = [{"role": role, "content": text} for role, text in [("user", "4"), ("assistant", "4")] * 2]
PAIRS = [{"q": f"{term} + 1?\u2028", "a": f"It is\r{term + 1}."} for term in range(12)]
MAPPED = ["data.columns.prompt=q", "data.columns.completion=a", "data.test=[]", "data.holdout=2"]


@pytest.fixture(scope="module")
def tokenizer(finished):
    return AutoTokenizer.from_pretrained(finished.data / "teacher")


def encoded_texts(tokenizer, record, counts=None, **settings):
    """Encodes a record, and returns the text of all its tokens and the text of those that count in the loss."""
    if counts is None:
        counts = Counter()
    encoder = Encoder(tokenizer, LmDataConfig(**settings))
    (sequence,) = encoder.sequences({"key": ""} | record, counts)
    predicted_ids = [sequence["ids"][position] for position in predicted_positions(sequence)]
    return tokenizer.decode(sequence["ids"]), tokenizer.decode(predicted_ids)


def test_plain_text_and_a_plain_completion(tokenizer):
    assert encoded_texts(tokenizer, {"text": "abc"}) == ("abc<|end|>", "bc<|end|>")
    pair = {"messages": CHAT[:2], "loss_start": 1, "has_text_prompt": True}
    assert encoded_texts(tokenizer, pair, as_chat=False) == ("44<|end|>", "4<|end|>")
    assert encoded_texts(tokenizer, {"messages": CHAT, "loss_start": 3})[1] == "4<|end|>"


def test_all_that_follows_the_prompt_counts_and_the_date_is_fixed(finished):
    tokenizer = AutoTokenizer.from_pretrained(finished.data / "teacher")
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{% for one in messages %}[{{ one.role }}]"
        "{{ '(think)' if one.role == 'assistant' }}{{ one.content }}<|end|>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    whole, replies = encoded_texts(tokenizer, {"messages": CHAT[:2], "loss_start": 0})
    assert (whole[:4], replies) == ("2025", "(think)4<|end|>")


def test_what_is_cut_is_counted(tokenizer):
    counts = Counter()
    assert encoded_texts(tokenizer, {"text": "abcdef"}, counts, max_tokens=4, long_text="cut") == ("abcd", "bcd")
    assert +counts == {"tokens cut at data.max_tokens": 3, "examples cut at data.max_tokens": 1}


def test_every_file_format_gives_the_same_examples(fresh):
    fresh.write_rows("train.jsonl", PAIRS)
    fresh("cache", *MAPPED).ok()
    expected = [sample.record for sample in fresh.samples(*MAPPED)]
    lines = "\r\n".join(map(json.dumps, PAIRS))
    (fresh.data / "zipped.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), fresh.data / "table.parquet")
    for name in ("zipped", "table"):
        overrides = [*MAPPED, f"data.train={name}", f"cache.dir={fresh.root / name}"]
        fresh("cache", *overrides).ok()
        assert [sample.record for sample in fresh.samples(*overrides)] == expected
    assert len(expected) == 10


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"question": "?"}, "It has: question. Name its columns in data.columns"),
        ({"messages": [CHAT[0], CHAT[1] | {"thinking": "Hm."}]}, "cannot write this chat's reasoning"),
        ({"prompt": "?", "completion": float("nan")}, "completion should be text"),
        ({"messages": "?"}, "should be a list"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_before_the_teacher_runs(fresh, row, phrase):
    fresh.write_rows("test.jsonl", [*fresh.rows("test.jsonl"), row])
    fresh("cache").refused("test.jsonl, line 21", phrase)
    assert not list(fresh.cache.glob("targets*"))


def test_empty_and_over_long_examples_are_counted_and_a_scored_prompt_is_not_trained_on(fresh):
    long = {"prompt": "?" * 300, "completion": "no"}
    scored = fresh.rows("test.jsonl")[0]
    scored["messages"][0]["content"] += " "
    fresh.write_rows("train.jsonl", [*fresh.rows("train.jsonl")[:9], {"text": ""}, long, scored])
    output = fresh("run", "data.max_tokens=200", "train.steps=1").ok().err
    assert "examples left out, with no token to predict: 2" in output and "Left out 1 training example" in output


def test_a_chat_with_no_reply_is_left_out_and_a_file_with_none_is_refused(fresh):
    rows = fresh.rows("train.jsonl")[:4]
    fresh.write_rows("train.jsonl", [*rows, {"messages": CHAT[:1]}, {"prompt": "?"}, {"messages": CHAT[:3]}])
    output = fresh("cache", "loss.kl=0").ok().err
    assert "5 samples" in output and "with no reply that counts: 2" in output and "last reply that counts: 1" in output

    fresh.write_rows("train.jsonl", [{"prompt": "?", "answer": "!"}])
    fresh("cache").refused("has no reply", "It has: prompt, answer", "data.columns.completion")


@pytest.mark.parametrize("named", [["prompt=questoin", "completion=a"], ["prompt=q", "completion=answr"]])
def test_a_mistyped_column_is_refused_and_no_other_is_trained_on(fresh, named):
    fresh.write_rows("train.jsonl", [row | {"text": "A source."} for row in PAIRS])
    fresh("cache", *(f"data.columns.{column}" for column in named)).refused("has no such column. It has: q, a, text")


def test_the_log_and_dkd_inspect_show_what_is_in_the_loss(fresh):
    rows = [{"instruction": "Add.", "input": f"{n}+1", "output": f"{n + 1}\x1b", "text": "No."} for n in range(5)]
    fresh.write_rows("train.jsonl", rows)
    first = "<|start|>user\\nAdd.\\n\\n0+1<|end|>\\n<|start|>assistant\\n⟦1\\x1b<|end|>⟧"

    output = " ".join(fresh("cache").ok().err.split())
    assert "columns of train.jsonl: instruction, input, output. Not used: text." in output and first in output
    assert first in dkd("inspect", fresh.cache).ok().out
    parts = dkd("inspect", fresh.cache, "--examples=2", "--json").json["parts"]
    (examples,) = (part["examples"] for name, part in parts.items() if name.startswith("tokens") and "train" in name)
    assert len(examples) == 2 and examples[0] == first


def test_chats_of_several_sequences_give_the_same_cache_on_any_ranks_and_the_export_stops_as_its_teacher(fresh):
    tokenizer = templates.tokenizer_for(templates.CHANNELS)
    tokenizer.save_pretrained(fresh.data / "teacher")
    (fresh.data / "teacher/generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    rows = fresh.rows("train.jsonl")[:20]
    fresh.write_rows("train.jsonl", rows)
    small = ["cache.shard_size=7", "train.steps=1"]

    fresh("run", *small).ok()
    assert len(fresh.samples(*small)) == sum(len(row["messages"]) // 2 for row in rows) > 20
    stops = AutoModelForCausalLM.from_pretrained(fresh.output / "model").generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<EOS>", "<|return|>", "<|call|>"]

    run("cache", fresh.arguments(*small, f"cache.dir={fresh.root / 'two'}", "cache.reuse=false"), 2).ok()
    assert contents(fresh.root / "two") == contents(fresh.cache)

    fresh.write_rows("other.jsonl", fresh.rows("test.jsonl"))
    scores = dkd("evaluate", fresh.output, "data.test=other", "--json").json["scores"]["other"]
    cached = json.loads((fresh.output / "results.json").read_text())["scores"]["test"]
    assert scores["perplexity"] == pytest.approx(cached["perplexity"])
