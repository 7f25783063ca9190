"""Renders a chat so that each reply stands where the model itself would write it.

A reply's prompt is the chat before it, as the template asks a model for a reply. What the model writes is the rest,
up to the token that ends its turn. Replies share one sequence for as long as each prompt continues the one before. Some
templates rewrite a turn once the chat goes on, for example without its reasoning. A new sequence then begins.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from dkd.tasks.lm.dropped import DroppedFieldChecker
from dkd.tasks.lm.messages import ASSISTANT, REASONING, USER, Message, counts_in_loss
from dkd.tasks.lm.template import MARK, THINKING, Chat, ChatTemplate, TemplateRefusal

_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_WORD = re.compile(r"\w+")
_MAX_WINDOW_MESSAGES = 32
"""A longer chat is rendered in overlapping excerpts, or its time would grow with the square of its length."""


class Turn(NamedTuple):
    """A reply, and all the text that the model reads before it."""

    prompt: str
    reply: str
    """What the model writes, with the token that ends it."""

    @property
    def text(self) -> str:
        return self.prompt + self.reply


@dataclass
class ChatText:
    """The text of one training sequence, which holds one or more of a chat's replies."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The start and the stop in `text` of each reply that counts in the loss."""
    reply_indices: list[int] = field(default_factory=list)
    """The index of each of those replies among the chat's messages."""

    def add(self, index: int, context: str, reply: str) -> None:
        """Appends the reply at `index`, after the `context` that the model reads between it and the reply before."""
        start = len(self.text) + len(context)
        self.text += context + reply
        self.spans.append((start, len(self.text)))
        self.reply_indices.append(index)


