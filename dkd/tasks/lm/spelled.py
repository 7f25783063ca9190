"""Keeps a chat's text from acting as a special token where it spells one, such as `<|im_end|>` in a question.

Such a spelling is broken by two characters that no text has. The tokenizer finds no token there, and drops the two.
"""

import copy
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from dkd.tasks.lm.messages import ASSISTANT
from dkd.tasks.lm.template import BREAK, Chat, pattern_for_tokens

_REASONING_TAGS = {"<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"}
"""Many files have a reply's reasoning in its text, between two of these. There they are meant as tokens."""


class SpelledTokens:
    """Breaks the spellings of a tokenizer's special tokens and of `end_tokens` in chats, and encodes such chats."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[str]) -> None:
        self.tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder.values()
        self.tokens = [token for token in added_tokens if token.special or token.content in end_tokens]

        spellings = {token.content for token in self.tokens if len(token.content) > 1}
        self._any_spelling = pattern_for_tokens(spellings)
        self._spelling_in_reply = pattern_for_tokens(spellings - _REASONING_TAGS)

    def break_spellings(self, chat: Chat) -> Chat:
        """Returns the chat with a `BREAK` in each spelling of a special token, in its messages and its tools."""
        messages = []
        for message in chat.messages:
            pattern = self._spelling_in_reply if message["role"] == ASSISTANT else self._any_spelling
            messages.append(_insert_breaks(message, pattern))
        tools = _insert_breaks(chat.tools, self._any_spelling)
        return Chat(messages, tools, chat.options)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the token ids, and each token's character offsets, for a rendered chat that has a `BREAK`."""
        encoding = self._break_dropping_tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @cached_property
    def _break_dropping_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer that drops each `BREAK`, but only after it has looked for special tokens."""
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()

        existing_steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *existing_steps])

        # A token that is looked for after the normalizer has run would be whole again by then.
        for token in self.tokens:
            if token.normalized:
                unnormalized_token = AddedToken(
                    token.content, normalized=False, special=True, lstrip=token.lstrip, rstrip=token.rstrip
                )
                backend.add_special_tokens([unnormalized_token])
        return backend


def _insert_breaks(value: Any, pattern: re.Pattern[str]) -> Any:
    """Returns a JSON value with a `BREAK` after the first character of each match of the pattern in its texts."""
    if isinstance(value, str):
        return pattern.sub(_break_spelling, value)
    if isinstance(value, dict):
        return {key: _insert_breaks(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [_insert_breaks(item, pattern) for item in value]
    return value


def _break_spelling(match: re.Match[str]) -> str:
    """Returns the matched spelling of a token with a `BREAK` after its first character."""
    spelling = match[0]
    return spelling[0] + BREAK + spelling[1:]
