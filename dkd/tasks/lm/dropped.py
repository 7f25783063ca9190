"""Finds the fields of a chat that its template would leave out of the text without a word."""

import json
from dataclasses import replace
from typing import Any

from dkd.tasks.lm.messages import REASONING, TOOL, WEIGHT, Message
from dkd.tasks.lm.template import Chat, ChatTemplate, TemplateRefusal

_BOOKKEEPING = {"role", WEIGHT, "id", "tool_call_id"}
"""Fields that hold nothing for a model to read."""
_MOST_REMEMBERED = 10_000
_DESCRIPTIONS = {"tool_calls": "tool calls (tool_calls)", REASONING: f"reasoning ({REASONING})"}


class DroppedField(TemplateRefusal):
    def __init__(self, fields: dict[str, str]) -> None:
        """`fields` has the description of each, by its name."""
        super().__init__(f"it cannot write this chat's {' or '.join(fields.values())}")
        self.names = list(fields)


class DroppedFields:
    """Renders a chat with a tag in each field. Whether a field is written depends on the chat's shape alone."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._sound_shapes: set[str] = set()

    def refuse(self, chat: Chat, *, first_new: int = 0, as_prompt: bool = False) -> None:
        """Checks the messages from `first_new` on. The last is the reply that counts, unless this is a prompt."""
        shape = json.dumps([list(map(_shape, chat.messages)), bool(chat.tools), chat.options, first_new, as_prompt])
        if shape in self._sound_shapes:
            return
        if dropped := self._dropped_from_messages(chat, first_new, as_prompt) | self._dropped_tools(chat, as_prompt):
            raise DroppedField(dropped)
        if len(self._sound_shapes) < _MOST_REMEMBERED:
            self._sound_shapes.add(shape)

    def _dropped_from_messages(self, chat: Chat, first_new: int, as_prompt: bool) -> dict[str, str]:
        tags: dict[str, tuple[str, str]] = {}
        dropped = {}

        def tag(name: str, description: str | None = None) -> str:
            text = f"dkdtag{len(tags)}x"
            tags[text] = name, description or _DESCRIPTIONS.get(name, f"field `{name}`")
            return text

        messages = chat.messages[:first_new]
        for index, message in enumerate(chat.messages[first_new:], first_new):
            is_history = as_prompt or index < len(chat.messages) - 1
            tagged = dict(message)
            for name in _fields_to_read(message):
                if name == "content":
                    tagged[name] = tag(name, f"text of a message with the role {message['role']}")
                elif name == "tool_calls":
                    tagged[name] = [_tagged_call(call, tag(name), tag(name)) for call in message[name]]
                elif name == REASONING and is_history:
                    continue  # A model is not shown its earlier reasoning either. The encoder counts these.
                elif isinstance(message[name], str):
                    tagged[name] = message[name] + tag(name)
                elif not self.template.mentions(name):
                    dropped[name] = f"field `{name}`"
            messages.append(tagged)

        text = self.template.render(chat.with_messages(messages), as_prompt=as_prompt)
        if not as_prompt:  # Mistral's template has the system prompt only where it asks for a reply.
            text += self.template.render(chat.with_messages(messages[:-1]), as_prompt=True)
        return dict(field for text_of_tag, field in tags.items() if text_of_tag not in text) | dropped

    def _dropped_tools(self, chat: Chat, as_prompt: bool) -> dict[str, str]:
        if not chat.tools:
            return {}
        prompt = chat if as_prompt else chat.with_messages(chat.messages[:-1])
        try:
            without_tools = self.template.render(replace(prompt, tools=None), as_prompt=True)
        except TemplateRefusal:
            return {}
        is_dropped = without_tools == self.template.render(prompt, as_prompt=True)
        return {"tools": "list of tools (tools)"} if is_dropped else {}


def _fields_to_read(message: Message) -> list[str]:
    """A tool's result may repeat the tool's name, which its call already has."""
    unread = _BOOKKEEPING | {"name"} if message["role"] == TOOL else _BOOKKEEPING
    return [name for name, value in message.items() if name not in unread and value != ""]


def _shape(message: Message) -> list[Any]:
    return [message["role"], _fields_to_read(message), len(message.get("tool_calls", ()))]


def _tagged_call(call: dict[str, Any], name: str, argument: str) -> dict[str, Any]:
    return call | {"function": {"name": name, "arguments": {"argument": argument}}}
