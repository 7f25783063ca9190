"""The client of a served teacher: its requests, its patience, its key, and how it reads what servers send."""

import logging
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.api import Failure, UserError
from dkd.tasks.lm.served import retrying
from dkd.tasks.lm.served.alignment import align
from dkd.tasks.lm.served.connection import parse_retry_after
from dkd.tasks.lm.served.responses import TOKEN_IDS, TOP_IDS, TOP_PROBS, read_reply
from dkd.tasks.lm.served.teacher import ServedTeacher
from dkd.tasks.lm.text_teacher import ChatRequest
from tests.tasks.lm.served.projects import load_recipe
from tests.tasks.lm.served.servers import HANG_UP, Answer, Hosted, Sglang, Vllm, error, log_probs_of, reply_to

KEY = "sk-0f3a9-secret"
PROMPTS = [f"{number}+1?" for number in range(12)]


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_DELAY_SECONDS", 0.001)


@pytest.fixture
def server():
    with Hosted() as hosted:
        yield hosted


def teacher_at(url, *overrides):
    return ServedTeacher(load_recipe(f"teacher.url={url}", *overrides), is_training=True)


def stream(teacher, prompts=PROMPTS, **options):
    requests = [ChatRequest([{"role": "user", "content": prompt}], None, options, seed=7) for prompt in prompts]
    return teacher.stream(requests, "cpu")


def ask(server, *overrides):
    """Returns the replies to `PROMPTS`, once their texts are known to be the right ones."""
    replies = dict(stream(teacher_at(server.url, *overrides)))
    assert [replies[index].text for index in range(len(PROMPTS))] == [reply_to(prompt) for prompt in PROMPTS]
    return list(replies.values())


def test_requests_run_side_by_side_up_to_the_limit(server):
    barrier = threading.Barrier(4, timeout=60)

    def wait_for_the_others(index, call):
        barrier.wait()

    server.intercept = wait_for_the_others
    for yielded_count, _ in enumerate(stream(teacher_at(server.url, "teacher.concurrency=4"))):
        assert len(server.chats) <= yielded_count + 4
    assert sorted(server.answered) == sorted(PROMPTS)


@pytest.mark.parametrize(
    "failure",
    [
        HANG_UP,
        error(429, "Slow down"),
        error(503, "Loading model"),
        error(500, "Out of memory"),
        Answer({"choices": [{"message": {"content": "It"}, "finish_reason": "abort"}]}),
    ],
)
def test_a_passing_failure_costs_no_reply_twice(server, failure):
    server.intercept = lambda index, call: failure if index in (2, 3, 7) else None
    ask(server)
    assert sorted(server.answered) == sorted(PROMPTS)


def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(server):
    times = []

    def limit_once(index, call):
        times.append(time.monotonic())
        return error(429, "Slow down", [("retry-after", "0.2")]) if index == 0 else None

    server.intercept = limit_once
    ask(server, "teacher.concurrency=1")
    assert times[1] - times[0] >= 0.2


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (HANG_UP, "cannot be reached.*teacher.patience"),
        (error(429, "Tomorrow", [("retry-after", "86400")]), "Tomorrow.*teacher.patience"),
        (error(429, "No credit", code="insufficient_quota"), "No credit"),
        (error(500, "Bad bytes"), "Bad bytes.*10 times.*'5\\+1\\?'"),
        (error(400, "The prompt exceeds the context"), "exceeds the context.*'5\\+1\\?'"),
        (Answer(b"<html>"), "does not answer in JSON"),
        (Answer(b"", 307, [("location", "/elsewhere")]), "redirects"),
    ],
)
def test_a_lasting_failure_is_explained_after_every_finished_reply_is_handed_over(server, failure, message):
    server.intercept = lambda index, call: failure if call.body["messages"][-1]["content"] == "5+1?" else None
    patience = 0.3 if failure is HANG_UP else 60
    indices = []
    with pytest.raises(Failure, match=message):
        for index, _ in stream(teacher_at(server.url, f"teacher.patience={patience}")):
            indices.append(index)
    assert sorted(PROMPTS[index] for index in indices) == sorted(server.answered)
    assert {call.path for call in server.calls} == {"/v1/models", "/v1/chat/completions"}


def test_a_server_that_comes_back_with_another_model_is_refused(server):
    def restart(index, call):
        if index == 3:
            server.root = "/models/second"
            return HANG_UP

    server.intercept = restart
    with pytest.raises(UserError, match="now serves another"):
        ask(server, "teacher.concurrency=1")
    assert len(server.answered) == 3


def test_the_fingerprint_has_what_is_served_and_not_the_address(server):
    def identity(url):
        teacher = teacher_at(url)
        return teacher.settings(), teacher.sources(required=True)

    with Hosted() as other:
        assert identity(other.url) == identity(server.url)
        other.root = "/models/second"
        second = identity(other.url)
        assert second != identity(server.url)

    (source,) = teacher_at(other.url).sources(required=False).values()
    assert source.is_absent
    assert identity(other.url) == second
    with pytest.raises(UserError, match=r"cannot be reached.*Start it"):
        list(stream(teacher_at(other.url)))


def test_a_name_that_the_server_does_not_serve_is_refused():
    with Vllm() as server, pytest.raises(UserError, match="serves big/teacher, and not small"):
        ask(server, "teacher.model=small")


def test_a_hosted_server_is_spared_the_fields_that_it_refuses(server):
    def refuse(index, call):
        if "max_tokens" in call.body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return error(400, 'Unknown name "seed"') if "seed" in call.body else None

    server.intercept = refuse
    ask(server, "teacher.replies.temperature=0.7")
    assert {"max_completion_tokens": 16, "temperature": 0.7, "top_p": 1}.items() <= server.chats[-1].body.items()


