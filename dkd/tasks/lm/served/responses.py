"""Reads a server's response to a chat: the reply's text, and its tokens' likeliest alternatives if it has their ids."""

from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from dkd.tasks.lm.served.connection import Refused, RequestFailed
from dkd.tasks.lm.text_teacher import TextReply

TOKEN_IDS = "served_ids"
"""[tokens]: the reply in the server's tokens."""
TOP_IDS = "served_top_ids"
"""[tokens, top_k]: the likeliest tokens at each position, from the likeliest down."""
TOP_PROBS = "served_top_probs"
"""[tokens, top_k]: their probabilities. A place that the server left empty has 0."""
PROBE_IDS = "served_probe_ids"
"""The server's tokens for `PROBE`. With the server gone, they show whether its ids are a student's."""

PROBE = "Zoë's quarterly reimbursement: 12 345 naïve cafés, photosynthesis in Reykjavík; x=[1.50] 你好"
"""Its rare words have high ids, which differ even between vocabularies that begin alike. Stored caches hold them."""

_UNFINISHED = ("abort", "error")
"""vLLM and SGLang give these reasons for a reply that they broke off, as they do when they shut down."""
_NOT_ENDED = ("length", "content_filter", "tool_calls", "function_call", "repetition")
_VLLM_ID_PREFIX = "token_id:"
_MAX_TOTAL_PROB = 1.02
"""Rounding in 16 bits can take a row's sum a little over 1. A larger sum shows that these are no probabilities."""


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: Any = None
    meta_info: Any = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class _Tokens(BaseModel):
    tokens: list[NonNegativeInt]


class _Position(NamedTuple):
    token_id: int
    log_probs: dict[int, float]
    """The log-probability of each alternative, by its id."""


def read_reply(response: Any, top_k: int, server_title: str) -> TextReply:
    """Returns the reply in a response. Its arrays have no rows unless the response has sound ids and probabilities."""
    try:
        choice = _Completion.model_validate(response).choices[0]
    except ValidationError:
        if isinstance(response, dict) and "error" in response:  # Some gateways send their errors with the status 200.
            raise RequestFailed(f"{server_title} sent an error in place of a reply.") from None
        raise Refused(f"{server_title} does not answer as OpenAI's chat interface does. Check teacher.url.") from None
    if choice.finish_reason in _UNFINISHED:
        raise RequestFailed(f"{server_title} broke a reply off.")

    text = choice.message.content or ""
    text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, and UTF-8 cannot.
    # With no text, a reasoning model has spent its tokens on thinking, or the server has withheld the reply.
    has_ended = bool(text.strip()) and choice.finish_reason not in _NOT_ENDED
    try:
        arrays = _to_arrays(_positions(choice), top_k)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        arrays = empty_arrays(top_k)
    return TextReply(text, has_ended, arrays)


def read_probe_ids(response: Any) -> np.ndarray:
    """Returns the ids in a response of `/tokenize`, or none if it has another form."""
    try:
        return np.array(_Tokens.model_validate(response).tokens, np.int32)
    except (ValidationError, OverflowError):
        return np.zeros(0, np.int32)


def empty_arrays(top_k: int, tokens: int = 0) -> dict[str, np.ndarray]:
    return {
        PROBE_IDS: np.zeros(0, np.int32),
        TOKEN_IDS: np.zeros(tokens, np.int32),
        TOP_IDS: np.zeros((tokens, top_k), np.int32),
        TOP_PROBS: np.zeros((tokens, top_k), np.float32),
    }


def _positions(choice: _Choice) -> list[_Position]:
    """Returns each token of a reply with its alternatives. It raises an error if the response has no such thing."""
    positions = []
    if choice.meta_info:  # SGLang has the ids only here, in triples of a log-probability, an id and a text.
        tokens = choice.meta_info["output_token_logprobs"]
        for token, alternatives in zip(tokens, choice.meta_info["output_top_logprobs"], strict=True):
            log_probs = {int(token_id): float(log_prob) for log_prob, token_id, _ in alternatives}
            positions.append(_Position(int(token[1]), log_probs))
        return positions

    for token in choice.logprobs["content"]:
        log_probs = {_token_id(entry): float(entry["logprob"]) for entry in token["top_logprobs"]}
        positions.append(_Position(_token_id(token), log_probs))
    return positions


def _token_id(entry: dict[str, Any]) -> int:
    """Returns a token's id. llama.cpp has a field for it, and vLLM writes it in place of the token's text."""
    if "id" in entry:
        return int(entry["id"])
    if not entry["token"].startswith(_VLLM_ID_PREFIX):
        raise ValueError("The token has no id.")
    return int(entry["token"].removeprefix(_VLLM_ID_PREFIX))


def _to_arrays(positions: list[_Position], top_k: int) -> dict[str, np.ndarray]:
    arrays = empty_arrays(top_k, len(positions))
    for row, (token_id, log_probs) in enumerate(positions):
        top_ids = sorted(log_probs, key=log_probs.__getitem__, reverse=True)[:top_k]
        probs = np.exp(np.minimum([log_probs[top_id] for top_id in top_ids], 1))
        if not probs.sum() <= _MAX_TOTAL_PROB or min([token_id, *top_ids]) < 0:  # NaN fails this too.
            raise ValueError("These are no probabilities of tokens.")

        arrays[TOKEN_IDS][row] = token_id
        arrays[TOP_IDS][row, : len(top_ids)] = top_ids
        arrays[TOP_PROBS][row, : len(top_ids)] = probs / max(1, probs.sum())
    return arrays