class ChatRenderer:
    """Turns chats into prompts and training sequences, and refuses one that the template writes only in part."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.field_checker = DroppedFieldChecker(template)

    def prompt(self, chat: Chat) -> str:
        """Returns what a model is given to continue the chat."""
        self.field_checker.check(chat, as_prompt=True)
        return self.template.render(chat, as_prompt=True)

    def replies_in_loss(self, chat: Chat, loss_start: int) -> list[int]:
        """Returns the indices of the replies that count in the loss, from the message at `loss_start` on.

        A greeting before the first question is left out if the template cannot ask a model for it.
        """
        roles = [message["role"] for message in chat.messages]
        first_question_index = roles.index(USER) if USER in roles else 0

        replies = []
        for index, message in enumerate(chat.messages):
            # The message at index 0 never counts, since there is no prompt before it.
            if index < max(loss_start, 1) or not counts_in_loss(message):
                continue
            if index > first_question_index or self._can_prompt(chat.with_messages(chat.messages[:index])):
                replies.append(index)
        return replies

    def sequences(self, chat: Chat, replies: Sequence[int]) -> Iterator[ChatText]:
        """Returns the texts that hold the replies at these indices, each of them once."""
        if self.template.has_field_for_thoughts:
            chat = chat.with_messages([_with_thought_as_a_field(message) for message in chat.messages])
        if any(REASONING in chat.messages[index] for index in replies):
            # A template may write reasoning only with thinking turned on. The chat's own options take precedence.
            chat = replace(chat, options={THINKING: True} | chat.options)

        self._refuse_dropped_fields(chat, replies)
        return self._build_sequences(chat, replies, may_shorten=True)

    def _refuse_dropped_fields(self, chat: Chat, replies: Sequence[int]) -> None:
        """Refuses a chat with a field that the template would drop. `replies` indexes the replies in the loss.

        Each message is checked in a short excerpt that ends with the next reply that is in the loss.
        """
        first_reply_index = replies[0]
        self.field_checker.check(chat.with_messages(chat.messages[: first_reply_index + 1]))
        for previous_index, index in pairwise(replies):
            excerpt = _excerpt(chat, first_reply_index, previous_index, index)
            # In the excerpt, the previous reply stands at `first_reply_index`. Only what follows it is still unchecked.
            self.field_checker.check(excerpt, start_index=first_reply_index + 1)

    def _build_sequences(self, chat: Chat, replies: Sequence[int], *, may_shorten: bool) -> Iterator[ChatText]:
        """Joins turns into one sequence for as long as each prompt continues the text before it.

        With `may_shorten`, a late turn of a long chat is rendered in an excerpt: the chat's opening, and then only the
        messages from `window_start` on.
        """
        first_reply_index = replies[0]

        def render_turn(index: int, window_start: int) -> Turn:
            return self._turn(_excerpt(chat, first_reply_index, window_start, index))

        def verify(sequence: ChatText, window_start: int) -> Iterator[ChatText]:
            """Yields a finished sequence, or builds it again from the whole chat if the excerpts got it wrong.

            Excerpts are wrong with a template that numbers its turns.
            """
            is_from_excerpts = window_start > first_reply_index and len(sequence.reply_indices) > 1
            if is_from_excerpts and render_turn(sequence.reply_indices[-1], first_reply_index).text != sequence.text:
                yield from self._build_sequences(chat, sequence.reply_indices, may_shorten=False)
            else:
                yield sequence

        sequence = ChatText()
        window_start = first_reply_index
        window_text = ""  # This is the excerpt's text up to the end of the last reply that was added.
        for index in replies:
            if may_shorten and index - window_start > _MAX_WINDOW_MESSAGES:
                window_start = sequence.reply_indices[-1]
                window_text = render_turn(window_start, window_start).text

            turn = render_turn(index, window_start)
            if turn.prompt.startswith(window_text):
                sequence.add(index, turn.prompt[len(window_text) :], turn.reply)
            else:
                yield from verify(sequence, window_start)
                # A new sequence begins with the whole chat so far, and not with an excerpt.
                whole_turn = turn if window_start == first_reply_index else render_turn(index, first_reply_index)
                sequence = ChatText()
                sequence.add(index, whole_turn.prompt, whole_turn.reply)
            window_text = turn.text
        yield from verify(sequence, window_start)

    def _turn(self, chat: Chat) -> Turn:
        """Returns the turn of the chat's last message, whose reply stops at the token that ends it."""
        message = chat.messages[-1]
        content = message["content"]
        turn = self._split(chat)

        # Some templates cut the reasoning out of a reply's text, as they must in the history of a prompt.
        has_lost_words = content.strip() not in turn.text and not _words(content) <= _words(turn.text)
        if has_lost_words:
            turn = self._split(chat, verbatim=content)

        end = self.template.end_of(message)
        reply = turn.reply
        if end.is_written and end.token in reply:
            reply = reply[: reply.index(end.token)]
        return Turn(turn.prompt, reply + end.token)

    def _split(self, chat: Chat, verbatim: str | None = None) -> Turn:
        """Divides the chat's text where the last reply begins. `verbatim` is text to put in that reply's place."""
        prompt, full_text = self._render_prompt_and_chat(chat, verbatim)
        if full_text.startswith(prompt):
            return Turn(prompt, full_text[len(prompt) :])

        # The template's prompt may suit only the other mode of thinking than the reply's.
        if self.template.mentions(THINKING) and THINKING not in chat.options:
            is_thinking = "</think>" in chat.messages[-1]["content"]
            return self._split(replace(chat, options=chat.options | {THINKING: is_thinking}), verbatim)
        return self._split_after_question(chat, prompt, verbatim)

    def _split_after_question(self, chat: Chat, prompt: str, verbatim: str | None) -> Turn:
        """Divides a chat whose text does not begin with its `prompt`.

        The two may already differ before the last question, so a mark is put at its end and only what follows that is
        compared.
        """
        *history, question, reply = chat.messages
        marked_question = _with_content(question, question["content"] + MARK)
        marked_chat = chat.with_messages([*history, marked_question, reply])
        marked_prompt, marked_text = self._render_prompt_and_chat(marked_chat, verbatim)

        # A template may write the question more than once. Both tails begin after as many marks as the prompt has.
        mark_count = marked_prompt.count(MARK)
        prompt_tail = marked_prompt.split(MARK, mark_count)[-1]
        text_tail = marked_text.split(MARK, mark_count)[-1]
        common_start = self.template.shared_start(prompt_tail, text_tail)
        reply_text = text_tail[len(common_start) :]

        if self.template.mentions(THINKING) and not chat.options[THINKING]:
            return Turn(prompt, reply_text)  # The prompt ends with an empty thought, as Gemma 4's does.
        prompt_head = prompt[: len(prompt) - len(prompt_tail)]
        return Turn(prompt_head + common_start, reply_text)

    def _render_prompt_and_chat(self, chat: Chat, verbatim: str | None) -> tuple[str, str]:
        """Returns the prompt for the chat's last reply, and the text of the chat with that reply.

        `verbatim` is text to stand in the reply's place. The template is then given only a mark, which is replaced
        afterwards, so that it cannot change that text.
        """
        *context, reply = chat.messages
        prompt = self.template.render(chat.with_messages(context), as_prompt=True)
        if verbatim is None:
            return prompt, self.template.render(chat)

        marked_chat = chat.with_messages([*context, _with_content(reply, MARK)])
        before, _, after = self.template.render(marked_chat).rpartition(MARK)
        return prompt, before + verbatim + after

    def _can_prompt(self, chat: Chat) -> bool:
        """Returns whether the template can ask a model for a reply to this chat."""
        try:
            self.template.render(chat, as_prompt=True)
        except TemplateRefusal:
            return False
        return True


def _excerpt(chat: Chat, first_reply_index: int, start: int, last: int) -> Chat:
    """Returns the messages before `first_reply_index`, and then those from `start` to `last` inclusive."""
    return chat.with_messages(chat.messages[:first_reply_index] + chat.messages[start : last + 1])


def _with_thought_as_a_field(message: Message) -> Message:
    """Moves a `<think>` block from the start of a reply's text into its reasoning field.

    A template that finds no reasoning in that field would write an empty thought, before the one in the text.
    """
    match = _LEADING_THOUGHT.match(message["content"])
    if not match or message["role"] != ASSISTANT or REASONING in message:
        return message

    thought = match[1]  # This is the text between the two tags.
    message = _with_content(message, message["content"][match.end() :])
    if thought.strip():
        message[REASONING] = thought.strip("\n")
    return message


def _with_content(message: Message, content: str) -> Message:
    return message | {"content": content}


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text))
