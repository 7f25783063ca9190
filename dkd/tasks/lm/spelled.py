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
from dkd.tasks.lm.template import BREAK, Chat, any_of

_REASONING_TAGS = {"<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"}
"""Many files have a reply's reasoning in its text, between two of these. There they are meant as tokens."""


class SpelledTokens:
    def __init__(self, tokenizer: Any, end_tokens: Collection[str]) -> None:
        self.tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder.values()
        self.tokens = [token for token in added_tokens if token.special or token.content in end_tokens]

        spellings = {token.content for token in self.tokens if len(token.content) > 1}
        self._anywhere = any_of(spellings)
        self._in_a_reply = any_of(spellings - _REASONING_TAGS)

    def broken(self, chat: Chat) -> Chat:
        """Returns the chat with each such spelling broken."""
        messages = []
        for message in chat.messages:
            pattern = self._in_a_reply if message["role"] == ASSISTANT else self._anywhere
            messages.append(_broken(message, pattern))
        return Chat(messages, _broken(chat.tools, self._anywhere), chat.options)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids and the offsets of a chat's text that has a `BREAK`."""
        encoding = self._dropping_breaks.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @cached_property
    def _dropping_breaks(self) -> Tokenizer:
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        own_steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own_steps])

        # A token that is looked for after the normalizer has run would be whole again by then.
        for token in self.tokens:
            if token.normalized:
                stripping = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                backend.add_special_tokens([AddedToken(token.content, normalized=False, special=True, **stripping)])
        return backend


def _broken(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
    if isinstance(value, dict):
        return {key: _broken(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [_broken(item, pattern) for item in value]
    return value
