"""Finds the fields of a chat that its template would silently leave out of the text."""

import json
from dataclasses import replace
from typing import Any

from dkd.tasks.lm.messages import REASONING, TOOL, WEIGHT, Message
from dkd.tasks.lm.template import Chat, ChatTemplate, TemplateRefusal

_BOOKKEEPING_FIELDS = {"role", WEIGHT, "id", "tool_call_id"}
"""These fields hold nothing for a model to read."""
_MAX_CACHED_SHAPES = 10_000
_DESCRIPTIONS = {"tool_calls": "tool calls (tool_calls)", REASONING: f"reasoning ({REASONING})"}


class DroppedFieldError(TemplateRefusal):
    """The template would leave some of a chat's fields out. `fields` has the description of each, by its name."""

    def __init__(self, fields: dict[str, str]) -> None:
        super().__init__(f"it cannot write this chat's {' or '.join(fields.values())}")
        self.names = list(fields)


class DroppedFieldChecker:
    """Checks chats by rendering them with a unique tag in each field, and looking for the tags in the text.

    Whether a field is written depends only on the chat's shape: its roles, and which fields it has. So a shape that
    has passed once is not rendered again.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._passed_shapes: set[str] = set()

    def check(self, chat: Chat, *, start_index: int = 0, as_prompt: bool = False) -> None:
        """Raises `DroppedFieldError` if the template would drop the tools, or a message's field.

        Only the messages from `start_index` on are checked. The last message is the reply that counts, unless the chat
        is rendered `as_prompt`.
        """
        message_shapes = [_message_shape(message) for message in chat.messages]
        shape = json.dumps([message_shapes, bool(chat.tools), chat.options, start_index, as_prompt])
        if shape in self._passed_shapes:
            return

        dropped_fields = self._dropped_message_fields(chat, start_index, as_prompt)
        if self._drops_tools(chat, as_prompt):
            dropped_fields["tools"] = "list of tools (tools)"
        if dropped_fields:
            raise DroppedFieldError(dropped_fields)

        if len(self._passed_shapes) < _MAX_CACHED_SHAPES:
            self._passed_shapes.add(shape)

    def _dropped_message_fields(self, chat: Chat, start_index: int, as_prompt: bool) -> dict[str, str]:
        """Returns the description of each field of a message that the template drops, by the field's name.

        It puts a unique tag into each field of the messages from `start_index` on, renders the chat, and looks for the
        tags. A field that cannot carry a tag counts as dropped if the template's source never names it.
        """
        tags = _Tags()
        unmentioned_fields = {}
        messages = chat.messages[:start_index]
        for index, message in enumerate(chat.messages[start_index:], start_index):
            is_history = as_prompt or index < len(chat.messages) - 1
            tagged_message = dict(message)
            for name in _fields_to_read(message):
                if name == "content":
                    tagged_message[name] = tags.add(name, f"text of a message with the role {message['role']}")
                elif name == "tool_calls":
                    tagged_message[name] = [_tagged_call(call, tags) for call in message[name]]
                elif name == REASONING and is_history:
                    continue  # A model is not shown its earlier reasoning either. The encoder counts these.
                elif isinstance(message[name], str):
                    tagged_message[name] = message[name] + tags.add(name)
                elif not self.template.mentions(name):  # A value that is not text cannot carry a tag.
                    unmentioned_fields[name] = f"field `{name}`"
            messages.append(tagged_message)

        text = self.template.render(chat.with_messages(messages), as_prompt=as_prompt)
        if not as_prompt:  # Mistral's template has the system prompt only where it asks for a reply.
            text += self.template.render(chat.with_messages(messages[:-1]), as_prompt=True)
        return tags.fields_missing_from(text) | unmentioned_fields

    def _drops_tools(self, chat: Chat, as_prompt: bool) -> bool:
        """Returns whether the chat has tools, and its prompt would be the same without them."""
        if not chat.tools:
            return False
        prompt = chat if as_prompt else chat.with_messages(chat.messages[:-1])
        try:
            text_without_tools = self.template.render(replace(prompt, tools=None), as_prompt=True)
        except TemplateRefusal:  # A template that fails without the tools does read them.
            return False
        return text_without_tools == self.template.render(prompt, as_prompt=True)


class _Tags:
    """Makes unique words, each of which stands for one field of one message."""

    def __init__(self) -> None:
        self._fields: dict[str, tuple[str, str]] = {}
        """The name and the description of each tag's field."""

    def add(self, name: str, description: str | None = None) -> str:
        """Returns a new tag for the field of this name."""
        tag = f"dkdtag{len(self._fields)}x"
        self._fields[tag] = (name, description or _DESCRIPTIONS.get(name, f"field `{name}`"))
        return tag

    def fields_missing_from(self, text: str) -> dict[str, str]:
        """Returns the description of each field whose tag the text lacks, by the field's name."""
        return {name: description for tag, (name, description) in self._fields.items() if tag not in text}


def _fields_to_read(message: Message) -> list[str]:
    """Returns the names of a message's fields that a model should be shown."""
    skipped_fields = _BOOKKEEPING_FIELDS
    if message["role"] == TOOL:  # A tool's result may repeat the tool's name, which its call already has.
        skipped_fields = skipped_fields | {"name"}
    return [name for name, value in message.items() if name not in skipped_fields and value != ""]


def _message_shape(message: Message) -> list[Any]:
    """Returns all that decides whether a template writes a message's fields, which their values do not."""
    call_count = len(message.get("tool_calls", ()))
    return [message["role"], _fields_to_read(message), call_count]


def _tagged_call(call: dict[str, Any], tags: _Tags) -> dict[str, Any]:
    """Returns the call with one tag for its function's name, and another for its arguments."""
    function = {"name": tags.add("tool_calls"), "arguments": {"argument": tags.add("tool_calls")}}
    return call | {"function": function}
