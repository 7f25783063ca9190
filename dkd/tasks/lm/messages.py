"""Reads a chat's messages, as OpenAI, ShareGPT or `transformers` write them, into one form.

In that form a message has a `role` and its `content` as text. A reply may have `reasoning_content`, `tool_calls` and a
`weight` of 0. Any other field is kept as it is.
"""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dkd.api import UserError

Message = dict[str, Any]

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
REASONING = "reasoning_content"
WEIGHT = "weight"

_CALL_ROLE = "function_call"
"""ShareGPT gives this role to a reply whose text is a tool call in JSON. OpenAI's older files have it as a field."""
_ROLES = {
    SYSTEM: SYSTEM,
    "developer": "developer",
    USER: USER,
    "human": USER,
    ASSISTANT: ASSISTANT,
    "gpt": ASSISTANT,
    "model": ASSISTANT,
    _CALL_ROLE: ASSISTANT,
    TOOL: TOOL,
    "function": TOOL,
    "observation": TOOL,
    "ipython": TOOL,
    "environment": TOOL,
}
"""The role that each name in a file stands for."""
_FIELD_ALIASES = {"from": "role", "value": "content", "thinking": REASONING, "reasoning": REASONING}
_START_OF_A_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any, role: str | None, location: str, ignored: Collection[str] = ()) -> list[Message]:
    """Reads a cell as a list of messages, without their `ignored` fields.

    With a `role`, the cell may also be one message, or text that stands for one message with that role. With none, a
    text must be a list of messages in JSON.
    """
    value = as_messages(value)
    if role and _is_text(value):
        return [{"role": role, "content": str(value)}]

    if isinstance(value, str):
        value = _parse_if_text(value, f"{location} should be a list of messages")
    if role and isinstance(value, dict):
        value = [value]
    if not _is_list_of_objects(value):
        expected = "text, or a list" if role else "a list"
        raise UserError(f"{location} should be {expected} of objects, each with a `role` and a `content`.")

    messages = []
    for message_number, raw_message in enumerate(value, 1):
        message = _read_message(raw_message, f"{location}, message {message_number}")
        if ignored:
            message = _without_fields(message, ignored)
        messages.append(message)
    return messages


def as_messages(value: Any) -> Any:
    """Returns the list of messages that a CSV file's cell has in JSON, and any other value as it is."""
    if not isinstance(value, str) or not starts_like_list_of_objects(value):
        return value
    with suppress(ValueError, RecursionError):
        items = json.loads(value)
        if all(_looks_like_message(item) for item in items):
            return items
    return value


def starts_like_list_of_objects(cell: Any) -> bool:
    """Returns whether a cell begins as a list of objects does, whether it is a list or JSON text with any spacing."""
    return bool(_START_OF_A_LIST_OF_OBJECTS.match(str(cell)))


def _looks_like_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"}


def read_tools(value: Any, location: str) -> list[Any]:
    """Reads a cell as a list of tools in the form of OpenAI's API, which is what chat templates expect."""
    schemas = _parse_if_text(value, f"{location} should be a list of JSON schemas")
    if not _is_list_of_objects(schemas):
        raise UserError(f"{location} should be a list of JSON schemas. Fix it, or rename the column.")

    tools = []
    for schema in schemas:
        is_bare_function = "name" in schema and "type" not in schema
        tools.append({"type": "function", "function": schema} if is_bare_function else schema)
    return tools


def counts_in_loss(message: Message) -> bool:
    """Returns whether a message is a reply that its `weight` does not exclude."""
    return message["role"] == ASSISTANT and message.get(WEIGHT, 1) != 0


def after_reasoning(text: str) -> str:
    """Returns a reply's answer, without any reasoning before it or the white space around it."""
    return text.rpartition("</think>")[2].strip()


def _read_message(raw_message: dict[str, Any], location: str) -> Message:
    """Converts one message to the standard form, and refuses a malformed one. `location` names it in errors."""
    message = _with_standard_names(raw_message, location)

    raw_role = str(message.get("role", "")).strip().lower()
    if raw_role not in _ROLES:
        problem = f"the unknown role {message['role']!r}" if raw_role else "no `role`"
        raise UserError(f"{location} has {problem}. The roles are {', '.join(_ROLES)}.")
    message["role"] = _ROLES[raw_role]

    # `function_call` is a role in ShareGPT, where the text is the call, and a field in OpenAI's older files.
    if raw_role == _CALL_ROLE:
        message["tool_calls"] = message.pop("content", None)
    elif _CALL_ROLE in message:
        message["tool_calls"] = message.pop(_CALL_ROLE)
    if "tool_calls" in message:
        message["tool_calls"] = _read_calls(message["tool_calls"], location)

    _convert_content_to_text(message, location)
    if not isinstance(message.get(REASONING, ""), str):
        raise UserError(f"{location}: its reasoning should be text.")
    if message.get(WEIGHT, 1) not in (0, 1):
        raise UserError(f"{location} has the weight {message[WEIGHT]!r}. A reply counts or does not: give 1 or 0.")
    return message


