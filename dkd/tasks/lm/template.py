"""A tokenizer's chat template: the form in which it wants its messages, and the tokens that end a reply."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2

from dkd import api
from dkd.tasks.lm.messages import ASSISTANT, REASONING, SYSTEM, TOOL, USER, WEIGHT, Message

MARK = "\ue000"
"""A private-use character, which shows where a template puts a piece of text."""
BREAK = "\ufdd0\ufdef"
"""Two noncharacters, which `spelled.py` puts into text that spells a special token."""
_BREAK_AS_ESCAPES = BREAK.encode("unicode_escape").decode()
THINKING = "enable_thinking"
"""The variable with which many templates turn a model's reasoning on and off."""
_DATE_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_FIXED_DATE = datetime(2025, 1, 1)
"""Some templates write the date, which must not change a cache's tokens."""

_QUESTION = {"role": USER, "content": "Hello"}
_CALL_ID = "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": _SCHEMA}}]


class TemplateRefusal(Exception):
    """The template cannot render a chat."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Further variables of the template, such as `enable_thinking`."""

    def with_messages(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)


class TurnEnd(NamedTuple):
    token: str
    """The token with which the model ends its turn."""
    is_written: bool = True
    """If false, the template stops before it. GLM's, for one, takes it for the start of the next turn."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_token_ids: Collection[int] = ()) -> None:
        """`stop_token_ids` are those at which the model's own settings stop it. They may well lack the turn's end."""
        self.tokenizer = tokenizer
        self.stop_tokens = {tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(list(stop_token_ids))} - {None}

        added_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._added_token = any_of(added_tokens)
        self._sources = {has_tools: self._source(has_tools) for has_tools in (False, True)}

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """Returns the chat's text. `as_prompt` adds what asks the model for a reply."""
        messages = [self._in_its_form(message) for message in chat.messages]
        if any("tool_calls" in message for message in messages) and self._wants_short_ids:
            _shorten_call_ids(messages)
        text = self._apply(chat.with_messages(messages), as_prompt=as_prompt)
        return text.replace(_BREAK_AS_ESCAPES, BREAK)  # Some templates write Python's `repr` of a call's arguments.

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def end_of(self, reply: Message) -> TurnEnd:
        return self._call_end if reply.get("tool_calls") else self._text_end

    def end_token_ids(self) -> list[int]:
        tokens = dict.fromkeys(end.token for end in (self._text_end, self._call_end) if end.token)
        return self.tokenizer.convert_tokens_to_ids(list(tokens))

    def written_token_ids(self) -> list[int]:
        """Returns the added tokens that the template itself writes."""
        tokens = {token for source in self._sources.values() for token in self._added_token.findall(source)}
        return sorted({*self.tokenizer.convert_tokens_to_ids(list(tokens)), *self.end_token_ids()})

    def shared_start(self, text: str, other: str) -> str:
        """Returns what two texts begin with, without the part of an added token in which they begin to differ."""
        length = len(_common_prefix(text, other))
        tokens = [*self._added_token.finditer(text), *self._added_token.finditer(other)]
        return text[: min((token.start() for token in tokens if token.start() < length < token.end()), default=length)]

    def _source(self, has_tools: bool) -> str:
        source = self.tokenizer.get_chat_template(tools=_TOOLS if has_tools else None)
        return _DATE_CALL.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)

    def _apply(self, chat: Chat, *, as_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages,
                chat.tools,
                chat_template=self._sources[chat.tools is not None],
                add_generation_prompt=as_prompt,
                tokenize=False,
                **chat.options,
            )
        except (jinja2.TemplateError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise TemplateRefusal(str(error)) from None

    def _in_its_form(self, message: Message) -> Message:
        message = {key: value for key, value in message.items() if key != WEIGHT}
        if message["role"] == "developer" and not self.mentions("developer"):
            message["role"] = SYSTEM
        if REASONING in message:
            message["reasoning"] = message[REASONING]  # transformers adds the third name, `thinking`.
        if "tool_calls" in message:
            message["tool_calls"] = [self._call_in_its_form(call) for call in message["tool_calls"]]
        if self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _call_in_its_form(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self._wants_json_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not self._wants_json_text and isinstance(arguments, str):
            arguments = json.loads(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _writes_mark(self, messages: list[Message]) -> bool:
        try:
            return MARK in self._apply(Chat(messages, options={THINKING: True}))
        except TemplateRefusal:
            return False

    @cached_property
    def has_field_for_thoughts(self) -> bool:
        """Whether it writes a reply's `reasoning_content` between `<think>` tags."""
        reply = {"role": ASSISTANT, "content": "Hello", REASONING: MARK}
        return self.mentions("</think>") and self._writes_mark([_QUESTION, reply])

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether it reads a message's content only as a list of parts, as those of some vision models do."""
        as_text = {"role": USER, "content": MARK}
        as_parts = {"role": USER, "content": [{"type": "text", "text": MARK}]}
        return not self._writes_mark([as_text]) and self._writes_mark([as_parts])

    @cached_property
    def _wants_json_text(self) -> bool:
        """Whether it takes a call's arguments as JSON text, as DeepSeek's does. Most take an object."""
        try:
            text = self._apply(Chat([_QUESTION, _call("Hull")], _TOOLS))
        except TemplateRefusal:
            return True
        return "{'city'" in text

    @cached_property
    def _wants_short_ids(self) -> bool:
        """Whether it refuses a call whose id does not have nine characters, as Mistral's does."""
        with_short_id = self._in_its_form(_call(MARK))
        with_long_id = with_short_id | {"tool_calls": [with_short_id["tool_calls"][0] | {"id": f"call_{_CALL_ID}"}]}
        return self._writes_mark([_QUESTION, with_short_id]) and not self._writes_mark([_QUESTION, with_long_id])

    @cached_property
    def _text_end(self) -> TurnEnd:
        reply = {"role": ASSISTANT, "content": MARK}
        try:
            ending, continuation = self._text_after(Chat([_QUESTION, reply]), {"role": USER, "content": MARK})
        except TemplateRefusal:
            return TurnEnd(self.tokenizer.eos_token or "", is_written=False)

        if tokens := self._closing_tokens(ending, continuation):
            return TurnEnd(next((token for token in tokens if token in self.stop_tokens), tokens[-1]))
        next_turn = self._added_token.search(continuation)
        return TurnEnd(next_turn[0] if next_turn else self.tokenizer.eos_token or "", is_written=False)

    @cached_property
    def _call_end(self) -> TurnEnd:
        result = {"role": TOOL, "name": "weather", "tool_call_id": _CALL_ID, "content": MARK}
        try:
            ending, continuation = self._text_after(Chat([_QUESTION, _call(MARK)], _TOOLS), result)
        except TemplateRefusal:
            return self._text_end

        if not self._text_end.is_written:
            next_turn = self._added_token.search(continuation.removeprefix(ending.rstrip()))
            return TurnEnd(next_turn[0], is_written=False) if next_turn else self._text_end

        tokens = self._added_token.findall(ending)
        known = [token for token in tokens if token in self.stop_tokens or token == self._text_end.token]
        if known:
            return TurnEnd(known[0])
        return TurnEnd(tokens[-1]) if tokens else self._text_end

    def _text_after(self, chat: Chat, next_message: Message) -> tuple[str, str]:
        """Returns what follows the mark in the chat's last reply: where the chat ends there, and where it goes on."""
        _, mark, ending = self.render(chat).rpartition(MARK)
        pieces = self.render(chat.with_messages([*chat.messages, next_message])).split(MARK)
        if not mark or len(pieces) < 3:
            raise TemplateRefusal("it does not write such messages")
        return ending, pieces[-2]

    def _closing_tokens(self, ending: str, continuation: str) -> list[str]:
        """Returns the tokens that close a reply, without those that a template adds at the end of the whole chat."""
        tokens = self._added_token.findall(ending)
        question = Chat([_QUESTION])
        always_prompts = self.render(question) == self.render(question, as_prompt=True)
        if always_prompts:
            shared_with_prompt = _common_prefix(self.render(question)[::-1], ending[::-1])[::-1]
            in_prompt = self._added_token.findall(shared_with_prompt)
            return tokens[: len(tokens) - len(in_prompt) + 1]
        return self._added_token.findall(_common_prefix(ending, continuation)) or tokens


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that finds these tokens, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _shorten_call_ids(messages: list[Message]) -> None:
    """Gives each call an id of nine characters, and its result the same. A result with none answers the next call."""
    short_ids: dict[str, str] = {}
    unanswered: list[str] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered = []
            for call in message["tool_calls"]:
                given = str(call.get("id", ""))
                call["id"] = given if len(given) == len(_CALL_ID) else api.digest([call])[: len(_CALL_ID)]
                short_ids[given] = call["id"]
                unanswered.append(call["id"])
        elif message["role"] == TOOL and "tool_call_id" in message:
            message["tool_call_id"] = short_ids.get(str(message["tool_call_id"]), message["tool_call_id"])
        elif message["role"] == TOOL and unanswered:
            message["tool_call_id"] = unanswered.pop(0)


def _common_prefix(text: str, other: str) -> str:
    return commonprefix([text, other])  # noqa: RUF071  They are texts, and not paths.


def _call(city: str) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    return {"role": ASSISTANT, "content": "", "tool_calls": [call]}
