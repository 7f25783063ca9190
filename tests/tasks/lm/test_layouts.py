"""Reads rows in the layouts that people publish them in."""

import json
from contextlib import suppress

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.errors import UserError
from dkd.sdk.corpus.overlap import find_overlap
from dkd.tasks.lm.layouts import Row
from dkd.tasks.lm.overlap import overlap_keys, prompt_keys
from dkd.tasks.lm.recipe import Columns
from tests.tasks.lm.templates import assistant, call, tool, user

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("Why?"), assistant("Because.")]


def read_row(row, **column_names):
    """Returns the record for a row that is line 7 of its file."""
    return Row(row, "line 7", Columns(**column_names)).record()


def overlapping(training, scored):
    """Returns the indices of the training records that would leak a scored record."""
    return find_overlap(training, scored, overlap_keys)


def text_part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"conversations": [{"from": "Human", "value": "Why?"}, {"from": "GPT", "value": "Because."}]}, {}),
        (
            {
                "messages": [
                    user([text_part("Why?")]),
                    assistant([text_part("Because.")], tool_calls=None, refusal=None),
                ]
            },
            {},
        ),
        ({"messages": json.dumps(CHAT)}, {}),
        ({"instruction": "Why?", "input": "", "output": "Because.", "text": "### Instruction"}, {}),
        ({"Instruction": "Why?", "input": float("nan"), "Response": "Because."}, {}),
        ({"prompt": "Why?", "chosen": "Because.", "rejected": "No."}, {}),
        ({"prompt": "Why?", "chosen": CHAT, "rejected": [CHAT[0], assistant("No.")]}, {"completion": "chosen"}),
        ({"prompt": CHAT[:1], "chosen": CHAT, "rejected": []}, {}),
        ({"prompt": json.dumps(CHAT[:1]), "chosen": json.dumps(CHAT[1:])}, {}),
        ({"chosen": CHAT, "rejected": [CHAT[0], assistant("No.")]}, {}),
        ({"conversations": [{"from": "human", "value": "Why?"}], "chosen": {"from": "gpt", "value": "Because."}}, {}),
        ({"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": []}, {}),
        ({"prompt": "Why?", "best": "Because.", "messages": [CHAT[0], assistant("No.")]}, {"completion": "best"}),
        ({"q": "Why?", "a": "Because.", "messages": [], "text": "No."}, {"prompt": "q", "completion": "a"}),
    ],
)
def test_every_layout_gives_the_same_chat(row, names):
    record = read_row(row, **names)
    assert record["messages"] == CHAT and record["loss_start"] <= 1


@pytest.mark.parametrize("names", [{}, {"prompt": "instruction", "completion": "output"}])
def test_an_instruction_has_its_input(names):
    row = {"instruction": "Translate.", "input": "Hello", "output": "Salut", "history": [["Why?", "Because."]]}
    record = read_row(row, **names)
    assert (record["messages"], record["loss_start"]) == ([*CHAT, user("Translate.\n\nHello"), assistant("Salut")], 3)


def test_a_system_column_starts_the_chat_once():
    assert read_row({"system": "Be brief.", "prompt": "Why?", "chosen": CHAT})["messages"] == [SYSTEM, *CHAT]
    assert read_row({"system": "Be brief.", "messages": [SYSTEM, *CHAT]})["messages"] == [SYSTEM, *CHAT]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Why?", "completion": "No.", "label": False}, "marks a bad reply"),
        ({"messages": CHAT, "label": "False"}, "marks a bad reply"),
        ({"prompt": "Be brief. Why?", "chosen": CHAT}, "a question of its own"),
        ({"instruction": "Why?", "output": "So.", "history": [["Who?", None]]}, "a list of pairs"),
    ],
)
def test_a_row_that_could_mean_two_things_is_refused(row, cause):
    with pytest.raises(UserError, match=cause):
        read_row(row)


@pytest.mark.parametrize("other", [{"conversation": "A: hi"}, {"conversation": 17}, {"instruction": "Read it."}])
def test_a_column_that_only_has_a_usual_name_changes_nothing(other):
    assert read_row({"text": "Plain."} | other) == {"text": "Plain."}
    assert read_row({"prompt": "Why?", "completion": "Because.", "functions": "sum, max"} | other)["messages"] == CHAT