def _with_standard_names(raw_message: dict[str, Any], location: str) -> Message:
    """Returns a message's filled fields under their standard names. Its content may be empty."""
    message: Message = {}
    for key, value in raw_message.items():
        name = _FIELD_ALIASES.get(key, key)
        is_empty = value is None or (value in ("", [], {}) and name != "content")
        if is_empty:
            continue
        # Two keys may be aliases of one name, and must then have the same value.
        if message.setdefault(name, value) != value:
            raise UserError(f"{location} has `{key}`, and another {name} too. Keep one of them.")
    return message


def _without_fields(message: Message, ignored: Collection[str]) -> Message:
    """Drops these fields, under any of their names. A reply that has nothing left does not count in the loss."""
    ignored_names = {_FIELD_ALIASES.get(name, name) for name in ignored} - {"role", "content"}
    remainder = {name: value for name, value in message.items() if name not in ignored_names}

    has_lost_a_field = len(remainder) < len(message)
    if has_lost_a_field and not remainder["content"] and "tool_calls" not in remainder:
        remainder[WEIGHT] = 0
    return remainder


def _convert_content_to_text(message: Message, location: str) -> None:
    """Makes the message's content one text, in place."""
    content = message.get("content")
    is_list_of_parts = _is_list_of_objects(content) and all("type" in part for part in message["content"])
    if content is None and ("tool_calls" in message or REASONING in message):
        message["content"] = ""
    elif _is_text(content):
        message["content"] = str(content)
    elif is_list_of_parts:
        _join_parts(message, location)
    elif message["role"] == TOOL and content is not None:
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    else:
        raise UserError(f"{location} needs a `content` that is text, or a list of text parts.")


def _join_parts(message: Message, location: str) -> None:
    """Joins a content's text parts in place, and moves its thinking parts to the reasoning.

    A line break stands between two parts, as it does when vLLM or llama.cpp serve a model.
    """
    texts = []
    thoughts = [message[REASONING]] if REASONING in message else []
    for part in message["content"]:
        if part["type"] in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part["type"] == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        else:
            raise UserError(f"{location} has a part of the type {part['type']!r}, and dkd trains on text. Remove it.")

    message["content"] = "\n".join(texts)
    if thoughts:
        message[REASONING] = "\n".join(map(str, thoughts))


def _read_calls(value: Any, location: str) -> list[dict[str, Any]]:
    """Reads one tool call or a list of them, either of which may be JSON text, as a list in OpenAI's form."""
    calls = _parse_if_text(value, f"{location}: its tool calls should be JSON")
    if not isinstance(calls, list):
        calls = [calls]
    return [_read_call(call, location) for call in calls]


def _read_call(call: Any, location: str) -> dict[str, Any]:
    """Reads a tool call into OpenAI's form. Arguments in JSON text stay text, since some templates copy it."""
    if isinstance(call, dict) and "function" not in call:  # The function's fields stand in the call itself.
        function_fields = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {"id": call.get("id"), "function": function_fields}

    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{location}: each tool call needs a `function` with a `name` and `arguments`.")
    for key, value in function.items():
        if value and key not in ("name", "arguments"):
            raise UserError(f"{location}: a tool call has `{key}`. It may have only a `name` and `arguments`.")

    arguments = function.get("arguments") or {}
    error_start = f"{location}: the arguments of {function['name']} should be a JSON object"
    if not isinstance(_parse_if_text(arguments, error_start), dict):
        raise UserError(f"{error_start}. Fix them there.")

    filled_fields = {key: value for key, value in call.items() if value is not None}
    return {"type": "function", **filled_fields, "function": {"name": function["name"], "arguments": arguments}}


def _is_text(value: Any) -> bool:
    """Returns whether a value can stand for text. A number can, but not the NaN of pandas's empty cells."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return isinstance(value, str | int | float) and not is_nan


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _parse_if_text(value: Any, complaint: str) -> Any:
    """Parses a text as JSON, and returns any other value as it is. `complaint` begins the message for invalid JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise UserError(f"{complaint}, and {value[:60]!r} is not valid JSON. Fix it there.") from None
