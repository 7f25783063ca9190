"""Reads a chat's messages, as OpenAI, ShareGPT or `transformers` write them, into one form.

In that form a message has a `role` and its `content` as text. A reply may have `reasoning_content`, `tool_calls` and a
`weight` of 0. Any other field is kept as it is.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dkd import api

Message = dict[str, Any]

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
REASONING = "reasoning_content"
WEIGHT = "weight"

_CALL_ROLE = "function_call"
"""In ShareGPT, a reply whose text is a tool call in JSON."""
_ROLES = {
    **{SYSTEM: SYSTEM, "developer": "developer"},
    **dict.fromkeys([USER, "human"], USER),
    **dict.fromkeys([ASSISTANT, "gpt", "model", _CALL_ROLE], ASSISTANT),
    **dict.fromkeys([TOOL, "function", "observation", "ipython", "environment"], TOOL),
}
_OTHER_NAMES = {"from": "role", "value": "content", "thinking": REASONING, "reasoning": REASONING}
_START_OF_A_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any, role: str | None, place: str, ignored: Collection[str] = ()) -> list[Message]:
    """Text stands for one message with the `role`. With no `role`, it must be a list of messages in JSON."""
    value = as_messages(value)
    if role and _is_text(value):
        return [{"role": role, "content": str(value)}]

    if isinstance(value, str):
        value = _from_json(value, f"{place} should be a list of messages")
    if role and isinstance(value, dict):
        value = [value]
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        kinds = "text, or a list" if role else "a list"
        raise api.UserError(f"{place} should be {kinds} of objects, each with a `role` and a `content`.")

    messages = []
    for number, given in enumerate(value, 1):
        message = _read_message(given, f"{place}, message {number}")
        messages.append(_without(message, ignored) if ignored else message)
    return messages


def as_messages(value: Any) -> Any:
    """Returns the list of messages that a CSV file's cell has in JSON, and any other value as it is."""
    if isinstance(value, str) and _START_OF_A_LIST_OF_OBJECTS.match(value):
        with suppress(ValueError, RecursionError, AttributeError):
            messages = json.loads(value)
            if all(
                message.keys() >= {"role", "content"} or message.keys() >= {"from", "value"} for message in messages
            ):
                return messages
    return value


def read_tools(value: Any, place: str) -> list[Any]:
    """Returns them as OpenAI's API has them, which is what chat templates expect."""
    tools = _from_json(value, f"{place} should be a list of JSON schemas") if isinstance(value, str) else value
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise api.UserError(f"{place} should be a list of JSON schemas. Fix it, or rename the column.")
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def counts_in_loss(message: Message) -> bool:
    return message["role"] == ASSISTANT and message.get(WEIGHT, 1) != 0


def _read_message(given: dict[str, Any], place: str) -> Message:
    message: Message = {}
    for key, value in given.items():
        name = _OTHER_NAMES.get(key, key)
        if value is None or (value in ("", [], {}) and name != "content"):
            continue
        if message.setdefault(name, value) != value:
            raise api.UserError(f"{place} has `{key}`, and another {name} too. Keep one of them.")

    given_role = str(message.get("role", "")).strip().lower()
    if given_role not in _ROLES:
        found = f"the unknown role {message['role']!r}" if given_role else "no `role`"
        raise api.UserError(f"{place} has {found}. The roles are {', '.join(_ROLES)}.")
    message["role"] = _ROLES[given_role]

    if given_role == _CALL_ROLE:
        message["tool_calls"] = message.pop("content", None)
    elif _CALL_ROLE in message:
        message["tool_calls"] = message.pop(_CALL_ROLE)
    if "tool_calls" in message:
        message["tool_calls"] = _read_calls(message["tool_calls"], place)

    _read_content(message, place)
    if not isinstance(message.get(REASONING, ""), str):
        raise api.UserError(f"{place}: its reasoning should be text.")
    if message.get(WEIGHT, 1) not in (0, 1):
        raise api.UserError(f"{place} has the weight {message[WEIGHT]!r}. A reply counts or does not: give 1 or 0.")
    return message


def _without(message: Message, ignored: Collection[str]) -> Message:
    """Drops these fields, under any of their names. A reply that has nothing left does not count."""
    names = {_OTHER_NAMES.get(name, name) for name in ignored} - {"role", "content"}
    kept = {key: value for key, value in message.items() if key not in names}
    is_emptied = len(kept) < len(message) and not kept["content"] and "tool_calls" not in kept
    return kept | {WEIGHT: 0} if is_emptied else kept


def _read_content(message: Message, place: str) -> None:
    """Makes the message's content text."""
    content = message.get("content")
    is_list_of_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if content is None and ("tool_calls" in message or REASONING in message):
        message["content"] = ""
    elif _is_text(content):
        message["content"] = str(content)
    elif is_list_of_parts:
        _join_parts(message, place)
    elif message["role"] == TOOL and content is not None:
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    else:
        raise api.UserError(f"{place} needs a `content` that is text, or a list of text parts.")


def _join_parts(message: Message, place: str) -> None:
    """A line break stands between two parts, as it does when vLLM or llama.cpp serve a model."""
    texts = []
    thoughts = [message[REASONING]] if REASONING in message else []
    for part in message["content"]:
        if part["type"] in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part["type"] == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        else:
            raise api.UserError(f"{place} has a part of the type {part['type']!r}, and dkd trains on text. Remove it.")
    message["content"] = "\n".join(texts)
    if thoughts:
        message[REASONING] = "\n".join(map(str, thoughts))


def _read_calls(value: Any, place: str) -> list[dict[str, Any]]:
    calls = _from_json(value, f"{place}: its tool calls should be JSON") if isinstance(value, str) else value
    return [_read_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(call: Any, place: str) -> dict[str, Any]:
    """Arguments that are JSON text stay so, since some templates write them as they are."""
    if isinstance(call, dict) and "function" not in call:
        own_fields = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {"id": call.get("id"), "function": own_fields}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise api.UserError(f"{place}: each tool call needs a `function` with a `name` and `arguments`.")
    if others := [key for key, value in function.items() if value and key not in ("name", "arguments")]:
        raise api.UserError(f"{place}: a tool call has `{others[0]}`. It may have only a `name` and `arguments`.")

    arguments = function.get("arguments") or {}
    complaint = f"{place}: the arguments of {function['name']} should be a JSON object"
    if not isinstance(_from_json(arguments, complaint) if isinstance(arguments, str) else arguments, dict):
        raise api.UserError(f"{complaint}. Fix them there.")
    call = {key: value for key, value in call.items() if value is not None}
    return {"type": "function"} | call | {"function": {"name": function["name"], "arguments": arguments}}


def _is_text(value: Any) -> bool:
    """A number will do, but not the NaN that pandas writes for an empty cell."""
    return isinstance(value, str | int | float) and value == value


def _from_json(text: str, complaint: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise api.UserError(f"{complaint}, and {text[:60]!r} is not valid JSON. Fix it there.") from None
