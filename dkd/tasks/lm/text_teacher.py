"""Declares a teacher that answers chats with text, which is all that a student with other tokens can learn from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dkd.api import Model, ModelInfo, Source


class ChatRequest(NamedTuple):
    """What a teacher is asked for one reply. It fits in JSON, and is the key under which the reply is found again."""

    messages: list[dict[str, Any]]
    """The chat up to the reply, in the form that `messages.py` describes. It includes the teacher's own context."""
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]
    """Further variables of the chat template, such as `enable_thinking`."""
    seed: int
    """Seeds the reply if it is sampled. Each of a prompt's replies has its own, and it is below 2**31."""


class TextReply(NamedTuple):
    """What a teacher wrote for one request."""

    text: str
    has_ended: bool
    """Whether the teacher ended the reply by itself, and was not cut off by a limit of tokens."""


class TextTeacher(ABC):
    """Answers chats with text. Making one reads no file and opens no connection."""

    name: str
    """What messages, the table that ends a run and the model card call the teacher."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the recipe keys that shape the reply to a given request, such as `teacher.generate`, with values."""

    @abstractmethod
    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns what identifies the model, as `Column.sources` does. Training asks without `required`."""

    @abstractmethod
    def answer(self, requests: Sequence[ChatRequest], device: torch.device) -> list[TextReply]:
        """Returns a reply to each request, in order. The teacher is loaded on `device` if it runs in this process."""

    def answer_again(self, requests: Sequence[ChatRequest], device: torch.device) -> None:
        """Does the work that is timed. A teacher that keeps its replies overrides it, and really writes them here."""
        self.answer(requests, device)

    @abstractmethod
    def info(self, device: torch.device) -> ModelInfo:
        """Returns the teacher's size, as far as it is known, and what runs it."""

    def models(self) -> list[Model]:
        """Returns the models that `dkd fetch` downloads for the teacher."""
        return []

    def check(self) -> None:
        """Refuses a teacher that cannot answer, before the long work begins."""

    def check_request(self, request: ChatRequest, location: str) -> None:
        """Refuses a request that the teacher is known not to take. `location` is its row's file and line."""

    def announce(self, requests: int, characters: int) -> None:
        """Tells the user what a split will cost, given its number of requests and their messages' total length."""
