"""Renders chats with a tokenizer's chat template, and finds out the template's habits.

Templates differ in the form in which they want messages, and in the tokens that end a reply, and none declares either.
So each is probed once with tiny chats that have a mark in the place of interest.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2

from dkd.api import digest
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

# The probes are built from these.
_QUESTION = {"role": USER, "content": "Hello"}
_CALL_ID = "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": _SCHEMA}}]


class TemplateRefusal(Exception):
    """The template cannot render a chat."""


@dataclass(frozen=True)
class Chat:
    """All that a template is given to render."""

    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Further variables of the template, such as `enable_thinking`."""

    def with_messages(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)


class TurnEnd(NamedTuple):
    """How a reply ends."""

    token: str
    """The token with which the model ends its turn."""
    is_written: bool = True
    """Whether the template writes that token after a reply. In GLM's template it starts the next turn."""


class ChatTemplate:
    """A tokenizer's chat template, which takes messages in the one form of `messages.py`.

    `stop_token_ids` come from the model's generation settings. They may well lack the token that ends a turn.
    """

    def __init__(self, tokenizer: Any, stop_token_ids: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = {tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(list(stop_token_ids))} - {None}

        added_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._added_token_pattern = pattern_for_tokens(added_tokens)
        self.sources = {has_tools: self._load_source(has_tools) for has_tools in (False, True)}
        """The template's Jinja source for chats without tools and with them, which may differ."""

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """Returns the chat's text. `as_prompt` adds what asks the model for a reply."""
        messages = [self._adapt_message(message) for message in chat.messages]
        if any("tool_calls" in message for message in messages) and self._wants_short_ids:
            _shorten_call_ids(messages)
        text = self._apply(chat.with_messages(messages), as_prompt=as_prompt)
        return text.replace(_BREAK_AS_ESCAPES, BREAK)  # Some templates write Python's `repr` of a call's arguments.

    def mentions(self, text: str) -> bool:
        """Returns whether the template's source has this text anywhere."""
        return any(text in source for source in self.sources.values())

    def end_of(self, reply: Message) -> TurnEnd:
        """Returns how a reply ends, which may depend on whether it calls a tool."""
        return self._call_end if reply.get("tool_calls") else self._text_end

    def end_token_ids(self) -> list[int]:
        """Returns the ids of the tokens that end a reply of text and a tool call."""
        tokens = dict.fromkeys(end.token for end in (self._text_end, self._call_end) if end.token)
        return self.tokenizer.convert_tokens_to_ids(list(tokens))

    def written_token_ids(self) -> list[int]:
        """Returns the ids of the added tokens that the template itself writes, and of those that end a reply."""
        tokens = {token for source in self.sources.values() for token in self._added_token_pattern.findall(source)}
        return sorted({*self.tokenizer.convert_tokens_to_ids(list(tokens)), *self.end_token_ids()})

    def added_token_starts(self, text: str) -> list[int]:
        """Returns the position in a text of each added token that it has."""
        return [token.start() for token in self._added_token_pattern.finditer(text)]

    def shared_start(self, first: str, second: str) -> str:
        """Returns what two texts begin with, without the part of an added token in which they begin to differ."""
        length = len(_common_prefix(first, second))
        tokens = [*self._added_token_pattern.finditer(first), *self._added_token_pattern.finditer(second)]
        cut_token_starts = [token.start() for token in tokens if token.start() < length < token.end()]
        return first[: min(cut_token_starts, default=length)]

    def _load_source(self, has_tools: bool) -> str:
        """Returns the template's source, with a fixed date in place of each call that asks for today's."""
        source = self.tokenizer.get_chat_template(tools=_TOOLS if has_tools else None)
        # The pattern's second group is the format that the template gives to `strftime_now`.
        return _DATE_CALL.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)

    def _apply(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """Renders messages exactly as they are, and turns any failure of the template into a `TemplateRefusal`."""
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages,
                chat.tools,
                chat_template=self.sources[chat.tools is not None],
                add_generation_prompt=as_prompt,
                tokenize=False,
                **chat.options,
            )
        except (jinja2.TemplateError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise TemplateRefusal(str(error)) from None

    def _adapt_message(self, message: Message) -> Message:
        """Returns a copy of a message in the form that this template wants."""
        message = {key: value for key, value in message.items() if key != WEIGHT}
        if message["role"] == "developer" and not self.mentions("developer"):
            message["role"] = SYSTEM
        if REASONING in message:
            message["reasoning"] = message[REASONING]  # transformers adds the third name, `thinking`.
        if "tool_calls" in message:
            message["tool_calls"] = [self._adapt_call(call) for call in message["tool_calls"]]
        if self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of a tool call, with its arguments as JSON text or as an object, as the template wants."""
        arguments = call["function"]["arguments"]
        if self._wants_json_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not self._wants_json_text and isinstance(arguments, str):
            arguments = json.loads(arguments)

        function = call["function"] | {"arguments": arguments}
        return call | {"function": function}

    def _writes_mark(self, messages: list[Message]) -> bool:
        """Returns whether the template accepts these messages, and writes the mark that one of them has."""
        try:
            return MARK in self._apply(Chat(messages, options={THINKING: True}))
        except TemplateRefusal:
            return False

    @cached_property
    def has_field_for_thoughts(self) -> bool:
        """Whether the template writes a reply's `reasoning_content` between `<think>` tags."""
        reply = {"role": ASSISTANT, "content": "Hello", REASONING: MARK}
        return self.mentions("</think>") and self._writes_mark([_QUESTION, reply])

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template reads a message's content only as a list of parts, as some vision models' do."""
        as_text = {"role": USER, "content": MARK}
        as_parts = {"role": USER, "content": [{"type": "text", "text": MARK}]}
        return not self._writes_mark([as_text]) and self._writes_mark([as_parts])

    @cached_property
    def _wants_json_text(self) -> bool:
        """Whether the template takes a call's arguments as JSON text, as DeepSeek's does. Most take an object."""
        try:
            text = self._apply(Chat([_QUESTION, _probe_call("Hull")], _TOOLS))
        except TemplateRefusal:
            return True
        return "{'city'" in text  # It has printed a Python dictionary where it expected text.

    @cached_property
    def _wants_short_ids(self) -> bool:
        """Whether the template refuses a call whose id does not have nine characters, as Mistral's does."""
        with_short_id = self._adapt_message(_probe_call(MARK))
        long_id_call = with_short_id["tool_calls"][0] | {"id": f"call_{_CALL_ID}"}
        with_long_id = with_short_id | {"tool_calls": [long_id_call]}
        return self._writes_mark([_QUESTION, with_short_id]) and not self._writes_mark([_QUESTION, with_long_id])

    @cached_property
    def _text_end(self) -> TurnEnd:
        """How a reply of text ends: with a token that closes it, or else with the one that opens the next turn."""
        eos_end = TurnEnd(self.tokenizer.eos_token or "", is_written=False)
        chat = Chat([_QUESTION, {"role": ASSISTANT, "content": MARK}])
        try:
            ending, continuation = self._text_after(chat, {"role": USER, "content": MARK})
        except TemplateRefusal:
            return eos_end

        # A closing token at which the model is known to stop is preferred. Otherwise the last one ends the turn.
        closing_tokens = self._closing_tokens(ending, continuation)
        stop_tokens = [token for token in closing_tokens if token in self.stop_tokens]
        if stop_tokens:
            return TurnEnd(stop_tokens[0])
        if closing_tokens:
            return TurnEnd(closing_tokens[-1])

        # Nothing closes a reply, so the model ends its turn with the first added token of the next turn.
        next_turn = self._added_token_pattern.search(continuation)
        return TurnEnd(next_turn[0], is_written=False) if next_turn else eos_end

    @cached_property
    def _call_end(self) -> TurnEnd:
        """How a reply that calls a tool ends. Where the probe shows nothing else, it ends as a reply of text does."""
        result = {"role": TOOL, "name": "weather", "tool_call_id": _CALL_ID, "content": MARK}
        try:
            ending, continuation = self._text_after(Chat([_QUESTION, _probe_call(MARK)], _TOOLS), result)
        except TemplateRefusal:
            return self._text_end

        # Where the template closes no reply, a call ends with the first added token of the tool's result.
        if not self._text_end.is_written:
            next_turn = self._added_token_pattern.search(continuation.removeprefix(ending.rstrip()))
            return TurnEnd(next_turn[0], is_written=False) if next_turn else self._text_end

        tokens = self._added_token_pattern.findall(ending)
        end_tokens = [token for token in tokens if token in self.stop_tokens or token == self._text_end.token]
        if end_tokens:
            return TurnEnd(end_tokens[0])
        return TurnEnd(tokens[-1]) if tokens else self._text_end

    def _text_after(self, chat: Chat, next_message: Message) -> tuple[str, str]:
        """Returns two texts that follow the mark in the chat's last reply.

        The first is the ending, where the chat stops with that reply. The second is the continuation, up to the mark in
        `next_message`, where that follows.
        """
        _, mark, ending = self.render(chat).rpartition(MARK)
        pieces = self.render(chat.with_messages([*chat.messages, next_message])).split(MARK)
        if not mark or len(pieces) < 3:  # The two marks should cut the text into three.
            raise TemplateRefusal("it does not write such messages")
        return ending, pieces[-2]  # That piece lies between the last two marks.

    def _closing_tokens(self, ending: str, continuation: str) -> list[str]:
        """Returns the tokens that close a reply, without those that a template adds at the end of the whole chat.

        `ending` is the text after a reply that ends the chat, and `continuation` is the text after it when a question
        follows. The closing tokens are normally the tokens that both texts begin with.
        """
        ending_tokens = self._added_token_pattern.findall(ending)
        question_text = self.render(Chat([_QUESTION]))
        # Some templates ask for a reply at the end of every chat, whether or not they are told to.
        always_prompts = question_text == self.render(Chat([_QUESTION]), as_prompt=True)
        if not always_prompts:
            return self._added_token_pattern.findall(_common_prefix(ending, continuation)) or ending_tokens

        # A question and a reply then end alike: with one token that closes a turn, and the tokens that ask for a reply.
        common_suffix = _common_prefix(question_text[::-1], ending[::-1])[::-1]
        prompt_token_count = len(self._added_token_pattern.findall(common_suffix)) - 1  # All but the closing token.
        return ending_tokens[: len(ending_tokens) - prompt_token_count]


def pattern_for_tokens(tokens: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that finds these tokens, the longest first."""
    alternatives = [re.escape(token) for token in sorted(tokens, key=len, reverse=True)]
    return re.compile("|".join(alternatives) or "(?!)")  # That last pattern matches nothing.


def _shorten_call_ids(messages: list[Message]) -> None:
    """Gives each tool call, and its result, an id of nine characters. It changes the messages in place.

    A result that has no id answers the first call that is still unanswered.
    """
    short_ids: dict[str, str] = {}
    unanswered_ids: list[str] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered_ids = []
            for call in message["tool_calls"]:
                original_id = str(call.get("id", ""))
                is_short = len(original_id) == len(_CALL_ID)
                call["id"] = original_id if is_short else digest([call])[: len(_CALL_ID)]
                short_ids[original_id] = call["id"]
                unanswered_ids.append(call["id"])
        elif message["role"] == TOOL and "tool_call_id" in message:
            message["tool_call_id"] = short_ids.get(str(message["tool_call_id"]), message["tool_call_id"])
        elif message["role"] == TOOL and unanswered_ids:
            message["tool_call_id"] = unanswered_ids.pop(0)


def _common_prefix(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071  They are texts, and not paths.


def _probe_call(city: str) -> Message:
    """Returns a reply that calls the probes' tool with this argument."""
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    return {"role": ASSISTANT, "content": "", "tool_calls": [call]}


def jinja_assignment(name: str, value: object) -> str:
    """Returns a line that sets a variable, to be put before a template's source."""
    return f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
