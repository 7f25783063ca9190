"""Renders a chat so that each reply stands where the model itself would write it.

A reply's prompt is the chat before it, as the template asks a model for a reply. What the model writes is the rest,
up to the token that ends its turn. Replies share one sequence for as long as each prompt continues the one before. Some
templates write a turn otherwise once the chat goes on, for example without its reasoning. A new sequence then begins.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dkd.tasks.lm.dropped import DroppedFields
from dkd.tasks.lm.messages import ASSISTANT, REASONING, USER, Message, counts_in_loss
from dkd.tasks.lm.template import MARK, THINKING, Chat, ChatTemplate, TemplateRefusal

_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_WORD = re.compile(r"\w+")
_MESSAGES_AT_A_TIME = 32
"""A longer chat is rendered in overlapping parts, or its time would grow with the square of its length."""


class Turn(NamedTuple):
    prompt: str
    reply: str
    """What the model writes, with the token that ends it."""

    @property
    def text(self) -> str:
        return self.prompt + self.reply


@dataclass
class ChatText:
    """The text of one sequence."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The characters of each reply that counts."""
    replies: list[int] = field(default_factory=list)
    """Their indices among the chat's messages."""

    def add(self, index: int, context: str, reply: str) -> None:
        start = len(self.text) + len(context)
        self.text += context + reply
        self.spans.append((start, len(self.text)))
        self.replies.append(index)


class ChatRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.dropped_fields = DroppedFields(template)

    def prompt(self, chat: Chat) -> str:
        """Returns what a model is given to continue the chat."""
        self.dropped_fields.refuse(chat, as_prompt=True)
        return self.template.render(chat, as_prompt=True)

    def replies_in_loss(self, chat: Chat, first: int) -> list[int]:
        """Returns their indices, from `first` on. A greeting that the template cannot ask a model for is left out."""
        first_question = next((index for index, message in enumerate(chat.messages) if message["role"] == USER), 0)
        replies = []
        for index, message in enumerate(chat.messages):
            if index < max(first, 1) or not counts_in_loss(message):
                continue
            if index > first_question or self._can_prompt(chat.with_messages(chat.messages[:index])):
                replies.append(index)
        return replies

    def sequences(self, chat: Chat, replies: Sequence[int]) -> Iterator[ChatText]:
        """Yields the texts that hold these replies, each of them once."""
        if self.template.has_field_for_thoughts:
            chat = chat.with_messages(list(map(_with_thought_as_a_field, chat.messages)))
        if any(REASONING in chat.messages[index] for index in replies):
            chat = replace(chat, options={THINKING: True} | chat.options)

        for previous, index in zip([None, *replies], replies, strict=False):
            recent = chat.messages[: index + 1] if previous is None else _part(chat, replies[0], previous, index)
            first_new = 0 if previous is None else replies[0] + 1
            self.dropped_fields.refuse(chat.with_messages(recent), first_new=first_new)
        return self._sequences(chat, replies, may_shorten=True)

    def _sequences(self, chat: Chat, replies: Sequence[int], *, may_shorten: bool) -> Iterator[ChatText]:
        def turn_at(index: int, start: int) -> Turn:
            return self._turn(chat.with_messages(_part(chat, replies[0], start, index)))

        def checked(sequence: ChatText, start: int) -> Iterator[ChatText]:
            """A template may number its turns, which a part of the chat would get wrong."""
            was_joined_from_parts = start > replies[0] and len(sequence.replies) > 1
            if was_joined_from_parts and turn_at(sequence.replies[-1], replies[0]).text != sequence.text:
                yield from self._sequences(chat, sequence.replies, may_shorten=False)
            else:
                yield sequence

        sequence = ChatText()
        start = replies[0]
        text_so_far = ""
        for index in replies:
            if may_shorten and index - start > _MESSAGES_AT_A_TIME:
                start = sequence.replies[-1]
                text_so_far = turn_at(start, start).text

            turn = turn_at(index, start)
            if turn.prompt.startswith(text_so_far):
                sequence.add(index, turn.prompt[len(text_so_far) :], turn.reply)
            else:
                yield from checked(sequence, start)
                sequence = ChatText()
                sequence.add(index, *(turn if start == replies[0] else turn_at(index, replies[0])))
            text_so_far = turn.text
        yield from checked(sequence, start)

    def _turn(self, chat: Chat) -> Turn:
        """Returns the turn of the chat's last message."""
        reply = chat.messages[-1]
        turn = self._split(chat)

        # Some templates cut the reasoning out of a reply's text, as they must in the history of a prompt.
        if reply["content"].strip() not in turn.text and _words(reply["content"]) - _words(turn.text):
            turn = self._split(chat, verbatim=reply["content"])

        end = self.template.end_of(reply)
        if end.is_written and end.token in turn.reply:
            return Turn(turn.prompt, turn.reply[: turn.reply.index(end.token) + len(end.token)])
        return Turn(turn.prompt, turn.reply + end.token)

    def _split(self, chat: Chat, verbatim: str | None = None) -> Turn:
        """Divides the chat's text where the last reply begins."""
        prompt, whole = self._prompt_and_whole(chat, verbatim)
        if whole.startswith(prompt):
            return Turn(prompt, whole[len(prompt) :])

        has_switch = self.template.mentions(THINKING)
        if has_switch and THINKING not in chat.options:  # Its prompt may suit only the other mode.
            is_thinking = "</think>" in chat.messages[-1]["content"]
            return self._split(replace(chat, options=chat.options | {THINKING: is_thinking}), verbatim)

        # The two may already differ before the last question, so only what follows that is compared.
        *earlier, question, reply = chat.messages
        marked = chat.with_messages([*earlier, _with_content(question, question["content"] + MARK), reply])
        marked_prompt, marked_whole = self._prompt_and_whole(marked, verbatim)
        marks = marked_prompt.count(MARK)
        prompt_tail = marked_prompt.split(MARK, marks)[-1]
        whole_tail = marked_whole.split(MARK, marks)[-1]

        shared = self.template.shared_start(prompt_tail, whole_tail)
        written = whole_tail[len(shared) :]
        if has_switch and not chat.options[THINKING]:  # The prompt ends with an empty thought, as Gemma 4's does.
            return Turn(prompt, written)
        return Turn(prompt[: len(prompt) - len(prompt_tail)] + shared, written)

    def _prompt_and_whole(self, chat: Chat, verbatim: str | None) -> tuple[str, str]:
        *context, reply = chat.messages
        prompt = self.template.render(chat.with_messages(context), as_prompt=True)
        if verbatim is None:
            return prompt, self.template.render(chat)

        with_mark = self.template.render(chat.with_messages([*context, _with_content(reply, MARK)]))
        before, _, after = with_mark.rpartition(MARK)
        return prompt, before + verbatim + after

    def _can_prompt(self, chat: Chat) -> bool:
        try:
            self.template.render(chat, as_prompt=True)
        except TemplateRefusal:
            return False
        return True


def _part(chat: Chat, first_reply: int, start: int, last: int) -> list[Message]:
    """Returns the chat's opening, and then its messages from the reply at `start` up to the one at `last`."""
    return chat.messages[:first_reply] + chat.messages[start : last + 1]


def _with_thought_as_a_field(message: Message) -> Message:
    """A template that finds no reasoning in its field writes an empty thought, before the one in the text."""
    thought = _LEADING_THOUGHT.match(message["content"])
    if not thought or message["role"] != ASSISTANT or REASONING in message:
        return message
    reasoning = {REASONING: thought[1].strip("\n")} if thought[1].strip() else {}
    return _with_content(message, message["content"][thought.end() :]) | reasoning


def _with_content(message: Message, content: str) -> Message:
    return message | {"content": content}


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text))
