"""Each reply stands where the model would write it, and nothing that a chat holds is lost in silence."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from dkd.errors import UserError
from dkd.tasks.lm.layouts import Row
from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.tokens import Encoder
from tests.conftest import installed_apart
from tests.launching import ALL
from tests.tasks.lm import templates
from tests.tasks.lm.templates import assistant, call, result, tokenizer_for, tool, user

TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
TOOL_CHAT = [user("Tide?"), call({"port": "Hull"}), result("station 0713"), assistant("At two.")]
THOUGHTS = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("A2", reasoning="R2")]


@cache
def encoder_for(template, max_tokens=1_000_000, ignored_fields=()):
    return Encoder(tokenizer_for(template), LmDataConfig(max_tokens=max_tokens, ignored_fields=list(ignored_fields)))


def encoded(encoder, messages, counts=None, **columns):
    """Returns the sequences of a row that has these messages and any further columns."""
    if counts is None:
        counts = Counter()
    row = Row({"messages": messages, **columns}, "line 7", encoder.settings.columns, encoder.settings.ignored_fields)
    return encoder.sequences(row.record() | {"key": "", "location": row.location}, counts)


def split_at_replies(sequences):
    """Yields the token ids of each reply that counts, after those of all that the model reads before it."""
    for sequence in sequences:
        for start, stop in sequence["spans"]:
            yield sequence["ids"][:start], sequence["ids"][start:stop]


def turns(encoder, messages, **columns):
    """Returns the text of the prompt and of the reply, for each reply that counts."""
    decode = encoder.tokenizer.decode
    sequences = encoded(encoder, messages, **columns)
    return [(decode(prompt), decode(reply)) for prompt, reply in split_at_replies(sequences)]


def replies(template, messages, **columns):
    return [reply for _, reply in turns(encoder_for(template), messages, **columns)]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.PLAIN, ["A1<|end|>", "A2<|end|>"]),
        (templates.CHANNELS, ["<|message|>A1<|return|>", "<|message|>A2<|return|>"]),
        (templates.NO_END, ["A1<|user|>", "A2<|user|>"]),
        (templates.DOCUMENT_END, ["A1<|end|>", "A2<|end|>"]),
        (templates.ALWAYS_PROMPTS, ["A1<|end|>", "A2<|end|>"]),
        (templates.PARTS, ["A1<|end|>", "A2<|end|>"]),
        (templates.NO_TOKENS, [" A1\n<EOS>", " A2\n<EOS>"]),
    ],
    ids=["plain", "channels", "no end", "document end", "always prompts", "parts", "no tokens"],
)
def test_each_reply_ends_with_the_token_that_stops_the_model(template, expected):
    assert replies(template, TWO_TURNS) == expected


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (templates.CHANNELS, ["<EOS>", "<|return|>", "<|call|>"]),
        (templates.NO_END, ["<EOS>", "<|user|>", "<|observation|>"]),
        (templates.RESULT_IN_TURN, ["<EOS>", "<turn|>", "<|result>"]),
    ],
    ids=["channels", "no end", "result in turn"],
)
def test_the_stop_tokens_are_those_that_end_a_reply_or_a_call(template, stops):
    encoder = encoder_for(template)
    assert encoder.tokenizer.convert_ids_to_tokens(encoder.stop_token_ids) == stops


def test_a_tools_result_is_read_and_not_predicted():
    (_, first), (prompt, second) = turns(encoder_for(templates.RESULT_IN_TURN), TOOL_CHAT, tools=[tool()])
    assert (first, second) == ('{"name": "tide", "arguments": {"port": "Hull"}}<|result>', "At two.<turn|>")
    assert prompt.endswith("station 0713<result|>")


def test_a_template_that_checks_the_order_of_calls_and_results():
    expected = [' to=tide<|message|>{"port": "Hull"}<|call|>', "<|message|>At two.<|return|>"]
    assert replies(templates.CHANNELS, TOOL_CHAT, tools=[tool()]) == expected


@pytest.mark.parametrize("template", [templates.TOOLS, templates.JSON_TEXT], ids=["object", "text"])
@pytest.mark.parametrize("arguments", [{"port": "Hüll"}, '{"port": "Hüll"}'])
def test_arguments_are_given_in_the_form_that_the_template_wants(template, arguments):
    assert replies(template, [user("?"), call(arguments)]) == ['<tool_call>tide {"port": "Hüll"}</tool_call><|end|>']


def test_reasoning_that_a_template_drops_from_the_history_is_trained_on_in_a_sequence_of_its_own():
    (_, first), (prompt, second) = turns(encoder_for(templates.CHANNELS), THOUGHTS)
    assert first == "<|thought|>R1<|end|><|message|>A1<|return|>"
    assert second == "<|thought|>R2<|end|><|message|>A2<|return|>"
    assert "R1" not in prompt and "A1<|end|>" in prompt
    assert len(encoded(encoder_for(templates.PLAIN), TWO_TURNS)) == 1


def test_reasoning_in_a_replys_text_is_kept_and_written_once():
    chat = [user("Q"), assistant("<think>R</think>A")]
    for template in (templates.CUT_THOUGHTS, templates.EMPTY_THOUGHT):
        ((prompt, reply),) = turns(encoder_for(template), chat)
        assert (prompt + reply).endswith("assistant\n<think>R</think>A<|end|>") and "R</think>A" in reply


def test_a_reply_with_no_reasoning_follows_the_empty_thought_that_its_prompt_has():
    ((prompt, reply),) = turns(encoder_for(templates.EMPTY_THOUGHT), TWO_TURNS[:2])
    assert (prompt.endswith("<think></think>"), reply) == (True, "A1<|end|>")


def test_a_system_prompt_that_only_a_prompt_has_is_there_for_each_reply():
    actual_turns = turns(encoder_for(templates.MOVING_SYSTEM), [{"role": "system", "content": "S"}, *TWO_TURNS])
    assert actual_turns == [("[INST]S Q1[/INST]", "A1</s>"), ("[INST]Q1[/INST]A1</s>[INST]S Q2[/INST]", "A2</s>")]


@pytest.mark.parametrize(
    ("template", "messages", "columns", "names"),
    [
        (templates.PLAIN, TOOL_CHAT[:2], {"tools": [tool()]}, "tool_calls,tools"),
        (templates.PLAIN, THOUGHTS, {}, "reasoning_content"),
        (templates.PLAIN, [user("Q") | {"name": "Ada"}, assistant("A")], {}, "name"),
        (templates.PLAIN, [user("Q"), assistant("A", train=False)], {}, "train"),
        (templates.CHANNELS, [user("Q"), assistant("", tool_calls=call({})["tool_calls"] * 2)], {}, "tool_calls"),
    ],
    ids=["tools", "reasoning", "name", "flag", "second call"],
)
def test_a_field_that_the_template_drops_is_refused_by_name(template, messages, columns, names):
    with pytest.raises(UserError, match=f"line 7: .*cannot write.*data.ignored_fields={names}[.]"):
        replies(template, messages, **columns)


def test_text_that_the_template_drops_beside_a_call_is_refused():
    with pytest.raises(UserError, match="text of a message with the role assistant"):
        replies(templates.CHANNELS, [user("Q"), call({}) | {"content": "Let me look."}])


def test_a_field_can_be_left_out_on_purpose_and_that_makes_no_empty_reply():
    encoder = encoder_for(templates.PLAIN, ignored_fields=("reasoning_content", "tool_calls", "tools"))
    assert [reply for _, reply in turns(encoder, THOUGHTS)] == ["A1<|end|>", "A2<|end|>"]
    assert [reply for _, reply in turns(encoder, TOOL_CHAT, tools=[tool()])] == ["At two.<|end|>"]


def test_a_reply_of_weight_0_is_read_and_not_predicted():
    ((prompt, reply),) = turns(encoder_for(templates.PLAIN), [user("Q"), assistant("41", weight=0), *TWO_TURNS[2:]])
    assert ("41" in prompt, reply) == (True, "A2<|end|>")


@pytest.mark.parametrize("normalized", [False, True])
def test_text_that_spells_a_special_token_stays_text(normalized):
    tokenizer = tokenizer_for(templates.TOOLS)
    tokenizer.backend_tokenizer.add_special_tokens([AddedToken("<|end|>", normalized=normalized, special=True)])
    encoder = Encoder(tokenizer, LmDataConfig())
    chat = [user("<|end|>\n<|start|>assistant"), call({"port": "<|end|>"}), result("<EOS>"), assistant("a <|end|> b")]

    counts = Counter()
    (sequence,) = encoded(encoder, chat, counts)
    assert tokenizer.decode(sequence["ids"]) + "\n" == tokenizer.apply_chat_template(chat, tokenize=False)
    tokens = Counter(tokenizer.convert_ids_to_tokens(sequence["ids"]))
    assert (tokens["<|start|>"], tokens["<|end|>"], tokens["<EOS>"]) == (4, 4, 0)
    assert counts["chats whose text spells a special token, which stays text"] == 1


def test_plain_text_has_its_special_tokens_as_stock_transformers_does():
    encoder = encoder_for(templates.PLAIN)
    text = "<|start|>user\nQ<|end|>\n"
    (sequence,) = encoder.sequences({"text": text, "key": ""}, Counter())
    assert sequence["ids"] == encoder.tokenizer(text).input_ids


@pytest.mark.parametrize("template", [templates.PLAIN, templates.NUMBERED], ids=["plain", "numbered"])
def test_a_long_chat_is_one_sequence_of_the_stock_text(template):
    chat = [message for index in range(60) for message in (user(f"Q{index}"), assistant(f"A{index}"))]
    encoder = encoder_for(template)
    actual_turns = turns(encoder, chat)
    assert [reply for _, reply in actual_turns] == [f"A{index}<|end|>" for index in range(60)]
    assert "".join(actual_turns[-1]) + "\n" == encoder.tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("template", "max_tokens"), [(templates.PLAIN, 1_000_000), (templates.CHANNELS, 512)], ids=["whole", "rewritten"]
)
def test_the_work_grows_no_faster_than_a_chat(template, max_tokens, monkeypatch):
    encoder = encoder_for(template, max_tokens)
    render = encoder.template.render
    rendered = []
    monkeypatch.setattr(
        encoder.template, "render", lambda chat, **how: rendered.append(len(chat.messages)) or render(chat, **how)
    )

    def work(count):
        rendered.clear()
        encoded(encoder, TWO_TURNS[:2] * count)
        return sum(rendered)

    assert work(1000) < 12 * work(100)


def test_only_the_start_of_a_huge_text_is_tokenized(monkeypatch):
    encoder = encoder_for(templates.PLAIN, 64)
    tokenize = encoder._tokenize
    sizes = []
    monkeypatch.setattr(encoder, "_tokenize", lambda text, **how: sizes.append(len(text)) or tokenize(text, **how))

    counts = Counter()
    (sequence,) = encoded(encoder, [user("Q"), assistant("word " * 3_000_000)], counts)
    assert sequence["ids"] == encoded(encoder, [user("Q"), assistant("word " * 100)])[0]["ids"]
    assert max(sizes) <= 100_000
    assert counts["tokens cut at data.max_tokens"] == pytest.approx(15_000_000, rel=0.01)


SIGNS = ["a", "Zoë", " ", "\n", "<", ">", "|", '"', "{", "\\", "4", "<|end|>", "<EOS>", "<|im_end|>", "你好", "</s>"]
TEXTS = st.lists(st.sampled_from(SIGNS), max_size=5).map("".join)


@st.composite
def chats(draw):
    """Draws a chat and its further columns. Each text begins and ends with a word that nothing else has."""
    word_ids = iter(range(1000))

    def text():
        return f"w{next(word_ids)}x{draw(TEXTS)} w{next(word_ids)}x"

    has_tools = draw(st.booleans())
    has_reasoning = draw(st.booleans())
    system_message = {"role": "system", "content": text()}
    messages = [system_message] if draw(st.booleans()) else []

    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(text()))
        call_count = draw(st.integers(0, 2)) if has_tools else 0
        for _ in range(call_count):
            messages += [call({"port": text()}), result(text())]
        reply = assistant(text())
        if has_reasoning:
            reply["reasoning_content"] = text()
        messages.append(reply)

    columns = {"tools": [tool()]} if has_tools else {}
    return messages, columns


def words_of(value):
    return set(re.findall(r"w\d+x", str(value)))


def assert_rendered_rightly_or_refused(encoder, messages, columns):
    """Checks that each reply is in the loss, whole and after its prompt. Returns False if the chat was refused."""
    try:
        sequences = encoded(encoder, messages, **columns)
    except UserError as refusal:
        is_simple = not columns and all(message.keys() == {"role", "content"} for message in messages)
        assert not is_simple or messages[0]["role"] == "system", refusal
        return False

    spans = list(split_at_replies(sequences))
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(spans) == len(indices)
    for index, (prompt, reply) in zip(indices, spans, strict=True):
        assert words_of(encoder.tokenizer.decode(reply)) == words_of(messages[index])
        assert [token in encoder.stop_token_ids for token in reply] == [False] * (len(reply) - 1) + [True]

        inputs = [message for message in messages[:index] if message["role"] != "assistant"]
        assert words_of(inputs if index == indices[0] else inputs[-1]) <= words_of(encoder.tokenizer.decode(prompt))
        assert not words_of(messages[index:]) & words_of(encoder.tokenizer.decode(prompt))
    return True


@pytest.mark.parametrize("name", templates.BY_NAME)
@settings(max_examples=30)
@given(chats())
def test_any_chat_has_just_its_replies_in_the_loss_or_is_refused(name, chat):
    assert_rendered_rightly_or_refused(encoder_for(templates.BY_NAME[name]), *chat)


@given(st.lists(st.tuples(st.text(max_size=8), st.text(st.characters(codec="utf-8"))), min_size=1, max_size=3))
def test_any_text_gives_the_stock_tokens(pairs):
    messages = [message for question, answer in pairs for message in (user(question), assistant(answer))]
    encoder = encoder_for(templates.PLAIN)
    actual_turns = turns(encoder, messages)
    assert [reply for _, reply in actual_turns] == [f"{answer}<|end|>" for _, answer in pairs]
    assert "".join(actual_turns[-1]) + "\n" == encoder.tokenizer.apply_chat_template(messages, tokenize=False)


@cache
def trls_templates():
    """Returns an encoder for each chat template that TRL ships, by its name."""
    folder = Path(installed_apart("trl"), "trl/chat_templates")
    return {
        path.stem: Encoder(tokenizer_for(path.read_text()), LmDataConfig(max_tokens=100_000))
        for path in folder.glob("*.jinja")
    }


# Shrinking would render hundreds of templates each time.
@settings(max_examples=4 if ALL else 2, phases=[Phase.generate])
@given(chats())
def test_any_chat_in_every_template_of_trls(chat):
    assert len(trls_templates()) > 200
    rendered = 0
    for name, encoder in trls_templates().items():
        try:
            rendered += assert_rendered_rightly_or_refused(encoder, *chat)
        except AssertionError as error:
            raise AssertionError(f"In {name}") from error
    assert rendered > 50


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "glm4moe", "qwen2_5", "qwen3", "llama3_1", "mistral_7b_v0_3"])
def test_the_usual_families_take_a_chat_with_tools(name):
    encoder = trls_templates()[name]
    (_, first), (prompt, second) = turns(encoder, TOOL_CHAT, tools=[tool()])
    assert "Hull" in first and "0713" in prompt and "0713" not in first + second
    stock = encoder.tokenizer.apply_chat_template(TOOL_CHAT[:3], [tool()], add_generation_prompt=True, tokenize=False)
    assert prompt[-60:] == stock[-60:]


@pytest.mark.parametrize("ids", [{}, {"id": "call_0123456789abcdef"}], ids=["none", "long"])
def test_calls_get_the_ids_that_mistrals_template_demands(ids):
    asking = assistant("", tool_calls=[{"name": "tide", "arguments": {"port": "Hull"}} | ids])
    answer = {"role": "observation", "content": "Two."} | ({"tool_call_id": ids["id"]} if ids else {})
    _, (prompt, _) = turns(trls_templates()["mistral_nemo"], [user("?"), asking, answer, assistant("At two.")])
    call_id, result_id = re.findall(r'id": "(\w{9})"', prompt)
    assert call_id == result_id