@pytest.mark.parametrize(
    "failure", [error(400, "Filtered", code="content_filter"), error(500, "Failed to parse input at pos 9: ?")]
)
def test_a_reply_that_is_withheld_is_left_out(server, failure):
    server.intercept = lambda index, call: failure
    assert [reply.has_ended for _, reply in stream(teacher_at(server.url), ["Hello"])] == [False]


# The key


def test_openais_settings_go_only_to_the_server_that_they_are_for(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    monkeypatch.setenv("OPENAI_ADMIN_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway-Key: {KEY}\nAuthorization: Bearer {KEY}")
    with Hosted() as own_server:
        monkeypatch.setenv("OPENAI_BASE_URL", own_server.url)
        ask(own_server)
        ask(server)
    assert {call.headers["authorization"] for call in own_server.calls} == {f"Bearer {KEY}"}
    assert KEY not in str(server.calls)


@pytest.mark.parametrize("status", [400, 401])
def test_the_key_is_in_no_message_and_no_log(server, monkeypatch, caplog, status):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TEACHER_API_KEY", f"{KEY}\n")
    server.intercept = lambda index, call: error(status, f"Wrong key {call.headers['authorization']}")
    with pytest.raises(UserError) as error_info:
        ask(server, "teacher.key_variable=TEACHER_API_KEY")
    assert server.chats[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in str(error_info.value) + caplog.text


@pytest.mark.parametrize(
    "override",
    [
        f"teacher.url=http://user:{KEY}@127.0.0.1/v1",
        f"teacher.url=http://127.0.0.1/v1?api-key={KEY}",
        f"teacher.url=user:{KEY}@127.0.0.1/v1",
        f"teacher.key_variable={KEY}",
        "teacher.key_variable=HF_TOKEN",
    ],
)
def test_a_recipe_can_hold_no_key_and_name_no_other_secret(server, override):
    with pytest.raises(UserError, match=r"teacher.key_variable") as error_info:
        load_recipe(f"teacher.url={server.url}", override)
    assert KEY not in str(error_info.value)


# The likeliest tokens


@pytest.mark.parametrize(
    ("kind", "temperature", "has_top_k"),
    [(Vllm, 0.7, True), (Sglang, 0, True), (Sglang, 1, True), (Sglang, 0.7, False)],
)
def test_the_top_k_are_the_models_own_whatever_the_sampling(tokenizer, kind, temperature, has_top_k):
    with kind(tokenizer) as server:
        replies = ask(server, f"teacher.replies.temperature={temperature}")
    untruncated = {"temperature": temperature, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert untruncated.items() <= server.chats[0].body.items()

    for reply in replies:
        assert tokenizer.decode(reply.arrays[TOKEN_IDS]) == (f"{reply.text}<|end|>" if has_top_k else "")
        for row, token_id in enumerate(reply.arrays[TOKEN_IDS]):
            probs = np.exp(log_probs_of(token_id, len(tokenizer)))
            top_ids = np.argsort(-probs)[:6]
            assert reply.arrays[TOP_IDS][row].tolist() == top_ids.tolist()
            np.testing.assert_allclose(reply.arrays[TOP_PROBS][row], probs[top_ids], rtol=1e-6)


_NUMBERS = st.integers() | st.floats() | st.floats(-9, 0) | st.integers(0, 9) | st.none() | st.text(max_size=3)
_ENTRIES = st.fixed_dictionaries({"logprob": _NUMBERS}, optional={"id": _NUMBERS, "token": st.text(max_size=3)})
_TOKENS = st.fixed_dictionaries({"id": _NUMBERS, "top_logprobs": st.lists(_ENTRIES, max_size=3) | _NUMBERS})


@given(st.lists(_TOKENS, max_size=2) | _NUMBERS)
def test_whatever_stands_for_log_probabilities_the_text_is_kept_and_the_targets_are_sound(content):
    choice = {"message": {"content": "Yes"}, "logprobs": {"content": content}}
    reply = read_reply({"choices": [choice]}, 2, "The server")
    assert (reply.text, reply.has_ended) == ("Yes", True)
    assert (reply.arrays[TOP_PROBS].sum(axis=1) <= 1 + 1e-6).all()
    assert (reply.arrays[TOP_IDS] >= 0).all()


@given(st.text() | st.floats().map(str) | st.datetimes().map(lambda moment: f"{moment:%a, %d %b %Y %H:%M:%S} GMT"))
def test_any_retry_after_header_gives_a_time_that_can_be_waited(header):
    assert 0 <= parse_retry_after(header) < float("inf")


@pytest.mark.parametrize(
    ("served", "is_whole", "labels", "positions"),
    [
        ("abcd", True, [0, 1, 2, 3], [0, 1, 2, 3]),
        ("aXYcd", True, [0, 2, 3], [0, 3, 4]),  # The server spelled one token as two.
        ("XbYabcd", True, [0, 1, 2, 3], [3, 4, 5, 6]),  # It took the model's reasoning out of the text.
        ("abXd", False, [0, 1], [0, 1]),  # The student's reply was cut, so the ends are not at the same place.
        ("", True, [], []),
    ],
)
def test_only_tokens_at_the_same_place_in_the_text_are_aligned(tokenizer, served, is_whole, labels, positions):
    alignment = align(tokenizer.encode("abcd"), tokenizer.encode(served), tokenizer, is_whole=is_whole)
    assert (alignment.labels.tolist(), alignment.served.tolist()) == (labels, positions)