def test_older_forms_of_tools_and_calls():
    function = {"name": "tide", "arguments": '{"port": "Hull"}'}
    expected = [user("?"), assistant("", tool_calls=[{"type": "function", "function": function}])]
    openai = {"messages": [user("?"), assistant(None, function_call=function)], "functions": [tool()["function"]]}
    turns = [{"from": "human", "value": "?"}, {"from": "function_call", "value": json.dumps(function)}]
    for row in (openai, {"conversations": turns, "tools": json.dumps([tool()["function"]])}):
        assert (read_row(row)["messages"], read_row(row)["tools"]) == (expected, [tool()])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("leading_space", ["", "\n "])
def test_functions_in_json_text_are_tools_however_they_are_spaced(leading_space, indent):
    functions = leading_space + json.dumps([tool()["function"]], indent=indent)
    assert read_row({"messages": CHAT, "functions": functions})["tools"] == [tool()]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "narrator", "content": "Once."}, "message 2 has the unknown role 'narrator'"),
        ({"content": "Once."}, "has no `role`"),
        (assistant(None), "needs a `content`"),
        (assistant("Half.", weight=0.5), "give 1 or 0"),
        (user([{"type": "image_url", "image_url": {}}]), "part of the type 'image_url'"),
        (call('{"port": '), "not valid JSON"),
        (assistant("A", thinking="One", reasoning="Two"), "Keep one of them"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused_by_its_place(message, cause):
    with pytest.raises(UserError, match=f"line 7.*{cause}"):
        read_row({"messages": [CHAT[0], message]})


def test_parquet_gives_each_call_and_schema_only_its_own_fields(fresh):
    rows = [
        {"messages": [user("?"), call({"port": "Hull"})], "tools": [tool()]},
        {"messages": [user("!"), call({"day": "Monday"}, "moon")], "tools": [tool("moon", "day")]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), fresh.data / "table.parquet")
    records = fresh.task("data.train=table").data_spec.read("table")
    assert [{name: record[name] for name in ("messages", "tools")} for record in records] == rows


NAMES = ["messages", "conversations", "prompt", "instruction", "input", "output", "chosen", "text", "tools", "system"]
NAMES += [
    "role",
    "from",
    "content",
    "value",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "weight",
    "type",
    "history",
]
NAMES += ["thinking", "function_call", "preferred_output", "label", "chat_template_kwargs"]
WORDS = ["user", "gpt", "assistant", "tool", "function_call", "text", "thinking", "", "{}", "[]", "[{}]", "a"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=10,
)
FIELDS = st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2)


@given(st.sampled_from([{}, {"messages": CHAT}, {"prompt": "?"}, {"instruction": "?", "output": "!"}]), FIELDS, FIELDS)
def test_any_row_gives_a_chat_or_a_message(base, columns, fields):
    for row in (base | columns, {"messages": [CHAT[0], CHAT[1] | fields]}):
        with suppress(UserError):
            record = read_row(row)
            assert isinstance(record.get("text", ""), str) and prompt_keys(record)["key"]
            assert all(isinstance(message["content"], str) for message in record.get("messages", ()))


def keys_of_chat(*texts):
    """Returns the prompts' keys for a chat in which the user and the assistant say these texts in turn."""
    messages = [assistant(text) if index % 2 else user(text) for index, text in enumerate(texts)]
    return prompt_keys({"messages": messages, "loss_start": 0})


def test_a_chat_that_holds_a_scored_turn_is_left_out():
    training = [
        keys_of_chat("Why?", "So.", "Thanks", "Welcome."),
        keys_of_chat("How?", "So."),
        keys_of_chat("Who?", "I.", "Thanks", "Welcome."),
    ]
    assert overlapping(training, [keys_of_chat("Why? ", "Because.")]).tolist() == [0]
    assert overlapping(training, [keys_of_chat("How?", "So.", "And then?", "Nothing.")]).tolist() == [1]


def test_a_greeting_that_many_chats_begin_with_gives_nothing_away():
    training = [keys_of_chat("Hi", "Hello.", f"Question {number}", "Answer.") for number in range(20)]
    assert overlapping(
        training, [keys_of_chat("Hi", "Hello.", "Question 3", "Answer."), keys_of_chat("Hi", "Hello.")]
    ).tolist() == [3]
